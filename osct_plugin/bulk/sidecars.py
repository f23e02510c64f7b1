"""--sidecars: photo.txt beside each photo that has none."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from osct_plugin.bulk.inputs import Item
from osct_plugin.errors import require, some_of
from osct_plugin.files import write_text


def check_sidecars(items: Sequence[Item]) -> None:
    require(
        all(len(item.images) == 1 and isinstance(item.images[0], str) for item in items),
        "--sidecars needs one photo for each text. Use --out.",
    )
    photos = {os.path.abspath(item.images[0]) for item in items if not has_sidecar(item)}  # noqa: PTH100
    owners = Counter(str(Path(photo).with_suffix(".txt")) for photo in photos)
    shared = sorted(sidecar for sidecar, count in owners.items() if count > 1)
    require(not shared, f"Two photos would share {some_of(shared)}. Rename one, or use --out.")


def has_sidecar(item: Item) -> bool:
    """Under any name that `osct train` would read."""
    photo = Path(item.images[0])
    names = [start + end for start in (photo.stem, photo.name) for end in (".txt", ".TXT", ".caption")]
    return any(os.path.lexists(photo.parent / name) for name in names)


def write_sidecar(item: Item, text: str) -> None:
    if text and not has_sidecar(item):
        write_text(Path(item.images[0]).with_suffix(".txt"), text + "\n")
