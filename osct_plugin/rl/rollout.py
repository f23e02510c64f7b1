"""Decoding without gradients: one loop over steps, for every model."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from osct_plugin.models.base import CaptionDecoder, Tensors
from osct_plugin.models.packing import Packing
from osct_plugin.priors.constraint import Constraint


@torch.no_grad()
@parametrize.cached()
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
    pad, end = decoder.dictionary.pad(), decoder.dictionary.eos()
    part = next(iter(context.values()))
    previous = torch.full((len(part), sampled + greedy, 1), end, device=part.device)
    is_greedy = (
        (torch.arange(sampled + greedy, device=part.device) >= sampled).unsqueeze(1).expand_as(previous)
    )
    unfinished = torch.ones_like(previous, dtype=torch.bool)
    state = decoder.start(context, sampled + greedy)
    texts = previous
    memory: dict[str, Any] = {}
    for position in range(decoder.max_length):
        live = Packing.of(unfinished)
        prior = constraint.allowed(live.pack(texts.unsqueeze(2)), memory).bias if constraint else None
        hidden = decoder.step(previous, position, context, state, live)
        logits = decoder.policy_logits(hidden, temperature, prior)
        if greedy and position == 0:
            # fairseq-generate never writes an empty text, and validation must agree with it.
            logits[:, end].masked_fill_(live.pack(is_greedy), -math.inf)
        if sampled:
            noise = _gumbel_noise(logits)
            logits += noise.masked_fill_(live.pack(is_greedy).unsqueeze(1), 0) if greedy else noise
        previous = live.unpack(logits.max(dim=1).indices).masked_fill(~unfinished, pad)
        texts = torch.cat([texts, previous], dim=2)
        unfinished = unfinished & (previous != end)
        if unfinished.is_cpu and not unfinished.any():
            break
    # Older versions of torch would reuse the weights that autocast cast here, without their gradients.
    torch.clear_autocast_cache()
    return texts[:, :, 1:].contiguous()


def _gumbel_noise(logits: Tensor) -> Tensor:
    """With this added, the largest logit is a draw from their softmax."""
    return torch.rand_like(logits).clamp_(min=1e-20).log_().neg_().log_().neg_()


class Sampler:
    """One policy's roll-outs: replayed as CUDA graphs on a GPU with bfloat16, and eager elsewhere."""

    MOST_GRAPHS = 8
    """Each shape of batch needs a graph with buffers of its own. Further shapes run eagerly."""

    def __init__(self, use_graphs: bool, temperature: float = 1.0) -> None:
        self.use_graphs, self.temperature = use_graphs, temperature
        self._twin: CaptionDecoder | None = None
        self._graphs: dict[tuple[object, ...], _Graph] = {}

    @torch.no_grad()
    def __call__(
        self,
        decoder: CaptionDecoder,
        context: Tensors,
        sampled: int,
        greedy: bool,
        constraint: Constraint | None = None,
    ) -> Tensor:
        draw = partial(
            roll_out, sampled=sampled, greedy=greedy, temperature=self.temperature, constraint=constraint
        )
        on_gpu = decoder.banned.is_cuda
        if not (self.use_graphs and on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)):
            return draw(decoder, context)
        twin = self.bfloat16_twin(decoder)
        context = in_bfloat16(context)
        key = (sampled, greedy, constraint, *(part.shape for part in context.values()))
        with torch.autocast("cuda", enabled=False):
            if key not in self._graphs:
                if len(self._graphs) == self.MOST_GRAPHS or (constraint and not constraint.capturable):
                    return draw(twin, context)
                self._graphs[key] = _Graph(partial(draw, twin), context)
            return self._graphs[key].replay(context)

    @torch.no_grad()
    def bfloat16_twin(self, decoder: CaptionDecoder) -> CaptionDecoder:
        """The decoder's present weights in bfloat16, always at the addresses that the graphs read."""
        if self._twin is None:
            self._twin = copy.deepcopy(decoder).bfloat16().eval().requires_grad_(False)
            # Rounding the logits would shift the odds of each word, and no weight would correct for that.
            self._twin.output.float()
            self._twin.banned = self._twin.banned.float()
        torch._foreach_copy_(list(self._twin.parameters()), list(decoder.parameters()))
        return self._twin


def in_bfloat16(context: Tensors) -> Tensors:
    return {name: part.bfloat16() if part.is_floating_point() else part for name, part in context.items()}


class _Graph:
    def __init__(self, draw: Callable[[Tensors], Tensor], context: Tensors) -> None:
        self.context = {name: part.clone() for name, part in context.items()}
        # Libraries set themselves up on their first call, which must not happen during the capture.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            draw(self.context)
        torch.cuda.current_stream().wait_stream(stream)
        self.graph = torch.cuda.CUDAGraph()
        # The loader's thread goes on pinning memory meanwhile, which the default mode forbids.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.tokens = draw(self.context)

    def replay(self, context: Tensors) -> Tensor:
        for name, part in context.items():
            self.context[name].copy_(part)
        self.graph.replay()
        return self.tokens.clone()
