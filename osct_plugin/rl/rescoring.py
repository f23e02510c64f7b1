"""Log-probabilities of given words, without ever holding (cells, words) in float32.

The logits are read in chunks, and each chunk is overwritten with the gradient that it will need.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

CPU_CHUNK, GPU_CHUNK = 2**18, 2**24
"""Logits in a chunk: on a CPU what fits its cache, and on a GPU enough to keep the launches few."""


@dataclass
class Rescored:
    """Each is (cells,), in float32. Under a prior, π and b are the masked policies."""

    log_trained: Tensor
    """The log-probability that carries the target's gradient."""
    log_target: Tensor
    log_behaviour: Tensor
    entropy: Tensor
    kl: Tensor
    imitation: Tensor | None
    """Is 0, but has the gradient of the cross-entropy from π to b, if b is being trained."""


def log_probabilities(logits: Tensor, words: Tensor) -> Tensor:
    """The log-softmax of logits (cells, vocabulary) at words (cells,). This uses the logits up."""
    found = []
    for chunk, wanted in _chunks(logits.detach(), words.unsqueeze(1)):
        found.append(_keep_gradient(chunk, *_distribution(chunk), wanted))
    return _Precomputed.apply(logits, torch.cat(found), -1.0)


def rescore(
    target: Tensor,
    behaviour: Tensor | None,
    words: Tensor,
    prior: Tensor | None = None,
    unmasked: bool = False,
) -> Rescored:
    """Compare the policies' logits (cells, vocabulary) at the sampled words. This uses the logits up.

    Args:
        behaviour: `None` if the target drew the samples.
        prior: a bias for both policies' logits.
        unmasked: leave the prior out of `log_trained`.
    """
    found = []
    parts = _chunks(
        target.detach(), None if behaviour is None else behaviour.detach(), words.unsqueeze(1), prior
    )
    for ours, theirs, drawn, bias in parts:
        pi, log_pi = _distribution(ours, bias)
        entropy = -(pi * log_pi).sum(dim=1)
        at_target = at_behaviour = log_pi.gather(1, drawn).squeeze(1)
        kl = torch.zeros_like(entropy)
        if theirs is not None:
            b, log_b = _distribution(theirs, bias)
            at_behaviour = log_b.gather(1, drawn).squeeze(1)
            kl = log_b.sub_(log_pi).mul_(b).sum(dim=1)
            theirs.copy_(b.sub_(pi))
        trained = _distribution(ours) if unmasked and bias is not None else (pi, log_pi)
        found.append((_keep_gradient(ours, *trained, drawn), at_target, at_behaviour, entropy, kl))
    log_trained, log_target, log_behaviour, entropy, kl = map(torch.cat, zip(*found, strict=True))
    imitation = None
    if behaviour is not None and behaviour.requires_grad:
        imitation = _Precomputed.apply(behaviour, torch.zeros_like(kl), 1.0)
    return Rescored(
        _Precomputed.apply(target, log_trained, -1.0), log_target, log_behaviour, entropy, kl, imitation
    )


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


def _keep_gradient(logits: Tensor, chances: Tensor, log_chances: Tensor, words: Tensor) -> Tensor:
    """Give the words' log-probabilities, and leave the gradient of their negatives in `logits`."""
    logits.copy_(chances.scatter_(1, words, chances.gather(1, words) - 1))
    return log_chances.gather(1, words).squeeze(1)


class _Precomputed(torch.autograd.Function):
    """`values` (cells,), whose gradients are `sign` times the rows that have been left in `logits`."""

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
