"""Decoding without gradients: one loop over steps, for every model."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import parametrize

from osct_plugin.hardware import has_fast_bfloat16
from osct_plugin.models.base import CaptionDecoder, Tensors
from osct_plugin.models.packing import Packing
from osct_plugin.priors.constraint import Constraint

BLOCK = 64


def roll_out(
    decoder: CaptionDecoder,
    context: Tensors,
    sampled: int,
    greedy: bool,
    temperature: float = 1.0,
    constraint: Constraint | None = None,
) -> Tensor:
    """Draw `sampled` texts for each image and then, if `greedy`, its greedy text, all in one batch.

    On a CPU finished rows are dropped. Elsewhere every shape is fixed, so that the loop can be captured.

    Returns:
        Tokens (images, sampled + greedy, length), padded after the end token. A cut text has no end token.
    """
    with torch.inference_mode(), parametrize.cached():
        words = _steps(decoder, context, sampled, greedy, temperature, constraint)
    # Joined out here, so that the rescoring may keep them for its backward pass.
    return torch.cat(words, dim=2)


def _steps(
    decoder: CaptionDecoder,
    context: Tensors,
    sampled: int,
    greedy: bool,
    temperature: float,
    constraint: Constraint | None,
) -> list[Tensor]:
    pad, end = decoder.dictionary.pad(), decoder.dictionary.eos()
    part = next(iter(context.values()))
    previous = torch.full((len(part), sampled + greedy, 1), end, device=part.device)
    is_greedy = (
        (torch.arange(sampled + greedy, device=part.device) >= sampled).unsqueeze(1).expand_as(previous)
    )
    unfinished = torch.ones_like(previous, dtype=torch.bool)
    state = decoder.start(context, sampled + greedy)
    texts = [previous]
    memory: dict[str, Any] = {}
    for position in range(decoder.max_length):
        live = Packing.of(unfinished)
        hidden = decoder.step(previous, position, context, state, live)
        logits = decoder.policy_logits(hidden, temperature).float()
        if constraint:
            prefixes = live.pack(torch.stack(texts, dim=3))
            logits.add_(constraint.allowed(prefixes, memory).bias, alpha=1 / temperature)
        if greedy and position == 0:
            # fairseq-generate never writes an empty text, and validation must agree with it.
            logits[:, end].masked_fill_(live.pack(is_greedy), -math.inf)
        words = draw_words(logits) if sampled else logits.max(dim=1).indices
        if sampled and greedy:
            words = torch.where(live.pack(is_greedy), logits.max(dim=1).indices, words)
        previous = live.unpack(words).masked_fill(~unfinished, pad)
        texts.append(previous)
        unfinished = unfinished & (previous != end)
        if unfinished.is_cpu and not unfinished.any():
            break
    return texts[1:]


def draw_words(logits: Tensor) -> Tensor:
    """One draw from the softmax of each row of logits (rows, words)."""
    if not logits.is_cpu:
        # Gumbel-max: the largest of the logits, each with this noise added, is such a draw.
        return (logits - torch.rand_like(logits).clamp_(min=1e-20).log_().neg_().log_()).max(dim=1).indices
    # On a CPU both noise and a running sum are slow over every word, so a block of words is drawn first.
    blocks = functional.pad(logits.softmax(dim=1), (0, -logits.size(1) % BLOCK)).unflatten(1, (-1, BLOCK))
    block = _draw_in_proportion(blocks.sum(dim=2))
    return block * BLOCK + _draw_in_proportion(blocks[torch.arange(len(block)), block])


def _draw_in_proportion(weights: Tensor) -> Tensor:
    cumulative = weights.cumsum(dim=1)
    points = torch.rand(len(weights), 1).clamp_(max=1 - 1e-6) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True).squeeze(1)


class Sampler:
    """One policy's roll-outs. Under autocast they run on a half-precision twin, which casts nothing."""

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature
        self._twin: CaptionDecoder | None = None

    @torch.no_grad()
    def __call__(
        self,
        decoder: CaptionDecoder,
        context: Tensors,
        sampled: int,
        greedy: bool,
        constraint: Constraint | None = None,
    ) -> Tensor:
        device = "cuda" if decoder.banned.is_cuda else "cpu"
        if not torch.is_autocast_enabled(device):
            return roll_out(decoder, context, sampled, greedy, self.temperature, constraint)
        half = torch.get_autocast_dtype(device)
        if self._twin is None:
            self._twin = copy.deepcopy(decoder).to(half).eval().requires_grad_(False)
        torch._foreach_copy_(list(self._twin.parameters()), list(decoder.parameters()))
        if (device, half) == ("cpu", torch.bfloat16) and has_fast_bfloat16(decoder.banned.device):
            for layer in self._twin.modules():
                getattr(layer, "prepack", lambda: None)()
        context = {
            name: part.to(half) if part.is_floating_point() else part for name, part in context.items()
        }
        with torch.autocast(device, enabled=False):
            return roll_out(self._twin, context, sampled, greedy, self.temperature, constraint)
