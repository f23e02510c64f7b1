"""Finds the stages in run folders, with their histories and generated texts."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from osct_plugin import history
from osct_plugin.data.folder import DataFolder, is_data_folder
from osct_plugin.data.references import read_references
from osct_plugin.errors import require
from osct_plugin.rewards.spec import SUM
from osct_plugin.sources.example import References
from osct_plugin.sources.hypotheses import HypothesisFile, Texts, short_names
from osct_plugin.sources.text_files import read_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    name: str
    folder: Path
    history: history.History | None

    @property
    def arch(self) -> str:
        return self.history.run.get("arch", "") if self.history else ""

    @property
    def is_rl(self) -> bool:
        return bool(self.history and "scst" in self.history.run.get("criterion", ""))

    @property
    def metric(self) -> str:
        """The validation figure that it is judged by: its reward, if it was chosen by that, or else CIDEr."""
        run = self.history.run if self.history else {}
        return run["metric"] if run.get("metric") in (SUM, *run.get("functions", [])) else "cider"

    @property
    def goals(self) -> list[str]:
        """The reported scores that its RL may have set out to raise."""
        return ["CIDEr", *(self.history.run.get("functions", []) if self.history else [])]

    @property
    def rank(self) -> float:
        return -math.inf if self.best_validation is None else self.best_validation

    @property
    def best_validation(self) -> float | None:
        """The score of its best checkpoint. The record at 0 updates is its warm start's."""
        records = self.history.records["valid"] if self.history else []
        return max(
            (record[self.metric] for record in records if record["updates"] and self.metric in record),
            default=None,
        )


@dataclass(frozen=True)
class Comparison:
    """The systems that wrote texts for the same references."""

    split: str
    data: DataFolder
    references: References
    systems: dict[str, Texts]


def find_stages(runs: Sequence[Path]) -> list[Stage]:
    """A run is a --save-dir, or a folder of them. Within one, cross-entropy comes before RL."""
    found: dict[Path, history.History | None] = {}
    for run in runs:
        require(run.is_dir(), f"There is no folder {run}. Name the --out of osct train, or a --save-dir.")
        files = [
            path
            for pattern in (history.FILE, "generate-*.txt")
            for path in (*run.glob(pattern), *run.glob(f"*/{pattern}"))
        ]
        require(
            bool(files),
            f"{run} has no {history.FILE} or generate-test.txt, in it or one level down. "
            "Name the --out of osct train, or a --save-dir of fairseq-train.",
        )
        histories = {path.parent: history.read_history(path) for path in files if path.name == history.FILE}
        for folder in sorted(
            {path.parent for path in files}, key=lambda path: _rank(path, histories.get(path))
        ):
            found[folder.resolve()] = histories.get(folder)
    names = short_names([*found]) if len(found) > 1 else [folder.name for folder in found]
    return [Stage(name, *stage) for name, stage in zip(names, found.items(), strict=True)]


def _rank(folder: Path, past: history.History | None) -> tuple[bool, bool, str]:
    return folder.name != "xe", bool(past and past.records["train"]), folder.name


def find_comparisons(stages: Sequence[Stage], split: str, data: Path | None) -> list[Comparison]:
    comparisons: list[Comparison] = []
    for stage in stages:
        if not (path := stage.folder / f"generate-{split}.txt").exists():
            continue
        if "H-" not in read_text(path):
            logger.warning("%s has no texts, so that stage has no scores. Generate it again.", path)
            continue
        recorded = [stage.folder / stage.history.run["data"]] if stage.history and stage.history.run else []
        places = [data] if data else [*recorded, stage.folder.parent / "data"]
        source = next(filter(is_data_folder, places), None)
        require(
            source is not None,
            f"Cannot find the DATA folder of {path}. Name it with --data, or check that path.",
        )
        file = HypothesisFile(path)
        references = read_references(Path(str(source)), split, [file])
        texts = {key: image.references for key, image in references.images.items()}
        for comparison in comparisons:
            if {key: image.references for key, image in comparison.references.images.items()} == texts:
                break
        else:
            comparisons.append(comparison := Comparison(split, DataFolder(Path(str(source))), references, {}))
        comparison.systems[stage.name] = file.texts(references)
    if not comparisons:
        logger.warning("No stage has a generate-%s.txt, so the report has no scores and no gallery.", split)
    return comparisons
