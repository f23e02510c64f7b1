"""The SOURCE of `osct train`: its size for the plan, its digest for resuming, and how it becomes RUN/data."""

import json
import os
from dataclasses import fields, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from osct_plugin.data.folder import DataFolder, is_data_folder
from osct_plugin.data.writing import summarise
from osct_plugin.errors import UserError, require
from osct_plugin.options import flag_of
from osct_plugin.pipeline import plan
from osct_plugin.pipeline.prepare import PrepareOptions, Source
from osct_plugin.progress import say, wrapped
from osct_plugin.sources.example import Example


class TrainingData:
    def __init__(self, path: Path, options: PrepareOptions, destination: Path) -> None:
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

    def digest(self) -> str:
        """Tells these texts, splits and photos from others, wherever their files have been moved."""
        content: list[Any] = [(image.id, image.split, image.references) for image in self._images]
        if self._source:
            content += [Path(image.file).stat().st_size for image in self._images if image.file]
        else:
            content.append(repr(DataFolder(self._path).manifest))
        return sha256(json.dumps(content).encode()).hexdigest()

    def size(self) -> plan.DataSize:
        if self._source:
            text = summarise(self._images, 1, self._options.max_length)
            counts, max_length = text.counts["train"], text.max_length
        else:
            manifest = DataFolder(self._path).manifest
            counts, max_length = manifest.counts["train"], manifest.max_length
        mean_length = min(counts["tokens"] / counts["references"], max_length)
        return plan.DataSize(counts["images"], counts["references"], mean_length, max_length)

    def choose_preparation(self, size: plan.DataSize, machine: plan.Machine) -> dict[str, Any]:
        """Values for the options of `osct prepare` that the user left open."""
        options = self._options
        if not self._source or is_data_folder(self._destination):
            return {}
        chosen: dict[str, Any] = {}
        if not options.min_count:
            chosen["min_count"] = plan.rarest_word(size.references)
        if not (options.extractor or options.features):
            chosen["extractor"], image_size = plan.choose_extractor(len(self._images), machine)
            chosen["image_size"] = options.image_size or image_size
            chosen["extractor_precision"] = options.extractor_precision or "auto"
        return chosen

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
            prepared = self._source.write(self._destination, replace(self._options, **preparation))
            say(f"Prepared {self._destination}: {len(prepared.text.vocabulary):,} words in the vocabulary")
        elif not self._source and self._destination.resolve() != self._path.resolve():
            if self._destination.is_symlink():
                self._destination.unlink()
            link = os.path.relpath(self._path.resolve(), self._destination.parent.resolve())
            self._destination.symlink_to(link, target_is_directory=True)


def given_flags(options: Any) -> dict[str, Any]:
    """The fields of an options dataclass that are not at their defaults, by flag, and fit for JSON."""
    given = {
        flag_of(field.name): getattr(options, field.name)
        for field in fields(options)
        if getattr(options, field.name) != field.default
    }
    return json.loads(json.dumps(given, default=lambda path: str(path.resolve())))


def _images_of(folder: DataFolder) -> list[Example]:
    return [image for split in folder.manifest.counts for image in folder.examples(split)]
