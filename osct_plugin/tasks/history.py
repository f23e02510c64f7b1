"""Writes a run's history beside its checkpoints, whatever its log's format and wherever that goes."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairseq import metrics

from osct_plugin.data import history
from osct_plugin.rl import diagnostics

WINDOW = 10
"""Updates in each of RL's records."""


class HistoryWriter:
    def __init__(self, cfg: Any, resumes: bool) -> None:
        """Take the whole config of a training run."""
        self._cfg, self._resumes = cfg, resumes
        self._sums: Counter[str] = Counter()
        self._started = False

    def observe(self, sums: Mapping[str, float]) -> None:
        """Take the sums of an RL update."""
        self._sums.update(sums)
        if metrics.get_meter("default", "num_updates").val % WINDOW == 0:
            self.add("train", {name: value for name, (value, _) in diagnostics.figures(self._sums).items()})
            self._sums.clear()

    def add(self, kind: str, figures: Mapping[str, Any]) -> None:
        cfg = self._cfg
        path = Path(cfg.checkpoint.save_dir, history.FILE)
        if cfg.checkpoint.no_save or cfg.distributed_training.distributed_rank or not path.parent.is_dir():
            return
        if not self._started:
            run = {
                "arch": cfg.model._name,
                "criterion": cfg.criterion._name,
                "data": os.path.relpath(Path(cfg.task.data).resolve(), path.parent.resolve()),
            }
            history.begin(path, run, afresh=not self._resumes)
            self._started = True
        # Both of fairseq's meters are kept in checkpoints. Its clock counts updates, and not validation.
        updates, clock = (metrics.get_meter("default", name) for name in ("num_updates", "train_wall"))
        seconds = clock.sum if clock else 0
        history.append(
            path, {"kind": kind, "updates": updates.val if updates else 0, "seconds": seconds, **figures}
        )
