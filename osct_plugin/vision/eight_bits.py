"""Linear layers in 8-bit integers, which an x86 CPU multiplies twice as fast as floats."""

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

BLOCK = 32
_ROTATION = torch.tensor(hadamard(BLOCK), dtype=torch.float32) / BLOCK**0.5
_LARGEST_WEIGHT = 63
"""Without VNNI a CPU adds two products in 16 bits, which larger weights would overflow."""


def are_fast() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def convert(model: nn.Module) -> None:
    # Patches come out of their convolution transposed, and every layer's norm would copy them.
    model.get_submodule("embeddings").register_forward_hook(lambda layer, given, made: made.contiguous())
    for path, layer in [*model.named_modules()]:
        if type(layer) is nn.Linear and layer.in_features % BLOCK == 0:
            model.set_submodule(path, EightBitLinear(layer))


class EightBitLinear(nn.Module):
    """Nearly equals the layer, without gradients. Each row has its own scale, so no photo affects another.

    A few of a vision tower's channels are huge, and would leave the rest few levels. Rotating inputs and
    weights alike spreads them out, and leaves the product as it was (Ashkboos et al., 2024, QuaRot).
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight, scales = _rotated(layer.weight.detach(), _LARGEST_WEIGHT)
        self._weight = torch.ops.onednn.qlinear_prepack(weight.round_().to(torch.int8), None)
        self._scales, self._zeros = scales.flatten(), torch.zeros(len(weight), dtype=torch.long)
        self._bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()

    def forward(self, vectors: Tensor) -> Tensor:
        rows, scales = _rotated(vectors, 127)
        levels, weights = rows.add_(128.5).to(torch.uint8), (self._weight, self._scales, self._zeros)
        products = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 128, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self._bias, products, scales, out=products).view(*vectors.shape[:-1], -1)


def _rotated(vectors: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Rows (rows, width) that reach to `largest`, and the scales (rows, 1) that they were divided by."""
    rows = (vectors.reshape(-1, BLOCK) @ _ROTATION).view(-1, vectors.size(-1))
    reach = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True))
    scales = reach.clamp_(min=1e-12) / largest
    return rows.mul_(1 / scales), scales
