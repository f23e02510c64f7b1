"""A `.npy` or `.npz` file for each image."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO
from zipfile import ZipFile

from numpy.lib import format as npy

from osct_plugin.errors import UserError, require
from osct_plugin.sources.features.entry import READ_ERRORS, Entry, unreadable
from osct_plugin.sources.regions import Regions


def index_array(path: Path, key: str) -> Entry:
    """Reads the header alone, so that a huge array is refused before it is loaded."""
    try:
        with _opened(path) as file:
            first_version = npy.read_magic(file) == (1, 0)
            shape, _, kind = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(file)
    except READ_ERRORS as error:
        raise unreadable(str(path), error) from error
    require(
        kind.kind in "fiu",
        f"{path}: expected numbers, but found {kind}. Pickled objects are never opened, "
        "as they could run code. "
        "Save a plain float array.",
    )
    return Entry(
        key, path, str(path), shape[1:] if len(shape) == 4 and shape[0] == 1 else shape, partial(_load, path)
    )


def _load(path: Path) -> Regions:
    with _opened(path) as file:
        return Regions(npy.read_array(file, allow_pickle=False))


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            yield file
        return
    with ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        key = next(
            (key for key in ("feat", "z", "features") if key in keys), keys[0] if len(keys) == 1 else None
        )
        if key is None:
            raise UserError(f"{path}: expected the key 'feat' or 'z', but found {keys}. Save it under one.")
        with archive.open(archive.namelist()[keys.index(str(key))]) as member:
            yield member
