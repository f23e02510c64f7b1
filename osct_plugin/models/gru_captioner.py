"""A GRU that attends after its recurrence, so that a teacher-forced pass is one fused GRU call."""

from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor, nn

from osct_plugin.devices import recurrence
from osct_plugin.models.base import CaptionDecoder, Captioner, PoolingEncoder, Tensors, register_sizes
from osct_plugin.models.layers import attend_to_regions, linear, word_embedding
from osct_plugin.models.packing import Packing
from osct_plugin.models.recurrent import RECURRENT_SIZES, RecurrentConfig
from osct_plugin.models.tokens_in_use import OutputInUse, RowsInUse


class GruDecoder(CaptionDecoder):
    shares_prefixes = True

    def __init__(
        self, cfg: RecurrentConfig, dictionary: Dictionary, max_length: int, tokens_in_use: list[int] | None
    ) -> None:
        if tokens_in_use:
            sizes = torch.tensor(tokens_in_use), len(dictionary), cfg.width
            super().__init__(dictionary, max_length, OutputInUse(*sizes))
            self.embed: nn.Module = RowsInUse(*sizes)
        else:
            super().__init__(dictionary, max_length, linear(cfg.width, len(dictionary)))
            self.embed = word_embedding(len(dictionary), cfg.width)
        self.gru = nn.GRU(2 * cfg.width, cfg.width, batch_first=True)
        self.key = linear(cfg.width, cfg.width)
        self.combine = linear(2 * cfg.width, cfg.width)
        self.dropout = nn.Dropout(cfg.dropout)

    def context(self, encoded: Tensors) -> Tensors:
        keys = self.key(encoded["regions"])
        values = encoded["regions"].to(keys.dtype)
        return {"keys": keys, "values": values, "present": encoded["present"], "pooled": encoded["pooled"]}

    def teacher_forced(self, previous: Tensor, context: Tensors, packing: Packing) -> Tensor:
        states = recurrence(self.gru, self._inputs(previous, context).flatten(0, 1))
        return self._read_out(states.unflatten(0, previous.shape[:2]), context, packing)

    def start(self, context: Tensors, samples: int) -> Tensors:
        images, width = context["pooled"].shape
        return {"hidden": context["pooled"].new_zeros(images, samples, 1, width)}

    def step(
        self, previous: Tensor, position: int, context: Tensors, state: Tensors, packing: Packing
    ) -> Tensor:
        inputs, hidden = packing.pack(self._inputs(previous, context)), packing.pack(state["hidden"])
        weights: Any = self.gru.all_weights[0]
        state["hidden"] = packing.unpack(torch.gru_cell(inputs, hidden, *weights))
        return self._read_out(state["hidden"], context, packing)

    def _inputs(self, previous: Tensor, context: Tensors) -> Tensor:
        words = self.dropout(self.embed(previous))
        return torch.cat([words, context["pooled"][:, None, None].expand_as(words)], dim=3)

    def _read_out(self, states: Tensor, context: Tensors, packing: Packing) -> Tensor:
        """Let states (images, samples, length, width) query the regions."""
        seen = attend_to_regions(states, context["keys"], context["values"], context["present"])
        return self.dropout(self.combine(packing.pack(torch.cat([states, seen], dim=3))).tanh())


class GruCaptioner(Captioner):
    @classmethod
    def build_model(cls, cfg: RecurrentConfig, task: Any) -> "GruCaptioner":
        encoder = PoolingEncoder(task.feature_width, cfg.width, cfg.dropout)
        tokens_in_use = getattr(task, "tokens_in_use", None)
        return cls(encoder, GruDecoder(cfg, task.target_dictionary, task.max_length, tokens_in_use))


register_sizes("gru_captioner", GruCaptioner, **RECURRENT_SIZES)
