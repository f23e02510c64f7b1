"""The RUN folder of `osct train`: whose it is, the plan that it began with, and which stages are done."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from osct_plugin import files
from osct_plugin.data import staging
from osct_plugin.errors import UserError, require, some_of
from osct_plugin.files import write_text
from osct_plugin.pipeline.plan import Plan

FORMAT = 1
RECORD, FINISHED, LOCK = "run.json", "finished", ".lock"
MODEL, RESULTS, REPORT = "model.pt", "results.json", "report.html"
FIRST_RELEASE_INPUTS = "inputs.txt"
"""Marks a RUN of the quickstart of osct 0.1, which has no `RECORD`."""


@dataclass(frozen=True)
class Record:
    """What a RUN began with."""

    data_digest: str
    settings: dict[str, Any]
    """The user's options, by flag."""
    preparation: dict[str, Any]
    """The options of `osct prepare` that the plan chose."""
    plan: Plan
    format: int = FORMAT


class RunFolder:
    def __init__(self, path: Path) -> None:
        # fairseq passes paths through hydra, which cannot quote these.
        require(
            not re.search(r"[\\$\n]", str(path)),
            f"fairseq cannot use a path with \\ or $ in it, as {path} has. Give another --out.",
        )
        require(path.is_dir() or not path.exists(), f"{path} is a file. Give --out a new or empty folder.")
        self.path, self.data = path, path / "data"

    def record(self) -> Record | None:
        file = self.path / RECORD
        if not file.exists():
            return None
        try:
            stored = json.loads(file.read_bytes())
            require(stored["format"] <= FORMAT, f"{self.path} was begun by a newer osct. Upgrade osct.")
            return Record(**stored | {"plan": Plan.from_dict(stored["plan"])})
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{file} is not the plan of an osct run. Give another --out.") from error

    def check_same_run(self, record: Record, data_digest: str, settings: dict[str, Any]) -> None:
        """Resuming with other inputs would report the earlier run's models as this one's."""
        require(
            record.data_digest == data_digest,
            f"{self.path} was begun on other data, or the data has changed since. Give another --out.",
        )
        changed = [
            name for name in record.settings | settings if record.settings.get(name) != settings.get(name)
        ]
        as_begun = [
            f"{name} {record.settings[name]}" if name in record.settings else f"no {name}" for name in changed
        ]
        require(
            not changed,
            f"{self.path} was begun with {' and '.join(as_begun)}. "
            "Give the same options to resume it, or another --out.",
        )

    def check_free(self, source: Path, recipe: str) -> None:
        """A RUN without a record may hold only its own source, a DATA folder, or the first release's work."""
        if (self.path / FIRST_RELEASE_INPUTS).exists():
            begun = (self.path / FIRST_RELEASE_INPUTS).read_text(errors="replace").strip()
            own = {
                (self.path / "scenes").resolve(): "demo",
                self.data.resolve(): begun.rpartition(" with ")[0],
            }
            wanted = f"{own.get(source.resolve(), source.resolve())} with the {recipe} recipe"
            require(begun == wanted, f"{self.path} holds a run of {begun}. Give another --out.")
            return
        entries = sorted(self.path.glob("[!.]*"))
        foreign = [
            entry.name
            for entry in entries
            if not source.resolve().is_relative_to(entry.resolve())
            and not (entry == self.data and staging.is_free_or_data(entry))
            and entry.name != f"{RECORD}.partial"
        ]
        require(
            not foreign,
            f"{self.path} holds files that osct train did not make: {some_of(foreign)}. "
            "Give --out a new or empty folder.",
        )

    def first_release_model(self) -> str | None:
        """The architecture of a warm start that the first release finished here."""
        if not (self.path / FIRST_RELEASE_INPUTS).exists() or not self.is_finished("xe"):
            return None
        arch = re.search(r"--arch (\w+)", (self.path / "xe" / FINISHED).read_text(errors="replace"))
        return arch[1] if arch else None

    def begin(self, record: Record) -> None:
        for stage in record.plan.stages:
            folder = self.path / stage.name
            if folder.exists() and not self.is_finished(stage.name):
                # The first release left it half done, under a schedule that is not the plan's.
                (self.path / "unfinished").mkdir(exist_ok=True)
                folder.rename(self.path / "unfinished" / stage.name)
        write_text(self.path / RECORD, json.dumps(asdict(record), indent=2) + "\n")

    def abandon(self) -> None:
        """Forget a run that a mistake stopped before any work, so that the mended command may begin it."""
        if not self.data.exists():
            (self.path / RECORD).unlink()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with files.locked(
                self.path / LOCK, f"Another `osct train` is using {self.path}. Wait, or give another --out."
            ):
                yield
        finally:
            with suppress(OSError):
                self.path.rmdir()

    def is_finished(self, stage: str) -> bool:
        return (self.path / stage / FINISHED).exists()

    def seconds_of(self, stage: str) -> float:
        """How long a finished stage took. The first release did not note it."""
        noted = re.fullmatch(
            r"([\d.]+) seconds\n", (self.path / stage / FINISHED).read_text(errors="replace")
        )
        return float(noted[1]) if noted else 0.0

    def finish(self, stage: str, seconds: float) -> None:
        for spare in (self.path / stage).glob("checkpoint_*_*.pt"):
            spare.unlink()
        write_text(self.path / stage / FINISHED, f"{seconds:.1f} seconds\n")
