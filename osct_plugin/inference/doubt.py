"""`doubt`: how soon a person should check a text. Its scales are fitted once, on validation."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev

import numpy as np

from osct_plugin.data.digests import has_own_photos
from osct_plugin.data.folder import DataFolder
from osct_plugin.errors import UserError
from osct_plugin.inference.splits import written
from osct_plugin.metrics.match import Match
from osct_plugin.metrics.overlap import ReferenceSet
from osct_plugin.progress import tracked

logger = logging.getLogger(__name__)

MOST_EXAMPLES = 200
_AS_NORMAL = 0.85
"""With this slope tanh is close to the normal distribution's curve, but keeps more of the extremes apart."""


@dataclass(frozen=True)
class Doubt:
    """Each signal's mean and standard deviation. The defaults serve a model that has no fit of its own."""

    log_probability: Sequence[float] = (-1.0, 0.5)
    match: Sequence[float] | None = None
    """`None` where it does not help."""

    def __call__(self, log_probability: float, match: float | None = None) -> float:
        """From 0 to 1, where 0.5 is a typical validation text's."""
        signals = [(log_probability, self.log_probability)]
        if self.match and match is not None:
            signals.append((match, self.match))
        sureness = sum((value - mean) / deviation for value, (mean, deviation) in signals)
        return round((1 - math.tanh(_AS_NORMAL * sureness / len(signals) ** 0.5)) / 2, 4)

    @classmethod
    def fitted(
        cls, log_probabilities: Sequence[float], matches: Sequence[float], qualities: Sequence[float]
    ) -> "Doubt":
        """With `match` only if that orders these texts more as their qualities do."""
        alone = cls(_scale(log_probabilities))
        if not matches:
            return alone
        from scipy.stats import rankdata

        both, ranks = cls(alone.log_probability, _scale(matches)), rankdata(qualities)
        return min(
            alone, both, key=lambda one: np.dot(rankdata([*map(one, log_probabilities, matches)]), ranks)
        )


def fit_doubt(validation_texts: Path, data: DataFolder) -> Doubt:
    examples, words = data.examples("valid")[:MOST_EXAMPLES], data.vocabulary.segmenter.words
    scores, texts = zip(*written(validation_texts)[:MOST_EXAMPLES], strict=True)
    references = ReferenceSet([[*map(words, one.references)] for one in examples], None)
    qualities = [references.cider(row, words(text)) for row, text in enumerate(texts)]
    extractor, matches = data.manifest.extractor, []
    # Whoever chose raw pixels wants no download, and a model of imported features is given no photos.
    if (
        extractor["name"] != "patches"
        and not extractor.get("imported")
        and all(map(has_own_photos, examples))
    ):
        try:
            match = Match()
            matches = match(
                [*map(data.vocabulary.polish, texts)],
                [match.embed(one.images) for one in tracked(examples, "Doubt", len(examples))],
            )
        except UserError as error:
            logger.warning("doubt will go by the texts' probability alone. %s", error)
    return Doubt.fitted(scores, matches, qualities)


def _scale(values: Sequence[float]) -> list[float]:
    """Where the validation texts are all alike, a tiny deviation would send every other doubt to 0 or 1."""
    return [round(fmean(values), 4), round(max(pstdev(values), 0.05), 4)]
