"""One image's features in a foreign file."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from osct_plugin.errors import UserError, require
from osct_plugin.sources.regions import Regions, as_stored, check_shape, joined_regions

READ_ERRORS = (OSError, ValueError, EOFError, BadZipFile, zlib.error)


@dataclass(frozen=True, slots=True)
class Entry:
    key: str
    file: Path
    place: str
    shape: Sequence[int]
    """(regions, width), (rows, columns, width) or (width,)."""
    load: Callable[[], Regions]
    has_boxes: bool = False
    unpadded: bool = False
    """Whether the format writes a numeric id without its leading zeros."""

    @property
    def count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    def check(self) -> None:
        require(
            len(self.shape) in (1, 2, 3),
            f"{self.place}: expected (regions, width), (rows, columns, width) or (width,), "
            f"but found {tuple(self.shape)}. Save one image's features in each.",
        )
        if len(self.shape) == 3 and self.shape[0] >= 64 > self.shape[1] == self.shape[2]:
            raise UserError(
                f"{self.place}: expected (rows, columns, width), "
                f"but {tuple(self.shape)} has the width first. "
                "Save it with transpose(1, 2, 0)."
            )
        check_shape(self.count, self.width, self.place)

    def read(self) -> Regions:
        """The features as a DATA folder holds them."""
        self.check()
        try:
            regions = self.load()
        except READ_ERRORS as error:
            raise unreadable(self.place, error) from error
        features, boxes = regions.features, regions.boxes
        require(features.dtype.kind in "fiu", f"{self.place}: expected numbers, but found {features.dtype}.")
        if boxes is not None and (boxes.shape != (self.count, 4) or not np.isfinite(boxes).all()):
            raise UserError(
                f"{self.place}: expected finite boxes of shape {(self.count, 4)}, but found {boxes.shape}. "
                "Extract them again."
            )
        return regions._replace(features=as_stored(features.reshape(self.count, self.width), self.place))


def joined_entry(parts: Sequence[Entry]) -> Entry:
    """One example's several images."""
    first = parts[0]
    if any(part.width != first.width for part in parts):
        raise UserError(
            f"{first.place} and the other images of its example differ in width. Extract them again."
        )
    return replace(
        first,
        shape=(sum(part.count for part in parts), first.width),
        load=lambda: joined_regions([part.read() for part in parts]),
        has_boxes=all(part.has_boxes for part in parts),
    )


def unreadable(place: str, error: object) -> UserError:
    return UserError(f"Cannot read {place}: {str(error).rstrip('.')}. Download or extract it again.")
