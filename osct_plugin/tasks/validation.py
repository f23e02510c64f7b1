"""What validation measures of the greedy texts. All are sums, so that ranks count each image once."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import torch
from fairseq import metrics
from fairseq.data import Dictionary
from torch import Tensor

from osct_plugin.data.tokeniser import PUNCTUATION, model_tokens
from osct_plugin.metrics import readability
from osct_plugin.metrics.language_model import LanguageModel
from osct_plugin.metrics.token_scorer import TokenScorer
from osct_plugin.rl import diagnostics

logger = logging.getLogger(__name__)

_WORDS = sorted(readability.BAD_ENDINGS)
_ENDINGS = [*_WORDS, *map(" ".join, product(_WORDS, repeat=2))]
_PERCENT_OF = {
    "cider": "decoded",
    "cider_stripped": "decoded",
    "bad_endings": "decoded",
    "novelty": "decoded",
    "repeated_trigrams": "trigrams",
}
FIGURES = (*_PERCENT_OF, "allowed_words", "perplexity")


class Validator:
    def __init__(
        self, dictionary: Dictionary, training_texts: Iterable[Sequence[str]], model: LanguageModel | None
    ) -> None:
        self._dictionary, self._model = dictionary, model
        self._seen = readability.SeenTexts(map(_scored, training_texts))
        self._endings: Counter[str] = Counter()
        self._decoded = 0

    def measure(self, tokens: Tensor, scorer: TokenScorer, references: dict[str, Tensor]) -> dict[str, Any]:
        """The sums for one batch's texts (images, 1, length)."""
        symbols, first_word = self._dictionary.symbols, self._dictionary.nspecial
        texts = [[symbols[token] for token in row if token >= first_word] for row in tokens[:, 0].tolist()]
        words = [_scored(text) for text in texts]
        endings = readability.bad_endings(words)
        repeats, trigrams = readability.repeated_trigrams(words)
        scored = scorer.words(tokens)
        kept = tokens.new_tensor([len(readability.stripped(text)) for text in words])
        sums = {
            "decoded": len(texts),
            "cider": scorer.corpus.cider(scored, references).sum(),
            "cider_stripped": scorer.corpus.cider(scorer.cut(scored, kept.unsqueeze(1)), references).sum(),
            "bad_endings": endings.total(),
            "endings": torch.tensor([endings[ending] for ending in _ENDINGS]),
            "novelty": self._seen.count_novel(words),
            "repeated_trigrams": repeats,
            "trigrams": trigrams,
        }
        if self._model:
            tidied = (model_tokens(" ".join(text)) for text in texts)
            log_probs, counts = zip(*map(self._model.log_likelihood, tidied), strict=True)
            sums |= {"lm_log_prob": sum(log_probs), "lm_tokens": sum(counts)}
        return sums

    def log(self, logs: list[dict[str, Any]]) -> None:
        """Add a batch's sums, from all ranks, to fairseq's meters."""
        sums = diagnostics.summed(logs)
        for name, over in _PERCENT_OF.items():
            metrics.log_scalar(name, 100 * sums[name] / max(sums[over], 1), sums[over], priority=5, round=2)
        for name, (value, count) in diagnostics.prior_figures(sums).items():
            metrics.log_scalar(name, value, count, priority=20, round=2)
        if tokens := sums.get("lm_tokens"):
            metrics.log_scalar("_lm_nats", -sums["lm_log_prob"] / tokens, tokens)
            metrics.log_derived("perplexity", lambda meters: round(math.exp(meters["_lm_nats"].avg), 2))
        for log in logs:
            self._endings.update(dict(zip(_ENDINGS, log["endings"].tolist(), strict=True)))
        self._decoded += int(sums["decoded"])

    def finish(self) -> None:
        if commonest := readability.commonest(self._endings, self._decoded):
            logger.info(f"commonest bad endings: {readability.listed(commonest)}")
        self._endings, self._decoded = Counter(), 0


def _scored(tokens: Sequence[str]) -> list[str]:
    return [token for token in tokens if token not in PUNCTUATION]
