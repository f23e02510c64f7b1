"""A stage's `fairseq-train` command, and running it as a process that cannot outlive `osct train`."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from osct_plugin.formats import history
from osct_plugin.formats.fingerprint import Fingerprint, digest_of
from osct_plugin.formats.plan import Machine, Role, Stage, flags_for, words_of
from osct_plugin.formats.run_record import BEST
from osct_plugin.results.stages import metric_of
from osct_plugin.rewards.spec import parse_reward
from osct_plugin.rl.objectives import Objective
from osct_plugin.util.errors import UserError, require
from osct_plugin.util.files import write_text
from osct_plugin.util.progress import progress_bar

MEMORY_SHARE = 0.8
_FAIRSEQ_TRAIN = "from fairseq_cli.train import cli_main; cli_main()"
# The shell leaves a watcher on its standard input, and becomes the command. However the parent ends, that
# pipe closes, and the watcher kills the whole process group: the trainer, its ranks and their workers.
_TIED_TO_PARENT = 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def checkpoint_of(run: Path, stage: str) -> Path:
    """The checkpoint that later stages read. For --from, that is a copy fitted to the new vocabulary."""
    return run / "start.pt" if stage == "start" else run / stage / BEST


def user_files(stage: Stage) -> Fingerprint:
    """The digests of the user's own files that the stage names. Its functions must load."""
    found = {term.function.spec: term.function.digest for term in parse_reward(stage.reward) if term.function}
    objective = Objective(
        stage.flags.get("--objective") or "reinforce", stage.flags.get("--objective-args") or "{}"
    )
    if objective.user_code:
        found[objective.user_code.spec] = objective.user_code.digest
    for flag, value in stage.flags.items():
        if value and flag.endswith(("-path", "-lm")):
            path = Path(value)
            require(path.exists(), f"{flag} {value} is no file, and no helper of the recipe.")
            found[value] = digest_of(path / "train.jsonl" if path.is_dir() else path)
    return found


