"""All that fairseq forces on a task, in one place."""

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.data import Dictionary
from omegaconf import OmegaConf

from osct_plugin.text.vocabulary import Vocabulary

_OPEN = "auto"


def set_flag_defaults(parser: ArgumentParser) -> None:
    """fairseq would round --batch-size 20 down to 16, and stop at 200 tokens whatever the data's limit."""
    parser.set_defaults(required_batch_size_multiple=1, max_len_b=1_000_000, best_checkpoint_metric=_OPEN)


def leaves_metric_open(cfg: Any) -> bool:
    """Under hydra the defaults are fairseq's own, so there "loss" may not have been asked for."""
    metric = cfg.checkpoint.best_checkpoint_metric
    return metric == _OPEN or (metric == "loss" and "job_logging_cfg" in cfg)


def choose_metric(cfg: Any, metric: str, maximize: bool) -> None:
    cfg.checkpoint.best_checkpoint_metric = metric
    # A schedule that watches the metric has its own copy of the direction.
    for section in (cfg.checkpoint, cfg.lr_scheduler):
        if maximize and OmegaConf.is_dict(section) and "maximize_best_checkpoint_metric" in section:
            section.maximize_best_checkpoint_metric = True


def command_config(task_cfg: Any) -> Any:
    """A task is handed only its own part of the command's config. From Python, that may be all there is."""
    root = task_cfg._get_root() if OmegaConf.is_config(task_cfg) else {}
    return root if "common_eval" in root else None


def passes_in_an_update(task_cfg: Any) -> int:
    """The most batches whose gradients are added up, over --update-freq and the ranks."""
    cfg = command_config(task_cfg)
    return max(cfg.optimization.update_freq) * cfg.distributed_training.distributed_world_size if cfg else 1


def is_interactive() -> bool:
    """That command's config is like any other's, and it would fail only on its first line of input."""
    return Path(sys.argv[0]).name == "fairseq-interactive"


def is_training_split(load_dataset_options: dict[str, Any]) -> bool:
    """Only the trainer's call for its training data names a `data_selector`."""
    return "data_selector" in load_dataset_options


def criterion_class(criterion_cfg: Any) -> Any:
    return CRITERION_REGISTRY[criterion_cfg._name]


def mend_training_config(cfg: Any) -> None:
    if cfg.distributed_training.ddp_backend in ("c10d", "pytorch_ddp"):
        # It fails on CPUs, and misses the gradients of a criterion that calls the decoder directly.
        cfg.distributed_training.ddp_backend = "legacy_ddp"
    if cfg.common.cpu or not torch.cuda.is_available():
        # fairseq's flat copy of the weights under --fp16 assumes a GPU.
        cfg.common.fp16_no_flatten_grads = True
    # Broadcasting a checkpoint would have to unpickle it.
    cfg.checkpoint.load_checkpoint_on_all_dp_ranks = True


def forget_best_score() -> None:
    """fairseq keeps the score of `checkpoint_best.pt` on a function, from when it loads a checkpoint."""
    vars(checkpoint_utils.save_checkpoint).pop("best", None)


def resume_within_epoch(iterator: Any, scale: float) -> None:
    """fairseq counts its place in batches, and fails if larger ones or more ranks leave the epoch fewer."""
    load_state_dict = iterator.load_state_dict

    def load_scaled(state: dict[str, Any]) -> None:
        place = min(int(scale * state["iterations_in_epoch"]), len(iterator) - 1)
        load_state_dict(state | {"iterations_in_epoch": place})

    iterator.load_state_dict = load_scaled


def dictionary_of(vocabulary: Vocabulary) -> Dictionary:
    dictionary = _SpellingDictionary(vocabulary) if vocabulary.subwords else Dictionary()
    for symbol in vocabulary.symbols:
        dictionary.add_symbol(symbol)
    return dictionary


class _SpellingDictionary(Dictionary):
    """fairseq's commands print what `string` gives, which would be the pieces with spaces between."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._vocabulary = vocabulary

    def string(self, tensor: Any, *args: Any, **kwargs: Any) -> str:
        return "\n".join(map(self._vocabulary.spell, torch.atleast_2d(torch.as_tensor(tensor)).tolist()))
