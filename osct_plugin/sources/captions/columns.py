"""Which columns of a table, or fields of JSON records, hold the image, its captions and its split."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from osct_plugin.errors import UserError, some_of
from osct_plugin.sources.captions.record import Columns, Row

logger = logging.getLogger(__name__)

# The usual names, without case or punctuation. A name in an earlier group wins.
_FILE = (
    "filename imagefile imagefilename imagename imagepath imgname imgpath",
    "image img photo picture file filepath",
    "path",
    "images imgs photos files filenames imagefiles imagenames imagepaths paths",
)
_URL = ("url imageurl",)
_ID = ("imageid", "cocoid", "imgid photoid")
_STUDY = ("id uid studyid caseid",)
_LAST_RESORT = (*_STUDY, "name")
_TEXT = (
    "caption captions",
    "text texts sentence sentences description descriptions paragraph alttext report findings impression",
    "comment raw",
)
_PREDICTED = (
    "prediction predictions pred predictedcaption hypothesis hypotheses generated generatedcaption output"
)
_SPLIT = ("split", "subset partition")


def is_flagged(record: Mapping[str, Any]) -> bool:
    """VizWiz marks the captions that are spam, or a stock sentence, and its own tools leave them out."""
    return any(
        str(record.get(name)).strip().lower() in ("true", "1") for name in ("is_rejected", "is_precanned")
    )


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


@dataclass(frozen=True)
class Layout:
    """Positions among a row's cells."""

    id: int
    texts: Sequence[int]
    file: int | None = None
    url: int | None = None
    split: int | None = None
    study: int | None = None

    def row(self, cells: Sequence[Any], place: str, fields: Mapping[str, Any]) -> Row:
        files = [] if self.file is None else _names(cells[self.file], place)
        if not files and self.url is not None and cells[self.url]:
            files = [str(cells[self.url]).partition("?")[0].rpartition("/")[2]]
        values = [cells[column] for column in self.texts]
        # Among caption_1 to caption_5, an empty one is just an image with fewer.
        values = [value for value in values if value] or values[:1]
        captions = [text for value in values for text in _captions(value, place)]
        split = None if self.split is None or cells[self.split] is None else str(cells[self.split])
        key = "+".join(files) if files and self.id == self.file else _name(cells[self.id], place)
        study = None if self.study is None else cells[self.study]
        flagged = is_flagged(fields)
        return Row(
            place,
            key,
            captions,
            files,
            split,
            fields,
            str(study) if isinstance(study, (int, str)) else None,
            flagged,
        )

    def other_names(self, names: Sequence[str]) -> list[str]:
        used = {self.id, self.file, self.split, *self.texts}
        return [name for column, name in enumerate(names) if column not in used and plain(name)]


def find_layout(
    names: Sequence[str], chosen: Columns, place: str, nested: Collection[str] = ()
) -> Layout | None:
    """The layout under this header, or `None` if it lacks an image or a text column."""
    keys = [*map(plain, names)]
    usual = (_PREDICTED, *_TEXT) if chosen.of_system else (*_TEXT, "reference references")
    if chosen.text and plain(chosen.text) in keys:
        texts = _matching(keys, [plain(chosen.text)])
    else:
        texts = _matching([key.rstrip("0123456789") for key in keys], _groups(chosen.text, usual))
    if not texts:
        # A nested field, such as Description.Caption, goes by its last part when no plain one fits.
        leaves = [plain(name.rpartition(".")[2]) if name in nested else "" for name in names]
        texts = _matching(leaves, _groups(chosen.text, usual))
    file = _matching(keys, _groups(chosen.image, _FILE))
    url = [] if chosen.image else _matching(keys, _URL)[:1]
    key = file if chosen.image else _matching(keys, _ID) or file or _matching(keys, _LAST_RESORT) or url
    if not (texts and key):
        return None
    split = _matching(keys, _groups(chosen.split, _SPLIT))
    if chosen.split and not split:
        raise UserError(
            f"{place} has no column {chosen.split!r}, only {_listed(names)}. Check --split-column."
        )
    kinds_of_text = {keys[column].rstrip("0123456789"): column for column in texts}.values()
    for flag, found in (("image", file), ("image", key), ("text", kinds_of_text), ("split", split)):
        if len(found) > 1:
            option = "hypothesis" if chosen.of_system and flag == "text" else flag
            raise UserError(
                f"{place}: any of {_listed([names[at] for at in found])} could be the {flag}. "
                f"Choose one with --{option}-column."
            )
    study = _matching(keys, _STUDY) if key == file and not chosen.image else []
    layout = Layout(key[0], texts, *(next(iter(found), None) for found in (file, url, split, study)))
    if others := layout.other_names(names):
        taken = _listed([names[column] for column in (*key, *texts)])
        logger.info("%s: images and captions are read from %s, and not %s.", place, taken, _listed(others))
    return layout


def no_layout(names: Sequence[str], chosen: Columns, place: str) -> UserError:
    flags = "--hypothesis-column" if chosen.of_system else "--text-column"
    return UserError(
        f"{place}: expected an image column such as {chosen.image or 'file_name'!r} and a text column "
        f"such as {chosen.text or 'caption'!r}, but found {_listed(names)}. "
        f"Name them with --image-column and {flags}. A table with no header line needs one."
    )


def no_ids(place: object) -> UserError:
    return UserError(
        f"{place} has texts but no image ids, so they cannot be paired with images. "
        "Put each image's file name and a tab before its text, with one text on each line."
    )


def _groups(chosen: str | None, usual: Sequence[str]) -> Sequence[str]:
    return [plain(chosen)] if chosen else usual


def _matching(keys: Sequence[str], groups: Sequence[str]) -> list[int]:
    found = ([column for column, key in enumerate(keys) if key in group.split()] for group in groups)
    return next(filter(None, found), [])


def _listed(names: Sequence[str]) -> str:
    return some_of([repr(name.strip()[:40]) for name in names], shown=8)


def _names(value: Any, place: str) -> list[str]:
    return [
        _name(one, place) for one in (value if isinstance(value, list) else [value]) if one not in (None, "")
    ]


def _name(value: Any, place: str) -> str:
    """An id or a file name, as text."""
    if isinstance(value, dict):
        # Hugging Face datasets export an image as its bytes and its path.
        value = value.get("path")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (int, str):
        raise UserError(f"{place} has no usable image, but {str(value)[:60]}. Give an id or a file name.")
    return str(value)


def _captions(value: Any, place: str) -> list[str]:
    captions = value if isinstance(value, list) else ["" if value is None else value]
    if not all(isinstance(caption, str) for caption in captions):
        raise UserError(f"{place} has a caption that is not text: {str(value)[:60]}. Put it in quotes.")
    return captions
