"""From captions, with photos or their features, to a DATA folder."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from osct_plugin.data import selection, staging
from osct_plugin.data.folder import DataFolder
from osct_plugin.errors import UserError, require
from osct_plugin.files import DATA_FILES, check_outputs, note_input
from osct_plugin.notices import Notices
from osct_plugin.options import flag_of
from osct_plugin.pipeline.earlier_model import EarlierModel
from osct_plugin.sources.captions.discovery import read_captions
from osct_plugin.sources.captions.parquet import unpack_photos
from osct_plugin.sources.captions.record import Columns
from osct_plugin.sources.example import Example
from osct_plugin.text.segmenters import Segmenter, choose_segmenter
from osct_plugin.text.subwords import SubwordVocabulary, learn_subwords, pieces_of
from osct_plugin.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from osct_plugin.data.writing import TextSummary
    from osct_plugin.sources.regions import FeatureSource

MIN_COUNT = 5
PHOTOS = ".photos"
"""In DATA: the photos that came inside Parquet files."""
VOCABULARIES = ("words", "subwords")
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
    group_column: str | None = None
    encoding: str | None = None
    no_restval: bool = False
    language: str | None = None
    vocabulary: str | None = None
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
    # Taking features from the folder's earlier version loses nothing. Taking captions from it would.
    note_input(source)
    check_outputs(*(out / name for name in DATA_FILES), is_own=lambda file: True)
    read = Source(source, options)
    if captioner := read.captioner(options):
        return read.write(out, read.pretrained_vocabulary(captioner), options)
    kind = options.vocabulary or "words"
    if kind in VOCABULARIES:
        return read.write(out, read.learn_vocabulary(kind, options.min_count or MIN_COUNT), options)
    earlier = open_vocabulary_model(kind)
    return read.write(out, read.reuse_vocabulary(earlier), with_extractor_of(earlier, options))


def open_vocabulary_model(name: str) -> EarlierModel:
    require(
        Path(name).is_file(), f"--vocabulary is words, subwords or a checkpoint, and there is no file {name}."
    )
    return EarlierModel.open(Path(name))


def with_extractor_of(earlier: EarlierModel, options: PrepareOptions) -> PrepareOptions:
    """Extract as the model's own features were, where the user has not said otherwise."""
    if options.features or options.extractor not in (None, earlier.extractor["name"]):
        return options
    open_options = {
        name: value for name, value in earlier.extractor_options().items() if not getattr(options, name)
    }
    return replace(options, **open_options)


class Source:
    """A caption file or dataset, read and split, with its photos or features found but not yet opened."""

    def __init__(self, path: Path, options: PrepareOptions) -> None:
        for name in _FOR_PHOTOS if options.features else ("feature_lists",):
            state = "with" if options.features else "without"
            if getattr(options, name):
                raise UserError(f"{flag_of(name)} has no use {state} --features. Leave it out.")
        self._options = options
        self._root = options.images or (path if path.is_dir() else path.parent)
        columns = Columns(
            options.image_column, options.text_column, options.split_column, encoding=options.encoding
        )
        notices = Notices()
        examples = read_captions(path, columns, notices)
        self._selection = selection.Selection(examples, not options.no_restval, notices)
        self._selection.keep_those_with_words()
        self._selection.settle_splits(options.seed, options.group_column)
        self._imported = self._find_features(options.features) if options.features else None
        if not self._imported:
            self._selection.find_photos(self._root, options.skip_missing)
            self._selection.count_unnamed_photos(
                self._root, [name for one in examples for name in one.image_names]
            )

    @property
    def images(self) -> list[Example]:
        if self._options.join_captions:
            return [selection.joined(image, self._options.seed) for image in self._selection.images]
        return self._selection.images

    @cached_property
    def segmenter(self) -> Segmenter:
        return choose_segmenter(self._options.language, self._training_texts())

    def learn_vocabulary(self, kind: str, min_count: int, extending: Vocabulary | None = None) -> Vocabulary:
        """A vocabulary that is `extending` another keeps the tokens that these texts do not use."""
        from osct_plugin.data.writing import learn_words

        if kind == "subwords":
            keep = pieces_of(extending) if extending and not extending.is_pretrained else []
            return learn_subwords(self._training_texts(), min_count, self.segmenter, keep)
        words = extending.ids if extending and not extending.subwords else []
        return learn_words(self._training_texts(), min_count, self.segmenter, words)

    def captioner(self, options: PrepareOptions) -> str | None:
        """The pretrained captioner that makes these features, unless another vocabulary was asked for."""
        from osct_plugin.vision.captioners import is_captioner

        if options.vocabulary:
            return None
        if self._imported:
            return self._imported.identity["name"] if self._imported.identity.get("captioner") else None
        name = options.extractor
        return name if name and is_captioner(name, options.image_size) else None

    def pretrained_vocabulary(self, name: str) -> Vocabulary:
        from osct_plugin.vision.captioners import answer_tokenizer

        return SubwordVocabulary(answer_tokenizer(name), self.segmenter)

    def reuse_vocabulary(self, earlier: EarlierModel) -> Vocabulary:
        """The model's very tokens. Subwords can spell any language, so the new text chooses the segmenter."""
        old = earlier.vocabulary
        if old.subwords:
            keeps_language = (
                old.segmenter.language and not self._options.language and self.segmenter.is_english
            )
            return SubwordVocabulary(old.subwords, old.segmenter if keeps_language else self.segmenter)
        require(
            not self._options.language or self.segmenter.name == old.segmenter.name,
            f"{earlier.path} has words that were split for another --language. Use `osct train --from`.",
        )
        return old

    def _training_texts(self) -> list[str]:
        return [text for example in self.images if example.split == "train" for text in example.references]

    def write(self, out: Path, vocabulary: Vocabulary, options: PrepareOptions) -> Prepared:
        """Do the long work. `options` may settle the extractor that was left open."""
        from osct_plugin.data.writing import summarise, write_folder

        staging.check_destination(out)
        self._selection.images = unpack_photos(self._selection.images, out / PHOTOS)
        photos = [] if self._imported else self._selection.keep_readable_photos(options.skip_missing)
        images = self.images
        text = summarise(images, vocabulary, options.max_length)
        features = self._imported or _extracted(photos, options)
        write_folder(out, images, text, features, self._selection.notices)
        return Prepared(text, features, self._selection.notices.skipped)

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


def _extracted(photos: list[list[Path]], options: PrepareOptions) -> "FeatureSource":
    from osct_plugin.vision.extractors import DEFAULT_MODEL, ExtractorOptions, build_extractor

    settings = [getattr(options, name) for name in _FOR_PHOTOS]
    return build_extractor(ExtractorOptions(options.extractor or DEFAULT_MODEL, *settings)).source(photos)
