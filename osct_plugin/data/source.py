"""From captions, with photos or their features, to a DATA folder."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from osct_plugin.data import selection, staging
from osct_plugin.data.digests import digests_of, with_digests
from osct_plugin.data.folder import DataFolder
from osct_plugin.data.options import FOR_PHOTOS, DataOptions
from osct_plugin.errors import UserError
from osct_plugin.files import digest_of, digest_of_json
from osct_plugin.notices import Notices
from osct_plugin.options import flag_of, paths_of
from osct_plugin.sources.captions.discovery import read_captions
from osct_plugin.sources.example import Example
from osct_plugin.text.segmenters import Segmenter, choose_segmenter
from osct_plugin.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from osct_plugin.data.writing import TextSummary
    from osct_plugin.sources.regions import FeatureSource
    from osct_plugin.vision.extractors import ExtractorOptions

PHOTOS = ".photos"
"""In DATA: the photos that came inside Parquet files."""


@dataclass(frozen=True)
class Prepared:
    text: "TextSummary"
    features: "FeatureSource"
    skipped: list[str]


class Source:
    """A caption file or dataset, read and split, with its photos or features found."""

    def __init__(self, path: Path, options: DataOptions, trained_on: frozenset[str] = frozenset()) -> None:
        """`trained_on` marks the examples that a model has learned from, which are never held out."""
        for name in FOR_PHOTOS if options.features else ("feature_lists",):
            state = "with" if options.features else "without"
            if getattr(options, name):
                raise UserError(f"{flag_of(name)} has no use {state} --features. Leave it out.")
        self._options = options
        self._root = Path(options.images or (path if path.is_dir() else path.parent))
        notices = Notices()
        examples = read_captions(path, options.columns, notices)
        self.given_splits = {example.id: example.split for example in examples}
        self._selection = selection.Selection(examples, not options.no_restval, notices)
        self._selection.keep_those_with_words()
        self._selection.keep_given_splits()
        self.imported = self._find_features(paths_of(options.features)) if options.features else None
        if not self.imported:
            self._selection.find_photos(self._root, options.skip_missing)
            self._selection.count_unnamed_photos(
                self._root, [name for one in examples for name in one.image_names]
            )
        if trained_on:
            self._selection.images = with_digests(self._selection.images)
            self._selection.hold_nothing_out_of(trained_on)
        if self._selection.missing_splits:
            with TemporaryDirectory() as scratch:
                self._selection.look_at_photos(Path(scratch))
            self._selection.draw_splits(options.seed, options.group_column, trained_on)

    @property
    def images(self) -> list[Example]:
        if self._options.join_captions:
            return [selection.joined(image, self._options.seed) for image in self._selection.images]
        return self._selection.images

    @cached_property
    def segmenter(self) -> Segmenter:
        return choose_segmenter(self._options.language, self.training_texts)

    @property
    def training_texts(self) -> list[str]:
        return [text for example in self.images if example.split == "train" for text in example.references]

    def digests(self) -> dict[str, str]:
        """Of all that a DATA folder would be made from."""
        self._selection.images = with_digests(self._selection.images)
        found = digests_of(self._selection.images) | {"splits": digest_of_json([*self.given_splits.values()])}
        files = self.imported.files if self.imported else ()
        return found | {"features": digest_of_json([digest_of(file) for file in files])}

    def keep_readable_photos(self, out: Path) -> None:
        if not self.imported:
            self._selection.keep_readable_photos(out / PHOTOS, self._options.skip_missing)

    def write(self, out: Path, vocabulary: Vocabulary, extractor: "ExtractorOptions") -> Prepared:
        """Do the long work."""
        from osct_plugin.data.writing import summarise, write_folder
        from osct_plugin.vision.extractors import build_extractor

        staging.check_destination(out)
        self.keep_readable_photos(out)
        self._selection.images = with_digests(self._selection.images)
        self._selection.check_splits(self._options.group_column)
        images = self.images
        text = summarise(images, vocabulary, self._options.max_length)
        features = self.imported or build_extractor(extractor).source(
            [[*map(Path, one.images)] for one in images]
        )
        write_folder(out, images, text, features, self._selection.notices)
        return Prepared(text, features, self._selection.notices.skipped)

    def _find_features(self, paths: list[Path]) -> "FeatureSource":
        from osct_plugin.data.reuse import check_same_photos, index_prepared, prepared_among
        from osct_plugin.sources.features.index import imported_features, index_features, match_entries

        options = self._options
        origin = prepared_among(paths)
        indexed = (
            [*index_prepared(origin)] if origin else index_features(paths, paths_of(options.feature_lists))
        )
        found = match_entries(self._selection.images, indexed)
        entries = self._selection.keep_found(
            found, f"features in {paths[0]}", "--features", options.skip_missing
        )
        if origin and options.extractor:
            raise UserError(f"{origin} names its own extractor. Leave out --extractor.")
        reused = DataFolder(origin).manifest.extractor if origin else None
        has_photos = options.images or (reused and not reused.get("imported"))
        self._selection.note_photos(self._root if has_photos else None)
        if origin:
            self._selection.images = with_digests(self._selection.images)
            check_same_photos(self._selection.images, [entry.key for entry in entries], DataFolder(origin))
        features = imported_features(entries, options.extractor)
        return replace(features, identity=reused or features.identity)
