"""Mistakes in fairseq's own flags that would end in a traceback, or in silently keeping the wrong model."""

from typing import Any

from osct_plugin.errors import UserError


def check_training_flags(cfg: Any) -> None:
    """Take the whole config of a training run."""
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
    metric = saving.best_checkpoint_metric
    if metric.lower() in ("cider", "cider-d", "reward") and not (
        metric == "cider" and saving.maximize_best_checkpoint_metric
    ):
        raise UserError(
            "To keep the checkpoint that scores best, use both --best-checkpoint-metric cider "
            "and --maximize-best-checkpoint-metric."
        )
    resets = any(saving[f"reset_{part}"] for part in ("optimizer", "lr_scheduler", "meters", "dataloader"))
    if saving.finetune_from_model and (resets or saving.restore_file != "checkpoint_last.pt"):
        raise UserError(
            "--finetune-from-model already starts all but the weights afresh. "
            "Leave out --restore-file and the --reset flags."
        )
