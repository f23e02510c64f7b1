"""Drawing the next token of each text."""

import torch
from torch import Tensor

from osct_plugin.models.adaptive_softmax import AdaptiveSoftmax

BLOCK = 128


def draw_words(logits: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A draw from the softmax of each row of logits, and its log-probability.

    Args:
        logits: (rows, words), which may be overwritten.
        rows: on a CPU, each draw's row, if some rows are drawn from more than once.
    """
    if not logits.is_cpu:
        # Gumbel-max: the largest of the logits, each with this noise added, is such a draw.
        uniform = torch.rand_like(logits).clamp_(min=1e-20)
        drawn = (logits - uniform.log_().neg_().log_()).max(dim=1).indices
        return drawn, logits.log_softmax(dim=1).gather(1, drawn.unsqueeze(1)).squeeze(1)
    # On a CPU both noise and a running sum are slow over every word, so a block of words is drawn first.
    probs, words = torch.softmax(logits, dim=1, out=logits), logits.size(1)
    rows = torch.arange(len(probs)) if rows is None else rows
    whole, rest = probs.split([words - words % BLOCK, words % BLOCK], dim=1)
    sums = [whole.unflatten(1, (words // BLOCK, BLOCK)).sum(dim=2), rest.sum(dim=1, keepdim=True)]
    first = BLOCK * _draw_in_proportion(torch.cat(sums, dim=1)[rows])
    in_block = first.unsqueeze(1) + torch.arange(BLOCK)
    block_probs = probs[rows.unsqueeze(1), in_block.clamp(max=words - 1)] * (in_block < words)
    drawn = first + _draw_in_proportion(block_probs)
    return drawn, probs[rows, drawn].log()


def _draw_in_proportion(weights: Tensor) -> Tensor:
    cumulative = weights.cumsum(dim=1)
    points = torch.rand(len(weights), 1).clamp_(max=1 - 1e-6) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True).squeeze(1)


def draw_by_cluster(
    output: AdaptiveSoftmax, vectors: Tensor, bias: Tensor, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """As `draw_words(output(vectors, bias), rows)`, but a cluster's logits are only for rows that chose it.

    Finding those rows would make a GPU's host wait, so this is for a CPU.
    """
    words, log_probs = draw_words(output.head_logits(vectors, bias).float(), rows)
    chosen = words - output.frequent
    for cluster, tokens in enumerate(output.clusters):
        (draws,) = (chosen == cluster).nonzero(as_tuple=True)
        if len(draws):
            logits = output.cluster_logits(cluster, vectors[draws if rows is None else rows[draws]], bias)
            places, log_probs_within = draw_words(logits.float())
            words[draws] = tokens.start + places
            log_probs[draws] += log_probs_within
    return words, log_probs
