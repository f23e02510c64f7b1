"""Finds the stages in run folders, with their histories and generated texts."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from osct_plugin import history
from osct_plugin.data.folder import DataFolder, is_data_folder
from osct_plugin.data.references import read_references
from osct_plugin.errors import UserError, require
from osct_plugin.files import is_locked
from osct_plugin.rewards.spec import SUM
from osct_plugin.sources.example import References
from osct_plugin.sources.hypotheses import HypothesisFile, Texts, short_names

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
        return bool(
            self.history
            and ("scst" in self.history.run.get("criterion", "") or self.history.records["train"])
        )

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
    def validation_ciders(self) -> list[float]:
        records = self.history.records["valid"] if self.history else []
        return [record["cider"] for record in records if record["updates"]]

    @property
    def unfinished(self) -> str | None:
        if is_locked(self.folder / history.LOCK):
            return "It is still training."
        was_begun = any((self.folder / name).exists() for name in ("command.sh", "train.log"))
        by_pipeline = any((self.folder.parent / name).exists() for name in ("run.json", "inputs.txt"))
        if was_begun and by_pipeline and not (self.folder / "finished").exists():
            return "Its training has not finished."
        return None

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
    systems: dict[str, Texts] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    """Reasons to doubt each stage's row. A stage whose texts cannot be read has a note and no texts."""


def find_stages(runs: Sequence[Path]) -> list[Stage]:
    """A run is a --save-dir, or a folder of them. Within one, cross-entropy comes before RL."""
    found: dict[Path, history.History | None] = {}
    for run in runs:
        require(run.is_dir(), f"There is no folder {run}. Name the --out of osct train, or a --save-dir.")
        patterns = [f"{depth}{name}" for depth in ("", "*/") for name in (history.FILE, "generate-*.txt")]
        files = [path for pattern in patterns for path in run.glob(pattern)]
        require(
            bool(files),
            f"{run} has no {history.FILE} or generate-test.txt, in it or one level down. "
            "Name the --out of osct train, or a --save-dir of fairseq-train.",
        )
        histories = {path.parent: history.read_history(path) for path in files if path.name == history.FILE}
        folders = sorted({path.parent for path in files}, key=lambda path: _order(path, histories.get(path)))
        found |= {folder.resolve(): histories.get(folder) for folder in folders}
    names = short_names([*found]) if len(found) > 1 else [folder.name for folder in found]
    return [Stage(name, *stage) for name, stage in zip(names, found.items(), strict=True)]


def _order(folder: Path, past: history.History | None) -> tuple[bool, bool, bool, str]:
    return folder.name != "pretrained", folder.name != "xe", bool(past and past.records["train"]), folder.name


def warm_start_of(stage: Stage, stages: Sequence[Stage]) -> Stage | None:
    """The stage that this one continued, if that is among the stages."""
    if not stage.history:
        return None
    others = [other for other in stages if other is not stage]
    if start := stage.history.run.get("start"):
        folder = (stage.folder / start).resolve().parent
        if found := next((other for other in others if other.folder == folder), None):
            return found
    # A history of format 1, or one that was copied, tells only the score that it began from.
    first = next(iter(stage.history.records["valid"]), {"updates": 1})
    began_from = None if first["updates"] else first.get("cider")
    by_score = [other for other in others if not other.is_rl and began_from in other.validation_ciders]
    beside = [other for other in by_score or others if other.folder.parent == stage.folder.parent]
    if by_score:
        return (beside or by_score)[0]
    return next((other for other in beside if other.folder.name == "xe" and stage.is_rl and not start), None)


def find_comparisons(stages: Sequence[Stage], split: str, data: Path | None) -> list[Comparison]:
    comparisons: list[Comparison] = []
    for stage in stages:
        path = stage.folder / f"generate-{split}.txt"
        if not path.exists():
            continue
        comparison = _comparison_for(_data_of(stage, data, path), split, comparisons)
        try:
            file = HypothesisFile(path)
            require(file.by_row and file.split in (None, split), f"{path} has no {split} texts.")
            texts = comparison.systems[stage.name] = file.texts(comparison.references)
            notes = _doubts(stage, file, len(texts), len(comparison.references.images))
        except UserError as error:
            logger.warning("%s", error)
            notes = ["Its texts are unreadable, or are from other data. Generate them again."]
        comparison.notes[stage.name] = notes
        for note in notes:
            logger.warning(f"{stage.name}: {note}")
    if not comparisons:
        logger.warning("No stage has a generate-%s.txt, so the report has no scores and no gallery.", split)
    return comparisons


def _data_of(stage: Stage, given: Path | None, texts: Path) -> Path:
    recorded = [stage.folder / stage.history.run["data"]] if stage.history and stage.history.run else []
    for place in [given] if given else [*recorded, stage.folder.parent / "data"]:
        if is_data_folder(place):
            return place
    raise UserError(f"Cannot find the DATA folder of {texts}. Name it with --data, or check that path.")


def _comparison_for(data: Path, split: str, comparisons: list[Comparison]) -> Comparison:
    """The one that has these references, which is added if there is none."""
    for comparison in comparisons:
        if comparison.data.path.samefile(data):
            return comparison
    references = read_references(data, split, [])
    for comparison in comparisons:
        if _content(comparison.references) == _content(references):
            return comparison
    comparisons.append(Comparison(split, DataFolder(data), references))
    return comparisons[-1]


def _content(references: References) -> tuple[Any, ...]:
    """All that decides how a stage's texts are read and scored."""
    has_subwords = bool(references.vocabulary and references.vocabulary.subwords)
    texts = [(key, example.references) for key, example in references.images.items()]
    return texts, references.segmenter.name, has_subwords


def _doubts(stage: Stage, file: HypothesisFile, texts: int, images: int) -> list[str]:
    checkpoint = stage.folder / "checkpoint_best.pt"
    # Copying a folder may date its files a moment apart.
    is_stale = checkpoint.exists() and checkpoint.stat().st_mtime > file.path.stat().st_mtime + 1
    doubts = {
        f"Cut short: scored on only {texts:,} of the {images:,} images.": texts < images,
        "Its texts are older than its checkpoint. Generate them again.": is_stale,
        "Its texts were generated from other data, so these scores mean nothing.": file.is_from_other_data,
        str(stage.unfinished): stage.unfinished,
    }
    return [doubt for doubt, holds in doubts.items() if holds]
