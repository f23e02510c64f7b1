"""The reported scores of one system."""

import logging
from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version

from osct_plugin import __version__
from osct_plugin.data import tokeniser
from osct_plugin.metrics import readability

logger = logging.getLogger(__name__)

BLEU = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4")
METRICS = (*BLEU, "METEOR", "ROUGE-L", "CIDEr", "bad_endings", "novelty")

Scores = dict[str, float | int | str | None]


def score(
    captions: Mapping[str, str],
    references: Mapping[str, Sequence[str]],
    training_texts: Sequence[str] = (),
    metrics: Collection[str] = METRICS,
) -> Scores:
    """Score raw captions against their images' raw references. Every metric is times 100, or `None`."""
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    from osct_plugin.metrics.meteor import meteor

    words = [tokeniser.scored_words(caption) for caption in captions.values()]
    ours = {key: [" ".join(text)] for key, text in zip(captions, words, strict=True)}
    theirs = {key: [" ".join(tokeniser.scored_words(text)) for text in references[key]] for key in captions}

    found: dict[str, float | None] = {}
    if set(BLEU) & set(metrics):
        found.update(zip(BLEU, Bleu().compute_score(theirs, ours, verbose=0)[0], strict=True))
    if "METEOR" in metrics:
        found["METEOR"] = meteor([text for (text,) in ours.values()], list(theirs.values()))
    if "ROUGE-L" in metrics:
        found["ROUGE-L"] = Rouge().compute_score(theirs, ours)[0]
    if "CIDEr" in metrics:
        if len(captions) > 1:
            found["CIDEr"] = Cider().compute_score(theirs, ours)[0]
        else:
            logger.warning(
                "CIDEr is left out: it weighs words by their rarity among the scored images, "
                "so one image alone always scores 0. Score more images together."
            )
    found = {name: value and 100 * float(value) for name, value in found.items()}
    found["bad_endings"] = readability.bad_ending_rate(words)
    if "novelty" in metrics:
        if training_texts:
            found["novelty"] = readability.novelty(words, map(tokeniser.scored_words, training_texts))
        else:
            logger.warning("novelty is left out: it needs --references with a training split.")

    counts = sorted({len(texts) for texts in theirs.values()})
    signature = (
        f"osct:{__version__}|tok:{tokeniser.NAME}|pycocoevalcap:{version('pycocoevalcap')}"
        f"|images:{len(captions)}|refs:{counts[0]}{f'-{counts[-1]}' if counts[1:] else ''}"
        "|cider:D,sigma=6,df=scored-images,end-token=no"
    )
    scores: Scores = {name: found.get(name) if name in metrics else None for name in METRICS}
    return scores | {"images": len(captions), "signature": signature}
