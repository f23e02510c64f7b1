"""Wins, ties and losses. Votes on one image are not independent, so the bootstrap resamples images."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from osct_plugin.metrics import significance
from osct_plugin.metrics.statistics import Statistics


def tally(votes: Iterable[tuple[str, int]]) -> dict[str, tuple[int, float, list[float] | None]]:
    """From each vote's image and outcome, to each row's count, its percentage and that one's 95% interval."""
    by_image = defaultdict(list)
    for image, outcome in votes:
        by_image[image].append(outcome)
    wins, ties, losses = np.array([[found.count(n) for n in (1, 0, -1)] for found in by_image.values()]).T
    counts = {"win": wins, "tie": ties, "loss": losses, "win less loss": wins - losses}
    shares = [
        Statistics.percent(count.tolist(), (wins + ties + losses).tolist()) for count in counts.values()
    ]
    drawn = significance.resampled_scores(shares, 10 * significance.RESAMPLES, seed=1)
    return {
        name: (int(counts[name].sum()), share.score, significance.interval(scores) if len(wins) > 1 else None)
        for name, share, scores in zip(counts, shares, drawn, strict=True)
    }
