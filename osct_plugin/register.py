"""Importing this module registers the task, the models and the criterions with fairseq."""

import warnings

from osct_plugin.criterions import off_policy, self_critical
from osct_plugin.errors import report_user_errors
from osct_plugin.models import gru_autoencoder, gru_captioner, meshed_transformer
from osct_plugin.tasks import captioning

__all__ = [
    "captioning",
    "gru_autoencoder",
    "gru_captioner",
    "meshed_transformer",
    "off_policy",
    "self_critical",
]

report_user_errors()
# fairseq always asks its loader to pin memory, and torch remarks on that in every epoch on a CPU.
warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")
