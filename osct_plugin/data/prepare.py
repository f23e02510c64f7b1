"""From captioned images to a DATA folder."""

import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from osct_plugin.data import folder, tokeniser
from osct_plugin.data.captions import SPLITS, CaptionedImage
from osct_plugin.data.extractors import Extractor
from osct_plugin.data.features import write_features
from osct_plugin.data.images import load_pixels
from osct_plugin.errors import UserError

logger = logging.getLogger(__name__)

BATCH_SIZE = 16
LENGTH_QUANTILE = 0.995
"""A roll-out on a GPU always runs to the length limit, so a few very long references must not set it."""
_RESERVED = ("<s>", "</s>", "<pad>", "<unk>")


def prepare(
    images: list[CaptionedImage], extractor: Extractor, out: Path, min_count: int, max_length: int | None
) -> folder.Manifest:
    """Write a DATA folder for images that each have a split and the path of a photo."""
    texts = {
        split: [tokeniser.model_tokens(text) for i in images if i.split == split for text in i.references]
        for split in SPLITS
    }
    vocabulary = _vocabulary(texts["train"], min_count)
    lengths = [len(tokens) + 1 for tokens in texts["train"]]
    max_length = max_length or int(np.quantile(lengths, LENGTH_QUANTILE, method="higher"))
    counts = {
        split: {
            "images": sum(image.split == split for image in images),
            "references": len(references),
            "tokens": sum(map(len, references)),
            "unknown_tokens": sum(token not in vocabulary for tokens in references for token in tokens),
            "cut_references": sum(len(tokens) >= max_length for tokens in references),
        }
        for split, references in texts.items()
        if references
    }
    _, regions, width = extractor(torch.zeros(1, 3, extractor.image_size, extractor.image_size)).shape
    manifest = folder.Manifest(tokeniser.NAME, extractor.identity, width, max_length, counts)
    with folder.staged(out) as staging:
        ids = [image.id for image in images]
        features = _extract([Path(str(image.file)) for image in images], extractor)
        write_features(staging / folder.FEATURES, ids, [regions] * len(ids), width, features)
        folder.write_text_files(staging, manifest, images, vocabulary)
    logger.info(
        "Wrote %s: %d words, and %d regions of width %d an image.", out, len(vocabulary), regions, width
    )
    return manifest


def _vocabulary(references: list[list[str]], min_count: int) -> dict[str, int]:
    counts = Counter(token for tokens in references for token in tokens if token not in _RESERVED)
    ranked = sorted(counts.items(), key=lambda entry: (-entry[1], entry[0]))
    vocabulary = {token: count for token, count in ranked if count >= min_count}
    if vocabulary.keys() <= tokeniser.PUNCTUATION:
        raise UserError(f"No word occurs {min_count} times in the training captions. Lower --min-count.")
    return vocabulary


def _extract(paths: list[Path], extractor: Extractor) -> Iterator[np.ndarray]:
    progress = tqdm(total=len(paths), desc="Extracting features", unit="image", mininterval=2)
    with progress, ThreadPoolExecutor() as pool:
        for start in range(0, len(paths), BATCH_SIZE):
            batch = paths[start : start + BATCH_SIZE]
            pixels = np.stack(list(pool.map(lambda path: load_pixels(path, extractor.image_size), batch)))
            yield from extractor(torch.from_numpy(pixels)).numpy()
            progress.update(len(batch))
