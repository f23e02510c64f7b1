"""What each device does fast. The models call these functions, and so read as plain maths."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

_PACKED_WEIGHTS: ContextVar[dict[Tensor, Any] | None] = ContextVar("packed_weights", default=None)
_COPIES = WeakTensorKeyDictionary()


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def weights_held_still(example: Tensor) -> Iterator[None]:
    """Promise that weights like `example` neither change nor need gradients, as in one roll-out.

    A CPU's bfloat16 kernel lays each matrix out anew in every call. Under this promise that happens once.
    """
    pays = example.is_cpu and example.dtype == torch.bfloat16 and has_fast_bfloat16(example.device)
    before = _PACKED_WEIGHTS.set({} if pays else None)
    try:
        yield
    finally:
        _PACKED_WEIGHTS.reset(before)


def row_multiple() -> int:
    """A CPU compiles a bfloat16 kernel for each size of matrix, so there it pays to round the sizes up."""
    return 16 if torch.is_autocast_enabled("cpu") or _PACKED_WEIGHTS.get() is not None else 1


def linear(vectors: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Equals `functional.linear`."""
    packed = _PACKED_WEIGHTS.get()
    if packed is None:
        return functional.linear(vectors, weight, bias)
    if weight not in packed:
        packed[weight] = _pack(weight)
    return _packed_linear(vectors, packed[weight], bias)


def linear_by_group(vectors: Tensor, weights: Tensor) -> Tensor:
    """Map vectors (rows, groups, inputs) by each group's matrix in weights (groups, outputs, inputs)."""
    packed = _PACKED_WEIGHTS.get()
    if packed is None:
        return torch.einsum("rgi,goi->rgo", vectors, weights)
    if weights not in packed:
        packed[weights] = [_pack(matrix) for matrix in weights]
    groups = zip(vectors.unbind(1), packed[weights], strict=True)
    return torch.stack([_packed_linear(group, matrix, None) for group, matrix in groups], dim=1)


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """Equals `scaled_dot_product_attention`, whose half-precision CPU kernel is several times slower."""
    if not queries.is_cpu or keys.dtype == torch.float32:
        fused = functional.scaled_dot_product_attention
        return fused(queries.to(keys.dtype), keys, values, mask, is_causal=causal).to(queries.dtype)
    scores = (queries / math.sqrt(queries.size(3))) @ keys.transpose(2, 3)
    if causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None and not mask.all():
        scores += torch.where(mask, 0, -math.inf).to(scores.dtype)
    return scores.softmax(dim=3) @ values


def recurrence(layer: torch.nn.RNNBase, inputs: Tensor, first_state: list[Tensor] | None = None) -> Tensor:
    """Equals `layer(inputs, first_state)[0]`.

    Under any autocast cuDNN would run in float16, whose gradients underflow without a loss scale.
    """
    with torch.autocast("cuda", enabled=False) if inputs.is_cuda else nullcontext():
        dtype = next(layer.parameters()).dtype if inputs.is_cuda else inputs.dtype
        return layer(inputs.to(dtype), first_state and [part.to(dtype) for part in first_state])[0]


def copy_on(device: torch.device, constant: Tensor) -> Tensor:
    """Equals `constant.to(device)`, but copies once. Its owner holds no copy, and so can be pickled."""
    if constant.device == device:
        return constant
    copies = _COPIES.setdefault(constant, {})
    if device not in copies:
        copies[device] = constant.to(device)
    return copies[device]


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight.default(weight)


def _packed_linear(vectors: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(vectors, packed, bias, "none", [], "")
