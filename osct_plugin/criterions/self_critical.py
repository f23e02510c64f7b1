"""The one self-critical update, and `scst`, which is that update with the target drawing its own samples."""

import logging
import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from torch import Tensor
from torch.nn import functional

from osct_plugin.criterions.config import SelfCriticalConfig, check_options
from osct_plugin.data import tokeniser
from osct_plugin.errors import UserError
from osct_plugin.metrics.ngram_scores import EVALUATION_SIGMA, sentence_bleu
from osct_plugin.metrics.token_scorer import TokenScorer
from osct_plugin.models.base import Captioner, Tensors
from osct_plugin.models.packing import Packing
from osct_plugin.rl import diagnostics
from osct_plugin.rl.behaviour import BehaviourPolicy
from osct_plugin.rl.estimators import Weighting, extreme_samples, leave_one_out_baseline, policy_gradient_loss
from osct_plugin.rl.rescoring import log_probabilities, rescore
from osct_plugin.rl.rollout import Sampler
from osct_plugin.tasks.captioning import CaptioningTask

logger = logging.getLogger(__name__)

Log = dict[str, Any]


@register_criterion("scst", dataclass=SelfCriticalConfig)
class SelfCritical(FairseqCriterion):
    off_policy = False
    default_prior = "none"

    def __init__(self, cfg: SelfCriticalConfig, task: CaptioningTask) -> None:
        super().__init__(task)
        check_options(cfg)
        if not isinstance(task, CaptioningTask):
            raise UserError("Self-critical training needs --task captioning.")
        if cfg.baseline == "behaviour_greedy" and not self.off_policy:
            raise UserError(
                "--baseline behaviour_greedy needs --criterion offpolicy_scst. Use target_greedy."
            )
        self.cfg = cfg
        # Among long samples, a narrow penalty would rank by the luck of their length.
        self.sigma = cfg.reward_sigma or max(EVALUATION_SIGMA, task.max_length // 6)
        self.behaviour: BehaviourPolicy | None = None
        self.weighting, self.kl_weight = Weighting(), 0.0
        self.sample_target, self.sample_behaviour = (Sampler(cfg.policy_temperature) for _ in range(2))
        task.reward_end_token, task.default_prior = not cfg.reward_without_end_token, self.default_prior
        self.constraints = task.constraints
        sampling, evaluation = self.constraints.sampling, self.constraints.evaluation
        if (
            cfg.prior_gradient == "masked"
            and sampling
            and sampling.prior
            and not (evaluation and evaluation.prior)
        ):
            logger.warning(
                "The masked gradient never teaches the model to avoid banned words, yet evaluation is "
                "without the prior. Add evaluation to --prior-in, or use --prior-gradient unmasked."
            )

        if task.start is None:
            logger.warning(
                "RL from random weights rarely learns. Give a warm start with --finetune-from-model."
            )
        if task.run_cfg and task.run_cfg.checkpoint.best_checkpoint_metric == "loss":
            logger.warning(
                "checkpoint_best.pt will have the lowest cross-entropy, which RL tends to raise. "
                "Add --best-checkpoint-metric cider --maximize-best-checkpoint-metric."
            )
        cider = task.start["validation_cider"] if task.start and not task.resumes else None
        self.monitor = diagnostics.Monitor(cider and cider / 100)
        logger.info(
            f"reward: CIDEr-D|sigma:{self.sigma:g}|df:train|bleu4:{cfg.reward_bleu_weight:g}"
            f"|end-token:{'yes' if task.reward_end_token else 'no'}|tok:{tokeniser.NAME}"
        )

    @property
    def capturable(self) -> bool:
        """Whether an update can be a CUDA graph."""
        return all(part.capturable for part in (self.constraints.sampling, self.constraints.baseline) if part)

    def forward(
        self, model: Captioner, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[Tensor, int, Log]:
        images = sample["nsentences"]
        log: Log = {"ntokens": sample["ntokens"], "nsentences": images}
        alpha = self.cfg.rl_weight if model.training else 0.0
        loss: Any = 0.0
        # Samples are rescored as they were drawn. With dropout on, the gradient is another policy's.
        with ExitStack() as stack:
            for policy in (model, self.behaviour.model) if self.behaviour else (model,):
                stack.enter_context(policy.without_dropout())
            context = model.context(sample["net_input"])
            if model.training:
                total, sums = self.policy_gradient(model, context, sample)
                loss = alpha * total / sums["tokens"]
                log |= sums
        if alpha < 1:
            total, tokens = self.cross_entropy(model, context, sample["target"].unsqueeze(1))
            loss = loss + (1 - alpha) * total / tokens
            log["nll"] = total.detach()
        # fairseq divides by the summed sample sizes, which leaves a mean over the batches of an update.
        return loss * images, images, log | {"loss": loss.detach() * images}

    def cross_entropy(self, model: Captioner, context: Tensors, references: Tensor) -> tuple[Tensor, Tensor]:
        """The loss summed over the tokens of references (images, texts, length), and their number."""
        live = references != self.padding_idx
        packing = Packing.of(live)
        logits = model.decoder.output(model.decoder.along(references, context, packing))
        return -(log_probabilities(logits, packing.pack(references)) * packing.pack(live)).sum(), live.sum()

    def policy_gradient(
        self, target: Captioner, context: Tensors, sample: dict[str, Any]
    ) -> tuple[Tensor, Log]:
        """The loss summed over the sampled tokens, and the sums for the diagnostics."""
        count, temperature, behaviour = self.cfg.samples, self.cfg.policy_temperature, self.behaviour
        scorer = self.task.dataset(sample["split"]).scorer

        # Sample. A greedy baseline's text comes after the samples.
        behaviour_context = behaviour.model.context(sample["net_input"]) if behaviour else context
        tokens = self.draw(target, context, behaviour_context)

        # Reward
        scores = self.reward(tokens, scorer, sample["references"])
        tokens, rewards = tokens[:, :count], scores[:, :count]

        # Advantage
        baseline = (
            leave_one_out_baseline(rewards) if self.cfg.baseline == "leave_one_out" else scores[:, count:]
        )
        cut = (tokens != self.task.target_dictionary.eos()).all(dim=2)
        lengths = (tokens != self.padding_idx).sum(dim=2)
        sums = diagnostics.sample_sums(rewards, baseline, lengths, cut, scorer.ends_badly(tokens))
        tokens, advantage = self.keep(tokens, rewards, baseline)

        # Rescore, in one teacher-forced pass for each policy, under the mask of the sampling.
        live = tokens != self.padding_idx
        packing = Packing.of(live)
        live_cells, prior = packing.pack(live), None
        if constraint := self.constraints.sampling:
            allowed = constraint.allowed_along(tokens.flatten(0, 1), packing.index)
            prior = allowed.bias.div_(temperature)
            sums |= allowed.sums(live_cells) if constraint.prior else {}

        def logits(policy: Captioner, context: Tensors) -> Tensor:
            return policy.decoder.policy_logits(policy.decoder.along(tokens, context, packing), temperature)

        rescored = rescore(
            logits(target, context),
            logits(behaviour.model, behaviour_context) if behaviour else None,
            packing.pack(tokens),
            prior,
            unmasked=self.cfg.prior_gradient == "unmasked",
        )
        log_pi, log_b = packing.unpack(rescored.log_target), packing.unpack(rescored.log_behaviour)

        # Weight
        weight = self.weighting(log_pi, log_b, live)

        # Loss
        log_trained = packing.unpack(rescored.log_trained)
        loss = policy_gradient_loss(log_trained, log_pi - log_b, advantage, weight, self.kl_weight)
        if behaviour and rescored.imitation is not None:
            behaviour.imitate(rescored.imitation, live_cells)
        sums |= diagnostics.policy_sums(rescored.entropy, rescored.kl, live_cells, packing.pack(weight))
        return loss, sums

    def draw(self, target: Captioner, context: Tensors, behaviour_context: Tensors) -> Tensor:
        """Tokens (images, samples, length), with one more text an image for a greedy baseline."""
        count, sampling, for_baseline = self.cfg.samples, self.constraints.sampling, self.constraints.baseline
        draw = draw_target = partial(self.sample_target, target.decoder, context)
        if self.behaviour:
            draw = partial(self.sample_behaviour, self.behaviour.model.decoder, behaviour_context)
        if self.cfg.baseline == "leave_one_out":
            return draw(count, False, sampling)
        draw_greedy = draw_target if self.cfg.baseline == "target_greedy" else draw
        if draw_greedy is draw and for_baseline is sampling:
            return draw(count, True, sampling)
        texts = draw(count, False, sampling), draw_greedy(0, True, for_baseline)
        length = max(part.size(2) for part in texts)
        padded = [functional.pad(part, (0, length - part.size(2)), value=self.padding_idx) for part in texts]
        return torch.cat(padded, dim=1)

    def keep(self, tokens: Tensor, rewards: Tensor, baseline: Tensor) -> tuple[Tensor, Tensor]:
        """The samples that are worth rescoring, and their advantages."""
        cfg, advantage = self.cfg, rewards - baseline
        if cfg.keep_samples == "all" or (cfg.keep_samples == "extremes" and cfg.samples <= cfg.extremes):
            return tokens, advantage
        best_only = cfg.keep_samples == "best"
        kept = rewards.argmax(dim=1, keepdim=True) if best_only else extreme_samples(rewards, cfg.extremes)
        rewards, advantage = rewards.gather(1, kept), advantage.gather(1, kept)
        if cfg.baseline == "leave_one_out" and not best_only:
            # Centred again, or every text would be pushed up or down with the skew of the rewards.
            advantage = rewards - leave_one_out_baseline(rewards)
        return tokens.take_along_dim(kept.unsqueeze(2), dim=1), advantage

    def reward(self, tokens: Tensor, scorer: TokenScorer, references: Tensors) -> Tensor:
        words = scorer.words(tokens)
        rewards = scorer.corpus.cider(words, references, self.sigma)
        if self.cfg.reward_bleu_weight:
            rewards = rewards + self.cfg.reward_bleu_weight * sentence_bleu(words, references)
        return rewards

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        sums = diagnostics.summed(logging_outputs)
        if not sums["nsentences"]:
            return
        metrics.log_scalar("loss", sums["loss"] / sums["nsentences"], sums["nsentences"], round=4)
        if "nll" in sums:
            metrics.log_scalar(
                "nll_loss", sums["nll"] / sums["ntokens"] / math.log(2), sums["ntokens"], round=3
            )
        if "reward" in sums:
            for name, (value, count) in diagnostics.figures(sums).items():
                metrics.log_scalar(name, value, count, priority=20, round=4)

    def watch(self, sums: dict[str, float]) -> None:
        """Warn if the update's figures look wrong. fairseq calls `reduce_metrics` without an instance."""
        self.monitor.observe(sums)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True
