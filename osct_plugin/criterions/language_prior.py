"""`ngram_scst`: the self-critical update of Guo et al., whose samples keep to a language prior."""

from fairseq.criterions import register_criterion

from osct_plugin.criterions.config import SelfCriticalConfig
from osct_plugin.criterions.self_critical import SelfCritical


@register_criterion("ngram_scst", dataclass=SelfCriticalConfig)
class PriorSelfCritical(SelfCritical):
    default_prior = "ngram"
