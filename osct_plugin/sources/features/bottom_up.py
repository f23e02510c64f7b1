"""The TSV files of bottom-up attention, with six columns, and of LXMERT, with ten."""

from base64 import b64decode
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from osct_plugin import limits
from osct_plugin.sources.features.entry import Entry, unreadable
from osct_plugin.sources.regions import Regions

LONGEST_ROW = 6 * limits.VALUES_IN_AN_IMAGE
"""In bytes. base64 takes 5⅓ for a float32."""


def index_tsv(path: Path) -> Iterator[Entry]:
    progress = tqdm(
        desc=f"Indexing {path.name}", total=path.stat().st_size, unit="B", unit_scale=True, delay=2
    )
    with progress, path.open("rb", buffering=2**20) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_ROW), b""), start=1):
            place, start = f"{path}, line {number}", file.tell() - len(line)
            progress.update(len(line))
            if line.isspace():
                continue
            try:
                key, _, count, _, features = _fields(line)
            except ValueError as error:
                raise unreadable(place, error) from error
            size = len(features) // 4 * 3 - features[-2:].count(b"=")
            if count < 1 or len(features) % 4 or size % (4 * count):
                raise unreadable(
                    f"{place} (image {key})",
                    f"expected base64 of {count} equal rows of float32, but found {size:,} bytes. "
                    "It may be cut",
                )
            load = partial(_load, path, start, len(line))
            yield Entry(
                key, path, f"{place} (image {key})", (count, size // (4 * count)), load, has_boxes=True
            )


def _fields(line: bytes) -> tuple[str, tuple[float, float], int, bytes, bytes]:
    """The id, the picture's width and height, the number of regions, and their boxes and features."""
    if len(line) == LONGEST_ROW:
        raise ValueError(f"it is past the limit of {LONGEST_ROW:,} bytes in a row")
    fields = line.rstrip().split(b"\t", 10)
    if len(fields) not in (6, 10):
        raise ValueError(f"expected 6 or 10 columns of features, but found {len(fields)} in {line[:40]!r}")
    sides = float(fields[1]), float(fields[2])
    # Python 3 scripts often write the bytes with their b'...' around them.
    boxes, features = (field[2:].rstrip(b"'") if field[:2] == b"b'" else field for field in fields[-2:])
    key = fields[0].decode("utf-8-sig").strip()
    return key, sides if len(fields) == 6 else sides[::-1], int(fields[-3]), boxes, features


def _load(path: Path, start: int, length: int) -> Regions:
    with path.open("rb") as file:
        file.seek(start)
        _, size, _, *encoded = _fields(file.read(length))
    boxes, features = (np.frombuffer(b64decode(field, validate=True), "<f4") for field in encoded)
    return Regions(features, boxes.reshape(-1, 4), size)
