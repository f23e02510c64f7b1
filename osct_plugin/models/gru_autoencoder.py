"""The image-guided language auto-encoder: the behaviour policy of Yan et al., equation 10."""

import logging
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor, nn

from osct_plugin.devices import recurrence
from osct_plugin.models.base import Captioner, RegionEncoder, Tensors, register_sizes
from osct_plugin.models.layers import linear, region_projection, word_embedding
from osct_plugin.models.packing import Packing
from osct_plugin.models.recurrent import RECURRENT_SIZES, AdditiveAttention, RecurrentConfig, SteppingDecoder

logger = logging.getLogger(__name__)


class ReferenceEncoder(RegionEncoder):
    def __init__(self, cfg: RecurrentConfig, feature_width: int, dictionary: Dictionary) -> None:
        super().__init__()
        self.pad = dictionary.pad()
        self.project = region_projection(feature_width, cfg.width, cfg.dropout)
        self.embed = word_embedding(len(dictionary), cfg.width)
        self.dropout = nn.Dropout(cfg.dropout)
        self.gru = nn.GRU(cfg.width, cfg.width, batch_first=True)

    def encode(self, features: Tensor, present: Tensor, reference: Tensor) -> Tensors:
        states = recurrence(self.gru, self.dropout(self.embed(reference)))
        last = (reference != self.pad).sum(dim=1) - 1
        text = states.take_along_dim(last[:, None, None], dim=1).squeeze(1)
        return {"regions": self.project(features), "present": present, "text": text}


class AttendingGruDecoder(SteppingDecoder):
    """Scores each region from itself, the encoded text and the last state, then reads it with the word."""

    def __init__(self, cfg: RecurrentConfig, dictionary: Dictionary, max_length: int) -> None:
        super().__init__(dictionary, max_length, linear(cfg.width, len(dictionary)))
        self.embed = word_embedding(len(dictionary), cfg.width)
        self.from_text = linear(cfg.width, cfg.width)
        self.attention = AdditiveAttention(cfg.width)
        self.cell = nn.GRUCell(2 * cfg.width, cfg.width)
        self.dropout = nn.Dropout(cfg.dropout)

    def context(self, encoded: Tensors) -> Tensors:
        keys = self.attention.from_region(encoded["regions"]) + self.from_text(encoded["text"]).unsqueeze(1)
        return {"keys": keys} | {name: encoded[name] for name in ("regions", "present", "text")}

    def start(self, context: Tensors, samples: int) -> Tensors:
        return {"hidden": context["text"][:, None, None].repeat(1, samples, 1, 1)}

    def step(
        self, previous: Tensor, position: int, context: Tensors, state: Tensors, packing: Packing
    ) -> Tensor:
        hidden = packing.pack(state["hidden"])
        words = self.dropout(self.embed(packing.pack(previous)))
        hidden = self.cell(torch.cat([words, self.attention(hidden, context, packing)], dim=1), hidden)
        state["hidden"] = packing.unpack(hidden)
        return self.dropout(hidden)


class GruAutoencoder(Captioner):
    reads_reference = True

    @classmethod
    def build_model(cls, cfg: RecurrentConfig, task: Any) -> "GruAutoencoder":
        logger.info("gru_autoencoder reads a reference, so its scores are reconstruction scores.")
        encoder = ReferenceEncoder(cfg, task.feature_width, task.target_dictionary)
        return cls(encoder, AttendingGruDecoder(cfg, task.target_dictionary, task.max_length))


register_sizes("gru_autoencoder", GruAutoencoder, **RECURRENT_SIZES)
