"""Runs one stage as a process: its log goes to a file, and its progress to the terminal."""

import json
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from osct_plugin.errors import UserError
from osct_plugin.files import write_text
from osct_plugin.progress import progress_bar

LOG, COMMAND = "train.log", "command.sh"
_PROGRESS = re.compile(r"\| osct_plugin\.tasks\.pacing \| progress (\{.*\})")
_FAIRSEQ_TRAIN = "from fairseq_cli.train import cli_main; cli_main()"
# The shell leaves a watcher on its standard input, and becomes the command. However the parent ends, that
# pipe closes, and the watcher kills the whole process group: the trainer, its ranks and their workers.
_TIED_TO_PARENT = 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def run_stage(title: str, command: Sequence[str], folder: Path) -> float:
    """Train until the stage ends. Returns the seconds that this took."""
    write_text(folder / COMMAND, f"cd {shlex.quote(str(Path.cwd()))} &&\n{shlex.join(command)}\n")
    start = time.monotonic()
    last_lines: deque[str] = deque(maxlen=50)
    with (
        progress_bar(title, 1, delay=1) as bar,
        (folder / LOG).open("a", encoding="utf-8", buffering=1) as log,
        _started(command) as process,
    ):
        for line in process.stdout:
            log.write(line)
            last_lines.append(line.strip())
            if reported := _PROGRESS.search(line):
                _show(bar, json.loads(reported[1]))
        if status := process.wait():
            cause = _cause(status, last_lines)
            raise UserError(f"The stage {folder.name} failed: {cause} Its log is {folder / LOG}.")
        bar.update(bar.total - bar.n)
    return time.monotonic() - start


@contextmanager
def _started(command: Sequence[str]) -> Iterator[Any]:
    # This interpreter's own fairseq, since a notebook's PATH often lacks the environment's programs.
    program = Path(sys.executable).with_name(command[0])
    launcher = [str(program)] if program.exists() else [sys.executable, "-c", _FAIRSEQ_TRAIN]
    # Leaving the block closes the watcher's pipe, and waits for the process.
    with subprocess.Popen(
        ["/bin/sh", "-c", _TIED_TO_PARENT, "sh", *launcher, *command[1:]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        yield process


def _show(bar: Any, figures: dict[str, Any]) -> None:
    if bar.total == 1:
        # A resumed stage's first updates took none of this bar's time.
        bar.n = bar.initial = bar.last_print_n = figures["updates"]
    bar.total = max(figures["last_update"], figures["updates"])
    if (best := figures["best"]) is not None:
        note = f"best score {best:.{1 if abs(best) >= 10 else 3}f}" + ", stalled" * figures["stalled"]
        bar.set_postfix_str(note, refresh=False)
    bar.update(figures["updates"] - bar.n)


def _cause(status: int, last_lines: Sequence[str]) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, most likely for lack of memory. Run the same command again to resume."
    if status < 0:
        return f"it was stopped by {signal.Signals(-status).name}. Run the same command again to resume."
    for line in reversed(last_lines):
        if line.startswith("osct: error: "):
            return line.removeprefix("osct: error: ")
    exceptions = [line for line in last_lines if re.match(r"[\w.]+(Error|Exception)\b", line)]
    candidates = exceptions or [line for line in last_lines if line] or [f"exit status {status}"]
    return f"{candidates[-1][:300].rstrip('.')}."
