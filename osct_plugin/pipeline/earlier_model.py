"""A checkpoint that new data is prepared for, or that `osct train --from` continues."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from osct_plugin.compat import import_fairseq_quietly
from osct_plugin.errors import require
from osct_plugin.options import flag_of
from osct_plugin.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class EarlierModel:
    path: Path
    vocabulary: Vocabulary
    extractor: dict[str, Any]
    settings: dict[str, Any]
    """Its architecture as "_name", and its sizes."""

    @classmethod
    def open(cls, path: Path) -> "EarlierModel":
        import_fairseq_quietly()
        from osct_plugin.tasks.checkpoints import open_alone, vocabulary_of

        checkpoint = open_alone(path)
        state = checkpoint["task_state"]
        return cls(path, vocabulary_of(state), state["extractor"], checkpoint["cfg"]["model"])

    @property
    def size_flags(self) -> list[str]:
        sizes = {name: value for name, value in self.settings.items() if name not in ("_name", "dropout")}
        return [word for name, value in sizes.items() for word in (flag_of(name), str(value))]

    def extractor_options(self) -> dict[str, Any]:
        """The options of `osct prepare` that give its features."""
        require(
            not self.extractor.get("imported"),
            f"{self.path} was trained on imported features, which osct cannot extract. "
            f"Give the new images' with --features PATH --extractor {self.extractor['name']}.",
        )
        options = {name: self.extractor.get(name) for name in ("image_size", "grid", "pooling", "regions")}
        return options | {
            "extractor": self.extractor["name"],
            "extractor_precision": self.extractor.get("precision"),
        }
