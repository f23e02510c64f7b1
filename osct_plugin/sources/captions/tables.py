"""CSV and TSV files, with a header or, like Flickr's token files, without one."""

import ast
import csv
import io
import json
import logging
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any

import regex

from osct_plugin import limits
from osct_plugin.errors import UserError
from osct_plugin.sources.captions.columns import Layout, find_layout, no_ids, no_layout, plain
from osct_plugin.sources.captions.record import Columns, Row
from osct_plugin.sources.image_names import is_photo

logger = logging.getLogger(__name__)

MOST_TITLE_LINES = 50
_CAPTION_NUMBER = regex.compile(r"(?:(?<=\.[A-Za-z]{3,4})#[^#\s.]*)?#\d+\s*$")
"""As in name.jpg#0, and in name.jpg#enc#0, which has a tag for its language."""
_CAPTION = regex.compile(r'(?:\.[A-Za-z]{3,4}|#\d+)"?[,;|]\K.*', regex.DOTALL)
_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_LIST = re.compile(rf"\s*\[\s*(?:(?:{_STRING})[\s,]*)+\]\s*")

Cells = list[str]


def read_table(text: str, path: Path, chosen: Columns) -> Iterator[Row]:
    text = _with_tabs(text)
    start, delimiter, header, layout = _find_start(text, path, chosen)
    names = [*map(plain, header or [])]
    width = 1 + max(layout.id, *layout.texts, *(column for column, name in enumerate(names) if name))
    rows = _rows(text, start, delimiter, width, path)
    # A bare delimiter in a caption moves its end to the next column, and makes its row longer than others.
    text_is_last = layout.texts[-1] == width - 1
    longest = math.inf if text_is_last else max(len(names), median_low(len(cells) for _, cells in rows))
    others = {name: header.index(name) for name in layout.other_names(header)} if header else {}
    for number, cells in rows:
        place = f"{path}, line {number}"
        # Files that were joined together repeat their header.
        id_is_header = len(cells) == len(names) and plain(cells[layout.id]) == names[layout.id]
        if id_is_header and [*map(plain, cells)] == names:
            continue
        if names[1:] == ["commentnumber", "comment"] and len(cells) == 2:
            # One line of Flickr30k's results.csv lacks its second bar.
            cells = [cells[0], *cells[1].split(maxsplit=1)]
        if not max(layout.id, layout.texts[0]) < len(cells) <= longest or any(map(str.strip, cells[width:])):
            raise UserError(
                f"{place}: expected {width} columns but found {len(cells)}, "
                f"in {delimiter.join(cells)[:60]!r}. "
                f"Separate them with {delimiter!r}, and put a caption that holds one in double quotes."
            )
        values: list[Any] = [*cells, *[""] * width]
        if not header or is_photo(_CAPTION_NUMBER.sub("", values[layout.id])):
            values[layout.id] = _CAPTION_NUMBER.sub("", values[layout.id])
        for column in {*layout.texts, layout.file} - {None}:
            values[column] = _listed(values[column], place)  # type: ignore[index]
        yield layout.row(values, place, {name.strip(): values[column] for name, column in others.items()})


def _with_tabs(text: str) -> str:
    """Some token files have a space after the photo's name, where Flickr's has a tab."""
    lines = [
        line.lstrip().partition(" ") for line in islice(io.StringIO(text), MOST_TITLE_LINES) if line.strip()
    ]
    names = [_CAPTION_NUMBER.sub("", name) for name, _, _ in lines]
    if all(is_photo(name) and not re.search("[\t,;|]", name) for name in names) and not any(
        rest.lstrip(" ").startswith(("\t", ",", ";", "|")) for _, _, rest in lines
    ):
        return re.sub(r"(?m)^ *(\S+) +", "\\1\t", text)
    return text


