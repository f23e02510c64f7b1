"""The `fairseq-train` command of a planned stage."""

from pathlib import Path

from osct_plugin.pipeline.plan import PRETRAINED, Plan, Stage, Wishes
from osct_plugin.rewards.spec import CIDER_ALONE, SUM, parse_reward

BEST = "checkpoint_best.pt"
START = "start.pt"
"""In RUN: the model of --from, fitted to the new vocabulary."""
VALIDATIONS = {"warm_start": 10, "behaviour": 4, "rl": 10}
"""The most that a stage has."""
VALIDATIONS_WANTED = 4
"""However quick a stage is, if it has the updates for them."""
PRETRAINED_VALIDATIONS = 2
"""Its validation split is small, so the best of many scores would only be the luckiest."""
STALL = {"warm_start": 3, "behaviour": 3, "rl": 4}
"""Validations without a better score that end a stage. RL's scores are the noisier."""


def stage_command(
    plan: Plan, stage: Stage, data: Path, run: Path, wishes: Wishes, gpus: int, minutes: float | None = None
) -> list[str]:
    """`minutes` replaces the stage's share of a budget, once the earlier stages have shown what is left."""
    # fairseq's batch size is each rank's. The plan's total holds, even on another machine than it was for.
    ranks = max(count for count in range(1, max(1, gpus) + 1) if stage.batch_size % count == 0)
    options = {
        "lr": stage.rate,
        "batch-size": stage.batch_size // ranks,
        "distributed-world-size": ranks,
        "max-update": stage.updates,
        "validations": _validations(stage),
        "stall": STALL[stage.role],
        "seed": wishes.seed,
    }
    if stage.most_updates:
        options |= {"minutes": round(minutes or stage.minutes, 3), "most-updates": stage.most_updates}
    command = ["fairseq-train", _argument(data), "--user-dir", "osct_plugin", "--task", "captioning"]
    command += ["--arch", stage.arch, *stage.flags]
    if stage.role == "warm_start" and wishes.from_:
        command += ["--finetune-from-model", _argument(run / START)]
    if stage.role == "rl":
        for earlier in plan.stages[:-1]:
            flag = "--finetune-from-model" if earlier.role == "warm_start" else "--behaviour-path"
            command += [flag, _argument(run / earlier.name / BEST)]
    for name, value in options.items():
        command += [f"--{name}", str(value)]
    has_sum = "--reward" in stage.flags and parse_reward(wishes.reward) != CIDER_ALONE
    return [
        *command,
        *("--best-checkpoint-metric", SUM if has_sum else "cider", "--maximize-best-checkpoint-metric"),
        *(
            "--batch-size-valid",
            "25" if stage.arch == PRETRAINED else "100",
            "--num-workers",
            "2" if gpus else "0",
        ),
        *(
            "--save-dir",
            _argument(run / stage.name),
            "--no-epoch-checkpoints",
            "--keep-interval-updates",
            "1",
        ),
        *("--log-format", "simple", "--log-interval", "50"),
    ]


def _validations(stage: Stage) -> int:
    """One an epoch or every ten seconds, but at least 15 updates apart, so that the updates take longer."""
    by_updates, by_time = stage.updates // 15, round(6 * stage.minutes)
    wanted = max(VALIDATIONS_WANTED, round(stage.epochs), by_time)
    # A budget may stretch a stage far, and then it needs enough scores to stall.
    is_short = stage.arch == PRETRAINED and not stage.most_updates
    most = PRETRAINED_VALIDATIONS if is_short else VALIDATIONS[stage.role]
    return max(1, min(most, by_updates, wanted))


def _argument(path: Path) -> str:
    """A path that no parser takes for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
