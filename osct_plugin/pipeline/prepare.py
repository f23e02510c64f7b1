"""From captions, with photos or their features, to a DATA folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from osct_plugin.data import selection, staging
from osct_plugin.data.folder import DataFolder
from osct_plugin.errors import UserError
from osct_plugin.options import flag_of
from osct_plugin.sources.captions.discovery import read_captions
from osct_plugin.sources.captions.record import Columns
from osct_plugin.sources.example import Example

if TYPE_CHECKING:
    from osct_plugin.data.writing import TextSummary
    from osct_plugin.sources.regions import FeatureSource

MIN_COUNT = 5
_FOR_PHOTOS = ("image_size", "grid", "pooling", "regions", "extractor_precision")


@dataclass(frozen=True)
class PrepareOptions:
    """The flags of `osct prepare`. `None` is a flag that was not given."""

    images: Path | None = None
    skip_missing: bool = False
    seed: int = 1
    image_column: str | None = None
    text_column: str | None = None
    split_column: str | None = None
    no_restval: bool = False
    min_count: int | None = None
    max_length: int | None = None
    join_captions: bool = False
    extractor: str | None = None
    image_size: int | str | None = None
    grid: int | None = None
    pooling: str | None = None
    regions: int | None = None
    extractor_precision: str | None = None
    features: list[Path] | None = None
    feature_lists: list[Path] | None = None


@dataclass(frozen=True)
class Prepared:
    text: "TextSummary"
    features: "FeatureSource"
    skipped: list[str]


def prepare(source: Path, out: Path, options: PrepareOptions) -> Prepared:
    staging.check_destination(out)
    return Source(source, options).write(out, options)


class Source:
    """A caption file or dataset, read and split, with its photos or features found but not yet opened."""

    def __init__(self, path: Path, options: PrepareOptions) -> None:
        for name in _FOR_PHOTOS if options.features else ("feature_lists",):
            state = "with" if options.features else "without"
            if getattr(options, name):
                raise UserError(f"{flag_of(name)} has no use {state} --features. Leave it out.")
        self._options = options
        self._root = options.images or (path if path.is_dir() else path.parent)
        columns = Columns(options.image_column, options.text_column, options.split_column)
        self._selection = selection.Selection(read_captions(path, columns), not options.no_restval)
        self._selection.keep_those_with_words()
        self._selection.settle_splits(options.seed)
        self._imported = self._find_features(options.features) if options.features else None
        if not self._imported:
            self._selection.find_photos(self._root, options.skip_missing)

    @property
    def images(self) -> list[Example]:
        if self._options.join_captions:
            return [selection.joined(image, self._options.seed) for image in self._selection.images]
        return self._selection.images

    def write(self, out: Path, options: PrepareOptions) -> Prepared:
        """Do the long work. `options` may settle the vocabulary and extractor that were left open."""
        from osct_plugin.data.writing import summarise, write_folder

        photos = [] if self._imported else self._selection.keep_readable_photos(options.skip_missing)
        images = self.images
        text = summarise(images, options.min_count or MIN_COUNT, options.max_length)
        features = self._imported or _extracted(photos, options)
        write_folder(out, images, text, features)
        return Prepared(text, features, self._selection.skipped)

    def _find_features(self, paths: list[Path]) -> "FeatureSource":
        from osct_plugin.data.reuse import index_prepared, prepared_among
        from osct_plugin.sources.features.index import imported_features, index_features, match_entries

        options = self._options
        origin = prepared_among(paths)
        indexed = [*index_prepared(origin)] if origin else index_features(paths, options.feature_lists or ())
        found = match_entries(self._selection.images, indexed)
        entries = self._selection.keep_found(
            found, f"features in {paths[0]}", "--features", options.skip_missing
        )
        if origin and options.extractor:
            raise UserError(f"{origin} names its own extractor. Leave out --extractor.")
        reused = DataFolder(origin).manifest.extractor if origin else None
        self._selection.note_photos(self._root if reused and not reused.get("imported") else options.images)
        features = imported_features(entries, options.extractor)
        return replace(features, identity=reused or features.identity)


def _extracted(photos: list[Path], options: PrepareOptions) -> "FeatureSource":
    from osct_plugin.vision.extractors import DEFAULT_MODEL, ExtractorOptions, build_extractor

    settings = [getattr(options, name) for name in _FOR_PHOTOS]
    return build_extractor(ExtractorOptions(options.extractor or DEFAULT_MODEL, *settings)).source(photos)
