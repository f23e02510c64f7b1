"""An example: what one text is written for, with the references that it is judged against."""

from dataclasses import dataclass, field

from osct_plugin.errors import UserError

SPLITS = ("train", "valid", "test")
RESTVAL = "restval"
"""Karpathy's name for the COCO validation images that he left over. They usually count as training."""
SPLIT_NAMES = {name: name for name in (*SPLITS, RESTVAL)} | {"training": "train", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("val", "dev", "validation", "validate"), "valid")


@dataclass
class Example:
    id: str
    references: list[str] = field(default_factory=list)
    file: str | None = None
    split: str | None = None


def split_named(name: str, place: str) -> str:
    """Our name for a split."""
    if (split := SPLIT_NAMES.get(name.strip().lower())) is None:
        raise UserError(f"{place}: unknown split {name!r}. Use train, valid or test.")
    return split


@dataclass(frozen=True)
class References:
    """What texts are scored against."""

    images: dict[str, Example]
    """By id, in row order."""
    training_texts: list[str]
