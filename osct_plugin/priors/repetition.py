"""`--no-repeat-ngram-size`. fairseq's own blocker blocks nothing without its CUDA extension."""

import math

import torch
from torch import Tensor, nn


def repeating_words(prefixes: Tensor, size: int, vocabulary_size: int) -> Tensor:
    """For prefixes (rows, length), mark the words (rows, vocabulary) that would repeat an n-gram."""
    repeats = prefixes.new_zeros(len(prefixes), vocabulary_size, dtype=torch.int32)
    length = prefixes.size(1)
    if length >= size:
        ngrams = prefixes.unfold(1, size, 1)
        same_start = (ngrams[..., :-1] == prefixes[:, None, length - size + 1 :]).all(dim=2)
        repeats.scatter_add_(1, ngrams[..., -1], same_start.int())
    return repeats > 0


class RepeatBlocker(nn.Module):
    """The `repeat_ngram_blocker` of fairseq's generator."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, tokens: Tensor, log_probs: Tensor, images: int, beams: int, step: int) -> Tensor:
        # The buffer starts with the end token, which therefore is never banned and always offers a way out.
        banned = repeating_words(tokens[:, 1 : step + 1], self.size, log_probs.size(1))
        blocked = log_probs.masked_fill(banned, -math.inf)
        # Only --min-len can close that way. A repeat is then better than no word.
        return torch.where(blocked.isfinite().any(dim=1, keepdim=True), blocked, log_probs)
