"""Learning from a batch's samples more than once.

All its steps count as one update, so no checkpoint falls among them, and none has to hold the samples.
"""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from fairseq.trainer import Trainer


class Reuse:
    def __init__(self, uses: int) -> None:
        self._uses = uses
        self.steps_left = 0
        _let_tasks_repeat_steps()

    def __call__(self, trainer: Trainer, step: Callable[[list[Any]], Any], batches: list[Any]) -> Any:
        """The trainer's own `step` averages over ranks, clips and moves the weights each time."""
        # fairseq copies a batch's dictionaries to the device, but passes other objects on as they are.
        batches = [batch and batch | {"kept": SimpleNamespace(samples=None)} for batch in batches]
        updates, self.steps_left = trainer.get_num_updates(), self._uses
        while self.steps_left:
            trainer.set_num_updates(updates)
            log = step(batches)
            self.steps_left -= 1
        return log


@cache
def _let_tasks_repeat_steps() -> None:
    one_step = Trainer.train_step

    def train_step(trainer: Trainer, batches: list[Any], raise_oom: bool = False) -> Any:
        step, reuse = partial(one_step, trainer, raise_oom=raise_oom), getattr(trainer.task, "reuse", None)
        # Under --amp, a step that has overflowed calls this again.
        return reuse(trainer, step, batches) if reuse and not reuse.steps_left else step(batches)

    Trainer.train_step = train_step
