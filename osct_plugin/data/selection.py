"""Which images and captions go into a DATA folder, and into which split. All that is left out is counted."""

import logging
import os
import random
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from osct_plugin.data.groups import (
    group_keys,
    warn_of_parted_groups,
    warn_of_shared_photos,
    warn_of_shared_texts,
)
from osct_plugin.errors import UserError, require, some_of
from osct_plugin.notices import Notices
from osct_plugin.progress import tracked
from osct_plugin.sources.captions.parquet import is_inside_parquet
from osct_plugin.sources.captions.record import checked
from osct_plugin.sources.example import RESTVAL, SPLIT_NAMES, Example
from osct_plugin.sources.image_names import coco_number, files_below, find_images, is_photo
from osct_plugin.text.ptb import has_words

logger = logging.getLogger(__name__)

MOST_HELD_OUT = 5000
Found = TypeVar("Found")


class Selection:
    def __init__(self, images: list[Example], restval: bool = True, notices: Notices | None = None) -> None:
        """Karpathy's restval images count as training, or without `restval` are left out."""
        self.images = images
        self.notices = notices or Notices()
        self._too_small: set[str] = set()
        if not restval:
            self._keep([image.split != RESTVAL for image in images], "of restval")
        self.images = [replace(i, split="train") if i.split == RESTVAL else i for i in self.images]

    def keep_those_with_words(self) -> None:
        """Leave out captions without words, and images without captions, but for a test split with none."""
        captioned = {image.split for image in self.images if any(map(has_words, image.references))}
        is_blind = [image.split == "test" and "test" not in captioned for image in self.images]
        wordless = [
            image.id
            for image, blind in zip(self.images, is_blind, strict=True)
            for text in image.references
            if not (blind or has_words(text))
        ]
        self.notices.skip("caption(s) without words", wordless)
        self.images = [replace(i, references=[*filter(has_words, i.references)]) for i in self.images]
        kept = [bool(image.references) or blind for image, blind in zip(self.images, is_blind, strict=True)]
        self._keep(kept, "without captions")
        require(bool(captioned), "No caption has a word in it. Check the file, and --text-column.")

    def settle_splits(self, seed: int, group_column: str | None = None) -> None:
        """Keep the splits that the source gives, and draw those that it lacks. A group is never parted."""
        given = {image.split for image in self.images} - {None}
        if "train" in given:
            self._keep([image.split is not None for image in self.images], "in no split")
        elif len(given) == 1 and all(image.split for image in self.images):
            logger.info("The source is a single %s split, so it is split afresh.", given.pop())
            self.images = [replace(image, split=None) for image in self.images]
        images = [replace(image, split=image.split or "train") for image in self.images]

        # Test images come out of a given validation split, as is usual for COCO.
        groups = group_keys(images, group_column)
        share = min(MOST_HELD_OUT, max(1, len({*groups}) // 10))
        drawn: dict[str, str] = {}
        donor = "valid" if "valid" in given else "train"
        donated = {group for group, image in zip(groups, images, strict=True) if image.split == donor}
        for split in ("test", "valid"):
            if split not in given:
                pool = sorted(donated - drawn.keys())
                count = min(MOST_HELD_OUT, len(pool) // 2) if donor == "valid" else min(share, len(pool))
                drawn |= dict.fromkeys(random.Random(seed).sample(pool, count), split)
                unit = f"groups of {group_column}" if group_column else "images"
                logger.info(f"No {split} split is given: drew {count} {donor} {unit} for it (seed {seed}).")
        self.images = [
            replace(image, split=drawn.get(group, image.split)) if image.split == donor else image
            for group, image in zip(groups, images, strict=True)
        ]
        if group_column:
            warn_of_parted_groups(self.images, groups, group_column, self.notices)
        warn_of_shared_texts(self.images, self.notices)
        self._refuse_shared(str)
        self._check_splits()

    def keep_found(self, found: Sequence[Found | None], what: str, flag: str, skip: bool) -> list[Found]:
        """Leave out the images for which nothing was found, if `skip`. Otherwise they are an error."""
        missing = [image.id for image, one in zip(self.images, found, strict=True) if one is None]
        if missing and (not skip or len(missing) == len(found)):
            raise UserError(
                f"{len(missing):,} of {len(found):,} captioned images have no {what}: "
                f"{some_of(missing, 10)}. "
                f"Check {flag}, or leave them out with --skip-missing."
            )
        self._keep([one is not None for one in found], f"with no {what}")
        self._check_splits()
        return [one for one in found if one is not None]

    def find_photos(self, root: Path, skip: bool) -> None:
        """Give each example the absolute paths of its photos."""
        located = self._photos_in(root)
        partly = [
            example.id
            for example, paths in zip(self.images, located, strict=True)
            if any(paths) and not all(paths)
        ]
        if skip:
            self.notices.skip("missing photo(s) of examples that have others", partly)
        found = [
            [str(path) for path in paths if path] if all(paths) or (skip and any(paths)) else None
            for paths in located
        ]
        kept = self.keep_found(found, f"photo under {root}", "--images", skip)
        self.images = [
            replace(example, images=paths) for example, paths in zip(self.images, kept, strict=True)
        ]

    def count_unnamed_photos(self, root: Path, named: Collection[str]) -> None:
        """`named` has all the source's photos, even those that were left out for another reason."""
        used = {path for example in self.images for path in example.images}
        left_out = {*map(coco_number, named)} - {*map(coco_number, used)}
        photos = [
            path for path in files_below(root.absolute()) if is_photo(path.name) and str(path) not in used
        ]
        unnamed = [path.name for path in photos if coco_number(path.name) not in left_out]
        self.notices.skip("photo(s) that no caption names", unnamed)

    def keep_readable_photos(self, skip: bool) -> list[list[Path]]:
        """Decode every photo, so that a broken one shows before the long work."""
        paths = [*dict.fromkeys(path for example in self.images for path in example.images)]
        with ThreadPoolExecutor() as pool:
            faults = tracked(pool.map(_fault_of, paths), "Checking photos", len(paths))
            broken = {path: fault for fault, path in zip(faults, paths, strict=True) if fault}
        if broken and not skip:
            first, *others = broken
            more = f" Also unreadable: {some_of(others)}." if others else ""
            raise UserError(f"{broken[first]}{more} --skip-missing leaves out unreadable photos.")
        self._keep(
            [not broken.keys() & example.images for example in self.images], "with an unreadable photo"
        )
        self._check_splits()
        self._refuse_shared(os.path.realpath)
        warn_of_shared_photos(self.images, self.notices)
        return [[*map(Path, example.images)] for example in self.images]

    def note_photos(self, root: Path | None) -> None:
        """Imported features need no photos, but the report and the rating page show those that are known."""
        located = self._photos_in(root) if root else [[] for _ in self.images]
        if root and (missing := sum(not all(paths) for paths in located)):
            logger.warning(f"{missing} images have no photo under {root}, so pages cannot show them.")
        self.images = [
            replace(example, images=[str(path) for path in paths if path])
            for example, paths in zip(self.images, located, strict=True)
        ]

    def _photos_in(self, root: Path) -> list[list[Path | None]]:
        names = [name for example in self.images for name in example.image_names]
        paths = iter(
            find_images(root.absolute(), [name for name in names if not is_inside_parquet(name)], SPLIT_NAMES)
        )
        return [
            [Path(name) if is_inside_parquet(name) else next(paths) for name in example.image_names]
            for example in self.images
        ]

    def _check_splits(self) -> None:
        if not any(image.split == "train" for image in self.images):
            raise UserError(
                f"None of the {len(self.images)} images is left to train on. Add training images."
            )
        for split in {"valid", "test"} - self._too_small:
            if sum(image.split == split for image in self.images) < 2:
                self._too_small.add(split)
                logger.warning("The %s split has under 2 images, too few for CIDEr. Add images to it.", split)

    def _refuse_shared(self, identify: Callable[[str], str]) -> None:
        owners: dict[str, Example] = {}
        photos = ((identify(name), example) for example in self.images for name in example.image_names)
        for photo, image in photos:
            first = owners.setdefault(photo, image)
            if first.split != image.split:
                raise UserError(
                    f"{photo} is {first.id} in {first.split} and {image.id} in {image.split}. "
                    "Give each photo one id, so that it is in one split."
                )

    def _keep(self, kept: list[bool], why_not: str) -> None:
        pairs = [*zip(self.images, kept, strict=True)]
        self.notices.skip(f"image(s) {why_not}", [image.id for image, keep in pairs if not keep])
        self.images = [image for image, keep in pairs if keep]


def joined(image: Example, seed: int) -> Example:
    """Make the image's captions, in seeded order, the sentences of one reference."""
    sentences = [
        text if text.endswith((".", "!", "?", "。", "！", "？", "।")) else f"{text} ."
        for text in image.references
    ]
    random.Random(f"{seed} {image.id}").shuffle(sentences)
    if not sentences:
        return image
    return replace(image, references=[checked(" ".join(sentences), f"{image.id}, with --join-captions")])


def _fault_of(path: str) -> str | None:
    from osct_plugin.vision.photos import check_photo

    try:
        check_photo(Path(path))
    except UserError as error:
        return str(error)
    return None
