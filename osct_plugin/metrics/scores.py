"""The reported scores of one system or several."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from osct_plugin import __version__
from osct_plugin.data import tokeniser
from osct_plugin.data.references import References
from osct_plugin.data.tokeniser import scored_words
from osct_plugin.metrics import readability, significance
from osct_plugin.metrics.meteor import MeteorCounter, Pair, meteor, meteor_pair
from osct_plugin.metrics.names import BLEU, METRICS, OVERLAP_METRICS, SACREBLEU_METRICS
from osct_plugin.metrics.overlap import ReferenceSet, Words, bleu
from osct_plugin.metrics.statistics import Statistics

if TYPE_CHECKING:
    from osct_plugin.metrics.language_model import LanguageModel

logger = logging.getLogger(__name__)

Scores = dict[str, Any]


@dataclass(frozen=True)
class Scored:
    ids: tuple[str, ...]
    statistics: dict[str, Statistics]
    """Of the metrics that could be computed."""
    scores: Scores
    """What is reported. Every metric is times 100, or `None`."""


class Scorer:
    def __init__(
        self,
        references: References,
        metrics: Collection[str] = METRICS,
        language_model: "LanguageModel | None" = None,
        cider_corpus: Sequence[Sequence[str]] | None = None,
    ) -> None:
        """`cider_corpus` has each image's raw references, for CIDEr's document frequencies."""
        self._references, self._metrics, self._model = references, {*metrics}, language_model
        self._corpus = [[scored_words(text) for text in image] for image in cider_corpus or ()]
        self._sets: dict[tuple[str, ...], ReferenceSet] = {}
        self._meteor = MeteorCounter()
        if "novelty" in metrics and not references.training_texts:
            self._metrics.remove("novelty")
            logger.warning("novelty is left out: it needs --references with a training split.")

    def score_all(
        self, systems: Mapping[str, Mapping[str, str]], resamples: int = significance.RESAMPLES, seed: int = 1
    ) -> dict[str, Scored]:
        """Score each system's raw captions by image id. Several systems are compared with the first."""
        results, images = {}, len(self._references.images)
        if "METEOR" in self._metrics:
            self._meteor.prefetch(pair for texts in systems.values() for pair in self._meteor_pairs(texts))
        for name, captions in systems.items():
            if len(captions) < images:
                logger.warning(
                    "%s covers %d of %d images. Only those are scored.", name, len(captions), images
                )
            logger.info("Scoring %s", name)
            results[name] = self.score(captions)
        if len({result.ids for result in results.values()}) > 1:
            logger.warning("The systems cover different images, so they get no intervals or p-values.")
        elif len(results) > 1 and (count := len(next(iter(results.values())).ids)) > 1:
            if count < 30:
                logger.warning(
                    "With %d images, the intervals and p-values are too sure of themselves.", count
                )
            compared = significance.compare(
                {name: results[name].statistics for name in results}, resamples, seed
            )
            for name, result in results.items():
                result.scores.update(compared[name])
                result.scores["signature"] += f"|bootstrap:{resamples},seed={seed}"
        return results

    def score(self, captions: Mapping[str, str]) -> Scored:
        ids = tuple(key for key in self._references.images if key in captions)
        texts, raw = [captions[key] for key in ids], [self._references.images[key].references for key in ids]
        if ids not in self._sets:
            self._sets[ids] = ReferenceSet(
                [[*map(scored_words, image)] for image in raw], self._corpus or None
            )
        words = [*map(scored_words, texts)]
        endings = readability.bad_endings(words)
        whole, stripped = self._overlap(self._sets[ids], words)
        statistics = whole | self._readability(words, texts)
        extras: Scores = {}
        for name in SACREBLEU_METRICS:
            if name in self._metrics:
                from osct_plugin.metrics.sacre import sacrebleu_statistics

                statistics[name], extras[f"{name}_signature"] = sacrebleu_statistics(name, texts, raw)
        if "bad_endings" in self._metrics:
            extras["commonest_endings"] = readability.commonest(endings, len(words))
            extras["stripped"] = dict.fromkeys(OVERLAP_METRICS) | {
                name: stripped[name].score for name in stripped
            }
        scores = dict.fromkeys(METRICS) | {name: found.score for name, found in statistics.items()}
        return Scored(
            ids, statistics, scores | extras | {"images": len(ids), "signature": self._signature(raw)}
        )

    def _overlap(self, references: ReferenceSet, words: Sequence[Words]) -> tuple[dict[str, Statistics], ...]:
        """The statistics of the texts as they are, and of the texts without their bad endings."""
        pairs, stripped_rows = [*enumerate(words)], [*range(len(words))]
        for row, text in enumerate(words):
            if "bad_endings" in self._metrics and (shorter := readability.stripped(text)) != text:
                stripped_rows[row] = len(pairs)
                pairs.append((row, shorter))

        found = {}
        if self._metrics & {*BLEU}:
            counts = np.array([references.bleu_counts(*pair) for pair in pairs], float)
            found = {
                name: Statistics(counts, partial(bleu, n))
                for n, name in enumerate(BLEU, 1)
                if name in self._metrics
            }
        if "METEOR" in self._metrics:
            matches = self._meteor.counts([meteor_pair(text, references.images[row]) for row, text in pairs])
            if matches is not None:
                found["METEOR"] = Statistics(matches, meteor)
        if "ROUGE-L" in self._metrics:
            found["ROUGE-L"] = Statistics.percent([references.rouge(*pair) for pair in pairs])
        if "CIDEr" in self._metrics and len(self._corpus or words) > 1:
            found["CIDEr"] = Statistics.percent([references.cider(*pair) for pair in pairs])
        elif "CIDEr" in self._metrics:
            logger.warning(
                "CIDEr is left out: it weighs words by their rarity among the scored images, so one image "
                "alone always scores 0. Score more images together, or take the weights from --cider-corpus."
            )
        picks = (slice(len(words)), stripped_rows)
        return tuple(
            {name: replace(one, rows=one.rows[pick]) for name, one in found.items()} for pick in picks
        )

    def _meteor_pairs(self, captions: Mapping[str, str]) -> Iterator[Pair]:
        for key, text in captions.items():
            words = scored_words(text)
            references = [*map(scored_words, self._references.images[key].references)]
            yield meteor_pair(words, references)
            if "bad_endings" in self._metrics:
                yield meteor_pair(readability.stripped(words), references)

    def _readability(self, words: Sequence[Words], texts: Sequence[str]) -> dict[str, Statistics]:
        found = {}
        if "bad_endings" in self._metrics:
            found["bad_endings"] = Statistics.percent([readability.stripped(text) != text for text in words])
        if "novelty" in self._metrics:
            found["novelty"] = Statistics.percent([self._seen.count_novel([text]) for text in words])
        if "repeated_trigrams" in self._metrics:
            repeats = [readability.repeated_trigrams([text]) for text in words]
            found["repeated_trigrams"] = Statistics.percent(*zip(*repeats, strict=True))
        if self._model:
            rows = np.array([self._model.log_likelihood(tokeniser.model_tokens(text)) for text in texts])
            found["perplexity"] = Statistics(rows, lambda sums: np.exp(-sums[:, 0] / sums[:, 1]))
        return found

    @cached_property
    def _seen(self) -> readability.SeenTexts:
        return readability.SeenTexts(map(scored_words, self._references.training_texts))

    def _signature(self, references: Sequence[Sequence[str]]) -> str:
        counts = sorted({*map(len, references)})
        frequencies = f"corpus-of-{len(self._corpus)}" if self._corpus else "scored-images"
        return (
            f"osct:{__version__}|tok:{tokeniser.NAME}|pycocoevalcap:{version('pycocoevalcap')}"
            f"|images:{len(references)}|refs:{counts[0]}{f'-{counts[-1]}' if counts[1:] else ''}"
            f"|cider:D,sigma=6,df={frequencies},end-token=no"
        )
