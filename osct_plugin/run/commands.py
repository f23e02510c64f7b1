"""The `fairseq-train` command of a planned stage."""

from pathlib import Path

from osct_plugin.errors import require
from osct_plugin.files import digest_of
from osct_plugin.rewards.spec import SUM, parse_reward, weights_of
from osct_plugin.run.stages import Flags, Machine, Stage, words_of

BEST = "checkpoint_best.pt"
START = "start.pt"
"""In RUN: the model of --from, fitted to the new vocabulary."""
VALIDATIONS = {"warm_start": 10, "behaviour": 4, "rl": 10}
"""The most that a stage has."""
VALIDATIONS_WANTED = 4
"""However quick a stage is, if it has the updates for them."""
STALL = {"warm_start": 3, "behaviour": 3, "rl": 4}
"""Validations without a better score that end a stage. RL's scores are the noisier."""
MEMORY_SHARE = 0.8


def checkpoint_of(run: Path, stage: str) -> Path:
    return run / START if stage == "start" else run / stage / BEST


def texts_file(split: str, greedy: bool = False) -> str:
    """In a stage's folder."""
    return f"{'greedy' if greedy else 'generate'}-{split}.txt"


def metric_of(stage: Stage) -> str:
    """The validation figure that picks its best checkpoint."""
    return "cider" if weights_of(stage.flags.get("--reward")) == {"cider": 1} else SUM


def files_of(stage: Stage) -> dict[str, str]:
    """The digests of the user's own files that its flags name."""
    functions = [term.function for term in parse_reward(stage.flags.get("--reward")) if term.function]
    found = {function.spec: function.digest for function in functions}
    for flag, value in stage.flags.items():
        if value and flag.endswith(("-path", "-lm")):
            require(Path(value).exists(), f"{flag} {value} is no file, and no helper of the recipe.")
            found[value] = digest_of(Path(value, "train.jsonl") if Path(value).is_dir() else Path(value))
    return found


def stage_command(
    stage: Stage,
    data: Path,
    run: Path,
    machine: Machine,
    minutes: float | None = None,
    in_a_pass: int | None = None,
) -> list[str]:
    """The plan's batch holds on any machine, shared among its GPUs and as many passes as memory needs.

    Args:
        minutes: its time, where earlier stages have decided that.
        in_a_pass: the most examples that fit, where the user knows better than the estimate.
    """
    always, each = stage.mebibytes
    fitting = in_a_pass or (MEMORY_SHARE * machine.mebibytes - always) / max(each, 1e-9)
    ranks = _largest_divisor(stage.batch_size, machine.ranks)
    examples = _largest_divisor(stage.batch_size // ranks, fitting)
    passes = stage.batch_size // ranks // examples

    options: dict[str, object] = {"user-dir": "osct_plugin", "task": "captioning", "arch": stage.arch}
    options |= {"lr": stage.rate, "batch-size": examples, "distributed-world-size": ranks}
    options |= {"update-freq": passes} if passes > 1 else {}
    options |= {"max-update": stage.updates, "seed": stage.seed}
    for flag, name in stage.needs.items():
        options[flag[2:]] = (
            round(minutes or stage.minutes, 3) if flag == "--minutes" else _argument(checkpoint_of(run, name))
        )
    if stage.role != "prior":
        options |= _pacing(stage, minutes) if stage.updates else {}
        options |= {"best-checkpoint-metric": metric_of(stage), "maximize-best-checkpoint-metric": None}
        options["batch-size-valid"] = 100
    options |= {"num-workers": 2 if machine.gpus else 0, "save-dir": _argument(run / stage.name)}
    options |= {
        "no-epoch-checkpoints": None,
        "keep-interval-updates": 1,
        "log-format": "simple",
        "log-interval": 50,
    }

    flags: Flags = {f"--{name}": None if value is None else str(value) for name, value in options.items()}
    flags |= stage.flags
    if in_a_pass:
        flags["--batch-size-valid"] = str(
            min(int(flags.get("--batch-size-valid") or in_a_pass), 5 * in_a_pass)
        )
    return ["fairseq-train", _argument(data), *words_of(flags)]


def _pacing(stage: Stage, minutes: float | None) -> dict[str, object]:
    # One an epoch or every ten seconds, but at least 15 updates apart, so that the updates take longer.
    wanted = max(VALIDATIONS_WANTED, round(stage.epochs), round(6 * stage.minutes))
    pacing: dict[str, object] = {
        "validations": max(1, min(VALIDATIONS[stage.role], stage.updates // 15, wanted))
    }
    if stage.flags.get("--lr-scheduler") == "linear_to_end":
        pacing["stall"] = STALL[stage.role]
    if stage.most_updates:
        pacing |= {"minutes": round(minutes or stage.minutes, 3), "most-updates": stage.most_updates}
    return pacing


def _largest_divisor(number: int, most: float) -> int:
    return max(count for count in range(1, number + 1) if number % count == 0 and count <= max(1, most))


def _argument(path: Path) -> str:
    """A path that no parser takes for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
