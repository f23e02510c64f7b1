"""JSON: COCO's and Karpathy's layouts, and records in a list, in a list for each split or on lines."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from osct_plugin.errors import UserError, require
from osct_plugin.sources.captions.columns import find_layout, is_flagged, no_ids, no_layout
from osct_plugin.sources.captions.record import Columns, Row
from osct_plugin.sources.example import SPLIT_NAMES
from osct_plugin.sources.text_files import json_field, numbered_lines, parse_json

DEEPEST_FIELD = 5

Record = tuple[str, Any, str | None]
"""Its place, its content and the split that it is listed under."""


def read_json(text: str, path: Path, chosen: Columns) -> Iterator[Row]:
    if re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text):
        lines = numbered_lines(text)
        records = [(f"{path}, line {n}", parse_json(line, path, n), None) for n, line in lines]
        return read_records(records, path, chosen)
    document = parse_json(text, path)
    if isinstance(document, list) and document and all(isinstance(entry, str) for entry in document):
        raise no_ids(path)
    if isinstance(document, list):
        return read_records(_numbered(document, str(path)), path, chosen)
    if "images" in document and ("annotations" in document or "licenses" in document):
        require(not chosen.image, f"{path} is COCO's layout, with its own ids. Leave out --image-column.")
        return _read_coco(document, path, chosen)
    lists = {key: value for key, value in document.items() if _holds_records(value)}
    entries = [entry for entry in lists.get("images", []) if isinstance(entry, dict)]
    if any("filename" in entry and _holds_records(entry.get("sentences")) for entry in entries):
        has_flags = chosen.image or chosen.text or chosen.split
        require(not has_flags, f"{path} is Karpathy's layout. Leave out the column flags.")
        return _read_karpathy(document["images"], path)
    if lists and all(key.lower() in SPLIT_NAMES for key in lists):
        listed = [record for key in lists for record in _numbered(lists[key], f"{path}, {key}", key)]
        return read_records(listed, path, chosen)
    if len(lists) == 1:
        return read_records(_numbered(next(iter(lists.values())), str(path)), path, chosen)
    layout = find_layout([*document], chosen, str(path))
    id_is_column = layout and isinstance([*document.values()][layout.id], (list, dict))
    if id_is_column and path.suffix.lower() != ".jsonl":
        return read_records(_numbered(_transposed(document, path), str(path)), path, chosen)
    if layout or lists or path.suffix.lower() == ".jsonl":
        return read_records([(f"{path}, line 1", document, None)], path, chosen)
    by_name = [(f"{path}, {key}", {"image": key, "caption": value}, None) for key, value in document.items()]
    return read_records(by_name, path, Columns())


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _transposed(table: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    """The records of a table that is stored by column, as pandas and Hugging Face datasets do."""
    columns = [[*column.values()] if isinstance(column, dict) else column for column in table.values()]
    whole = all(isinstance(column, list) for column in columns) and len({*map(len, columns)}) == 1
    require(whole, f"{path} has columns of unequal length. Give each an entry for every row.")
    return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]


def _numbered(entries: list[Any], place: str, split: str | None = None) -> list[Record]:
    return [(f"{place}, entry {number}", entry, split) for number, entry in enumerate(entries, start=1)]


def read_records(records: list[Any], path: Path, chosen: Columns) -> Iterator[Row]:
    for place, record, _ in records:
        require(isinstance(record, dict), f"{place} is not an object with an image and a caption. Mend it.")
    # A table's empty rows become such records when it is converted.
    records = [one for one in records if any(value not in (None, "") for value in one[1].values())]
    flat_records = [_flattened(record) for _, record, _ in records]
    names = [*dict.fromkeys(name for flat in flat_records for name in flat)]
    nested = {*names} - {name for _, record, _ in records for name in record}
    layout = find_layout(names, chosen, str(path), nested)
    others = layout.other_names(names) if layout else []
    for (place, record, split), flat in zip(records, flat_records, strict=True):
        if layout is None:
            raise no_layout(names, chosen, str(path))
        fields = {name: value for name, value in record.items() if name in others or name not in flat}
        row = layout.row([flat.get(name) for name in names], place, fields)
        row = row._replace(split=row.split or split)
        is_test = SPLIT_NAMES.get((row.split or "").lower()) == "test"
        if not (is_test or any(names[column] in flat for column in layout.texts)):
            raise UserError(f'{place} has no "{names[layout.texts[0]]}". Mend or remove it.')
        yield row


def _flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested fields under names such as "Description.Caption". An object with a path is one image."""
    flat: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict) and "path" not in value and prefix.count(".") < DEEPEST_FIELD:
            flat |= _flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def _read_coco(document: dict[str, Any], path: Path, chosen: Columns) -> Iterator[Row]:
    known: dict[str, Any] = {}
    for number, entry in enumerate(json_field(document, "images", list, str(path)), start=1):
        place = f"{path}, image {number}"
        key = str(json_field(entry, "id", (int, str), place))
        require(known.setdefault(key, entry) == entry, f"{place} lists an image twice: {key}. List it once.")
        split = json_field(entry, chosen.split or "split", str if chosen.split else (str, type(None)), place)
        file = json_field(entry, "file_name", (str, type(None)), place)
        fields = {name: value for name, value in entry.items() if name not in ("id", "file_name", "split")}
        yield Row(place, key, [], [file] if file else [], split, fields)
    # The file of COCO's test photos has no annotations.
    annotations = json_field(document, "annotations", (list, type(None)), str(path)) or []
    for number, entry in enumerate(annotations, start=1):
        place = f"{path}, annotation {number}"
        key = str(json_field(entry, "image_id", (int, str), place))
        require(key in known, f'{place} is for image {key}, which is not under "images". Add it there.')
        name = chosen.text or "caption"
        text = json_field(entry, name, (str, type(None)) if name in entry else str, place)
        yield Row(place, key, [text or ""], flagged=is_flagged(entry))


def _read_karpathy(entries: list[Any], path: Path) -> Iterator[Row]:
    optional = type(None)
    for number, entry in enumerate(entries, start=1):
        place = f"{path}, image {number}"
        name = json_field(entry, "filename", str, place)
        folder = json_field(entry, "filepath", (str, optional), place)
        key = json_field(entry, "cocoid", (int, str, optional), place)
        captions = []
        for sentence in json_field(entry, "sentences", list, place):
            tokens = json_field(sentence, "tokens", (list, optional), place)
            raw = json_field(sentence, "raw", (str, optional) if tokens else str, place) or ""
            # In some files the raw text has lost its spaces.
            fused = tokens and len(re.findall(r"\w\S*", raw)) <= len(tokens) / 2
            captions.append(" ".join(map(str, tokens)) if fused else raw)
        file = f"{folder}/{name}" if folder else name
        split = json_field(entry, "split", (str, optional), place)
        yield Row(place, name if key is None else str(key), captions, [file], split)
