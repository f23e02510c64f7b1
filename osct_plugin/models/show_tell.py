"""Show and Tell (Vinyals et al., 2015): the "ED" model of Guo et al."""

from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor, nn

from osct_plugin.devices import recurrence
from osct_plugin.models.base import CaptionDecoder, Captioner, RegionEncoder, Tensors, register_sizes
from osct_plugin.models.layers import linear, mean_of_present, region_projection, word_embedding
from osct_plugin.models.packing import Packing
from osct_plugin.models.recurrent import RECURRENT_SIZES, RecurrentConfig


class MeanEncoder(RegionEncoder):
    def __init__(self, cfg: RecurrentConfig, feature_width: int) -> None:
        super().__init__()
        self.project = region_projection(feature_width, cfg.width, cfg.dropout)

    def encode(self, features: Tensor, present: Tensor, reference: Tensor) -> Tensors:
        return {"pooled": self.project(mean_of_present(features, present))}


class LstmDecoder(CaptionDecoder):
    """The image is the LSTM's first input, and is not seen again."""

    def __init__(self, cfg: RecurrentConfig, dictionary: Dictionary, max_length: int) -> None:
        super().__init__(dictionary, max_length, linear(cfg.width, len(dictionary)))
        self.embed = word_embedding(len(dictionary), cfg.width)
        self.lstm = nn.LSTM(cfg.width, cfg.width, batch_first=True)
        self.dropout = nn.Dropout(cfg.dropout)

    def context(self, encoded: Tensors) -> Tensors:
        blank = torch.zeros_like(encoded["pooled"])
        hidden, memory = self._cell(encoded["pooled"], blank, blank)
        return {"hidden": hidden, "memory": memory}

    def teacher_forced(self, previous: Tensor, context: Tensors, packing: Packing) -> Tensor:
        words = self.dropout(self.embed(previous)).flatten(0, 1)
        first = self.start(context, previous.size(1))
        states = recurrence(self.lstm, words, [part.view(1, len(words), -1) for part in first.values()])
        return self.dropout(packing.pack(states.unflatten(0, previous.shape[:2])))

    def start(self, context: Tensors, samples: int) -> Tensors:
        return {name: context[name][:, None, None].repeat(1, samples, 1, 1) for name in ("hidden", "memory")}

    def step(
        self, previous: Tensor, position: int, context: Tensors, state: Tensors, packing: Packing
    ) -> Tensor:
        words = self.dropout(self.embed(packing.pack(previous)))
        hidden, memory = self._cell(words, packing.pack(state["hidden"]), packing.pack(state["memory"]))
        state.update(hidden=packing.unpack(hidden), memory=packing.unpack(memory))
        return self.dropout(hidden)

    def _cell(self, inputs: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        weights: Any = self.lstm.all_weights[0]
        return torch.lstm_cell(inputs, (hidden, memory), *weights)


class ShowTell(Captioner):
    @classmethod
    def build_model(cls, cfg: RecurrentConfig, task: Any) -> "ShowTell":
        encoder = MeanEncoder(cfg, task.feature_width)
        return cls(encoder, LstmDecoder(cfg, task.target_dictionary, task.max_length))


register_sizes("show_tell", ShowTell, **RECURRENT_SIZES)
