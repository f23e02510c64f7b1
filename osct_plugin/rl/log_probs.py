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


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """Equals `logits.float().log_softmax(1).gather(1, tokens)`, for logits (tokens, vocabulary)."""
    log_probs = []
    for chunk, wanted in _chunks(logits.detach(), tokens.unsqueeze(1)):
        log_probs.append(_keep_gradient(chunk, *_distribution(chunk), wanted))
    return _Precomputed.apply(logits, torch.cat(log_probs), -1.0)


def compare_policies(
    target: Tensor, behaviour: Tensor | None, tokens: Tensor, prior: Tensor | None, unmasked: bool
) -> Compared:
    """Compare two policies' logits (tokens, vocabulary) at the sampled tokens, in float32.

    Args:
        behaviour: `None` if the target drew the samples.
        prior: a bias for both policies' logits.
        unmasked: leave the prior out of `log_trained`.
    """
    found = []
    chunks = _chunks(
        target.detach(), None if behaviour is None else behaviour.detach(), tokens.unsqueeze(1), prior
    )
    for target_logits, behaviour_logits, drawn, bias in chunks:
        pi, log_pi = _distribution(target_logits, bias)
        entropy = -(pi * log_pi).sum(dim=1)
        at_target = at_behaviour = log_pi.gather(1, drawn).squeeze(1)
        kl = torch.zeros_like(entropy)
        if behaviour_logits is not None:
            b, log_b = _distribution(behaviour_logits, bias)
            at_behaviour = log_b.gather(1, drawn).squeeze(1)
            kl = log_b.sub_(log_pi).mul_(b).sum(dim=1)
            behaviour_logits.copy_(b.sub_(pi))
        trained = _distribution(target_logits) if unmasked and bias is not None else (pi, log_pi)
        found.append((_keep_gradient(target_logits, *trained, drawn), at_target, at_behaviour, entropy, kl))
    log_trained, log_target, log_behaviour, entropy, kl = map(torch.cat, zip(*found, strict=True))
    imitation = torch.zeros_like(kl)
    if behaviour is not None and behaviour.requires_grad:
        imitation = _Precomputed.apply(behaviour, imitation, 1.0)
    log_trained = _Precomputed.apply(target, log_trained, -1.0)
    return Compared(log_trained, log_target, log_behaviour, entropy, kl, imitation)


def _chunks(logits: Tensor, *others: Tensor | None) -> list[list[Any]]:
    rows = max(1, (CPU_CHUNK if logits.is_cpu else GPU_CHUNK) // logits.size(1))
    return [
        [None if part is None else part[start : start + rows] for part in (logits, *others)]
        for start in range(0, len(logits), rows)
    ]


def _distribution(logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    # A second softmax is cheaper than `exp`, which on a CPU takes ten times as long where it underflows.
    logits = logits.float() if bias is None else logits + bias
    return logits.softmax(dim=1), logits.log_softmax(dim=1)


def _keep_gradient(logits: Tensor, probs: Tensor, log_probs: Tensor, words: Tensor) -> Tensor:
    """Give the words' log-probabilities, and leave the gradient of their negatives in `logits`."""
    logits.copy_(probs.scatter_(1, words, probs.gather(1, words) - 1))
    return log_probs.gather(1, words).squeeze(1)


class _Precomputed(torch.autograd.Function):
    """`values` (tokens,), whose gradients are `sign` times the rows that have been left in `logits`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, values: Tensor, sign: float) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.sign = sign
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = ctx.saved_tensors[0].detach()
        for chunk, scale in _chunks(rows, ctx.sign * gradient.unsqueeze(1)):
            chunk.mul_(scale)
        return rows, None, None
