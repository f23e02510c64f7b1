"""The SOURCE of `osct train`: its size for the plan, its digest for resuming, and how it becomes RUN/data."""

import json
import os
from dataclasses import asdict, fields, replace
from hashlib import sha256
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from osct_plugin.data.folder import DataFolder, is_data_folder
from osct_plugin.data.writing import summarise
from osct_plugin.errors import UserError, require
from osct_plugin.metrics.readability import repeated_trigrams
from osct_plugin.options import flag_of
from osct_plugin.pipeline import plan
from osct_plugin.pipeline.earlier_model import EarlierModel
from osct_plugin.pipeline.prepare import (
    VOCABULARIES,
    PrepareOptions,
    Source,
    open_vocabulary_model,
    with_extractor_of,
)
from osct_plugin.pipeline.pretrained_plan import captioner_for
from osct_plugin.progress import say, wrapped
from osct_plugin.sources.captions.parquet import is_inside_parquet
from osct_plugin.sources.example import Example
from osct_plugin.text.vocabulary import Vocabulary
from osct_plugin.vision import captioners


class TrainingData:
    def __init__(
        self, path: Path, options: PrepareOptions, destination: Path, earlier: EarlierModel | None
    ) -> None:
        """`earlier` is the model that will be tuned on it."""
        self._earlier = earlier
        self._learned: Vocabulary | None = None
        self._path, self._options, self._destination = path, options, destination
        self._source = None if is_data_folder(path) else Source(path, options)
        if self._source:
            self._images = self._source.images
        else:
            given = [name for name in given_flags(options) if name != "--seed"]
            require(
                not given,
                f"{path} is a DATA folder already, so leave out {', '.join(given)}. "
                f"Or name the captions as SOURCE, and reuse the features with --features {path}.",
            )
            self._images = _images_of(DataFolder(path))
        for split in ("valid", "test"):
            if not any(image.split == split for image in self._images):
                raise UserError(f"{path} has no image left for the {split} split. Add images to it.")

    @property
    def folder(self) -> Path:
        """The DATA folder that the stages read."""
        return self._destination if self._source else self._path

    @property
    def photos(self) -> int:
        return sum(len(image.image_names) for image in self._images)

    def digest(self) -> str:
        """Tells these texts, splits and photos from others, wherever their files have been moved."""
        content: list[Any] = [(image.id, image.split, image.references) for image in self._images]
        if self._source:
            content += [
                path[-32:] if is_inside_parquet(path) else Path(path).stat().st_size
                for image in self._images
                for path in image.images
            ]
        else:
            content.append(repr(DataFolder(self._path).manifest))
        return sha256(json.dumps(content).encode()).hexdigest()

    def settle_captioner(self, model: str | None, may_choose: bool) -> str | None:
        """The pretrained captioner to tune, if any. `may_choose` lets the data's size decide."""
        options, ready = self._options, self._ready()
        named = model if model and not plan.is_architecture(model) else None
        if self._earlier:
            named = (
                self._earlier.extractor["name"]
                if self._earlier.settings["_name"] == plan.PRETRAINED
                else None
            )
        if named:
            captioners.load_config(named)
        if ready or options.features or not self._source:
            if ready:
                made_by = ready.manifest.extractor["name"] if ready.vocabulary.is_pretrained else None
            else:
                made_by = self._source and self._source.captioner(options)
            require(
                named in (None, made_by),
                f"--model {named} needs its own features. Name the captions and photos as SOURCE.",
            )
            return None if model and not named else made_by
        is_open = may_choose and not (model or self._earlier or options.extractor or options.vocabulary)
        is_open = is_open and not (options.image_size or options.grid or options.pooling or options.regions)
        if is_open:
            named = captioner_for(sum(image.split == "train" for image in self._images))
        if named:
            captioners.load_config(named)
            require(
                options.extractor in (None, named) and not (options.vocabulary or options.image_size),
                f"{named} brings its own extractor and vocabulary. "
                "Leave out --extractor, --image-size and --vocabulary.",
            )
            self._options = replace(
                options, extractor=named, extractor_precision=options.extractor_precision or "auto"
            )
        return None if model and not named else self._source.captioner(self._options) or named

    def _ready(self) -> DataFolder | None:
        path = next((path for path in (self._path, self._destination) if is_data_folder(path)), None)
        return DataFolder(path) if path else None

    def size(self) -> plan.DataSize:
        if self._source:
            vocabulary = self._vocabulary(self._source)
            text = summarise(self._images, vocabulary, self._options.max_length)
            counts, max_length = text.counts["train"], text.max_length
        else:
            folder = DataFolder(self._path)
            vocabulary, manifest = folder.vocabulary, folder.manifest
            counts, max_length = manifest.counts["train"], manifest.max_length
        mean_length = min(counts["tokens"] / counts["references"], max_length)
        return plan.DataSize(
            counts["images"], counts["references"], mean_length, max_length, self._share_repeating(vocabulary)
        )

    def _share_repeating(self, vocabulary: Vocabulary) -> float:
        """Of some thousands of training references, drawn by lot."""
        texts = [text for image in self._images if image.split == "train" for text in image.references]
        drawn = Random(1).sample(texts, min(len(texts), 5000))
        return fmean(repeated_trigrams([vocabulary.encode(text)])[0] > 0 for text in drawn)

    def choose_preparation(self, machine: plan.Machine) -> dict[str, Any]:
        """Values for the options of `osct prepare` that the user left open."""
        options = self._options
        if not self._source or is_data_folder(self._destination):
            return {}
        chosen: dict[str, Any] = {}
        if options.extractor and self._source.captioner(options):
            return {
                "extractor": options.extractor,
                "extractor_precision": options.extractor_precision or "auto",
            }
        if self._earlier or options.vocabulary not in (None, *VOCABULARIES):
            earlier = self._earlier or open_vocabulary_model(str(options.vocabulary))
            settled = asdict(with_extractor_of(earlier, options))
            return {name: value for name, value in settled.items() if value != getattr(options, name)}
        if not (options.extractor or options.features):
            usual = plan.choose_features(len(self._images), machine) | {"extractor_precision": "auto"}
            chosen = {name: getattr(options, name) or value for name, value in usual.items()}
        return chosen

    def describe_vocabulary(self) -> str:
        ready = self._ready()
        vocabulary = (
            self._vocabulary(self._source)
            if self._source and not ready
            else DataFolder(self.folder).vocabulary
        )
        return f"Vocabulary: {len(vocabulary.ids):,} {'subwords' if vocabulary.subwords else 'words'}."

    def _vocabulary(self, source: Source) -> Vocabulary:
        if self._learned is None:
            kind = self._options.vocabulary or "subwords"
            if captioner := source.captioner(self._options):
                self._learned = source.pretrained_vocabulary(captioner)
            elif kind in VOCABULARIES:
                references = sum(len(image.references) for image in self._images if image.split == "train")
                min_count = self._options.min_count or plan.rarest_token(references, kind)
                self._learned = source.learn_vocabulary(
                    kind, min_count, self._earlier.vocabulary if self._earlier else None
                )
            else:
                self._learned = source.reuse_vocabulary(open_vocabulary_model(kind))
        return self._learned

    def check_destination(self) -> None:
        """A new RUN may have a DATA folder already, if that is this data."""
        if not is_data_folder(self._destination) or self._destination.samefile(self._path):
            return
        found = {image.id: image.references for image in _images_of(DataFolder(self._destination))}
        given = {image.id: image.references for image in self._images}
        # Joining may have changed the references, but each still holds its source's text.
        same = all(key in given and given[key][0] in " ".join(texts) for key, texts in found.items())
        require(
            same and self._source is not None,
            f"{self._destination} was not prepared from {self._path}. "
            "Name it as SOURCE to train on it, or give another --out.",
        )
        say(wrapped(f"Using {self._destination} as it was prepared, whatever options are given for that."))

    def put_in_place(self, preparation: dict[str, Any]) -> None:
        if self._source and not is_data_folder(self._destination):
            self._options = replace(self._options, **preparation)
            self._source.write(self._destination, self._vocabulary(self._source), self._options)
        elif not self._source and self._destination.resolve() != self._path.resolve():
            if self._destination.is_symlink():
                self._destination.unlink()
            link = os.path.relpath(self._path.resolve(), self._destination.parent.resolve())
            self._destination.symlink_to(link, target_is_directory=True)


def given_flags(options: Any) -> dict[str, Any]:
    """The fields of an options dataclass that are not at their defaults, by flag, and fit for JSON."""
    given = {
        flag_of(field.name.rstrip("_")): getattr(options, field.name)
        for field in fields(options)
        if getattr(options, field.name) != field.default
    }
    return json.loads(json.dumps(given, default=lambda path: str(path.resolve())))


def _images_of(folder: DataFolder) -> list[Example]:
    return [image for split in folder.manifest.counts for image in folder.examples(split)]
