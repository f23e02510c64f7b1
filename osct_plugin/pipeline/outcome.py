"""The end of `osct train`: test every stage, export the best, and write the results and the report."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from osct_plugin.data.folder import DataFolder
from osct_plugin.files import write_text
from osct_plugin.metrics.names import METRICS, QUICK_METRICS
from osct_plugin.pipeline.commands import BEST
from osct_plugin.pipeline.plan import PRETRAINED, Plan
from osct_plugin.pipeline.run_folder import MODEL, REPORT, RESULTS, RunFolder
from osct_plugin.progress import Progress
from osct_plugin.web import GALLERY
from osct_plugin.web.report import Report, build_report, render_report
from osct_plugin.web.runs import find_stages


@dataclass(frozen=True)
class Outcome:
    run: Path
    results: dict[str, Any]
    """Each stage's test scores, and then those of the exported model, as "model"."""
    best_stage: str
    report: Report


def conclude(run: RunFolder, plan: Plan, functions: Sequence[str], seed: int) -> Outcome:
    """`functions` are the user's own metrics, each as FILE.py:FUNCTION."""
    with Progress("Test and report") as progress:
        progress.update(0)
        from osct_plugin.inference.export import export
        from osct_plugin.inference.splits import footer, write_split_texts

        folders = [run.path / stage.name for stage in plan.stages]
        data = DataFolder(run.data)
        # A test split without references, such as COCO's, gets its texts, but only validation can be scored.
        scored_split = "test" if data.manifest.counts["test"].get("references") else "valid"
        checkpoints = {folder: folder / BEST for folder in folders}
        if plan.stages[0].arch == PRETRAINED:
            # The untuned model is any stage's, without its adapter.
            checkpoints = {run.path / PRETRAINED: folders[0] / BEST} | checkpoints
        for number, (folder, checkpoint) in enumerate(checkpoints.items(), start=1):
            for split in {"test", scored_split}:
                texts = folder / f"generate-{split}.txt"
                if not _is_current(texts, checkpoint, footer(split)):
                    write_split_texts(checkpoint, data, split, texts, untuned=folder not in folders)
            progress.update(number / (len(checkpoints) + 1))

        stages = find_stages([*checkpoints])
        # The behaviour policy only draws samples. Of equal scores, the warm start's wins.
        targets = [stage.name for stage in plan.stages if stage.role != "behaviour"]
        best = max((stage for stage in stages if stage.name in targets), key=lambda stage: stage.rank)
        export(best.folder / BEST, run.path / MODEL)

        report = build_report(stages, scored_split, run.data, [*METRICS, *functions], seed)
        scores = report.sections[0].scores
        results = scores | {"model": scores[best.name]}
        write_text(run.path / RESULTS, json.dumps(results, indent=2) + "\n")
        write_text(run.path / REPORT, render_report(report, [*QUICK_METRICS, *functions], GALLERY, seed))
    return Outcome(run.path, results, best.name, report)


def _is_current(texts: Path, checkpoint: Path, footer: str) -> bool:
    is_newer = texts.exists() and texts.stat().st_mtime >= checkpoint.stat().st_mtime
    return is_newer and texts.read_bytes().endswith(footer.encode())
