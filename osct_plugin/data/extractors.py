"""Extractors turn photos into region features."""

import inspect
import math
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from osct_plugin.errors import UserError


class Extractor(Protocol):
    image_size: int
    identity: dict[str, Any]
    """All that decides the features. DATA folders and checkpoints record it."""

    def __call__(self, pixels: Tensor) -> Tensor:
        """Map (images, 3, image_size, image_size), from 0 to 1, to (images, regions, width)."""


def build_extractor(name: str, grid: int, image_size: int | None) -> Extractor:
    return Patches(grid, image_size) if name == "patches" else VisionModel(name, grid, image_size)


class Patches:
    """Raw pixels, a region for each cell of a grid."""

    def __init__(self, grid: int, image_size: int | None) -> None:
        self.grid = grid
        self.image_size = image_size or 8 * grid
        if self.image_size % grid:
            raise UserError(f"patches needs an --image-size that is a multiple of --grid {grid}.")
        self.identity = {"name": "patches", "image_size": self.image_size, "grid": grid}

    def __call__(self, pixels: Tensor) -> Tensor:
        side = self.image_size // self.grid
        cells = functional.unfold(2 * pixels - 1, side, stride=side).transpose(1, 2)
        # Models see regions as a set, so each must say where it is.
        places = side * torch.eye(self.grid**2).expand(len(pixels), -1, -1)
        return torch.cat([cells, places], dim=2)


class VisionModel:
    """A Hugging Face model's last layer, averaged over a grid, after its class token if it has one."""

    def __init__(self, name: str, grid: int, image_size: int | None) -> None:
        from transformers import AutoImageProcessor, AutoModel

        try:
            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            model = AutoModel.from_pretrained(name, trust_remote_code=False, dtype=torch.float32)
        except (OSError, ValueError, ImportError) as error:
            raise UserError(
                f"Cannot load the vision model {name}: {str(error).strip().splitlines()[0]} "
                "Check --extractor and the network, or use --extractor patches, which downloads nothing."
            ) from error
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = getattr(model, "vision_model", model).eval().to(self.device)
        self.grid = grid
        own_size = getattr(processor, "crop_size", None) or processor.size
        self.image_size = image_size or own_size.get("height") or own_size.get("shortest_edge")
        resizable = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}
        mean, std = list(processor.image_mean), list(processor.image_std)
        self.mean, self.std = torch.tensor([mean, std], device=self.device)[..., None, None]
        self.identity = {"name": name, "image_size": self.image_size, "grid": grid, "mean": mean, "std": std}

    @torch.inference_mode()
    def __call__(self, pixels: Tensor) -> Tensor:
        pixels = (pixels.to(self.device) - self.mean) / self.std
        states = self.model(pixel_values=pixels, **self.options).last_hidden_state
        if states.dim() == 4:
            return self._pool(states).cpu()
        # A class token and any register tokens come before the square of patches.
        side = math.isqrt(states.size(1))
        leading, patches = states.split([states.size(1) - side**2, side**2], dim=1)
        cells = self._pool(patches.transpose(1, 2).unflatten(2, (side, side)))
        return torch.cat([leading[:, :1], cells], dim=1).cpu()

    def _pool(self, maps: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(maps, self.grid).flatten(2).transpose(1, 2)
