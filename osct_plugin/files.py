"""Writing a file so that, whenever the work stops, its old content or its new content is whole."""

import csv
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from osct_plugin.errors import UserError


@contextmanager
def replacing(path: Path, remedy: str = "Check the free space and the permissions.") -> Iterator[Path]:
    """A path to write, which becomes `path` once it is whole."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    unfinished = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield unfinished
        sync(unfinished)
        unfinished.replace(path)
    except (OSError, RuntimeError) as error:
        # torch's writer raises its own error over the operating system's.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise UserError(f"Cannot write {path}: {cause.strerror}. {remedy}") from error
    finally:
        with suppress(OSError):
            unfinished.unlink()


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(text, "utf-8", errors="replace")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A spreadsheet opens it with its text as text. The byte-order mark makes Excel read UTF-8."""
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in [header, *rows])


def _inert(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
