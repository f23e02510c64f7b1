"""Mistakes in fairseq's own flags that would end in a traceback, or in silently keeping the wrong model."""

from collections.abc import Sequence
from typing import Any

from osct_plugin.errors import UserError, require, some_of
from osct_plugin.options import flag_of
from osct_plugin.sources.example import Example
from osct_plugin.tasks import adapter
from osct_plugin.text.vocabulary import UNKNOWN, Vocabulary

_FOR_TRANSLATION = (
    "print_alignment",
    "print_step",
    "replace_unk",
    "constraints",
    "match_source_len",
    "retain_iter_history",
    "iter_decode_with_external_reranker",
)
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
    require(0 <= cfg.task.uncaptioned_share < 1, "--uncaptioned-share must be at least 0 and below 1.")
    saving = cfg.checkpoint
    if not adapter.leaves_metric_open(cfg):
        check_metric(saving.best_checkpoint_metric, saving.maximize_best_checkpoint_metric, reward_figures)
    resets = any(saving[f"reset_{part}"] for part in ("optimizer", "lr_scheduler", "meters", "dataloader"))
    if saving.finetune_from_model and (resets or saving.restore_file != "checkpoint_last.pt"):
        raise UserError(
            "--finetune-from-model already starts all but the weights afresh. "
            "Leave out --restore-file and the --reset flags."
        )


def check_metric(metric: str, maximize: bool, reward_figures: Sequence[str]) -> None:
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


def check_command(cfg: Any) -> None:
    """Refuse the parts of fairseq that are for translation. Take the whole config of any of its commands."""
    require(
        not adapter.is_interactive(),
        "fairseq-interactive reads texts, and a captioner reads images. Use `osct caption`.",
    )
    for name in _FOR_TRANSLATION:
        if cfg.generation.get(name):
            raise UserError(
                f"{flag_of(name)} is for translation, and a captioner cannot use it. Leave it out."
            )
    if "ignore_prefix_size" in (cfg.criterion or ()) and cfg.criterion.ignore_prefix_size:
        raise UserError(
            "--ignore-prefix-size is for texts that begin with a tag, which captions do not. Leave it out."
        )


def check_prefixes(size: int, examples: Sequence[Example], vocabulary: Vocabulary) -> None:
    """--prefix-size starts each text from its first reference, so a model must be able to write that."""
    if size > 0:
        prefixes = {
            one.id: vocabulary.encode(one.references[0])[:size] if one.references else [UNKNOWN]
            for one in examples
        }
        if unwritable := [key for key, prefix in prefixes.items() if UNKNOWN in prefix]:
            raise UserError(
                f"--prefix-size {size} takes an unknown word, or no reference, from {some_of(unwritable)}. "
                "Leave it out, or use a DATA folder and a model with --vocabulary subwords."
            )
