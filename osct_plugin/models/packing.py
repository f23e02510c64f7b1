"""Leaving padding and finished rows out of the arithmetic."""

from dataclasses import dataclass
from math import prod

from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """Which places of an (images, samples, length) grid hold real tokens.

    Decoders run their linear layers on those tokens alone, and go back to the grid to attend.
    """

    shape: tuple[int, ...]
    index: Tensor | None = None
    """The tokens' places in the flattened grid. `None` means every place."""

    @classmethod
    def of(cls, mask: Tensor) -> "Packing":
        """`mask` is false for padding. A GPU keeps the padding, since finding it would make the host wait."""
        packs = mask.is_cpu and not mask.all()
        return cls(tuple(mask.shape), mask.flatten().nonzero().squeeze(1) if packs else None)

    def pack(self, grid: Tensor) -> Tensor:
        """(images, samples, length, ...) to (tokens, ...)."""
        flat = grid.flatten(0, 2)
        return flat if self.index is None else flat.index_select(0, self.index)

    def unpack(self, packed: Tensor) -> Tensor:
        """(tokens, ...) to (images, samples, length, ...), with zeros in the places that were left out."""
        if self.index is not None:
            packed = packed.new_zeros(prod(self.shape), *packed.shape[1:]).index_copy_(0, self.index, packed)
        return packed.unflatten(0, self.shape)
