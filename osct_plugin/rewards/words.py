"""The words that a reward counts in sampled tokens, as ids, without going through text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from osct_plugin.metrics.readability import BAD_ENDINGS
from osct_plugin.rewards.ngrams import NO_WORD
from osct_plugin.text.ptb import PUNCTUATION
from osct_plugin.text.vocabulary import END, UNKNOWN, WordVocabulary


class WordIds:
    def __init__(self, vocabulary: WordVocabulary, end_token: bool) -> None:
        """`end_token` says whether that counts as a word."""
        self._end_token, self._ids = end_token, dict(vocabulary.ids)
        self._is_word = torch.tensor([symbol not in PUNCTUATION for symbol in vocabulary.symbols])
        self._is_word[: UNKNOWN + 1] = False
        self._is_bad_ending = torch.tensor([symbol in BAD_ENDINGS for symbol in vocabulary.symbols])

    def __len__(self) -> int:
        return len(self._ids) + UNKNOWN + 1

    def of_reference(self, words: Sequence[str]) -> list[int]:
        """Rare words get ids beyond the vocabulary, so they keep their weight and nothing matches them."""
        ids = [self._ids.setdefault(word, len(self)) for word in words]
        return [*ids, END] if self._end_token else ids

    def of_tokens(self, tokens: Tensor) -> Tensor:
        """Close up tokens (images, samples, length) to their words, padded with `NO_WORD`."""
        self._is_word = self._is_word.to(tokens.device)
        counted = self._is_word[tokens]
        if self._end_token:
            counted = counted | (tokens == END)
        order = counted.byte().argsort(dim=2, descending=True, stable=True)
        return tokens.masked_fill(~counted, NO_WORD).gather(2, order)

    def ends_badly(self, tokens: Tensor) -> Tensor:
        """Whether the last word of each text (images, samples, length) is one like "with" or "a"."""
        self._is_bad_ending = self._is_bad_ending.to(tokens.device)
        counted = self._is_word[tokens]
        is_last = counted & (counted.cumsum(dim=2) == counted.sum(dim=2, keepdim=True))
        return (is_last & self._is_bad_ending[tokens]).any(dim=2)
