"""A small checkpoint to share: the weights and the prior, without what only resuming needs."""

import logging
from argparse import Namespace
from pathlib import Path, PurePath
from typing import Any

import torch

from osct_plugin.errors import UserError
from osct_plugin.files import check_outputs, replacing
from osct_plugin.tasks.checkpoints import open_alone

logger = logging.getLogger(__name__)


def export(source: Path, out: Path) -> None:
    checkpoint = open_alone(source)
    check_outputs(out, is_own=_is_exported)
    for_resuming = ("tracking_policy", "pacing", "settings")
    state = {name: value for name, value in checkpoint["task_state"].items() if name not in for_resuming}
    if prior := state.get("prior"):
        state["prior"] = _without_folders(prior)
    if Path(name := state["extractor"]["name"]).is_dir():
        logger.warning("The extractor is the folder %s. Share it too, for `osct caption --extractor`.", name)
    save_small(checkpoint | {"task_state": state}, out)


def _is_exported(path: Path) -> bool:
    try:
        return bool(open_alone(path)["task_state"].get("exported"))
    except UserError:
        return False


def save_small(checkpoint: dict[str, Any], out: Path) -> None:
    small = {
        "cfg": _without_folders(checkpoint["cfg"]),
        "model": checkpoint["model"],
        "task_state": checkpoint["task_state"] | {"exported": True},
        # fairseq looks for these in every checkpoint.
        "optimizer_history": checkpoint["optimizer_history"][-1:],
        "extra_state": {"train_iterator": checkpoint["extra_state"]["train_iterator"]},
        "criterion": None,
    }
    with replacing(out) as partial, partial.open("wb") as file:
        torch.save(small, file)


def _without_folders(value: Any) -> Any:
    """A config names its author's files. Only their last parts are kept."""
    if isinstance(value, Namespace):
        return Namespace(**_without_folders(vars(value)))
    if isinstance(value, dict):
        return {key: part if key == "prompt" else _without_folders(part) for key, part in value.items()}
    return PurePath(value).name if isinstance(value, str) and "/" in value else value
