"""The features of another DATA folder, so that new captions or options need no second extraction."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import h5py

from osct_plugin.data.features import FeatureFile
from osct_plugin.data.folder import FEATURES, DataFolder, is_data_folder
from osct_plugin.errors import require, some_of
from osct_plugin.sources.example import Example
from osct_plugin.sources.features.entry import Entry
from osct_plugin.sources.regions import Regions


def index_prepared(path: Path) -> Iterator[Entry]:
    """The file stays open for as long as its entries are in use."""
    with DataFolder(path).reading(FEATURES) as place:
        features, file = FeatureFile(place), h5py.File(place, "r", locking=False)
    has_boxes = "boxes" in file

    def load(key: str, row: int) -> Regions:
        if not has_boxes:
            return Regions(features[key])
        first, end = features.offsets[row : row + 2]
        return Regions(features[key], file["boxes"][first:end], tuple(file["sizes"][row]))

    for key, row in features.rows.items():
        shape = int(features.offsets[row + 1] - features.offsets[row]), features.width
        yield Entry(key, place, f"{place}, {key}", shape, partial(load, key, row), has_boxes)


def prepared_among(paths: Sequence[Path]) -> Path | None:
    """The DATA folder, if that is what was named."""
    origin = next(filter(is_data_folder, paths), None)
    require(not origin or len(paths) == 1, f"{origin} is a DATA folder, so give it to --features alone.")
    return origin


def check_same_photos(examples: Sequence[Example], keys: Sequence[str], origin: DataFolder) -> None:
    """`keys` are the examples' ids in `origin`."""
    stored = {one.id: one.digests for one in origin.all_examples()}
    pairs = [(one, stored.get(key)) for one, key in zip(examples, keys, strict=True)]
    changed = [
        one.id for one, digests in pairs if one.digests and digests and not {*one.digests} <= {*digests}
    ]
    require(
        not changed,
        f"The features in {origin.path} are of other photos for {some_of(changed)}. Leave out --features.",
    )
