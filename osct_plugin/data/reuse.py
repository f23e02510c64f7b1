"""The features of another DATA folder, so that only photos that are new need extracting."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import h5py

from osct_plugin.data.digests import with_digests
from osct_plugin.data.features import FeatureFile
from osct_plugin.data.folder import FEATURES, DataFolder, is_data_folder
from osct_plugin.errors import require
from osct_plugin.sources.example import Example
from osct_plugin.sources.features.entry import Entry
from osct_plugin.sources.features.index import match_entries
from osct_plugin.sources.regions import FeatureSource, Regions

if TYPE_CHECKING:
    from osct_plugin.vision.extractors import Extractor


def prepared_among(paths: Sequence[Path]) -> DataFolder | None:
    """The DATA folder, if that is what was named."""
    origin = next(filter(is_data_folder, paths), None)
    require(not origin or len(paths) == 1, f"{origin} is a DATA folder, so give it to --features alone.")
    return DataFolder(origin) if origin else None


class StoredFeatures:
    def __init__(self, folder: DataFolder) -> None:
        self.identity, self._entries = folder.manifest.extractor, {one.key: one for one in _index(folder)}
        written = next(iter(self._entries.values())).file.stat().st_mtime
        # Before format 3 there are no digests, so a photo that is older than its features is read.
        known = [one for one in folder.all_examples() if one.digests or _is_older(one, written)]
        self._digests = {one.id: one.digests for one in with_digests(known)}
        self._by_content = {tuple(digests): self._entries[key] for key, digests in self._digests.items()}

    def of_same_photos(self, examples: Sequence[Example]) -> list[Entry | None]:
        return [self._by_content.get(tuple(one.digests)) for one in examples]

    def by_name(self, examples: Sequence[Example]) -> list[Entry | None]:
        return match_entries(examples, [*self._entries.values()])

    def is_of_other_photos(self, entry: Entry, example: Example) -> bool:
        return entry.key in self._digests and not {*example.digests} <= {*self._digests[entry.key]}


def with_new_photos(
    examples: Sequence[Example], entries: Sequence[Entry | None], extractor: "Extractor"
) -> FeatureSource:
    """Each example's entry, or else what the extractor makes of its photos."""
    pairs = [*zip(examples, entries, strict=True)]
    new = extractor.source([[*map(Path, one.images)] for one, entry in pairs if not entry])
    new_counts = iter(new.counts)

    def read_from(start: int) -> Iterator[Regions]:
        extracted = new.read_from(entries[:start].count(None))
        return (entry.read() if entry else next(extracted) for entry in entries[start:])

    counts = [entry.count if entry else next(new_counts) for entry in entries]
    files = [*dict.fromkeys(entry.file for entry in entries if entry), *new.files]
    return replace(new, counts=counts, read_from=read_from, files=files)


def _is_older(example: Example, time: float) -> bool:
    with suppress(OSError):
        return bool(example.images) and all(Path(path).stat().st_mtime <= time for path in example.images)
    return False


def _index(folder: DataFolder) -> Iterator[Entry]:
    """The file stays open for as long as its entries are in use."""
    with folder.reading(FEATURES) as place:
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
