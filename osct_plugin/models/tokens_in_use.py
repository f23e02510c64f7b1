"""Layers that make a small model cheap over a pretrained vocabulary, of which a dataset uses a small part."""

import torch
from torch import Tensor, nn

from osct_plugin.models.layers import linear, word_embedding
from osct_plugin.priors.base import BANNED_LOGIT
from osct_plugin.text.vocabulary import UNKNOWN


class RowsInUse(nn.Module):
    """An embedding with rows for a few tokens of a large vocabulary. The others share the unknown token's."""

    row_of_token: Tensor

    def __init__(self, in_use: Tensor, vocabulary_size: int, width: int) -> None:
        super().__init__()
        self.rows = word_embedding(len(in_use), width)
        rows = torch.full((vocabulary_size,), UNKNOWN).index_copy_(0, in_use, torch.arange(len(in_use)))
        self.register_buffer("row_of_token", rows, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.rows(self.row_of_token[tokens])


class OutputInUse(nn.Module):
    """An output layer that computes the logits of those tokens alone, and bans the rest."""

    in_use: Tensor
    bias = None

    def __init__(self, in_use: Tensor, vocabulary_size: int, width: int) -> None:
        super().__init__()
        self.rows, self._size = linear(width, len(in_use), bias=False), vocabulary_size
        self.register_buffer("in_use", in_use, persistent=False)

    def forward(self, vectors: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = self.rows(vectors, None if bias is None else bias[self.in_use])
        everything = logits.new_full((*logits.shape[:-1], self._size), BANNED_LOGIT)
        return everything.index_copy_(logits.dim() - 1, self.in_use, logits)
