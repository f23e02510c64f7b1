"""A constraint in fairseq's generator, and a count of what it did to the texts that came out."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any

from fairseq.data import Dictionary
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from osct_plugin.priors.constraint import Constraint
from osct_plugin.priors.repetition import Repetition
from osct_plugin.priors.search import SearchHook, without_fillers
from osct_plugin.rl import diagnostics

logger = logging.getLogger(__name__)

Hypotheses = list[list[dict[str, Tensor]]]


def constrain(
    generator: Any, constraint: Constraint | None, no_repeat_size: int, dictionary: Dictionary
) -> None:
    if no_repeat_size > 0:
        constraint = constraint or Constraint(dictionary)
        constraint = replace(constraint, rules=(*constraint.rules, Repetition(no_repeat_size)))
    # The scorer of --score-reference searches nothing.
    if constraint and hasattr(generator, "repeat_ngram_blocker"):
        generator.repeat_ngram_blocker = SearchHook(constraint)
        generator.prior_sums = Counter()


def tidy(generator: Any, found: Hypotheses, max_length: int) -> Hypotheses:
    """Remove the search's fillers, and log the prior's figures over the best texts so far."""
    if not hasattr(generator, "prior_sums"):
        return found
    found, constraint = [*map(without_fillers, found)], generator.repeat_ngram_blocker.constraint
    if constraint.prior:
        pad = constraint.dictionary.pad()
        # The end token that is forced on a cut text is no choice of the model's.
        texts = pad_sequence([image[0]["tokens"][:max_length] for image in found], True, pad)
        cells = (texts != pad).flatten().nonzero().squeeze(1)
        sums = constraint.allowed_along(texts, cells).sums(cells >= 0)
        generator.prior_sums.update(diagnostics.summed([sums]), texts=len(found))
        mean = {name: value for name, (value, _) in diagnostics.prior_figures(generator.prior_sums).items()}
        logger.info(
            f"prior, over {generator.prior_sums['texts']:,} texts: "
            f"{mean['allowed_words']:.1f} allowed words, {mean['backed_off']:.1f}% backed off, "
            f"{generator.prior_sums['fallbacks']:.0f} fallbacks"
        )
    return found
