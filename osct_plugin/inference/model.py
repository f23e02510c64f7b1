"""Captions photos, or imported features, with a checkpoint and nothing else."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from osct_plugin.errors import UserError, require
from osct_plugin.inference.decoding import Decoder
from osct_plugin.inference.inputs import FeatureReader, Input
from osct_plugin.tasks.dataset import padded_regions
from osct_plugin.tasks.generation import DEFAULT_BEAM
from osct_plugin.tasks.prior_options import PriorConfig
from osct_plugin.vision.extractors import BATCH_SIZE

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
        decoding: "beam", or "consensus" to draw many texts and keep the most typical. The default is
            the checkpoint's own, unless a call changes `beam` by more than its `count` needs.
        **prior: any of the prior's flags, as in `prior="none"`, `prior_order=3` or `repetition="ban"`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        extractor: str | None = None,
        decoding: str | None = None,
        **prior: Any,
    ) -> None:
        require(decoding in (None, "beam", "consensus"), f"--decoding is beam or consensus, not {decoding}.")
        prior = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in prior.items()
        }
        self._decoder = Decoder(Path(path), PriorConfig(**prior), extractor)
        self._decoder.decoding = decoding
        self._reader = FeatureReader(path, self._decoder.task_state, extractor)
        require(
            not self._decoder.model.reads_reference,
            f"{path} is an auto-encoder, which reads a reference, so it cannot caption. "
            "Name the RL checkpoint.",
        )

    def caption(
        self,
        images: Sequence[Input | Sequence[Input]],
        *,
        beam: int = DEFAULT_BEAM,
        no_repeat_ngram_size: int = 0,
    ) -> list[str]:
        """The best text for each image, or list of images that go together. A bad one raises `UserError`."""
        found = self.nbest(images, 1, beam=beam, no_repeat_ngram_size=no_repeat_ngram_size)
        return [best.text for (best,) in found]

    def nbest(
        self,
        images: Sequence[Input | Sequence[Input]],
        count: int,
        *,
        beam: int = DEFAULT_BEAM,
        no_repeat_ngram_size: int = 0,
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
        return self._reader.takes_photos

    def _search(
        self, images: Sequence[Any], count: int, beam: int, no_repeat: int
    ) -> Iterator[list[Caption] | UserError]:
        """Each image's texts, or why it could not be read."""
        require(1 <= count <= beam <= MOST_BEAMS, f"--beam must be from {count} to {MOST_BEAMS}.")
        for start in range(0, len(images), BATCH_SIZE):
            batch = self._reader.read(images[start : start + BATCH_SIZE])
            regions = [one for one in batch if not isinstance(one, UserError)]
            texts = iter(self._decode(regions, beam, no_repeat, count) if regions else [])
            yield from (one if isinstance(one, UserError) else next(texts)[:count] for one in batch)

    def _decode(
        self, regions: list[np.ndarray], beam: int, no_repeat: int, count: int
    ) -> list[list[Caption]]:
        no_text = torch.zeros(len(regions), 1, dtype=torch.long)
        found = self._decoder.search(padded_regions(regions) | {"reference": no_text}, beam, no_repeat, count)
        decode = self._decoder.vocabulary.text
        return [
            [Caption(decode(one["tokens"].tolist()), float(one["score"])) for one in image] for image in found
        ]
