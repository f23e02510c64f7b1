"""`offpolicy_scst`: the self-critical update on samples from a behaviour policy."""

import torch
from fairseq.criterions import register_criterion
from omegaconf import OmegaConf

from osct_plugin.criterions.config import OffPolicyConfig, check_off_policy_options, weighting_of
from osct_plugin.criterions.self_critical import SelfCritical
from osct_plugin.errors import UserError
from osct_plugin.rl.behaviour import BehaviourPolicy
from osct_plugin.tasks.captioning import CaptioningTask
from osct_plugin.tasks.checkpoints import open_checkpoint


@register_criterion("offpolicy_scst", dataclass=OffPolicyConfig)
class OffPolicySelfCritical(SelfCritical):
    off_policy = True

    def __init__(self, cfg: OffPolicyConfig, task: CaptioningTask) -> None:
        check_off_policy_options(cfg)
        super().__init__(cfg, task)
        self.weighting, self.kl_weight = weighting_of(cfg), cfg.kl_weight
        self.behaviour = task.behaviour = _load_behaviour(cfg, task)


def _load_behaviour(cfg: OffPolicyConfig, task: CaptioningTask) -> BehaviourPolicy:
    checkpoint = open_checkpoint(str(cfg.behaviour_path), "--behaviour-path", task.data_description)
    model = task.build_model(OmegaConf.create(checkpoint["cfg"]["model"]), from_checkpoint=True)
    model.load_state_dict(checkpoint["model"])
    # fairseq moves only the modules that it trains.
    if torch.cuda.is_available() and not (task.run_cfg and task.run_cfg.common.cpu):
        model.cuda()
    behaviour = BehaviourPolicy(model, cfg.tracking_lr_scale if cfg.behaviour_mode == "tracking" else None)
    if task.resumes and task.start and "tracking_policy" in task.start:
        try:
            behaviour.load_state_dict(task.start["tracking_policy"])
        except RuntimeError as error:
            raise UserError(
                f"--behaviour-path {cfg.behaviour_path} has another architecture than the tracking policy of "
                "the run that is being resumed. Name the file that the run began with, or a new --save-dir."
            ) from error
    return behaviour
