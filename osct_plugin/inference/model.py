"""Captions photos, or imported features, with a checkpoint and nothing else."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from osct_plugin.data.extractors import BATCH_SIZE, Extractor, ExtractorOptions, build_extractor
from osct_plugin.data.features import Regions, as_stored
from osct_plugin.data.images import load_photo, upright_rgb
from osct_plugin.data.importers import Entry, index_features
from osct_plugin.data.importers.sources import is_feature_file
from osct_plugin.data.readable import readable
from osct_plugin.errors import UserError, require
from osct_plugin.inference.decoding import DEFAULT_BEAM, Decoder
from osct_plugin.tasks.dataset import padded_regions
from osct_plugin.tasks.prior_options import PriorConfig

Input = str | os.PathLike[str] | Image.Image | np.ndarray
"""A photo or its path; or one image's (regions, width) features, or the path of their file."""
MOST_BEAMS = 100


@dataclass(frozen=True)
class Caption:
    text: str
    score: float
    """The mean natural log-probability of its tokens."""


class CaptionModel:
    """A trained captioner. It runs on a GPU if there is one.

    Args:
        path: a checkpoint from `fairseq-train` or `osct export`.
        extractor: its own vision model, if that was a folder and has moved.
        **prior: any of the prior's flags, as in `prior="none"`, `prior_order=3` or `repetition="ban"`.
    """

    def __init__(self, path: str | os.PathLike[str], *, extractor: str | None = None, **prior: Any) -> None:
        prior = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in prior.items()
        }
        self._decoder = Decoder(Path(path), PriorConfig(**prior))
        self._path, self._features = path, self._decoder.task_state["extractor"]
        self._extractor_name = extractor or self._features["name"]
        require(
            not self._decoder.model.reads_reference,
            f"{path} is an auto-encoder, which reads a reference, so it cannot caption. "
            "Name the RL checkpoint.",
        )

    def caption(
        self, images: Sequence[Input], *, beam: int = DEFAULT_BEAM, no_repeat_ngram_size: int = 0
    ) -> list[str]:
        """The best text for each image. An image that cannot be read raises `UserError`."""
        found = self.nbest(images, 1, beam=beam, no_repeat_ngram_size=no_repeat_ngram_size)
        return [best.text for (best,) in found]

    def nbest(
        self, images: Sequence[Input], count: int, *, beam: int = DEFAULT_BEAM, no_repeat_ngram_size: int = 0
    ) -> list[list[Caption]]:
        """Up to `count` texts for each image, the best first."""
        if isinstance(images, (str, os.PathLike, Image.Image)) or getattr(images, "ndim", 3) < 3:
            raise TypeError("Give a list of images, as in caption(['photo.jpg']).")
        results = []
        for found in self._search(images, count, beam, no_repeat_ngram_size):
            if isinstance(found, UserError):
                raise found
            results.append(found)
        return results

    @property
    def takes_photos(self) -> bool:
        """False for a model that was trained on imported features."""
        return not self._features.get("imported")

    def _search(
        self, images: Sequence[Input | Entry], count: int, beam: int, no_repeat: int
    ) -> Iterator[list[Caption] | UserError]:
        """Each image's texts, or why it could not be read, so that one bad image loses no other."""
        require(1 <= count <= beam <= MOST_BEAMS, f"--beam must be from {count} to {MOST_BEAMS}.")
        if not all(map(_is_features, images)):
            # Its failure is the whole call's, and not one image's.
            _ = self._extractor
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(images), BATCH_SIZE):
                batch = [*pool.map(self._read, images[start : start + BATCH_SIZE])]
                views = [one for one in batch if isinstance(one, tuple)]
                extracted = (
                    (as_stored(one.features, "A photo") for one in self._extractor.regions(views))
                    if views
                    else iter(())
                )
                regions = [
                    next(extracted) if isinstance(one, tuple) else one
                    for one in batch
                    if not isinstance(one, UserError)
                ]
                texts = iter(self._decode(regions, beam, no_repeat) if regions else [])
                yield from (one if isinstance(one, UserError) else next(texts)[:count] for one in batch)

    @cached_property
    def _extractor(self) -> Extractor:
        require(
            self.takes_photos,
            f"{self._path} cannot caption photos: it was trained on imported features "
            f"({self._features['name']}), which osct cannot extract. "
            "Give it features from the same extractor, as .npy, .npz, .tsv or .h5 files.",
        )
        return build_extractor(
            replace(ExtractorOptions.recorded_in(self._features), name=self._extractor_name)
        )

    def _read(self, image: Input | Entry) -> np.ndarray | tuple[np.ndarray, tuple[int, int]] | UserError:
        """An image's features, or what its extractor is shown."""
        try:
            if isinstance(image, Image.Image):
                return self._extractor.view(upright_rgb(image))
            if isinstance(image, np.ndarray):
                entry = Entry("", Path(), "An array", image.shape, lambda: Regions(image))
            elif isinstance(image, Entry):
                entry = image
            elif is_feature_file(Path(image)):
                entry, *others = index_features([Path(image)])
                require(not others, f"{image} holds several images. Give it to `osct caption`.")
            else:
                return self._extractor.view(load_photo(Path(image)))
            features, width = entry.read().features, self._decoder.task_state["feature_width"]
            require(
                entry.width == width,
                f"{entry.place}: expected features of width {width}, but found {entry.width}.",
            )
            return features
        except UserError as error:
            return error
        except (OSError, ValueError) as error:
            return UserError(f"Cannot read {image}: {error}.")

    def _decode(self, regions: list[np.ndarray], beam: int, no_repeat: int) -> list[list[Caption]]:
        no_text = torch.zeros(len(regions), 1, dtype=torch.long)
        found = self._decoder.search(padded_regions(regions) | {"reference": no_text}, beam, no_repeat)
        spell = self._decoder.dictionary.string
        return [
            [Caption(readable(spell(one["tokens"])), float(one["score"])) for one in image] for image in found
        ]


def _is_features(image: Input | Entry) -> bool:
    return (
        is_feature_file(Path(image))
        if isinstance(image, (str, os.PathLike))
        else not isinstance(image, Image.Image)
    )
