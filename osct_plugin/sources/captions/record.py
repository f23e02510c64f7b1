"""What every reader yields, and how its rows become examples."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from osct_plugin import limits
from osct_plugin.errors import UserError, require
from osct_plugin.sources.example import Example, split_named


@dataclass(frozen=True)
class Columns:
    """The columns or JSON fields that the user has named."""

    image: str | None = None
    text: str | None = None
    split: str | None = None
    of_system: bool = False
    """Whether the file holds a system's texts, which may have the references beside them."""


class Row(NamedTuple):
    """Some captions of one image. An image may have many rows."""

    place: str
    id: str
    captions: Sequence[str]
    file: str | None = None
    split: str | None = None


def clean(text: str) -> str:
    """One form for what different programs save differently: accents, and spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def checked(caption: str, place: str) -> str:
    if len(caption) > limits.CHARACTERS_IN_A_WORD:
        words = caption[: limits.CHARACTERS_IN_A_TEXT].split() or [""]
        require(
            len(caption) <= limits.CHARACTERS_IN_A_TEXT
            and len(words) <= limits.WORDS_IN_A_TEXT
            and max(map(len, words)) <= limits.CHARACTERS_IN_A_WORD,
            f"{place}: a caption is past the limit of {limits.WORDS_IN_A_TEXT:,} words, "
            f"{limits.CHARACTERS_IN_A_TEXT:,} characters or {limits.CHARACTERS_IN_A_WORD} characters "
            "without a space. Shorten or remove it.",
        )
    return clean(caption)


def gather(rows: Iterable[Row]) -> list[Example]:
    """Each image once, in the order of its first row."""
    images: dict[str, Example] = {}
    for row in rows:
        key, file = clean(row.id), row.file and clean(row.file)
        require(bool(key), f"{row.place} names no image. Name one in every row.")
        if not (key.isascii() or key.encode(errors="ignore").decode() == key):
            raise UserError(f"The name {key!a} is not valid Unicode. Rename the file.")
        if (image := images.get(key)) is None:
            image = images[key] = Example(key)
        split = split_named(row.split, row.place) if row.split and row.split.strip() else None
        if split and image.split not in (None, split):
            raise UserError(f"{row.place}: {key} is in {split} and in {image.split}. Keep it in one split.")
        if file and image.file not in (None, file):
            raise UserError(f"{row.place}: {key} is both {image.file} and {file}. Give each its own id.")
        image.split, image.file = image.split or split, image.file or file or None
        image.references += [checked(caption, row.place) for caption in row.captions]
    return list(images.values())
