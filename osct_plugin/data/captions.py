"""Readers for caption files and dataset folders. Each gives a list of `CaptionedImage`."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from osct_plugin.data.text_files import json_field, numbered_lines, parse_json, read_text
from osct_plugin.errors import UserError, some_of

SPLITS = ("train", "valid", "test")
_SPLIT_NAMES = {name: name for name in SPLITS} | dict.fromkeys(("val", "dev", "validation"), "valid")
_FLICKR_LINE = re.compile(r"\s*([^\t]+?)#\d+ *\t([^\t]*)\t*")
_CAPTION_FILES = ("metadata.jsonl", "*token*.txt", "*.token", "captions*.json")
_FORMATS = "COCO captions JSON, Flickr8k's token file or metadata.jsonl"


@dataclass
class CaptionedImage:
    id: str
    references: list[str] = field(default_factory=list)
    file: str | None = None
    split: str | None = None


def read_captions(source: Path) -> list[CaptionedImage]:
    """Read a caption file, or the caption files of a dataset folder, whatever their format."""
    images = [image for path in _caption_files(source) for image in _read_file(path, source)]
    if repeated := [key for key, count in Counter(image.id for image in images).items() if count > 1]:
        raise UserError(f"{source} lists these images twice: {some_of(repeated)}. List each image once.")
    if not any(image.references for image in images):
        raise UserError(f"{source} holds no captions. Expected {_FORMATS}.")
    return images


def split_named(name: str, place: str) -> str:
    """Our name for a split."""
    if (split := _SPLIT_NAMES.get(name.strip().lower())) is None:
        raise UserError(f"{place}: unknown split {name!r}. Use train, valid or test.")
    return split


def _caption_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    for pattern in _CAPTION_FILES:
        # Flickr8k's lemmatised copy of the captions lies beside the real one.
        found = [*source.glob(pattern)] or [*source.glob(f"*/{pattern}")]
        if found := sorted(path for path in found if ".lemma." not in path.name and path.name[0] != "."):
            return found
    raise UserError(f"{source} has no file named {some_of(_CAPTION_FILES)}. Name the caption file itself.")


def _read_file(path: Path, source: Path) -> list[CaptionedImage]:
    text = read_text(path)
    if path.suffix.lower() == ".jsonl":
        # Hugging Face datasets keep a file in a folder for each split.
        in_split_folder = path.parent.parent == source and path.parent.name.lower() in _SPLIT_NAMES
        return _read_json_lines(text, path, path.parent.name if in_split_folder else None)
    if text.lstrip().startswith(("{", "[")) and not _FLICKR_LINE.match(text):
        return _read_coco(parse_json(text, path), path)
    return _read_flickr(text, path)


def _read_coco(document: Any, path: Path) -> list[CaptionedImage]:
    if not isinstance(document, dict) or "annotations" not in document:
        raise UserError(f'{path} is JSON without "images" and "annotations". Expected {_FORMATS}.')
    named = re.fullmatch(r"captions_(train|val|test)\d*", path.stem)
    split = _SPLIT_NAMES[named[1]] if named else None
    images = []
    for number, entry in enumerate(json_field(document, "images", list, str(path)), start=1):
        place = f"{path}, image {number}"
        key = str(json_field(entry, "id", (int, str), place))
        file = json_field(entry, "file_name", (str, type(None)), place)
        images.append(CaptionedImage(key, file=file, split=split))
    by_id = {image.id: image for image in images}
    for number, entry in enumerate(json_field(document, "annotations", list, str(path)), start=1):
        place = f"{path}, annotation {number}"
        key = str(json_field(entry, "image_id", (int, str), place))
        if key not in by_id:
            raise UserError(f'{place} is for image {key}, which is not under "images". Add it there.')
        by_id[key].references.append(json_field(entry, "caption", str, place).strip())
    return images


def _read_flickr(text: str, path: Path) -> list[CaptionedImage]:
    images: dict[str, CaptionedImage] = {}
    for number, line in numbered_lines(text):
        if not (match := _FLICKR_LINE.fullmatch(line)):
            raise UserError(
                f"{path}, line {number}: expected 'name.jpg#0<TAB>caption' but found {line[:60]!r}. "
                f"The known formats are {_FORMATS}."
            )
        name, caption = match.groups()
        images.setdefault(name, CaptionedImage(name, file=name)).references.append(caption.strip())
    for listing in sorted(path.parent.glob("Flickr_8k.*Images.txt")):
        split = split_named(listing.stem.removeprefix("Flickr_8k.").removesuffix("Images"), str(listing))
        for number, line in numbered_lines(read_text(listing)):
            place = f"{listing}, line {number}: {line.strip()}"
            if (image := images.get(line.strip())) is None:
                raise UserError(f"{place} has no caption in {path.name}. Add one, or remove the line.")
            if image.split not in (None, split):
                raise UserError(f"{place} is in the {image.split} split too. Keep it in one.")
            image.split = split
    return list(images.values())


def _read_json_lines(text: str, path: Path, split_folder: str | None) -> list[CaptionedImage]:
    images: dict[str, CaptionedImage] = {}
    for number, line in numbered_lines(text):
        record, place = parse_json(line, path, number), f"{path}, line {number}"
        name = json_field(record, "file_name", str, place)
        name = f"{split_folder}/{name}" if split_folder else name
        column = next((key for key in ("captions", "caption", "text") if key in record), "captions")
        captions = json_field(record, column, (str, list), place)
        captions = [captions] if isinstance(captions, str) else captions
        if not all(isinstance(caption, str) for caption in captions):
            raise UserError(f'{place}: "{column}" holds something that is not text. Put it in quotes.')
        split = json_field(record, "split", (str, type(None)), place) or split_folder
        split = split_named(split, place) if split else None
        image = images.setdefault(name, CaptionedImage(name, file=name, split=split))
        if image.split != split:
            raise UserError(f"{place}: {name} has another split on an earlier line. Keep it in one.")
        image.references += [caption.strip() for caption in captions]
    return list(images.values())
