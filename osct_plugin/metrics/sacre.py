"""sacrebleu's BLEU and chrF, on the raw texts in lower case, since models write no case."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from osct_plugin.metrics.statistics import Statistics


def sacrebleu_statistics(
    name: str, texts: Sequence[str], references: Sequence[Sequence[str]]
) -> tuple[Statistics, str]:
    """Those of "sacreBLEU" or "chrF", taken as sacrebleu's own bootstrap takes them, and the signature."""
    metric: Any = CHRF(lowercase=True) if name == "chrF" else BLEU(lowercase=True, force=True)
    rows = metric._extract_corpus_statistics(texts, [*zip_longest(*references)])

    def aggregate(sums: np.ndarray) -> np.ndarray:
        return np.array([metric._compute_score_from_stats(row).score for row in sums.astype(int).tolist()])

    return Statistics(np.array(rows, float), aggregate), str(metric.get_signature())
