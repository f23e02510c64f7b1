"""The reported scores of one system."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from osct_plugin import __version__
from osct_plugin.data import tokeniser
from osct_plugin.metrics import readability

if TYPE_CHECKING:
    from osct_plugin.metrics.language_model import LanguageModel

logger = logging.getLogger(__name__)

BLEU = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4")
OVERLAP_METRICS = (*BLEU, "METEOR", "ROUGE-L", "CIDEr")
METRICS = (*OVERLAP_METRICS, "bad_endings", "novelty", "repeated_trigrams")

Scores = dict[str, Any]


def score(
    captions: Mapping[str, str],
    references: Mapping[str, Sequence[str]],
    training_texts: Sequence[str] = (),
    metrics: Collection[str] = METRICS,
    language_model: "LanguageModel | None" = None,
) -> Scores:
    """Score raw captions against their images' raw references. Every metric is times 100, or `None`."""
    words = [tokeniser.scored_words(caption) for caption in captions.values()]
    theirs = [[" ".join(tokeniser.scored_words(text)) for text in references[key]] for key in captions]
    if "CIDEr" in metrics and len(captions) == 1:
        metrics = set(metrics) - {"CIDEr"}
        logger.warning(
            "CIDEr is left out: it weighs words by their rarity among the scored images, "
            "so one image alone always scores 0. Score more images together."
        )
    if "novelty" in metrics and not training_texts:
        metrics = set(metrics) - {"novelty"}
        logger.warning("novelty is left out: it needs --references with a training split.")

    overlap = _overlap(words, theirs, metrics)
    scores: Scores = dict.fromkeys(METRICS) | overlap
    endings = readability.bad_endings(words)
    if "novelty" in metrics:
        seen = readability.SeenTexts(map(tokeniser.scored_words, training_texts))
        scores["novelty"] = 100 * seen.count_novel(words) / len(words)
    if "repeated_trigrams" in metrics:
        repeats, trigrams = readability.repeated_trigrams(words)
        scores["repeated_trigrams"] = 100 * repeats / max(trigrams, 1)
    if language_model:
        parts = [language_model.log_likelihood(tokeniser.model_tokens(text)) for text in captions.values()]
        scores["perplexity"] = math.exp(-sum(total for total, _ in parts) / sum(count for _, count in parts))
    if "bad_endings" in metrics:
        scores["bad_endings"] = 100 * endings.total() / len(words)
        scores["commonest_endings"] = readability.commonest(endings, len(words))
        computed = [name for name, value in overlap.items() if value is not None]
        scores["stripped"] = (
            _overlap([*map(readability.stripped, words)], theirs, computed) if endings else overlap
        )

    counts = sorted({len(texts) for texts in theirs})
    signature = (
        f"osct:{__version__}|tok:{tokeniser.NAME}|pycocoevalcap:{version('pycocoevalcap')}"
        f"|images:{len(captions)}|refs:{counts[0]}{f'-{counts[-1]}' if counts[1:] else ''}"
        "|cider:D,sigma=6,df=scored-images,end-token=no"
    )
    return scores | {"images": len(captions), "signature": signature}


def _overlap(
    words: Sequence[Sequence[str]], references: list[list[str]], metrics: Collection[str]
) -> dict[str, float | None]:
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    from osct_plugin.metrics.meteor import meteor

    ours, theirs = {row: [" ".join(text)] for row, text in enumerate(words)}, dict(enumerate(references))
    found: dict[str, float | None] = {}
    if set(BLEU) & set(metrics):
        found.update(zip(BLEU, Bleu().compute_score(theirs, ours, verbose=0)[0], strict=True))
    if "METEOR" in metrics:
        found["METEOR"] = meteor([text for (text,) in ours.values()], references)
    if "ROUGE-L" in metrics:
        found["ROUGE-L"] = Rouge().compute_score(theirs, ours)[0]
    if "CIDEr" in metrics:
        found["CIDEr"] = Cider().compute_score(theirs, ours)[0]
    values = {name: found[name] if name in metrics else None for name in OVERLAP_METRICS}
    return {name: None if value is None else 100 * float(value) for name, value in values.items()}
