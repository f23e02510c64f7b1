"""Examples that must share a split, such as one patient's, or else the test would reward memory."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from osct_plugin.errors import require, some_of
from osct_plugin.sources.captions.columns import plain
from osct_plugin.sources.example import Example

logger = logging.getLogger(__name__)


def group_keys(examples: Sequence[Example], column: str | None) -> list[str]:
    """A name for each example's group. Examples that share a photo, or a value of `column`, are one group."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    values = _column(examples, column) if column else [None] * len(examples)
    for example, value in zip(examples, values, strict=True):
        first, *others = example.image_names
        for other in others if value in (None, "") else [*others, f"\0{value}"]:
            parents[root(other)] = root(first)
    return [root(example.image_names[0]) for example in examples]


def warn_of_parted_groups(examples: Sequence[Example], groups: Sequence[str], column: str) -> None:
    splits = defaultdict(set)
    for example, group in zip(examples, groups, strict=True):
        splits[group].add(example.split)
    if parted := sum(len(found) > 1 for found in splits.values()):
        logger.warning(
            f"The source's own splits part {parted:,} groups of {column}, so scores will be too high. "
            "Remove its splits to have them drawn by group."
        )


def _column(examples: Sequence[Example], column: str) -> list[Any]:
    names = [*dict.fromkeys(name for example in examples for name in example.fields)]
    name = next((name for name in names if plain(name) == plain(column)), column)
    values = [example.fields.get(name) for example in examples]
    if all(value is None for value in values):
        # A column that gives the ids has made each group one example already.
        require(
            plain(column) in ("id", "imageid"),
            f"--group-column {column} is not among the other columns: {some_of(names, 10) or 'none'}.",
        )
    return values
