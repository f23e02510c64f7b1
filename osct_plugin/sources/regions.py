"""The features of images, wherever they come from. A region is one vector of an image."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from osct_plugin import limits
from osct_plugin.errors import require

logger = logging.getLogger(__name__)

STORED_TYPE = np.dtype("<f2")


class Regions(NamedTuple):
    features: np.ndarray
    """(regions, width)."""
    boxes: np.ndarray | None = None
    """(regions, 4): left, top, right and bottom, in pixels."""
    size: tuple[float, float] = (0, 0)
    """The width and height of the picture that the boxes lie in, where known."""


@dataclass(frozen=True)
class FeatureSource:
    """The features of a list of images. Their shapes are known before any is read."""

    identity: dict[str, Any]
    """All that decides the features. DATA folders and checkpoints record it."""
    counts: Sequence[int]
    width: int
    has_boxes: bool
    read_from: Callable[[int], Iterator[Regions]]
    """Yields the images in order, from a given one on."""
    files: Sequence[Path] = ()
    """What it reads. Work resumes only if none of these has changed."""


def joined_regions(images: Sequence[Regions]) -> Regions:
    """A model sees an example's images as one set of regions."""
    boxes = [image.boxes for image in images if image.boxes is not None]
    features = np.concatenate([image.features for image in images])
    return Regions(features, np.concatenate(boxes) if len(boxes) == len(images) else None, images[0].size)


def check_shape(count: int, width: int, place: str) -> None:
    require(
        0 < count <= limits.REGIONS and 0 < count * width <= limits.VALUES_IN_AN_IMAGE,
        f"{place}: found {count:,} regions of width {width:,}, but expected 1 to {limits.REGIONS:,} regions "
        f"and at most {limits.VALUES_IN_AN_IMAGE:,} values. Extract them again, or use a smaller grid.",
    )


def as_stored(features: np.ndarray, place: str) -> np.ndarray:
    largest = np.abs(features, dtype=np.float32 if features.itemsize < 8 else None).max()
    require(
        largest <= np.finfo(STORED_TYPE).max,
        f"{place}: expected finite values within float16's ±65,504, but found {largest:g}. "
        "Extract or scale these features again.",
    )
    return features.astype(STORED_TYPE)


def check_revision(trained_on: dict[str, Any], given: dict[str, Any]) -> None:
    """Compare two identities of one extractor: a commit with a commit, or a folder's digest with a digest."""
    before, now = trained_on.get("revision"), given.get("revision")
    if not (before and now) or before == now:
        return
    require(
        before.startswith("weights-") != now.startswith("weights-"),
        f"The extractor {given['name']} has changed since the model was trained, from {before} to {now}. "
        "Use the one that it was trained with, or train again.",
    )
    logger.warning(f"{given['name']} is taken to be a copy of {trained_on['name']} at {before}, unchecked.")
