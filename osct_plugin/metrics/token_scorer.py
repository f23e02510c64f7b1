"""Scores a model's token ids against a split's references, without going through text."""

from collections.abc import Sequence

import torch
from fairseq.data import Dictionary
from torch import Tensor

from osct_plugin.data.tokeniser import PUNCTUATION
from osct_plugin.metrics.ngram_scores import NO_WORD, ReferenceCorpus
from osct_plugin.metrics.readability import BAD_ENDINGS


class TokenScorer:
    def __init__(
        self, references: Sequence[Sequence[Sequence[str]]], dictionary: Dictionary, end_token: bool
    ) -> None:
        """Take the tokens of each image's references. `end_token` says whether it counts as a word."""
        self.end_token = end_token
        self._end = dictionary.eos()
        # Rare words get ids beyond the dictionary, so they keep their weight and nothing matches them.
        ids = {word: index for word, index in dictionary.indices.items() if index >= dictionary.nspecial}

        def encode(tokens: Sequence[str]) -> list[int]:
            words = (token for token in tokens if token not in PUNCTUATION)
            encoded = [ids.setdefault(word, len(ids) + dictionary.nspecial) for word in words]
            return [*encoded, self._end] if end_token else encoded

        encoded = [[encode(tokens) for tokens in image] for image in references]
        self.corpus = ReferenceCorpus(encoded, len(ids) + dictionary.nspecial)
        self._is_word = torch.tensor([symbol not in PUNCTUATION for symbol in dictionary.symbols])
        self._is_word[: dictionary.nspecial] = False
        self._ends_badly = torch.tensor([symbol in BAD_ENDINGS for symbol in dictionary.symbols])

    def words(self, tokens: Tensor) -> Tensor:
        """Close up padded tokens (images, samples, length) to the words that are scored."""
        counted = self._words_among(tokens)
        if self.end_token:
            counted = counted | (tokens == self._end)
        order = counted.byte().argsort(dim=2, descending=True, stable=True)
        return tokens.masked_fill(~counted, NO_WORD).gather(2, order)

    @staticmethod
    def cut(words: Tensor, lengths: Tensor) -> Tensor:
        """Keep the first `lengths` (images, samples) of `words`."""
        return words.masked_fill(
            torch.arange(words.size(2), device=words.device) >= lengths.unsqueeze(2), NO_WORD
        )

    def ends_badly(self, tokens: Tensor) -> Tensor:
        """Whether the last word of each text (images, samples, length) is one like "with" or "a"."""
        counted = self._words_among(tokens)
        last = counted & (counted.cumsum(dim=2) == counted.sum(dim=2, keepdim=True))
        return (last & self._ends_badly[tokens]).any(dim=2)

    def _words_among(self, tokens: Tensor) -> Tensor:
        self._is_word, self._ends_badly = self._is_word.to(tokens.device), self._ends_badly.to(tokens.device)
        return self._is_word[tokens]
