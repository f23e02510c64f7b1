"""Importing this module registers the tasks, the models and the criterions with fairseq."""

import warnings

from osct_plugin.compat.speed import use_huge_pages
from osct_plugin.criterions import language_prior, off_policy, self_critical
from osct_plugin.models import (
    convcap,
    gru_autoencoder,
    gru_captioner,
    meshed_transformer,
    show_attend_tell,
    show_tell,
)
from osct_plugin.tasks import caption_lm, captioning

__all__ = [
    "caption_lm",
    "captioning",
    "convcap",
    "gru_autoencoder",
    "gru_captioner",
    "language_prior",
    "meshed_transformer",
    "off_policy",
    "self_critical",
    "show_attend_tell",
    "show_tell",
]

use_huge_pages()
# fairseq always asks its loader to pin memory, and torch remarks on that in every epoch on a CPU.
warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")
