"""Log-probabilities of given tokens, without ever holding (tokens, vocabulary) in float32.

The logits are read in chunks, and each chunk is overwritten with the gradient that it will need.
So every function here uses its logits up.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

CPU_CHUNK, GPU_CHUNK = 2**18, 2**24
"""Logits in a chunk: on a CPU what fits its cache, and on a GPU enough to keep the launches few."""


class Compared(NamedTuple):
    """The target policy π and the behaviour policy b at each token. Under a prior, both are masked."""

    log_trained: Tensor
    """`log_target`, or its unmasked form. It alone carries the target's gradient."""
    log_target: Tensor
    log_behaviour: Tensor
    entropy: Tensor
    kl: Tensor
    imitation: Tensor
    """Stands in for `-(π.detach() * log b).sum(1)`: it has that gradient, and its own value is left at 0."""


class Logits:
    """Logits (tokens, vocabulary) that are read, and given their gradient, a chunk at a time."""

    def __init__(self, whole: Tensor) -> None:
        self._source, self._gradient = whole, whole.detach()
        self.rows_in_a_chunk = max(1, (CPU_CHUNK if whole.is_cpu else GPU_CHUNK) // whole.size(1))

    def chunks(self) -> list[slice]:
        rows = self.rows_in_a_chunk
        return [slice(start, start + rows) for start in range(0, len(self._source), rows)]

    def read(self, rows: slice) -> Tensor:
        return self._gradient[rows]

    def write_gradient(self, rows: slice, gradient: Tensor) -> None:
        self._gradient[rows] = gradient

    def attach(self, values: Tensor, sign: float) -> Tensor:
        """Give `values` (tokens,) the gradients that were written, times `sign`."""
        return (
            _Precomputed.apply(self._source, self._gradient, values, sign)
            if self._source.requires_grad
            else values
        )


class FrozenHeadLogits(Logits):
    """Equals `Logits(head(hidden, bias))`. No weight needs their gradient, so they never exist whole."""

    def __init__(self, hidden: Tensor, head: Any, bias: Tensor) -> None:
        self._source, self._gradient = hidden, torch.empty_like(hidden)
        self._head, self._bias = head, bias
        # With fewer rows, reading the head's weights would take longer than multiplying by them.
        self.rows_in_a_chunk = max(64, (CPU_CHUNK if hidden.is_cpu else GPU_CHUNK) // len(bias))

    def read(self, rows: slice) -> Tensor:
        return self._head(self._source.detach()[rows], self._bias)

    def write_gradient(self, rows: slice, gradient: Tensor) -> None:
        if self._source.requires_grad:
            self._gradient[rows] = gradient.to(self._head.weight.dtype) @ self._head.weight


def logits_of(decoder: Any, hidden: Tensor, bias: Tensor | None = None) -> Logits:
    """`decoder.output(hidden, bias)`."""
    if decoder.is_frozen:
        return FrozenHeadLogits(hidden, decoder.output, decoder.output.bias if bias is None else bias)
    return Logits(decoder.output(hidden, bias))


def log_probabilities(logits: Logits, tokens: Tensor) -> Tensor:
    """Equals `logits.float().log_softmax(1).gather(1, tokens)`."""
    found = [
        _keep_gradient(logits, rows, *_distribution(logits.read(rows)), tokens[rows, None])
        for rows in logits.chunks()
    ]
    return logits.attach(torch.cat(found), -1.0)


def compare_policies(
    target: Logits, behaviour: Logits | None, tokens: Tensor, prior: Tensor | None, unmasked: bool
) -> Compared:
    """Compare two policies' logits at the sampled tokens, in float32.

    Args:
        behaviour: `None` if the target drew the samples.
        prior: a bias for both policies' logits.
        unmasked: leave the prior out of `log_trained`.
    """
    found = []
    for rows in target.chunks():
        target_logits, drawn, bias = (
            target.read(rows),
            tokens[rows, None],
            None if prior is None else prior[rows],
        )
        pi, log_pi = _distribution(target_logits, bias)
        entropy = -(pi * log_pi).sum(dim=1)
        at_target = at_behaviour = log_pi.gather(1, drawn).squeeze(1)
        kl = torch.zeros_like(entropy)
        if behaviour is not None:
            b, log_b = _distribution(behaviour.read(rows), bias)
            at_behaviour = log_b.gather(1, drawn).squeeze(1)
            kl = log_b.sub_(log_pi).mul_(b).sum(dim=1)
            behaviour.write_gradient(rows, b.sub_(pi))
        trained = _distribution(target_logits) if unmasked and bias is not None else (pi, log_pi)
        found.append((_keep_gradient(target, rows, *trained, drawn), at_target, at_behaviour, entropy, kl))
    log_trained, log_target, log_behaviour, entropy, kl = map(torch.cat, zip(*found, strict=True))
    imitation = torch.zeros_like(kl) if behaviour is None else behaviour.attach(torch.zeros_like(kl), 1.0)
    return Compared(target.attach(log_trained, -1.0), log_target, log_behaviour, entropy, kl, imitation)


def _distribution(logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    # A second softmax is cheaper than `exp`, which on a CPU takes ten times as long where it underflows.
    logits = logits.float() if bias is None else logits + bias
    return logits.softmax(dim=1), logits.log_softmax(dim=1)


def _keep_gradient(logits: Logits, rows: slice, probs: Tensor, log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Give the tokens' log-probabilities, and write the gradient of their negatives."""
    logits.write_gradient(rows, probs.scatter_(1, tokens, probs.gather(1, tokens) - 1))
    return log_probs.gather(1, tokens).squeeze(1)


class _Precomputed(torch.autograd.Function):
    """`values` (tokens,), whose gradients for the rows of `source` are `sign` times `gradients`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, gradients: Tensor, values: Tensor, sign: float) -> Tensor:
        ctx.save_for_backward(gradients)
        ctx.sign = sign
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (gradients,) = ctx.saved_tensors
        for rows in Logits(gradients).chunks():
            gradients[rows].mul_(ctx.sign * gradient[rows, None])
        return gradients, None, None, None
