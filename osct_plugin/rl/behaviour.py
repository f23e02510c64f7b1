"""The behaviour policy, frozen or tracking the target."""

from typing import Any

import torch
from torch import Tensor, distributed

from osct_plugin.models.base import Captioner


class BehaviourPolicy:
    """Owns its network and its Adam.

    It is no `nn.Module`, so that fairseq keeps it out of the target's optimiser, clipping and precision.
    """

    CLIP_NORM = 1.0

    def __init__(self, model: Captioner, tracking_rate: float | None) -> None:
        """`tracking_rate` is a multiple of the target's learning rate, or `None` for a frozen policy."""
        self.tracks = tracking_rate is not None
        # It stays in training mode for cuDNN's sake, and never uses dropout.
        self.model = model.train().requires_grad_(self.tracks)
        self._rate = tracking_rate or 0.0
        self._optimiser = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), fused=True)
        self._loss: Tensor | None = None
        self.batches = 0
        """How many have added their gradients since the last step."""

    def imitate(self, imitation: Tensor, live: Tensor) -> None:
        """Note the loss: the mean of `Rescored.imitation` over the live cells."""
        self._loss = (imitation * live).sum() / live.sum()

    def take_loss(self) -> Tensor:
        loss, self._loss = self._loss, None
        assert loss is not None
        return loss

    def backward(self, ignore_grad: bool) -> None:
        if self._loss is not None:
            (self.take_loss() * (not ignore_grad)).backward()
            self.batches += 1

    def step(self, target_rate: float) -> None:
        """Step on the mean gradient of this update's batches on every rank."""
        if not self.tracks:
            return
        gradients = [weights.grad for weights in self.model.parameters() if weights.grad is not None]
        batches, self.batches = self.batches, 0
        if distributed.is_initialized():
            batches *= distributed.get_world_size()
            total = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(total)
            parts = total.split([gradient.numel() for gradient in gradients])
            torch._foreach_copy_(gradients, [*map(Tensor.view_as, parts, gradients)])
        torch._foreach_div_(gradients, batches)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.CLIP_NORM, foreach=True)
        # The fused Adam then skips a batch that overflowed in half precision, without the host waiting.
        self._optimiser.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self._optimiser.param_groups[0]["lr"] = self._rate * target_rate
        self._optimiser.step()
        self._optimiser.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimiser": self._optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self._optimiser.load_state_dict(state["optimiser"])
