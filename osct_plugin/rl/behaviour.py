"""The behaviour policy, frozen or tracking the target."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed, nn

if TYPE_CHECKING:
    from osct_plugin.models.base import Captioner


class BehaviourPolicy:
    """Owns its network and its Adam.

    It is no `nn.Module`, so that fairseq keeps it out of the target's optimiser, clipping and precision.
    """

    CLIP_NORM = 1.0

    def __init__(self, model: "Captioner", tracking_rate: float | None) -> None:
        """`tracking_rate` is a multiple of the target's learning rate, or `None` for a frozen policy."""
        self.tracks = tracking_rate is not None
        # It stays in training mode for cuDNN's sake, and never uses dropout.
        self.model = model.train().requires_grad_(self.tracks)
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.eval()
        self._rate = tracking_rate or 0.0
        self._optimiser: Any = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), fused=True)

    def step(self, target_rate: float, total_scale: float) -> None:
        """Step on the mean gradient of this update's batches on every rank.

        `total_scale` counts this rank's batches, each times the loss scale of its backward pass.
        """
        if not self.tracks:
            return
        gradients = [weights.grad for weights in self.model.parameters() if weights.grad is not None]
        if distributed.is_initialized():
            total_scale *= distributed.get_world_size()
            total = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(total)
            parts = total.split([gradient.numel() for gradient in gradients])
            torch._foreach_copy_(gradients, [*map(Tensor.view_as, parts, gradients)])
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        # The fused Adam divides by the scale, which takes the mean and clips it without a pass of its own.
        # It skips a batch that overflowed in half precision, without the host waiting.
        self._optimiser.grad_scale = (norm / self.CLIP_NORM).clamp(min=total_scale)
        self._optimiser.found_inf = (~norm.isfinite()).float()
        self._optimiser.param_groups[0]["lr"] = self._rate * target_rate
        self._optimiser.step()
        self._optimiser.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimiser": self._optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self._optimiser.load_state_dict(state["optimiser"])
