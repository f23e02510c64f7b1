"""Leaving padding and finished rows out of the arithmetic."""

from dataclasses import dataclass
from math import prod

from torch import Tensor

from osct_plugin import devices


@dataclass(frozen=True)
class Packing:
    """Which places of an (images, samples, length) grid are worth computing.

    Decoders run their linear layers on those tokens alone, and go back to the grid to attend.
    """

    shape: tuple[int, ...]
    index: Tensor | None = None
    """The tokens' places in the flattened grid. `None` means every place."""

    @classmethod
    def of(cls, mask: Tensor) -> "Packing":
        """`mask` is false for padding. A GPU keeps the padding, since finding it would make the host wait."""
        if not mask.is_cpu or mask.all():
            return cls(tuple(mask.shape))
        kept = mask.flatten()
        if spare := -int(kept.sum()) % devices.row_multiple():
            kept = kept | ((~kept).cumsum(dim=0) <= spare)
        return cls(tuple(mask.shape), kept.nonzero().squeeze(1))

    def pack(self, grid: Tensor) -> Tensor:
        """(images, samples, length, ...) to (tokens, ...)."""
        flat = grid.flatten(0, 2)
        return flat if self.index is None else flat.index_select(0, self.index)

    def unpack(self, packed: Tensor) -> Tensor:
        """(tokens, ...) to (images, samples, length, ...), with zeros in the places that were left out."""
        if self.index is not None:
            packed = packed.new_zeros(prod(self.shape), *packed.shape[1:]).index_copy_(0, self.index, packed)
        return packed.unflatten(0, self.shape)