def _find_start(text: str, path: Path, chosen: Columns) -> tuple[int, str, Cells | None, Layout]:
    """How many lines come before the table, and its delimiter, header and layout."""
    lines = [line[: limits.CHARACTERS_IN_A_WORD] for line in islice(io.StringIO(text), MOST_TITLE_LINES)]
    widest: Cells = [next((line for line in lines if line.strip()), "")]
    for number, line in enumerate(lines):
        try:
            # In a row without a header, the caption's own commas would mislead the sniffer.
            delimiter = "\t" if "\t" in line else csv.Sniffer().sniff(_CAPTION.sub("", line), ",;|").delimiter
        except csv.Error:
            continue
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        header, layout = cells, None
        leading = cells[:-1][:2]
        photos = [n for n, cell in enumerate(leading) if _names_photo(cell)]
        if len(cells) == 2 and not photos and is_photo(_CAPTION_NUMBER.sub("", cells[1])) and "\t" in line:
            header, layout = [], Layout(1, [0], 1)
        elif not (photos and cells[photos[0] + 1].strip()):
            layout = find_layout(cells, chosen, f"{path}, line {number + 1}")
        elif len(widest) > 1 and len(widest) >= len(cells) and sum(map(bool, widest)) > 1:
            break
        elif not (chosen.image or chosen.text):
            header, layout = [], Layout(photos[0], [photos[0] + 1], photos[0])
        if layout:
            if title := [above.strip() for above in lines[:number] if plain(above)]:
                logger.info("%s: skipped %d line(s) above the table: %r", path, len(title), title[0][:60])
            return number, delimiter, header or None, layout
        widest = max(widest, cells, key=lambda found: (sum(map(bool, found)), len(found)))
    raise no_ids(path) if _is_prose(lines) else no_layout(widest, chosen, str(path))


def _names_photo(cell: str) -> bool:
    return is_photo(cell) or bool(_CAPTION_NUMBER.search(cell))


def _is_prose(lines: list[str]) -> bool:
    """A table's rows start with an id and a delimiter. Most lines of prose have several words before any."""
    rows = [re.split(r"[\t,;|]", line) for line in lines if line.strip()]
    sentences = [row for row in rows if len(row) == 1 or len(row[0].split()) > 1]
    names_photos = any(map(is_photo, re.split(r"[\s,;|\"#]", "".join(lines))))
    return 2 * len(sentences) > len(rows) and not names_photos


def _rows(text: str, start: int, delimiter: str, width: int, path: Path) -> list[tuple[int, Cells]]:
    csv.field_size_limit(limits.TEXT_FILE_BYTES)
    try:
        return _parsed(text, start, delimiter, width, path, csv.QUOTE_MINIMAL)
    except UserError:
        if delimiter in ",;":
            raise
        # Files with tabs or bars are often written without quoting, so a caption may open with a quote mark.
        return _parsed(text, start, delimiter, width, path, csv.QUOTE_NONE)


def _parsed(
    text: str, start: int, delimiter: str, width: int, path: Path, quoting: Any
) -> list[tuple[int, Cells]]:
    """The rows that are not blank, each with its first line's number."""
    lines = islice(io.StringIO(text), start, None)
    spaced = delimiter in ",;"
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
    rows, number = [], start + 1
    quoted = spaced or '""' in text
    try:
        for cells in reader:
            for later in (line.split(delimiter) for cell in cells for line in cell.split("\n")[1:]):
                starts_as_row = not quoted or later[0].isdigit() or any(map(is_photo, later[:-1]))
                if len(later) >= width and starts_as_row:
                    raise csv.Error("a quoted cell swallows the next row")
            if any(map(str.strip, cells)):
                rows.append((number, cells))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: cannot tell where a cell ends ({error}). "
            "Put the whole caption in double quotes, and double any inside it."
        ) from error
    return rows


def _listed(cell: str, place: str) -> str | list[str]:
    """A cell may hold a list, as JSON, Python or NumPy prints one."""
    if not re.fullmatch(r"""\s*\[\s*["'].*\]\s*""", cell[: 10 * limits.CHARACTERS_IN_A_TEXT], re.DOTALL):
        return cell
    broken = UserError(f"{place}: cannot read the list in a cell. Give each its own row.")
    if len(cell) > 10 * limits.CHARACTERS_IN_A_TEXT or not _LIST.fullmatch(cell):
        raise broken
    try:
        return json.loads(cell)
    except ValueError:
        try:
            return [ast.literal_eval(string) for string in re.findall(_STRING, cell)]
        except (SyntaxError, ValueError) as error:
            raise broken from error