def stage_command(
    stage: Stage,
    data: Path,
    run: Path,
    machine: Machine,
    minutes: float | None = None,
    max_batch_size: int | None = None,
    user_dir: Path | None = None,
) -> list[str]:
    """Turn a stage into flags. Its batch is shared among the GPUs, and accumulated if memory is short.

    Args:
        minutes: its time, where earlier stages have decided that.
        max_batch_size: the most examples in a forward pass, in place of the estimate from the memory.
    """
    minutes = round(minutes or stage.minutes, 3)
    fixed, per_example = stage.mebibytes
    fitting = max_batch_size or (MEMORY_SHARE * machine.mebibytes - fixed) / max(per_example, 1e-9)
    ranks = _largest_divisor(stage.batch_size, machine.ranks)
    batch_size = _largest_divisor(stage.batch_size // ranks, fitting)

    options: dict[str, Any] = {
        "batch_size": batch_size,
        "distributed_world_size": ranks,
        "max_update": stage.updates,
        "seed": stage.seed,
        "num_workers": 2 if machine.gpus else 0,
        "save_dir": _argument(run / stage.name),
        "no_epoch_checkpoints": True,
        "keep_interval_updates": 1,
        "log_format": "simple",
        "log_interval": 50,
    }
    if batch_size * ranks < stage.batch_size:
        options["update_freq"] = stage.batch_size // ranks // batch_size
    if max_batch_size:
        options["batch_size_valid"] = min(stage.batch_size_valid, 5 * max_batch_size)
    for flag, name in stage.needs.items():
        options[flag[2:]] = minutes if flag == "--minutes" else _argument(checkpoint_of(run, name))
    if stage.role != Role.PRIOR:
        options["best_checkpoint_metric"] = metric_of(stage)
        options["maximize_best_checkpoint_metric"] = True
        if stage.updates:
            options |= _pacing(stage, minutes)

    plugin = {"user_dir": f"osct_plugin:{user_dir}" if user_dir else "osct_plugin", "task": "captioning"}
    flags = flags_for(plugin) | stage.own_flags | flags_for(options) | stage.flags
    # TensorBoard would join the curves of stages that shared a folder.
    boards = flags.get("--tensorboard-logdir")
    board = Path(boards, stage.name) if boards else run / stage.name / "tensorboard"
    flags["--tensorboard-logdir"] = _argument(board)
    return ["fairseq-train", _argument(data), *words_of(flags)]


def _pacing(stage: Stage, minutes: float) -> dict[str, float]:
    """The options for validation, early stopping and a budget."""
    # Once an epoch or every ten nominal seconds, but at least 15 updates apart.
    wanted = max(4, round(stage.epochs), round(6 * stage.minutes))
    limit = 4 if stage.role == Role.BEHAVIOUR else 10
    pacing: dict[str, float] = {"validations": max(1, min(limit, stage.updates // 15, wanted))}
    if stage.lr_scheduler == "linear_to_end":
        # RL's scores are noisier, so it gets more patience.
        pacing["stall"] = 4 if stage.role == Role.RL else 3
    if stage.most_updates:
        pacing |= {"minutes": minutes, "most_updates": stage.most_updates}
    return pacing


def _largest_divisor(number: int, limit: float) -> int:
    return max(count for count in range(1, number + 1) if number % count == 0 and count <= max(1, limit))


def _argument(path: Path) -> str:
    """Spell a path so that no parser takes it for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def run_stage(stage: Stage, command: Sequence[str], folder: Path) -> float:
    """Run the command with its output in train.log, under a progress bar. Returns its seconds."""
    write_text(folder / "command.sh", f"cd {shlex.quote(str(Path.cwd()))} &&\n{shlex.join(command)}\n")
    # This interpreter's own fairseq, since a notebook's PATH often lacks the environment's programs.
    program = Path(sys.executable).with_name(command[0])
    launcher = [str(program)] if program.exists() else [sys.executable, "-c", _FAIRSEQ_TRAIN]
    log = folder / "train.log"
    start = time.monotonic()
    with (
        log.open("ab") as output,
        progress_bar(stage.name, 1, _progress(stage, folder, 0)[0], delay=1) as bar,
        # Leaving the block closes the watcher's pipe, and waits for the process.
        subprocess.Popen(
            ["/bin/sh", "-c", _TIED_TO_PARENT, "sh", *launcher, *command[1:]],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            # With a launcher's WORLD_SIZE, fairseq would wait for that job's ranks, and ignore the plan's.
            env={name: value for name, value in os.environ.items() if name != "WORLD_SIZE"},
        ) as process,
    ):
        earlier_output = output.tell()
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=2)
            share, note = _progress(stage, folder, time.monotonic() - start)
            bar.set_postfix_str(note, refresh=False)
            bar.update((1 if process.returncode == 0 else share) - bar.n)
    if process.returncode:
        lines = log.read_bytes()[earlier_output:].decode(errors="replace").strip().splitlines()
        cause = _cause(process.returncode, lines[-50:])
        raise UserError(f"The stage {stage.name} failed: {cause} Its log is {log}.")
    return time.monotonic() - start


def _progress(stage: Stage, folder: Path, seconds: float) -> tuple[float, str]:
    """Read from the stage's history the share of it that is done, and a note of its best score."""
    past = history.read_history(folder / history.FILE)
    if stage.most_updates or "--minutes" in stage.needs | stage.flags:
        share = seconds / (60 * float(stage.flags.get("--minutes") or stage.minutes))
    else:
        share = past.last("updates") / stage.updates if stage.updates else 0
    best = past.best(metric_of(stage)).get(metric_of(stage))
    return min(share, 0.99), "" if best is None else f"best score {best:.4g}"


def _cause(status: int, last_lines: Sequence[str]) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, most likely for lack of memory. Run the same command again to resume."
    if status < 0:
        return f"it was stopped by {signal.Signals(-status).name}. Run the same command again to resume."
    for line in reversed(last_lines):
        if line.startswith("osct: error: "):
            return line.removeprefix("osct: error: ")
    exceptions = [line for line in last_lines if re.match(r"[\w.]+(Error|Exception)\b", line)]
    candidates = exceptions or last_lines or [f"exit status {status}"]
    return f"{candidates[-1][:300].rstrip('.')}."
