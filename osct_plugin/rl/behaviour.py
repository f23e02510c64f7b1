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
        self._batches = 0

    def imitate(self, target: Tensor, log_behaviour: Tensor, live: Tensor) -> None:
        """Note the cross-entropy from the target's next-word distributions (cells, words) to ours."""
        self._loss = -((target * log_behaviour).sum(dim=1) * live).sum() / live.sum()

    def backward(self, ignore_grad: bool) -> None:
        if self._loss is not None:
            (self._loss * (not ignore_grad)).backward()
            self._loss = None
            self._batches += 1

    def step(self, target_rate: float) -> None:
        """Step on the mean gradient of this update's batches on every rank."""
        if not self.tracks:
            return
        gradients = [weights.grad for weights in self.model.parameters() if weights.grad is not None]
        batches, self._batches = self._batches, 0
        if distributed.is_initialized():
            batches *= distributed.get_world_size()
            for gradient in gradients:
                distributed.all_reduce(gradient)
        torch._foreach_div_(gradients, batches)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.CLIP_NORM)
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
