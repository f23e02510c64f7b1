"""A GRU that attends after its recurrence, so that a teacher-forced pass is a plain GRU."""

from collections.abc import Callable
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor, nn

from osct_plugin import devices
from osct_plugin.models import gru_steps
from osct_plugin.models.adaptive_softmax import AdaptiveSoftmax
from osct_plugin.models.base import CaptionDecoder, Captioner, PoolingEncoder, Tensors, register_sizes
from osct_plugin.models.layers import attend_to_regions, linear, word_embedding
from osct_plugin.models.packing import Packing
from osct_plugin.models.recurrent import RECURRENT_SIZES, RecurrentConfig
from osct_plugin.models.tokens_in_use import OutputInUse, RowsInUse


class GruDecoder(CaptionDecoder):
    shares_prefixes = True

    def __init__(
        self,
        cfg: RecurrentConfig,
        dictionary: Dictionary,
        max_length: int,
        tokens_in_use: list[int] | None,
        output_layer: Callable[[int, int], nn.Module] = linear,
    ) -> None:
        if tokens_in_use:
            sizes = torch.tensor(tokens_in_use), len(dictionary), cfg.width
            super().__init__(dictionary, max_length, OutputInUse(*sizes))
            self.embed: nn.Module = RowsInUse(*sizes)
        else:
            super().__init__(dictionary, max_length, output_layer(cfg.width, len(dictionary)))
            self.embed = word_embedding(len(dictionary), cfg.width)
        self.gru = nn.GRU(2 * cfg.width, cfg.width, batch_first=True)
        self.key = linear(cfg.width, cfg.width)
        self.combine = linear(2 * cfg.width, cfg.width)
        self.dropout = nn.Dropout(cfg.dropout)

    def context(self, encoded: Tensors) -> Tensors:
        keys = self.key(encoded["regions"])
        # `combine` is linear in what is seen, so its half for that is applied once to each region.
        values = devices.linear(encoded["regions"], self.combine.weight.chunk(2, dim=1)[1], self.combine.bias)
        weight, _, bias, _ = self._gru_weights()
        from_image = devices.linear(encoded["pooled"], weight.chunk(2, dim=1)[1], bias)
        context = {"keys": keys, "values": values, "from_image": from_image}
        return context | {name: encoded[name] for name in ("present", "pooled")}

    def teacher_forced(self, previous: Tensor, context: Tensors, packing: Packing) -> Tensor:
        words = self.dropout(self.embed(previous))
        if devices.has_fused_gru(words):
            inputs = torch.cat([words, context["pooled"][:, None, None].expand_as(words)], dim=3)
            states = devices.recurrence(self.gru, inputs.flatten(0, 1))
        else:
            _, weight, _, bias = self._gru_weights()
            from_input = packing.unpack(self._from_input(packing.pack(words), context, packing))
            by_step = from_input.flatten(0, 1).transpose(0, 1)
            states = gru_steps.AllSteps.apply(by_step, weight, bias).transpose(0, 1)
        return self._read_out(states.unflatten(0, previous.shape[:2]), context, packing)

    def start(self, context: Tensors, samples: int) -> Tensors:
        images, width = context["pooled"].shape
        return {"hidden": context["pooled"].new_zeros(images, samples, 1, width)}

    def step(
        self, previous: Tensor, position: int, context: Tensors, state: Tensors, packing: Packing
    ) -> Tensor:
        _, weight, _, bias = self._gru_weights()
        from_input = self._from_input(self.dropout(self.embed(packing.pack(previous))), context, packing)
        hidden, *_ = gru_steps.step(from_input, packing.pack(state["hidden"]), weight, bias)
        state["hidden"] = packing.unpack(hidden)
        return self._read_out(state["hidden"], context, packing)

    def _gru_weights(self) -> list[Any]:
        """The weights of the input and of the state, and then their biases."""
        return self.gru.all_weights[0]

    def _from_input(self, words: Tensor, context: Tensors, packing: Packing) -> Tensor:
        """The GRU's projection of each word (tokens, width) with its image's pooled regions beside it."""
        from_image = packing.pack(context["from_image"][:, None, None].expand(*packing.shape, -1))
        return devices.linear(words, self._gru_weights()[0].chunk(2, dim=1)[0], None) + from_image

    def _read_out(self, states: Tensor, context: Tensors, packing: Packing) -> Tensor:
        """Let states (images, samples, length, width) query the regions."""
        seen = attend_to_regions(states, context["keys"], context["values"], context["present"])
        from_states = devices.linear(packing.pack(states), self.combine.weight.chunk(2, dim=1)[0], None)
        return self.dropout((from_states + packing.pack(seen)).tanh())


class GruCaptioner(Captioner):
    output_layer: Callable[[int, int], nn.Module] = staticmethod(linear)

    @classmethod
    def build_model(cls, cfg: RecurrentConfig, task: Any) -> "GruCaptioner":
        encoder = PoolingEncoder(task.feature_width, cfg.width, cfg.dropout)
        tokens_in_use = getattr(task, "tokens_in_use", None)
        decoder = GruDecoder(cfg, task.target_dictionary, task.max_length, tokens_in_use, cls.output_layer)
        return cls(encoder, decoder)


class GruSampler(GruCaptioner):
    """For a behaviour policy, whose time would mostly go to the logits of tokens that it seldom draws."""

    output_layer = AdaptiveSoftmax


register_sizes("gru_captioner", GruCaptioner, **RECURRENT_SIZES)
register_sizes("gru_sampler", GruSampler, **RECURRENT_SIZES)
