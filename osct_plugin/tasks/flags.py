"""Mistakes in fairseq's own flags that would end in a traceback, or in silently keeping the wrong model."""

from collections.abc import Sequence
from typing import Any

from osct_plugin.errors import UserError, require

_MORE_IS_BETTER = ("cider", "cider_stripped", "novelty", "distinct")
_LESS_IS_BETTER = ("loss", "nll_loss", "ppl", "bad_endings", "repeated_trigrams", "perplexity")


def check_training_flags(cfg: Any, reward_figures: Sequence[str]) -> None:
    """Take the whole config of a training run, and the names that its --reward adds to validation."""
    if cfg.common.bf16:
        raise UserError("fairseq's --bf16 is for TPUs. Use --precision bfloat16.")
    if (
        cfg.common.fp16 or cfg.common.amp or cfg.common.memory_efficient_fp16
    ) and cfg.task.precision != "auto":
        raise UserError("--fp16 and --amp choose the precision themselves. Leave out them or --precision.")
    if cfg.distributed_training.ddp_backend in ("fully_sharded", "slowmo") or cfg.optimization.use_bmuf:
        raise UserError(
            "osct averages gradients over all ranks at every update. Use --ddp-backend legacy_ddp."
        )
    if cfg.dataset.train_subset in cfg.dataset.valid_subset.split(","):
        raise UserError(
            "--valid-subset cannot be the training split. "
            "To score that, use fairseq-generate --gen-subset train, then osct score."
        )
    saving = cfg.checkpoint
    _check_metric(saving.best_checkpoint_metric, saving.maximize_best_checkpoint_metric, reward_figures)
    resets = any(saving[f"reset_{part}"] for part in ("optimizer", "lr_scheduler", "meters", "dataloader"))
    if saving.finetune_from_model and (resets or saving.restore_file != "checkpoint_last.pt"):
        raise UserError(
            "--finetune-from-model already starts all but the weights afresh. "
            "Leave out --restore-file and the --reset flags."
        )


def _check_metric(metric: str, maximize: bool, reward_figures: Sequence[str]) -> None:
    """The wrong direction would keep the worst checkpoint as the best."""
    more_is_better = (*_MORE_IS_BETTER, *reward_figures)
    if metric in _LESS_IS_BETTER:
        require(not maximize, f"Less {metric} is better, so leave out --maximize-best-checkpoint-metric.")
    elif metric not in more_is_better and metric.lower() not in ("cider", "cider-d", "reward"):
        known = ", ".join([*more_is_better, *_LESS_IS_BETTER])
        raise UserError(f"--best-checkpoint-metric {metric} is none of this run's: {known}.")
    elif metric not in more_is_better or not maximize:
        raise UserError(
            "To keep the checkpoint that scores best, use both --best-checkpoint-metric "
            f"{metric if metric in more_is_better else 'cider'} and --maximize-best-checkpoint-metric."
        )
