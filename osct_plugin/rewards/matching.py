"""`match` as a reward, over one split's examples."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from osct_plugin.metrics.match import Match
from osct_plugin.sources.example import Example


@cache
def shared_match(is_exact: bool) -> Match:
    """One for the whole process. No dataset holds it, so no loader's worker is sent a copy."""
    with torch.random.fork_rng([]):
        return Match(is_exact)


class MatchReward:
    """A photo is embedded when its first text is scored, and kept."""

    def __init__(self, examples: Sequence[Example], is_exact: bool) -> None:
        self._examples, self._is_exact = examples, is_exact
        self._photos: dict[int, Tensor] = {}

    def __call__(self, texts: Sequence[str], rows: Sequence[int]) -> list[float]:
        """The cosines. Those of one photo's texts are too close to be rounded to half precision."""
        match = shared_match(self._is_exact)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            for row in {*rows} - self._photos.keys():
                self._photos[row] = match.embed(self._examples[row].images)
            return [score / 100 for score in match(texts, [self._photos[row] for row in rows])]
