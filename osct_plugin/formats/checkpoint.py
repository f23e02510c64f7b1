"""Checkpoints: fairseq's own format, with osct's state under `task_state`."""

import pickle
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from osct_plugin.formats.extractor import Identity, located
from osct_plugin.text.segmenters import stored_segmenter
from osct_plugin.text.vocabulary import Vocabulary, restore_vocabulary
from osct_plugin.util.errors import UserError, require
from osct_plugin.util.files import register_input

FORMAT = 4


@dataclass
class TaskState:
    """What makes a checkpoint usable without its DATA folder. Fields added after format 1 have defaults."""

    vocabulary: list[str]
    tokeniser: str
    extractor: Identity
    feature_width: int
    max_length: int
    osct_format: int = FORMAT
    subwords: str | None = None
    language: str | None = None
    tokens_in_use: list[int] | None = None
    """Of a pretrained vocabulary, those that the training references have."""
    trained_on: list[str] = field(default_factory=list)
    """Hashes of its training examples, which are never held out when it is tuned further."""

    prior: dict[str, Any] | None = None
    """The `settings` and `content` of the prior and the repetition rule that it decodes under."""
    decoding: str | None = None
    tuned: bool = False
    """Whether it continues the model of `osct train --from`."""
    validation: dict[str, float] = field(default_factory=dict)
    validation_cider: float | None = None

    # Only for resuming.
    settings: dict[str, dict[str, Any]] | None = None
    pacing: dict[str, Any] | None = None
    tracking_policy: dict[str, Any] | None = None

    # Only in exports.
    exported: bool = False
    test: dict[str, Any] | None = None
    doubt: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, stored: dict[str, Any], name: str) -> "TaskState":
        """Read any format. `name` stands for the checkpoint in messages."""
        require(
            "osct_format" in stored,
            f"{name} is not an osct captioner. Name one trained with --task captioning.",
        )
        require(stored["osct_format"] <= FORMAT, f"{name} was written by a newer osct. Upgrade osct.")
        state = cls(**{key: value for key, value in stored.items() if key in cls.__dataclass_fields__})
        if (rule := state.decoding_settings.get("repetition", "none")) != "none":
            # Before format 4, the rule was on trigrams of tokens.
            size = state.default_repetition_size if rule == "ban" else 3
            state.decoding_settings.setdefault("repetition_size", size)
        return state

    def as_dict(self) -> dict[str, Any]:
        """In plain types, so that `weights_only` can load it."""
        stored = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value for name, value in stored.items() if value not in (None, [], {})}

    @cached_property
    def restored_vocabulary(self) -> Vocabulary:
        return restore_vocabulary(
            self.vocabulary, self.subwords, stored_segmenter(self.tokeniser, self.language)
        )

    @property
    def decoding_settings(self) -> dict[str, Any]:
        return self.prior["settings"] if self.prior else {}

    @property
    def default_repetition_size(self) -> int:
        """Without references: what they gave on short captions (3), and on alt text and paragraphs (8)."""
        return 8 if self.subwords and self.max_length > 50 else 3

    @property
    def fills_prompt(self) -> bool:
        """Before format 3, a model was tuned on its prompt's braces as they stood."""
        return self.osct_format >= 3


@dataclass
class Checkpoint:
    cfg: dict[str, Any]
    weights: dict[str, Any]
    """Empty for a pretrained model that has not been tuned."""
    state: TaskState
    optimizer_history: list[dict[str, Any]] = field(default_factory=list)
    extra_state: dict[str, Any] = field(default_factory=dict)

    @property
    def arch(self) -> str:
        return self.cfg["model"]["_name"]

    @property
    def updates(self) -> int:
        return int(self.optimizer_history[-1]["num_updates"])


def load_checkpoint(path: str | Path, flag: str = "") -> Checkpoint:
    """Load a captioner's checkpoint of any format. `flag` is the one that named it."""
    name = f"{flag} {path}".strip()
    stored = load_safely(Path(path), name)
    state = TaskState.from_dict(stored.get("task_state") or {}, name)
    state.extractor = located(state.extractor, Path(path).resolve().parent)
    history = stored.get("optimizer_history", [])
    return Checkpoint(
        stored.get("cfg", {}), stored.get("model", {}), state, history, stored.get("extra_state", {})
    )


def load_safely(path: Path, name: str) -> dict[str, Any]:
    """`torch.load`, without running any code."""
    import torch

    require(path.is_file(), f"{name}: there is no such file. Check the spelling of the path.")
    register_input(path)
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError) as error:
        raise UserError(
            f"{name} is damaged, is no checkpoint, or would run code when opened. "
            "Name a checkpoint that fairseq-train wrote."
        ) from error
    return stored if isinstance(stored, dict) else {}
