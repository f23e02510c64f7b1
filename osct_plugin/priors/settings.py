"""The flags that choose a prior and a repetition rule, for fairseq's commands and `osct caption` alike."""

from dataclasses import dataclass
from typing import Any, Optional

from osct_plugin.util.options import option

RULE_DEFAULTS: dict[str, dict[str, Any]] = {
    "none": {},
    "ban": {"repetition_size": None},
    "penalty": {"repetition_size": 3, "repetition_penalty": 2.0},
}
"""For each choice of --repetition, the settings that it reads and their defaults."""


@dataclass
class PriorSettings:
    """A setting that is not given is the checkpoint's, or else the default."""

    prior: Optional[str] = option(
        None, "which words may come next: none, ngram, kenlm or neural (default: the checkpoint's)"
    )
    prior_path: Optional[str] = option(
        None,
        "a KenLM model, a language model's checkpoint, or for ngram a DATA folder or a file of captions",
    )
    prior_order: Optional[int] = option(
        None, "n, for the ngram prior (default: 2 to 4, by the amount of text)"
    )
    prior_min_count: Optional[int] = option(
        None, "how often an n-gram must have been seen (default: 1 to 5, by the amount of text)"
    )
    prior_threshold: Optional[float] = option(
        None, "the probability that a word needs: kenlm 1e-3; neural 5e-5 (eta), doubling with each word"
    )
    prior_threshold_cap: Optional[float] = option(None, "where that doubling stops (default: 0.01)")
    repetition: Optional[str] = option(None, "none, ban or penalty, for a word that would repeat an n-gram")
    repetition_size: Optional[int] = option(
        None,
        "that n, in words (default: 3, or for a ban on subwords the least that 99 in 100 references obey)",
    )
    repetition_penalty: Optional[float] = option(
        None, "taken from the word's logit for each earlier occurrence (default: 2)"
    )
