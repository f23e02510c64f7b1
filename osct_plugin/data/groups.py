"""Examples that must share a split, such as one patient's, or else the test would reward memory."""

from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from osct_plugin.errors import require, some_of
from osct_plugin.notices import Notices
from osct_plugin.sources.captions.columns import plain
from osct_plugin.sources.example import Example

LONG_TEXT = 50
"""In characters. Shorter texts, such as "No finding.", repeat by chance."""
_REMEDY = "so scores may be too high. Put each case in one split, or draw them with --group-column."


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


def warn_of_parted_groups(
    examples: Sequence[Example], groups: Sequence[str], column: str, notices: Notices
) -> None:
    splits = defaultdict(set)
    for example, group in zip(examples, groups, strict=True):
        splits[group].add(example.split)
    if parted := sum(len(found) > 1 for found in splits.values()):
        notices.warn(
            f"The source's own splits part {parted:,} groups of {column}, so scores will be too high. "
            "Remove its splits to have them drawn by group."
        )


def warn_of_shared_texts(examples: Sequence[Example], notices: Notices) -> None:
    seen = {
        text for one in examples if one.split == "train" for text in one.references if len(text) >= LONG_TEXT
    }
    held_out = [one for one in examples if one.split != "train"]
    shared = [one.id for one in held_out if seen.intersection(one.references)]
    if len(shared) >= max(2, 0.05 * len(held_out)):
        notices.warn(
            f"{len(shared):,} of {len(held_out):,} held-out images share a long text with training, {_REMEDY}"
        )


def warn_of_shared_photos(examples: Sequence[Example], notices: Notices) -> None:
    """Only files that are as large as one in the other kind of split are read."""
    training, held_out = (
        {
            path: Path(path).stat().st_size
            for one in examples
            if (one.split == "train") == is_training
            for path in one.images
        }
        for is_training in (True, False)
    )
    sizes = {*training.values()} & {*held_out.values()}
    seen = {_digest(path) for path, size in training.items() if size in sizes}
    if copies := [
        Path(path).name for path, size in held_out.items() if size in sizes and _digest(path) in seen
    ]:
        notices.warn(
            f"{len(copies):,} held-out photo(s) copy training photos ({some_of(copies, 3)}), {_REMEDY}"
        )


def _digest(path: str) -> bytes:
    return sha256(Path(path).read_bytes()).digest()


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
