"""The CSV or JSON Lines file that `osct caption` adds to, and that people and `osct review` edit."""

import csv
import io
import json
import logging
import os
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from hashlib import sha256
from pathlib import Path
from typing import Any

from osct_plugin import limits
from osct_plugin.errors import UserError, require
from osct_plugin.files import as_written, csv_lines, locked, replacing
from osct_plugin.sources.captions.cells import FILE_NAMES, OWN_COLUMNS, is_printed, named, parsed, photos_in
from osct_plugin.sources.captions.columns import text_columns
from osct_plugin.sources.captions.documents import JSON_LINES
from osct_plugin.sources.captions.record import Columns
from osct_plugin.sources.text_files import numbered_lines, parse_json, text_in

logger = logging.getLogger(__name__)

Cells = dict[str, Any]


class Sheet:
    """It keeps every cell and row, however a spreadsheet has saved them. Hold its `turn` to use it."""

    def __init__(self, path: Path, columns: Sequence[str] = OWN_COLUMNS, encoding: str | None = None) -> None:
        """`encoding` is for the time that a spreadsheet has left it in no Unicode."""
        self._encoding = encoding
        self.path, self.columns, self.is_json = path, [*columns], path.suffix.lower() in JSON_LINES
        require(self.is_json or path.suffix.lower() == ".csv", f"{path} must end in .csv or .jsonl.")
        self.image, self.caption, self._delimiter = "image", "caption", ","
        self._stamp: tuple[int, ...] | None = ()

    def turn(self) -> AbstractContextManager[None]:
        """Shards and a review may all be at work on one file."""
        target = self.path.resolve()
        busy = f"Another command has held {self.path} for a minute. Stop it, and try again."
        return locked(target.with_name(f".{target.name}.turn"), busy, wait=60)

    @property
    def has_changed(self) -> bool:
        """Whether anything else has written it, since this object last read or wrote it."""
        return self._stamp != self._present_stamp()

    def read(self) -> list[Cells]:
        stamp = self._present_stamp()
        raw = self.path.read_bytes() if stamp else b""
        whole, line_end, last = raw.rpartition(b"\n")
        # A power cut may have stopped a row halfway, and even within a character.
        if whole and last and self._is_cut(last, whole):
            logger.warning("%s ends in half a row, which is dropped: %r", self.path, last[:200])
            raw = whole + line_end
        text = text_in(raw, self.path, None if raw.startswith(BOM_UTF8) else self._encoding) if raw else ""
        rows = self._parse(text)
        if raw.decode(errors="ignore").encode() != raw:
            # It will be written in UTF-8, and a guess at its encoding may have been wrong.
            copy = self.path.with_name(f"{self.path.name}.{sha256(raw).hexdigest()[:6]}.original")
            copy.write_bytes(raw)
            logger.warning("Its bytes are kept in %s.", copy)
        self._stamp = stamp
        return rows

    def write(self, rows: Sequence[Cells]) -> None:
        self.columns = [*dict.fromkeys([*self.columns, *(name for row in rows for name in row)])]
        header = "" if self.is_json else "\ufeff" + csv_lines([self.columns], self._delimiter)
        with replacing(self.path) as unfinished:
            unfinished.write_bytes(header.encode() + self._encoded(rows))
        self._stamp = self._present_stamp()

    def append(self, rows: Sequence[Cells]) -> None:
        """All of them or none, to a file that this object last wrote."""
        with self.path.open("ab", buffering=0) as file:
            size, content = file.tell(), self._encoded(rows)
            try:
                while content:
                    content = content[file.write(content) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise
        self._stamp = self._present_stamp()

    def photos_of(self, row: Cells) -> list[str]:
        cell = row.get(self.image) or ""
        is_one_name = isinstance(cell, str) and not is_printed(cell)
        return [cell] if is_one_name else photos_in(parsed(cell, str(self.path)), str(self.path))

    def text_of(self, row: Cells) -> str:
        return _as_cell(row.get(self.caption))

    def _is_cut(self, last: bytes, above: bytes) -> bool:
        if self.is_json:
            return last.startswith(b"{") and not last.rstrip().endswith(b"}")
        start = re.fullmatch(rb'(?:"(?:[^"]|"")*"[,;\t])*("(?:[^"]|"")*("?))?', last)
        cells, columns = (
            1 + len(re.findall(rb'"[,;\t]"', line)) for line in (last, above.partition(b"\n")[0])
        )
        is_short = cells < min(columns, len(OWN_COLUMNS))
        return bool(start and (is_short or (start[1] and not start[2])))

    def _present_stamp(self) -> tuple[int, ...] | None:
        status = self.path.stat() if self.path.exists() else None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns)

    def _encoded(self, rows: Sequence[Cells]) -> bytes:
        if self.is_json:
            text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        else:
            text = csv_lines(
                ([_as_cell(row.get(name)) for name in self.columns] for row in rows), self._delimiter
            )
        return text.encode(errors="backslashreplace")

    def _parse(self, text: str) -> list[Cells]:
        if self.is_json:
            rows = [parse_json(line, self.path, number) for number, line in numbered_lines(text)]
            require(all(isinstance(row, dict) for row in rows), f"{self.path} needs an object on each line.")
            names = [*dict.fromkeys(name for row in rows for name in row)]
        else:
            names, rows = self._parse_csv(text)
        if names:
            images, captions = named(names, ("image", *FILE_NAMES)), text_columns(names, Columns())
            require(bool(images and captions), f'{self.path} needs the columns "image" and "caption".')
            self.columns, self.image, self.caption = names, images[0], captions[0]
        return rows

    def _parse_csv(self, text: str) -> tuple[list[str], list[Cells]]:
        csv.field_size_limit(limits.TEXT_FILE_BYTES)
        self._delimiter = max(",;\t", key=text.partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text), delimiter=self._delimiter, strict=True)
        try:
            names, *lines = [[*map(as_written, cells)] for cells in reader if any(cells)] or [[]]
        except csv.Error as error:
            raise UserError(f"{self.path}, line {reader.line_num}: {error}. Mend its quote marks.") from error
        for column, name in enumerate(names):
            # A spreadsheet pads with nameless columns, which may hold someone's notes.
            if not name.strip() or name in names[:column]:
                names[column] = f"{name} column {column + 1}".strip()
        for cells in lines:
            if any(cells[len(names) :]):
                raise UserError(
                    f"{self.path}: the row of {cells[0]} has more cells than the header. "
                    "Put a caption with a separator in double quotes."
                )
        return names, [dict(zip(names, cells, strict=False)) for cells in lines]


def numbered(names: Iterable[str]) -> Iterator[str]:
    """Keys for rows that outlast sorting. Rows with one photo are told apart by their order."""
    seen = Counter[str]()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}\0{seen[name]}"


def _as_cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
