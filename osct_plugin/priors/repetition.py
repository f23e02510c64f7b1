"""A ban or a penalty on words that would repeat an n-gram."""

from dataclasses import dataclass

import torch
from torch import Tensor

from osct_plugin.priors.base import BANNED_LOGIT


@dataclass(frozen=True)
class Repetition:
    size: int = 3
    penalty: float = -BANNED_LOGIT
    """Taken from a word's logit for each earlier occurrence of its n-gram. The default is a ban."""

    def add_to(self, bias: Tensor, prefixes: Tensor, end: int) -> None:
        """Lower `bias` (rows, vocabulary) for prefixes (rows, length). The end token is never touched."""
        length = prefixes.size(1)
        if length > self.size:
            ngrams = prefixes.unfold(1, self.size, 1)
            same_start = (ngrams[..., :-1] == prefixes[:, None, length - self.size + 1 :]).all(dim=2)
            repeats = same_start & (ngrams != end).all(dim=2)
            bias.scatter_add_(1, ngrams[..., -1], torch.where(repeats, -self.penalty, 0.0))
