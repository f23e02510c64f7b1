"""The one interface of a prior: prefixes in, allowed words out."""

from dataclasses import dataclass
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor
from torch.nn import functional

BANNED_LOGIT = -1e4
"""Gives a probability of exactly 0, yet is finite in float16, so that 0 * log 0 is never NaN."""


@dataclass
class Allowed:
    """What may follow each of some prefixes. A row always leaves at least one word."""

    bias: Tensor
    """(rows, vocabulary), to add to the logits: 0, a penalty, or `BANNED_LOGIT`."""
    count: Tensor
    """(rows,): how many words the prior allows."""
    backed_off: Tensor
    """(rows,): whether a shorter context had to do."""
    fallback: Tensor
    """(rows,): whether the prior left no word, and was therefore set aside."""

    @classmethod
    def of(cls, words: Tensor) -> "Allowed":
        """From a mask (rows, vocabulary) with no empty row."""
        never = words.new_zeros(len(words))
        return cls(torch.where(words, 0.0, BANNED_LOGIT), words.sum(dim=1, dtype=torch.int32), never, never)

    def sums(self, counts: Tensor) -> dict[str, Tensor]:
        """The diagnostics, summed over the rows, each as often as `counts` says. Padding counts 0."""
        parts = {"allowed_words": self.count, "backed_off": self.backed_off, "fallbacks": self.fallback}
        return {name: (part * counts).sum() for name, part in parts.items()} | {"constrained": counts.sum()}


class Prior:
    """A subclass writes `allowed`, and maybe `content`. As in fairseq, a prefix starts from the end token."""

    capturable = False
    """Whether `allowed` can run in a CUDA graph: it keeps no state and reads no value on the host."""

    def __init__(self, dictionary: Dictionary) -> None:
        self.dictionary = dictionary

    def allowed(self, prefixes: Tensor, memory: dict[str, Any]) -> Allowed:
        """Judge the next word of prefixes (rows, length). `memory` lasts for one decoding, step by step."""
        raise NotImplementedError

    def allowed_in_texts(self, texts: Tensor, places: Tensor | None) -> Allowed:
        """`allowed` before each token of texts (rows, length), or only at these flattened `places`."""
        return self.allowed(prefixes_in_texts(texts, places, self.dictionary.eos()), {})

    def content(self) -> dict[str, Any]:
        """What a checkpoint must hold to rebuild the prior with no other file."""
        return {}


def prefixes_in_texts(texts: Tensor, places: Tensor | None, end: int) -> Tensor:
    """The prefix (tokens, length) of each word of texts (rows, length), padded on the left with `end`."""
    length = texts.size(1)
    prefixes = functional.pad(texts[:, :-1], (length, 0), value=end).unfold(1, length, 1).flatten(0, 1)
    return prefixes if places is None else prefixes[places]


def parent_rows(prefixes: Tensor, last_prefixes: Tensor) -> Tensor:
    """The row of the last step that each prefix continues. Beam search tells no one how it reorders."""
    _, kinds = torch.cat([last_prefixes, prefixes[:, :-1]]).unique(dim=0, return_inverse=True)
    before, now = kinds.split([len(last_prefixes), len(prefixes)])
    # Equal prefixes have equal states, so any one of them will do.
    return torch.zeros_like(kinds).scatter_(0, before, torch.arange(len(before), device=kinds.device))[now]
