"""Which images and captions go into a DATA folder, and into which split. All that is left out is logged."""

import logging
import random
from dataclasses import replace
from pathlib import Path

from osct_plugin.data.captions import CaptionedImage
from osct_plugin.data.images import find_images
from osct_plugin.data.tokeniser import scored_words
from osct_plugin.errors import UserError, some_of

logger = logging.getLogger(__name__)

MOST_HELD_OUT = 5000


def with_words(images: list[CaptionedImage]) -> list[CaptionedImage]:
    """Leave out captions that have no words, and images that have no captions."""
    kept = [replace(image, references=list(filter(scored_words, image.references))) for image in images]
    _log_skipped(
        "caption(s) without words, of",
        [
            old.id
            for old, new in zip(images, kept, strict=True)
            for _ in old.references[len(new.references) :]
        ],
    )
    _log_skipped("image(s) without captions:", [image.id for image in kept if not image.references])
    return [image for image in kept if image.references]


def with_splits(images: list[CaptionedImage], seed: int) -> list[CaptionedImage]:
    """Keep the splits that the source gives, and draw those that it lacks."""
    given = {image.split for image in images} - {None}
    if "train" in given:
        _log_skipped("image(s) in no split:", [image.id for image in images if image.split is None])
        images = [image for image in images if image.split]
    elif len(given) == 1 and all(image.split for image in images):
        logger.info("The source is a single %s split, so it is split afresh.", given.pop())
        images = [replace(image, split="train") for image in images]
    else:
        images = [replace(image, split=image.split or "train") for image in images]

    # Test images come out of a given validation split, as is usual for COCO.
    share = min(MOST_HELD_OUT, max(1, len(images) // 10))
    drawn: dict[str, str] = {}
    for split in ("test", "valid"):
        if split not in given:
            donor = "valid" if "valid" in given else "train"
            pool = sorted(image.id for image in images if image.split == donor and image.id not in drawn)
            count = min(MOST_HELD_OUT, len(pool) // 2) if donor == "valid" else min(share, len(pool))
            drawn |= dict.fromkeys(random.Random(seed).sample(pool, count), split)
            logger.info(
                "No %s split is given: drew %d %s images for it (seed %d).", split, count, donor, seed
            )
    images = [replace(image, split=drawn.get(image.id, image.split)) for image in images]
    if not any(image.split == "train" for image in images):
        raise UserError(f"None of the {len(images)} images is left to train on. Add training images.")
    for split in ("valid", "test"):
        if sum(image.split == split for image in images) < 2:
            logger.warning("The %s split has under 2 images, too few for CIDEr. Add images to it.", split)
    return images


def with_files(images: list[CaptionedImage], root: Path, skip_missing: bool) -> list[CaptionedImage]:
    """Give each image the absolute path of its photo."""
    names = [image.file or image.id for image in images]
    paths = find_images(root.absolute(), names)
    missing = [name for name, path in zip(names, paths, strict=True) if path is None]
    if missing and (not skip_missing or len(missing) == len(images)):
        raise UserError(
            f"{len(missing):,} of {len(images):,} captioned images are not under {root}: {some_of(missing)}. "
            "Name their folder with --images, or leave them out with --skip-missing."
        )
    _log_skipped("image(s) without a photo:", missing)
    return [replace(image, file=str(path)) for image, path in zip(images, paths, strict=True) if path]


def joined(image: CaptionedImage, seed: int) -> CaptionedImage:
    """Make the image's captions, in seeded order, the sentences of one reference."""
    sentences = [text if text.endswith((".", "!", "?")) else f"{text} ." for text in image.references]
    random.Random(f"{seed} {image.id}").shuffle(sentences)
    return replace(image, references=[" ".join(sentences)])


def _log_skipped(what: str, ids: list[str]) -> None:
    if ids:
        logger.warning("Skipped %d %s %s", len(ids), what, some_of(ids))
