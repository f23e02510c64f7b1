"""From captioned images and their features to a DATA folder."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from osct_plugin import limits
from osct_plugin.data import folder, staging
from osct_plugin.data.features import write_features
from osct_plugin.errors import UserError
from osct_plugin.notices import Notices
from osct_plugin.sources.example import SPLITS, UNCAPTIONED, Example
from osct_plugin.sources.regions import FeatureSource
from osct_plugin.text.segmenters import Segmenter
from osct_plugin.text.vocabulary import Vocabulary, WordVocabulary

logger = logging.getLogger(__name__)

LENGTH_QUANTILE = 0.995
"""A roll-out on a GPU always runs to the length limit, so a few very long references must not set it."""


@dataclass(frozen=True)
class TextSummary:
    vocabulary: Vocabulary
    max_length: int
    counts: dict[str, dict[str, int]]
    token_counts: Mapping[str, int] = field(default_factory=dict)


def learn_words(
    texts: Sequence[str], min_count: int, segmenter: Segmenter, keep: Iterable[str] = ()
) -> Vocabulary:
    """The words to `keep`, then those that the texts have `min_count` times, the commonest first."""
    counts = Counter(token for text in texts for token in segmenter.tokens(text))
    common = sorted(
        (token for token, count in counts.items() if count >= min_count),
        key=lambda token: (-counts[token], token),
    )
    vocabulary = WordVocabulary([*keep, *common], segmenter)
    if not any(map(segmenter.is_word, vocabulary.ids)):
        raise UserError(f"No word occurs {min_count} times in the training captions. Lower --min-count.")
    return vocabulary


def summarise(images: list[Example], vocabulary: Vocabulary, max_length: int | None) -> TextSummary:
    """The length limit and each split's counts, for examples that each have a split."""
    if (max_length or 0) > limits.WORDS_IN_A_TEXT:
        raise UserError(f"--max-length is at most {limits.WORDS_IN_A_TEXT:,}.")
    tokens: dict[str | None, Counter[str]] = defaultdict(Counter)
    lengths: dict[str | None, list[int]] = defaultdict(list)
    for image in images:
        for text in map(vocabulary.tokenise, image.references):
            tokens[image.split].update(text)
            lengths[image.split].append(len(text))
    max_length = max_length or int(np.quantile(lengths["train"], LENGTH_QUANTILE, method="higher")) + 1
    counts = {
        split: {
            "images": sum(image.split == split for image in images),
            "references": len(lengths[split]),
            "tokens": sum(lengths[split]),
            "longest": max(lengths[split], default=0),
            "unknown_tokens": sum(n for token, n in tokens[split].items() if token not in vocabulary.ids),
            "cut_references": sum(length >= max_length for length in lengths[split]),
        }
        for split in (*SPLITS, UNCAPTIONED)
        if any(image.split == split for image in images)
    }
    return TextSummary(vocabulary, max_length, counts, tokens["train"])


def write_folder(
    out: Path,
    images: list[Example],
    text: TextSummary,
    features: FeatureSource,
    notices: Notices | None = None,
) -> None:
    segmenter, kind = text.vocabulary.segmenter, "subwords" if text.vocabulary.subwords else "words"
    manifest = folder.Manifest(
        segmenter.name,
        features.identity,
        features.width,
        text.max_length,
        text.counts,
        segmenter.language,
        kind,
    )
    if notices:
        manifest = replace(manifest, skipped=notices.skipped, warnings=notices.warnings)
    staging.check_destination(out)
    with staging.staged(out) as scratch:
        # The text goes first, so that a disk without room for it shows before the long work.
        folder.write_text_files(scratch, manifest, images, text.vocabulary, text.token_counts)
        write_features(
            scratch / folder.FEATURES, [i.id for i in images], features, scratch / staging.PROGRESS
        )
