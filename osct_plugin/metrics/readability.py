"""Measures of the text itself, in percent. Each text is its scored words."""

from collections.abc import Iterable, Sequence

BAD_ENDINGS = frozenset("a an the and in for at of with before after on upon near to is are am".split())  # noqa: SIM905


def bad_ending_rate(texts: Sequence[Sequence[str]]) -> float:
    return 100 * sum(bool(words) and words[-1] in BAD_ENDINGS for words in texts) / len(texts)


def novelty(texts: Sequence[Sequence[str]], training_texts: Iterable[Sequence[str]]) -> float:
    """The share of texts that are not a training caption."""
    seen = set(map(tuple, training_texts))
    return 100 * sum(tuple(words) not in seen for words in texts) / len(texts)
