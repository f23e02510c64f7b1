"""Fits a trained checkpoint to another DATA folder's vocabulary and length limit, as a start for tuning."""

from pathlib import Path

import torch
from torch import Tensor

from osct_plugin.data.folder import DataFolder
from osct_plugin.inference.export import save_small
from osct_plugin.tasks import checkpoints
from osct_plugin.text.subwords import pieces_of
from osct_plugin.text.vocabulary import UNKNOWN, Vocabulary

_ROW_FOR_EACH_TOKEN = ("embed.weight", "output.weight", "output.bias")


def write_start(source: Path, data: DataFolder, out: Path, trained_on: frozenset[str] = frozenset()) -> None:
    """`trained_on` marks what the model has learned from so far."""
    checkpoint = checkpoints.open_alone(source)
    old_state = checkpoint["task_state"]
    state = checkpoints.describe_data(data)
    checkpoints.check_same_features(old_state, state, f"--from {source}")
    # An adapter has no row for any token.
    is_adapter = checkpoint["cfg"]["model"]["_name"] == "pretrained"
    origins = [] if is_adapter else _origins(checkpoints.vocabulary_of(old_state), data.vocabulary)
    weights = {
        name: _rows(part, origins) if name.endswith(_ROW_FOR_EACH_TOKEN) else part
        for name, part in checkpoint["model"].items()
    }
    # A prior holds the old data's phrases, and a validation score is of its photos.
    state |= {"tuned": True, "validation_cider": None, "prior": None}
    state["trained_on"] = sorted({*state["trained_on"], *trained_on})
    save_small(checkpoint | {"model": weights, "task_state": state}, out)


def _origins(old: Vocabulary, new: Vocabulary) -> list[list[int]]:
    """For each new token, the old tokens that mean the same. A token that is wholly new has none."""
    origins = [[index] for index in range(UNKNOWN + 1)]
    pieces = pieces_of(new) if new.subwords else [f" {symbol}" for symbol in new.symbols]
    for symbol, piece in list(zip(new.symbols, pieces, strict=True))[UNKNOWN + 1 :]:
        word = piece.strip().lower()
        if symbol in old.ids and bool(old.subwords) == bool(new.subwords):
            origins.append([old.ids[symbol]])
        elif old.subwords:
            origins.append(old.encode(piece))
        else:
            # Without a space before it, a lower-case piece is the end of some other word.
            is_whole = piece.startswith(" ") or not piece.islower()
            origins.append([old.ids[word]] if is_whole and word in old.ids else [])
    return origins


def _rows(old: Tensor, origins: list[list[int]]) -> Tensor:
    """A token starts as the mean of its origins, or else near the mean of all tokens."""
    generator = torch.Generator().manual_seed(1)
    noise = torch.randn(len(origins), *old.shape[1:], generator=generator)
    rows = old.float().mean(dim=0) + 0.5 * old.float().std(dim=0) * noise
    for index, origin in enumerate(origins):
        if origin:
            rows[index] = old[origin].float().mean(dim=0)
    return rows.to(old.dtype)
