"""Replacing a folder, such as DATA, so that, whenever the work stops, one whole version of it remains."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from osct_plugin.errors import UserError, require
from osct_plugin.files import locked, sync

MANIFEST, PROGRESS = "manifest.json", ".progress"
_PARTIAL, _WHOLE, _LOCK = ".partial", ".whole", ".lock"


def current(folder: Path, name: str) -> Path:
    """Where one of the folder's files is. After a kill, the new version may not all be in place yet."""
    return folder / _WHOLE / name if (folder / _WHOLE / name).exists() else folder / name


def is_free_or_data(path: Path) -> bool:
    """Whether a DATA folder may be written here without replacing anything else."""
    if not path.is_dir():
        return not path.exists()
    names = {entry.name for entry in path.iterdir() if entry.name[0] != "." or entry.name == _WHOLE}
    return not names or _WHOLE in names or {MANIFEST, "features.h5"} <= names


def check_destination(out: Path) -> None:
    require(is_free_or_data(out), f"{out} exists and is not a DATA folder. Give --out a new or empty folder.")


@contextmanager
def staged(out: Path, last: str = MANIFEST) -> Iterator[Path]:
    """A scratch folder whose files replace those of `out`. It outlasts a failure if it has `PROGRESS`.

    Args:
        last: the file whose presence says that the folder is whole.
    """
    partial = out / _PARTIAL
    try:
        out.mkdir(parents=True, exist_ok=True)
        with locked(out / _LOCK, f"Another command is writing {out}. Wait, or give another --out."):
            try:
                _move_into_place(out, last)
                partial.mkdir(exist_ok=True)
                yield partial
                for file in partial.iterdir():
                    sync(file)
                partial.rename(out / _WHOLE)
                _move_into_place(out, last)
            finally:
                if not (partial / PROGRESS).exists():
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write {out}: {error.strerror or error}. Check the free space and the permissions, "
            "and run the command again."
        ) from error
    finally:
        with suppress(OSError):
            out.rmdir()


def _move_into_place(out: Path, last: str) -> None:
    whole = out / _WHOLE
    if (whole / last).exists():
        # Until that file is in, nothing may take the mix of files for a finished folder.
        (out / last).unlink(missing_ok=True)
        for file in sorted(whole.glob("[!.]*"), key=lambda file: file.name == last):
            file.replace(out / file.name)
    shutil.rmtree(whole, ignore_errors=True)
