"""`features.h5`: every image's regions in one contiguous float16 array."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import h5py
import numpy as np

from osct_plugin.errors import UserError

_STORED_TYPE = np.dtype("<f2")


def write_features(
    path: Path, ids: Sequence[str], counts: Sequence[int], width: int, regions: Iterable[np.ndarray]
) -> None:
    """Stream each image's (count, width) regions into a new file."""
    offsets = np.cumsum([0, *counts], dtype=np.int64)
    with h5py.File(path, "w") as file:
        file["ids"] = np.array(ids, dtype=h5py.string_dtype())
        file["offsets"] = offsets
        array = file.create_dataset("features", (offsets[-1], width), _STORED_TYPE)
        for row, (key, values) in enumerate(zip(ids, regions, strict=True)):
            if not np.abs(values).max() <= np.finfo(_STORED_TYPE).max:
                raise UserError(f"The features of {key} are NaN or beyond float16. Use another --extractor.")
            array[offsets[row] : offsets[row + 1]] = values.astype(_STORED_TYPE)


class FeatureFile:
    """Reads by byte offset and holds no handle, so forked and spawned loader workers can share it."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            with h5py.File(path, "r", locking=False) as file:
                self.rows = {key: row for row, key in enumerate(file["ids"].asstr()[:])}
                self.offsets = file["offsets"][:]
                array = file["features"]
                self.width, self.start = array.shape[1], array.id.get_offset()
                if self.start is None or array.dtype != _STORED_TYPE:
                    raise OSError("its features are not one contiguous float16 array")
        except (OSError, KeyError) as error:
            raise UserError(f"Cannot read {path}: {error}. Run `osct prepare` again.") from error

    def __getitem__(self, image_id: str) -> np.ndarray:
        """The image's (regions, width) features."""
        row = self.rows[image_id]
        first, end = (int(offset) * self.width for offset in self.offsets[row : row + 2])
        start = self.start + first * _STORED_TYPE.itemsize
        return np.fromfile(self.path, _STORED_TYPE, end - first, offset=start).reshape(-1, self.width)
