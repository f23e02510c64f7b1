"""Turns what a user gives for an image into the features that a model reads."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from osct_plugin.errors import UserError, require
from osct_plugin.sources.features.entry import Entry
from osct_plugin.sources.features.index import index_features, is_feature_file
from osct_plugin.sources.regions import Regions, as_stored
from osct_plugin.vision.extractors import Extractor, ExtractorOptions, build_extractor
from osct_plugin.vision.origins import moved
from osct_plugin.vision.photos import load_photo, upright_rgb

Input = str | os.PathLike[str] | Image.Image | np.ndarray
"""A photo or its path; or one image's (regions, width) features, or the path of their file."""


class FeatureReader:
    def __init__(self, model: object, task_state: dict[str, Any], extractor_name: str | None) -> None:
        """`model` names the checkpoint in messages. `extractor_name` is where its extractor has moved to."""
        self._model, self._width = model, task_state["feature_width"]
        self._identity = moved(task_state["extractor"], extractor_name)
        self.takes_photos = not self._identity.get("imported")

    def read(self, examples: Sequence[Any]) -> list[np.ndarray | UserError]:
        """The features of each image or list of images, or why not, so that one bad image loses no other."""
        groups = [example if isinstance(example, (list, tuple)) else [example] for example in examples]
        require(all(groups), "An empty list stands where an image, or a list of them, should.")
        features = iter(self._read_each([image for group in groups for image in group]))
        results = []
        for group in groups:
            parts: list[Any] = [next(features) for _ in group]
            faults = [part for part in parts if isinstance(part, UserError)]
            results.append(faults[0] if faults else np.concatenate(parts))
        return results

    def _read_each(self, images: Sequence[Input | Entry]) -> list[np.ndarray | UserError]:
        # The extractor's own failure is the whole call's, and not one image's.
        extractor = None if all(map(_is_features, images)) else self._extractor
        with ThreadPoolExecutor() as pool:
            opened: list[Any] = [*pool.map(self._open, images)]
        photos = [row for row, one in enumerate(opened) if isinstance(one, tuple)]
        if extractor:
            for row, regions in zip(photos, extractor.regions([opened[row] for row in photos]), strict=True):
                opened[row] = as_stored(regions.features, "A photo")
        return opened

    @cached_property
    def _extractor(self) -> Extractor:
        require(
            self.takes_photos,
            f"{self._model} cannot caption photos: it was trained on imported features "
            f"({self._identity['name']}), which osct cannot extract. "
            "Give it features from the same extractor, as .npy, .npz, .tsv or .h5 files.",
        )
        return build_extractor(ExtractorOptions.recorded_in(self._identity))

    def _open(self, image: Input | Entry) -> np.ndarray | tuple[np.ndarray, tuple[int, int]] | UserError:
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
            features, width = entry.read().features, self._width
            require(
                entry.width == width,
                f"{entry.place}: expected features of width {width}, but found {entry.width}.",
            )
            return features
        except UserError as error:
            return error
        except (OSError, ValueError) as error:
            return UserError(f"Cannot read {image}: {error}.")


def _is_features(image: Input | Entry) -> bool:
    if isinstance(image, (str, os.PathLike)):
        return is_feature_file(Path(image))
    return not isinstance(image, Image.Image)
