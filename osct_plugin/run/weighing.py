"""Where the user leaves the model open: which kind scores best in the time, and on how many photos."""

import math
from dataclasses import dataclass, field, replace

from osct_plugin.run import recipes
from osct_plugin.run.kind import Kind, Task
from osct_plugin.run.plan import TRAINING_SHARE, make_plan, minutes_to_test
from osct_plugin.run.pretrained import Pretrained
from osct_plugin.run.scratch import Scratch

HELD_OUT_SHARE, VALIDATION_SHARE = 1 / 3, 1 / 4
"""Of the time, what held-out photos get when it is short, and validation's part of them."""


@dataclass(frozen=True)
class Choice:
    kind: Kind
    most_photos: dict[str, int] = field(default_factory=dict)
    """Of each split that is not read whole."""
    reasons: list[str] = field(default_factory=list)


def weigh(pretrained: Pretrained, task: Task, budget: float | None) -> Choice:
    """The pretrained captioner wins even on some of the photos, unless it lacks the language or the time."""
    recipe, data = recipes.load("pretrained"), task.data
    most = _affordable(pretrained, task, budget)
    part, foreign = replace(task, data=data.cut_to(most)), recipe["foreign"]
    minutes = _minutes(pretrained, part)
    is_foreign = data.photos >= foreign["photos"] and data.tokens_a_word >= foreign["tokens_a_word"]
    is_hurried = (
        budget and data.photos >= recipe["scratch_from_photos"] and budget < _least_minutes(pretrained, part)
    )
    if (is_foreign or is_hurried) and not task.prompt:
        why = "knows little of this language" if is_foreign else "needs more than this budget"
        other = f"--model {pretrained.model} would take over {minutes:,} min"
        score = "lower" if is_foreign else "higher"
        return Choice(
            Scratch(), reasons=[f"The pretrained captioner {why}. {other}, and may well score {score}."]
        )

    lower = "far lower" if data.photos < 3 * recipe["scratch_from_photos"] else "lower"
    reasons = [
        f"In all this takes very roughly {minutes:,} min{' without the budget' * bool(budget)}. "
        f"--model {Scratch.model} would take "
        f"{_minutes(Scratch(), task):,} and caption several times as fast, "
        f"but is likely to score {lower}."
    ]
    if part.data != data:
        reasons.append(
            f"There is time to read {part.data.photos:,} training photos "
            f"and at most {part.data.held_out:,} held-out ones. "
            f"--effort or --minutes buys more, and --model {pretrained.model} reads all."
        )
    return Choice(pretrained, most, reasons)


def _affordable(kind: Pretrained, task: Task, budget: float | None) -> dict[str, int]:
    """The most photos of each split. A budget does not count their extraction."""
    recipe, data = recipes.load("pretrained"), task.data
    if task.machine.gpus and not budget:
        return {}
    seconds = 60 * (TRAINING_SHARE * budget if budget else recipe["usual_minutes"] * task.effort)
    extraction = 0 if budget else data.images * kind.seconds_to_extract(data.photos, task.machine)
    has_rl = task.asks_for_rl or not kind.why_no_rl(task, None)
    rl = 60 * task.effort * kind.stage("", "rl", task).minutes if has_rl else 0
    a_photo = extraction + kind.seconds("warm_start", task)
    # The untuned model and the warm start write their texts. So does RL, and then two write them greedily.
    a_held_out = extraction + (4 if has_rl else 2) * kind.seconds("decoding", task)
    held_out = max(HELD_OUT_SHARE * seconds, seconds - rl - data.photos * a_photo) / a_held_out
    counts = {"train": (seconds - rl - min(held_out, data.held_out) * a_held_out) / a_photo}
    if held_out < data.held_out:
        counts |= {"valid": VALIDATION_SHARE * held_out, "test": (1 - VALIDATION_SHARE) * held_out}
    return {split: max(round(count), recipe["fewest_photos"][split]) for split, count in counts.items()}


def _least_minutes(kind: Pretrained, task: Task) -> float:
    """To tune it on a hundred photos, and to score it and the untuned model."""
    return (
        100 * kind.seconds("warm_start", task) + 2 * task.data.held_out * kind.seconds("decoding", task)
    ) / 60


def _minutes(kind: Kind, task: Task) -> int:
    """For all of the usual run."""
    plan, photos = make_plan(kind, replace(task, prompt=None)), task.data.photos + task.data.held_out
    photos += min(task.data.uncaptioned, sum(plan.most_photos.values()))
    stages = [stage for stage in plan.stages if stage.role != "start"]
    extraction = photos * task.data.images * kind.seconds_to_extract(photos, task.machine) / 60
    return math.ceil(extraction + plan.minutes + minutes_to_test(kind, task, stages))
