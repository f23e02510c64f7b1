"""Interpolated modified Kneser-Ney (Chen and Goodman, 1998), written as an ARPA file."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

logger = logging.getLogger(__name__)

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
FIXED_DISCOUNTS = (0.5, 1.0, 1.5)
_NEVER = -99.0

Ngram = tuple[str, ...]


def arpa_lines(texts: Iterable[Sequence[str]], order: int, marks: Sequence[str] = ()) -> Iterator[str]:
    """A model of tokenised texts, with no pruning. `marks` are listed as unigrams that never occur."""
    counts = _adjusted_counts(texts, order)
    # The empty n-gram stands for the uniform distribution, over the words and the unknown word.
    probabilities: dict[Ngram, float] = {(): 1 / (len(counts[0]) + 1)}
    backoffs: dict[Ngram, float] = {}
    for level in counts:
        discounts = _discounts(level)
        totals: Counter[Ngram] = Counter()
        spare: dict[Ngram, float] = defaultdict(float)
        for ngram, count in level.items():
            totals[ngram[:-1]] += count
            spare[ngram[:-1]] += discounts[min(count, 3) - 1]
        backoffs.update((context, spare[context] / total) for context, total in totals.items())
        for ngram, count in level.items():
            own = (count - discounts[min(count, 3) - 1]) / totals[ngram[:-1]]
            probabilities[ngram] = own + backoffs[ngram[:-1]] * probabilities[ngram[1:]]
    probabilities[(UNKNOWN,)] = backoffs[()] * probabilities[()]

    sections = [[(UNKNOWN,), (START,), *((mark,) for mark in marks), *counts[0]], *counts[1:]]
    yield "\\data\\"
    yield from (f"ngram {size}={len(ngrams)}" for size, ngrams in enumerate(sections, start=1))
    for size, ngrams in enumerate(sections, start=1):
        yield f"\n\\{size}-grams:"
        for ngram in ngrams:
            log_probability = math.log10(probabilities[ngram]) if ngram in probabilities else _NEVER
            backoff = f"\t{math.log10(backoffs[ngram]):.7g}" if ngram in backoffs else ""
            yield f"{log_probability:.7g}\t{' '.join(ngram)}{backoff}"
    yield "\n\\end\\"


def _adjusted_counts(texts: Iterable[Sequence[str]], order: int) -> list[Counter[Ngram]]:
    """By order: occurrences at the highest and at a text's start, and else the distinct words before."""
    counts: list[Counter[Ngram]] = [Counter() for _ in range(order)]
    for text in texts:
        tokens = (START, *(token for token in text if token not in (START, END, UNKNOWN)), END)
        for stop in range(2, len(tokens) + 1):
            counts[min(stop, order) - 1][tokens[max(0, stop - order) : stop]] += 1
    for size in range(order - 1, 0, -1):
        counts[size - 1].update(ngram[1:] for ngram in counts[size])
    return counts[: sum(map(bool, counts))]


def _discounts(counts: Counter[Ngram]) -> Sequence[float]:
    """What is taken from counts of 1, 2, and 3 or more."""
    having = Counter(counts.values())
    if all(having[count] for count in (1, 2, 3)):
        scale = having[1] / (having[1] + 2 * having[2])
        discounts = [count - (count + 1) * scale * having[count + 1] / having[count] for count in (1, 2, 3)]
        if min(discounts) > 0:
            return discounts
    size = len(next(iter(counts)))
    logger.warning(f"The text is too small or uniform to fit {size}-gram discounts. Using {FIXED_DISCOUNTS}.")
    return FIXED_DISCOUNTS
