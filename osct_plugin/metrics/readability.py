"""Measures of the text itself. Each text is its scored words."""

from collections import Counter
from collections.abc import Iterable, Sequence

BAD_ENDINGS = frozenset("a an the and in for at of with before after on upon near to is are am".split())  # noqa: SIM905


def stripped(words: Sequence[str]) -> Sequence[str]:
    """The text without all its trailing words like "with" and "a"."""
    length = len(words)
    while length and words[length - 1] in BAD_ENDINGS:
        length -= 1
    return words[:length]


def bad_endings(texts: Iterable[Sequence[str]]) -> Counter[str]:
    """How many texts end badly in each way, such as "with a". An ending is named by its last two words."""
    endings = (words[len(stripped(words)) :] for words in texts)
    return Counter(" ".join(ending[-2:]) for ending in endings if ending)


def commonest(endings: Counter[str], texts: int) -> dict[str, float]:
    """The five commonest of `bad_endings`, each in percent of the texts."""
    ranked = sorted((+endings).items(), key=lambda entry: (-entry[1], entry[0]))
    return {ending: 100 * count / texts for ending, count in ranked[:5]}


def listed(shares: dict[str, float]) -> str:
    return ", ".join(f'"{ending}" {share:.1f}%' for ending, share in shares.items())


def repeated_trigrams(texts: Iterable[Sequence[str] | Sequence[int]]) -> tuple[int, int]:
    """How many trigrams repeat an earlier one of their text, and how many there are."""
    trigrams = [list(zip(words, words[1:], words[2:], strict=False)) for words in texts]
    return sum(len(found) - len(set(found)) for found in trigrams), sum(map(len, trigrams))


class SeenTexts:
    def __init__(self, training_texts: Iterable[Sequence[str]]) -> None:
        self._seen = set(map(" ".join, training_texts))

    def count_novel(self, texts: Iterable[Sequence[str]]) -> int:
        return sum(" ".join(words) not in self._seen for words in texts)
