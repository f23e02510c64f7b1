"""How well each of an image's texts agrees with the rest."""

from collections.abc import Sequence

import numpy as np

from osct_plugin.metrics.overlap import ORDERS, SIGMA, Words, ngrams_of


def agreement(texts: Sequence[Words]) -> np.ndarray:
    """Each text's mean CIDEr-D, with the others as its references.

    Every n-gram weighs the same, since a checkpoint has no document frequencies.
    """
    similarity = np.zeros((len(texts), len(texts)))
    for counters in zip(*map(ngrams_of, texts), strict=True):
        columns = {ngram: column for column, ngram in enumerate(set().union(*counters))}
        counts = np.zeros((len(texts), len(columns)))
        for row, counter in zip(counts, counters, strict=True):
            row[[columns[ngram] for ngram in counter]] = [*counter.values()]
        # The smaller of two counts is the number of levels that both reach.
        levels = range(1, int(counts.max(initial=0)) + 1)
        overlap = sum((counts >= level) @ (counts * (counts >= level)).T for level in levels)
        norms = np.linalg.norm(counts, axis=1).clip(min=1)
        similarity += overlap / np.outer(norms, norms)
    lengths = np.array([max(len(text), 1) for text in texts])
    similarity *= np.exp(-((lengths[:, None] - lengths) ** 2) / (2 * SIGMA**2))
    np.fill_diagonal(similarity, 0)
    return 10 / ORDERS * similarity.sum(axis=1) / (len(texts) - 1)
