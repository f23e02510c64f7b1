"""The figures of an experiment's finished stages."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

from osct_plugin import history
from osct_plugin.data.references import read_references
from osct_plugin.metrics import significance
from osct_plugin.metrics.scores import Scored, Scorer
from osct_plugin.metrics.statistics import Statistics
from osct_plugin.sources.hypotheses import HypothesisFile

TEXTS = "generate-test.txt"


@dataclass(frozen=True)
class Trial:
    """One row's stage for one seed."""

    stage: str
    test: Scored
    records: Mapping[str, Sequence[history.Record]]

    @property
    def figures(self) -> dict[str, Any]:
        validations, updates = self.records["valid"], self.records["train"]
        figures = self.test.scores | {
            "stage": self.stage,
            "updates": validations[-1]["updates"],
            "minutes": validations[-1]["seconds"] / 60,
            # The record at 0 updates is the warm start's, and never this run's best checkpoint.
            "valid CIDEr": max(record["cider"] for record in validations if record["updates"]),
        }
        # One large weight would decide a mean.
        for name, middle in ("weight", median), ("allowed_words", mean):
            values = [record[name] for record in updates if name in record]
            figures[name] = middle(values) if values else None
        return figures

    def continuing(self, start: "Trial") -> "Trial":
        """The record at 0 updates has CIDEr alone. Its other figures are in the warm start's best record."""
        best = max(start.records["valid"], key=lambda record: record["cider"])
        filled = [record if record["updates"] else {**best, **record} for record in self.records["valid"]]
        return replace(self, records={**self.records, "valid": filled})


Trials = Mapping[str, Sequence[Trial]]


def read_trials(data: Path, run: Path, rows: Sequence[str], metrics: Collection[str]) -> Trials:
    """A row is a stage in `run`, or else every finished stage there that is named ROW-SEED."""
    references = read_references(data, "test", [])
    scorer = Scorer(references, metrics)
    finished = sorted(folder.name for folder in run.iterdir() if (folder / TEXTS).exists())

    def read(stage: str) -> Trial:
        texts = HypothesisFile(run / stage / TEXTS).texts(references)
        return Trial(stage, scorer.score(texts), history.read_history(run / stage / history.FILE).records)

    return {
        row: [*map(read, filter(re.compile(rf"{re.escape(row)}(-\d+)?").fullmatch, finished))] for row in rows
    }


def gains(trials: Trials, over: str) -> dict[str, dict[str, Any]]:
    """The paired bootstrap over images of each image's CIDEr, averaged over the seeds."""
    averaged = {}
    for row in dict.fromkeys([over, *trials]):
        by_image = np.mean([trial.test.statistics["CIDEr"].by_image for trial in trials[row]], axis=0)
        averaged[row] = {"CIDEr": Statistics.percent((by_image / 100).tolist())}
    compared = significance.compare(averaged, significance.RESAMPLES, seed=1)
    return {row: found["against"]["CIDEr"] for row, found in compared.items() if row != over}
