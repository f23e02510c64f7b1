"""sacrebleu's BLEU and chrF, on the raw texts in lower case, since a word vocabulary has no case."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from osct_plugin.metrics.statistics import Statistics
from osct_plugin.text.segmenters import Segmenter

_TOKENISERS = {"zh": "zh", "ja": "ja-mecab", "ko": "ko-mecab", "char-1": "char"}
"""sacrebleu's, by language or else by segmenter. The rest get its default."""


def sacrebleu_statistics(
    name: str, texts: Sequence[str], references: Sequence[Sequence[str]], segmenter: Segmenter
) -> tuple[Statistics, str]:
    """Those of "sacreBLEU" or "chrF", taken as sacrebleu's own bootstrap takes them, and the signature."""
    tokeniser = _TOKENISERS.get(segmenter.language or "") or _TOKENISERS.get(segmenter.name)
    metric: Any = (
        CHRF(lowercase=True) if name == "chrF" else BLEU(lowercase=True, force=True, tokenize=tokeniser)
    )
    rows = metric._extract_corpus_statistics(texts, [*zip_longest(*references)])

    def aggregate(sums: np.ndarray) -> np.ndarray:
        return np.array([metric._compute_score_from_stats(row).score for row in sums.astype(int).tolist()])

    return Statistics(np.array(rows, float), aggregate), str(metric.get_signature())
