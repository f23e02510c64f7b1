"""`offpolicy_scst`: the self-critical update on samples from a behaviour policy."""

from dataclasses import replace
from typing import Any

from fairseq.criterions import register_criterion

from osct_plugin.criterions.config import OffPolicyConfig, check_off_policy_options, rl_needs, weighting_of
from osct_plugin.criterions.self_critical import SelfCritical
from osct_plugin.tasks.captioning import CaptioningTask
from osct_plugin.tasks.training_run import RlNeeds


@register_criterion("offpolicy_scst", dataclass=OffPolicyConfig)
class OffPolicySelfCritical(SelfCritical):
    def __init__(self, cfg: OffPolicyConfig, task: CaptioningTask) -> None:
        super().__init__(cfg, task)
        self.weighting, self.kl_weight = weighting_of(cfg), cfg.kl_weight
        self.tracked_samples = cfg.tracked_samples

    @classmethod
    def needs(cls, cfg: Any, max_length: int) -> RlNeeds:
        check_off_policy_options(cfg)
        tracking_rate = cfg.tracking_lr_scale if cfg.behaviour_mode == "tracking" else None
        needs = rl_needs(cfg, max_length, cls.default_prior)
        return replace(needs, behaviour_path=cfg.behaviour_path, tracking_rate=tracking_rate)
