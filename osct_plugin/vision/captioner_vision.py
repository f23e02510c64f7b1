"""A pretrained captioner as an extractor."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from osct_plugin import eight_bits
from osct_plugin.devices import has_fast_bfloat16
from osct_plugin.vision import captioners, views
from osct_plugin.vision.extractors import BATCH_SIZE, Extractor, ExtractorOptions, refuse
from osct_plugin.vision.origins import moved


class CaptionerVision(Extractor):
    """A pretrained captioner's vision tower and connector, whose regions are its language model's inputs."""

    def __init__(self, options: ExtractorOptions, commit: str | None) -> None:
        refuse(options, "its own regions", "grid", "pooling", "regions")
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        config = captioners.load_config(options.name, commit)
        if self._device.type == "cuda":
            hurries = options.precision != "float32"
        else:
            hurries = options.precision == "auto" and config.vision_config.hidden_size >= eight_bits.NARROWEST
        dtype = torch.bfloat16 if hurries and has_fast_bfloat16(self._device) else torch.float32
        if options.recorded:
            self.identity = moved(options.recorded, options.name)
        else:
            self.identity = captioners.new_identity(options.name, commit)
        processor = captioners.recorded_processor(self.identity)
        model = captioners.recorded_model(self.identity, dtype)
        if not options.recorded:
            self.identity["end_token"] = captioners.end_token(model, processor)
        # The language model is most of the weights, and has no part in this.
        unused = model.get_decoder(), model.get_output_embeddings()
        for path in [path for path, module in model.named_modules() if module in unused]:
            model.set_submodule(path, torch.nn.Identity())
        self._processor, self._model = processor.image_processor, model.to(self._device)
        self._blank = self._processed(Image.new("RGB", (64, 64)))
        # What 8 bits cost has been measured only for such towers.
        suits = config.model_type in captioners.PLAIN_FAMILIES and eight_bits.are_fast(self._device)
        if hurries and suits and dtype == torch.float32:
            tower = model.get_encoder(modality="image")
            # Patches come out of their convolution transposed, and every layer's norm would copy them.
            tower.embeddings.register_forward_hook(lambda layer, given, made: made.contiguous())
            eight_bits.convert(tower)

    @property
    def side(self) -> int:
        return views.square_of(self._processor) or self._blank["pixel_values"].size(-1)

    def view(self, photo: Image.Image) -> tuple[np.ndarray, tuple[int, int]]:
        return self._processed(photo)["pixel_values"].numpy(), photo.size

    def _processed(self, photo: Image.Image) -> Any:
        photos = self._processor
        return photos(images=[views.squeezed(photos, photo)], return_tensors="pt", **views.options_of(photos))

    def __call__(self, pixels: Tensor) -> tuple[Tensor, None]:
        regions, grid = [], self._blank.get(views.GRID)
        # One at a time, since each is a thousand patches, and a batch would only take more memory.
        for part in pixels.to(self._device, self._model.dtype).split(
            1 if self._device.type == "cpu" else BATCH_SIZE
        ):
            grids = None if grid is None else grid.repeat(len(part), 1).to(self._device)
            regions.append(views.regions_of(self._model, part.flatten(0, 1), grids))
        return torch.cat(regions).float(), None
