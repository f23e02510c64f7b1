"""Leaving padding and finished rows out of the arithmetic."""

from dataclasses import dataclass
from math import prod

from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """The live cells of an (images, samples, length) grid of words.

    Decoders run their linear layers on the live cells alone, and go back to the grid to attend.
    """

    shape: tuple[int, ...]
    index: Tensor | None = None
    """The live cells' places in the flattened grid. `None` means every cell."""

    @classmethod
    def of(cls, live: Tensor) -> "Packing":
        """Pack on a CPU. A GPU keeps every cell: finding the live ones would make the host wait for it."""
        packs = live.is_cpu and not live.all()
        return cls(tuple(live.shape), live.flatten().nonzero().squeeze(1) if packs else None)

    def pack(self, grid: Tensor) -> Tensor:
        """(images, samples, length, ...) to (cells, ...)."""
        cells = grid.flatten(0, 2)
        return cells if self.index is None else cells.index_select(0, self.index)

    def unpack(self, cells: Tensor) -> Tensor:
        """(cells, ...) to (images, samples, length, ...), with zeros in the cells that were left out."""
        if self.index is not None:
            cells = cells.new_zeros(prod(self.shape), *cells.shape[1:]).index_copy_(0, self.index, cells)
        return cells.unflatten(0, self.shape)
