"""Finding the photos that are copies of each other, even at another size or quality."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

MOST_BITS, MOST_SHADES = 31, 16
"""By how much copies differ: in a hash of 256 bits, and in any colour of an 8 x 8 grid."""


class Look(NamedTuple):
    bits: np.ndarray
    colours: np.ndarray
    """The hash is of greys, and cannot tell a red diagram from a blue one."""


def look_of(small: Image.Image) -> Look | None:
    """`None` for a picture with too little in it to be known by."""
    from imagehash import phash

    if np.ptp(np.asarray(small.convert("L"))) < MOST_SHADES:
        return None
    colours = np.asarray(small.resize((8, 8), Image.Resampling.BOX), np.int16)
    return Look(phash(small, 16).hash.flatten(), colours)


def copies_among(looks: Sequence[Look]) -> Iterator[tuple[int, int]]:
    """The places of each pair."""
    signs = np.array([look.bits for look in looks], np.float32) * 2 - 1
    for start in range(0, len(looks), 512):
        differing = (signs.shape[1] - signs[start : start + 512] @ signs[start:].T) / 2
        for first, second in start + np.argwhere(np.triu(differing <= MOST_BITS, 1)):
            if np.abs(looks[first].colours - looks[second].colours).max() <= MOST_SHADES:
                yield first, second
