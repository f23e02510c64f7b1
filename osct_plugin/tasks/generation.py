"""A constraint in fairseq's generator, and a count of what it did to the texts that came out."""

import logging
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from osct_plugin.priors.constraint import Constraint
from osct_plugin.priors.repetition import Repetition
from osct_plugin.priors.search import SearchHook, without_fillers
from osct_plugin.rl import diagnostics
from osct_plugin.tasks.prior_options import Constraints

logger = logging.getLogger(__name__)

Hypotheses = list[list[dict[str, Tensor]]]


class DecodingTask(FairseqTask):
    """The part of a task that generates. A subclass gives the dictionary, the limit and the constraints."""

    _dictionary: Dictionary
    max_length: int

    @cached_property
    def constraints(self) -> Constraints:
        raise NotImplementedError

    @property
    def source_dictionary(self) -> None:
        return None

    @property
    def target_dictionary(self) -> Dictionary:
        return self._dictionary

    def build_generator(self, models: list[Any], args: Any, **kwargs: Any) -> Any:
        generator = super().build_generator(models, args, **kwargs)
        _constrain(generator, self.constraints.evaluation, args.no_repeat_ngram_size, self._dictionary)
        return generator

    def inference_step(self, generator: Any, *args: Any, **kwargs: Any) -> Hypotheses:
        return _tidy(generator, super().inference_step(generator, *args, **kwargs), self.max_length)


def _constrain(
    generator: Any, constraint: Constraint | None, no_repeat_size: int, dictionary: Dictionary
) -> None:
    if no_repeat_size > 0:
        constraint = constraint or Constraint(dictionary)
        constraint = replace(constraint, rules=(*constraint.rules, Repetition(no_repeat_size)))
    # The scorer of --score-reference searches nothing.
    if constraint and hasattr(generator, "repeat_ngram_blocker"):
        generator.repeat_ngram_blocker = SearchHook(constraint)
        generator.prior_sums = Counter()


def _tidy(generator: Any, found: Hypotheses, max_length: int) -> Hypotheses:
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
