"""Layers that the architectures share."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, present: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Multi-head attention.

    Args:
        queries: (batch, queries, width), as is the result.
        keys, values: (batch, heads, keys, width / heads).
        present: (batch, keys), false for padding.
    """
    mask = None if present is None else present[:, None, None]
    queries = split_heads(queries, keys.size(1))
    if not queries.is_cpu or keys.dtype == torch.float32:
        mixed = functional.scaled_dot_product_attention(
            queries.to(keys.dtype), keys, values, mask, is_causal=causal
        )
        return mixed.to(queries.dtype).transpose(1, 2).flatten(2)
    # In half precision, a CPU's fused kernel takes several times as long as the plain products.
    scores = (queries / math.sqrt(queries.size(3))) @ keys.transpose(2, 3)
    if causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None and not mask.all():
        scores += torch.where(mask, 0, -math.inf).to(scores.dtype)
    return (scores.softmax(dim=3) @ values).transpose(1, 2).flatten(2)


def attend_to_regions(queries: Tensor, keys: Tensor, values: Tensor, present: Tensor) -> Tensor:
    """One head's attention from (images, samples, length, width) to (images, regions, width)."""
    return attend(queries.flatten(1, 2), keys.unsqueeze(1), values.unsqueeze(1), present).reshape(
        queries.shape
    )


def split_heads(vectors: Tensor, heads: int) -> Tensor:
    """(..., length, width) to (..., heads, length, width / heads)."""
    return vectors.unflatten(-1, (heads, -1)).transpose(-3, -2)


def mean_of_present(regions: Tensor, present: Tensor) -> Tensor:
    """Average (images, regions, width) over the regions that are not padding."""
    shares = present / present.sum(dim=1, keepdim=True)
    return (regions * shares.unsqueeze(2).to(regions.dtype)).sum(dim=1)


def sinusoids(length: int, width: int) -> Tensor:
    """Position vectors (length, width). The first is position 1, as in the Meshed-Memory authors' code."""
    angles = torch.arange(1, length + 1)[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


def packed(weight: Tensor) -> Tensor:
    """A matrix laid out for a CPU's bfloat16 kernel, which otherwise does that in every call."""
    return torch.ops.mkldnn._reorder_linear_weight.default(weight)


def packed_linear(vectors: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(vectors, weight, bias, "none", [], "")


class Linear(nn.Linear):
    _packed: Tensor | None = None

    def prepack(self) -> None:
        """Use the present weights, `packed`, from now on."""
        self._packed = packed(self.weight)

    def forward(self, vectors: Tensor, bias: Tensor | None = None) -> Tensor:
        """`bias` stands in for the layer's own."""
        bias = self.bias if bias is None else bias
        if self._packed is None:
            return functional.linear(vectors, self.weight, bias)
        return packed_linear(vectors, self._packed, bias)


def linear(inputs: int, outputs: int, parts: int = 1, bias: bool = True) -> Linear:
    """`parts` Xavier-initialised projections of one input, side by side in a single layer."""
    layer = Linear(inputs, parts * outputs, bias)
    for part in layer.weight.data.chunk(parts):
        nn.init.xavier_uniform_(part)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def region_projection(feature_width: int, width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(linear(feature_width, width), nn.ReLU(), nn.Dropout(dropout), nn.LayerNorm(width))


def word_embedding(words: int, width: int) -> nn.Embedding:
    embedding = nn.Embedding(words, width)
    nn.init.normal_(embedding.weight, std=0.3)
    return embedding


class AddAndNorm(nn.Module):
    """Project a sublayer's result, add it to the sublayer's input and normalise."""

    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.project = linear(inputs, width)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, residual: Tensor, result: Tensor) -> Tensor:
        return self.norm(residual + self.dropout(self.project(result)))


class FeedForward(nn.Module):
    def __init__(self, width: int, inner_width: int, dropout: float) -> None:
        super().__init__()
        self.expand = nn.Sequential(linear(width, inner_width), nn.ReLU(), nn.Dropout(dropout))
        self.finish = AddAndNorm(inner_width, width, dropout)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.finish(vectors, self.expand(vectors))
