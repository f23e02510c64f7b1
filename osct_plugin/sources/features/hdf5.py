"""The HDF5 files of the Meshed-Memory Transformer and of DenseCap."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from osct_plugin.errors import require, some_of
from osct_plugin.sources.features.entry import Entry, unreadable
from osct_plugin.sources.regions import Regions
from osct_plugin.sources.text_files import numbered_lines, read_text


def index_hdf5(path: Path, paths_list: Path | None) -> Iterator[Entry]:
    """The file stays open for as long as its entries are in use."""
    try:
        file = h5py.File(path, "r", locking=False)
        yield from (
            _densecap(file, path, paths_list)
            if isinstance(file.get("feats"), h5py.Dataset)
            else _meshed(file, path)
        )
    except (OSError, KeyError, RuntimeError) as error:
        with path.open("rb") as raw:
            raise unreadable(
                str(path), f"expected HDF5, and it starts with {raw.read(20)!r} ({error})"
            ) from error


def _meshed(file: h5py.File, path: Path) -> Iterator[Entry]:
    names = [*file]
    keys, known = [name.removesuffix("_features") for name in names if name.endswith("_features")], {*names}
    require(
        bool(keys),
        f"{path}: expected datasets named <id>_features, or feats, but found {some_of(names) or 'none'}. "
        "Check --features.",
    )

    def load(key: str) -> Regions:
        return Regions(
            file[f"{key}_features"][()], file[f"{key}_boxes"][()] if f"{key}_boxes" in known else None
        )

    for key in keys:
        place, shape = f"{path}, {key}_features", getattr(file[f"{key}_features"], "shape", None) or ()
        yield Entry(key, path, place, shape, partial(load, key), f"{key}_boxes" in known, unpadded=True)


def _densecap(file: h5py.File, path: Path, paths_list: Path | None) -> Iterator[Entry]:
    features, boxes = file["feats"], file.get("boxes")
    paths_list = paths_list or path.with_suffix(".txt")
    require(
        paths_list.is_file(),
        f"{path} holds no ids, and there is no {paths_list}. "
        "Name the list of paths that DenseCap read with --feature-lists.",
    )
    names = [line.strip() for _, line in numbered_lines(read_text(paths_list))]
    require(
        len(names) == len(features) == len(features if boxes is None else boxes),
        f"{path} has {len(features):,} images, but {paths_list} has {len(names):,} lines. "
        "Name the list that it was made from with --feature-lists.",
    )

    def load(row: int) -> Regions:
        if boxes is None:
            return Regions(features[row])
        corner, extent = np.split(boxes[row], 2, axis=-1)
        return Regions(features[row], np.concatenate([corner, corner + extent], axis=-1))

    for row, name in enumerate(names):
        place = f"{path}, row {row} ({name})"
        yield Entry(name, path, place, features.shape[1:], partial(load, row), boxes is not None)
