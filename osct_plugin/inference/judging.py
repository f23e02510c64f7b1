"""What follows the search: choosing among an image's texts by a reward, and giving each its doubt."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from osct_plugin.errors import UserError, require
from osct_plugin.inference.doubt import Doubt
from osct_plugin.inference.inputs import is_features
from osct_plugin.metrics.match import Match
from osct_plugin.rewards.spec import Term
from osct_plugin.sources.example import Example

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caption:
    text: str
    score: float
    """The mean natural log-probability of its tokens."""
    doubt: float | None = None
    """From 0 to 1, if it was asked for. The higher it is, the sooner a person should check the text."""


class Judge:
    def __init__(self, doubt: Doubt) -> None:
        self._doubt = doubt

    @cached_property
    def _match(self) -> Match:
        return Match()

    def __call__(
        self, texts: list[Caption], example: Example, terms: Sequence[Term], count: int, doubts: bool
    ) -> list[Caption]:
        """The `count` best of one example's texts, which come the likeliest first."""
        images: Sequence[Any] = example.images
        has_photos, matches = not any(map(is_features, images)), {}
        if any(term.name == "match" for term in terms):
            require(has_photos, "--rerank match needs photos, and was given features.")
            matches = self._matches(texts, images)
        if terms:
            rewards = dict.fromkeys(texts, 0.0)
            for term in terms:
                if term.function:
                    scores = term.function([one.text for one in rewards], [example] * len(rewards))
                else:
                    scores = [matches[one] / 100 for one in rewards]
                for one, score in zip(rewards, scores, strict=True):
                    rewards[one] += term.weight * score
            texts = sorted(texts, key=lambda one: -rewards[one])
        if not doubts:
            return texts[:count]
        if has_photos and not matches and self._doubts_by_match:
            matches = self._matches(texts[:count], images)
        return [replace(one, doubt=self._doubt(one.score, matches.get(one))) for one in texts[:count]]

    @cached_property
    def _doubts_by_match(self) -> bool:
        try:
            return bool(self._doubt.match and self._match)
        except UserError as error:
            logger.warning("doubt goes by the texts' probability alone. %s", error)
            return False

    def _matches(self, texts: list[Caption], images: Sequence[Any]) -> dict[Caption, float]:
        scores = self._match([one.text for one in texts], [self._match.embed(images)] * len(texts))
        return dict(zip(texts, scores, strict=True))
