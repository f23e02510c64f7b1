"""A file's rows in the order to check them, and the answers that go into it."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from osct_plugin.errors import UserError, require
from osct_plugin.files import digest_of_json
from osct_plugin.sources.captions.cells import checked_column, is_checked
from osct_plugin.sources.captions.record import checked
from osct_plugin.sources.provenance import PhotoFolder
from osct_plugin.sources.sheet import Cells, Sheet, numbered


class ChangedError(Exception):
    """The row is no longer as its page showed it. The message is its text now."""


@dataclass(frozen=True)
class Shown:
    key: str
    names: list[str]
    text: str
    is_checked: bool
    doubt: float | None
    others: Cells
    """Its other columns."""
    previous: str | None


class Review:
    """A row's key comes from its photo and the file's path, so no page can answer for another."""

    def __init__(self, path: Path, images: Path | None = None, encoding: str | None = None) -> None:
        require(path.is_file(), f"There is no file {path}. Name one that `osct caption --out` wrote.")
        self.name, self._sheet, self._lock = path.name, Sheet(path, encoding=encoding), threading.Lock()
        self._rows: dict[str, Cells] = {}
        with self._current():
            require(bool(self._order), f"{path} has no texts to check.")
            names = [name for key in self._order for name in self._sheet.photos_of(self._rows[key])]
        self._root = PhotoFolder.of(path, images, names[0])
        self._found = dict(zip(names, self._root.find(names), strict=True))
        require(any(self._found.values()), f"No photo of {path} is under {self._root}. Give --images.")

    def counts(self) -> tuple[int, int, int]:
        """How many rows are checked, how many there are to check in all, and how many have no photo."""
        with self._current():
            return len(self._checked), len(self._order), len(self._rows) - len(self._order)

    def next_after(self, key: str | None) -> str | None:
        """The first unchecked row after this one, or else before it."""
        with self._current():
            start = self._order.index(key) + 1 if key in self._order else 0
            later = self._order[start:] + self._order[:start]
            return next((one for one in later if one not in self._checked), None)

    def show(self, key: str) -> Shown | None:
        with self._current():
            if key not in self._order:
                return None
            sheet, row, place = self._sheet, self._rows[key], self._order.index(key)
            own = (sheet.image, sheet.caption, self._mark, "doubt", "error")
            others = {name: cell for name, cell in row.items() if name not in own and cell not in (None, "")}
            previous = self._order[place - 1] if place else None
            return Shown(
                key,
                sheet.photos_of(row),
                sheet.text_of(row),
                key in self._checked,
                _doubt(row),
                others,
                previous,
            )

    def paths(self, shown: Shown) -> list[str]:
        unseen = [name for name in shown.names if not self._found.get(name)]
        if unseen:
            self._found.update(zip(unseen, self._root.find(unseen), strict=True))
        return [str(self._found[name] or self._root.path / name) for name in shown.names]

    def answer(self, key: str, seen: str, text: str) -> None:
        """It is on the disk when this returns. `seen` is the text that the person was shown."""
        text = checked(text, "This photo")
        require(bool(text), "Write a text, or skip the photo.")
        with self._current():
            require(
                key in self._rows, f"This photo is not in {self.name}. Copy your text, and reload the page."
            )
            row, sheet = self._rows[key], self._sheet
            if sheet.text_of(row) not in (seen, text):
                raise ChangedError(sheet.text_of(row))
            new = row | {sheet.caption: text, self._mark: True if sheet.is_json else "yes"}
            new |= {"error": ""} if row.get("error") else {}
            sheet.write([*(self._rows | {key: new}).values()])
            self._rows[key] = new
            self._checked.add(key)

    @property
    def _mark(self) -> str:
        return checked_column(self._sheet.columns) or "checked"

    @contextmanager
    def _current(self) -> Iterator[None]:
        """With the rows as they are on the disk, where a spreadsheet or `osct caption` may change them."""
        sheet = self._sheet
        with self._lock, sheet.turn():
            if sheet.has_changed:
                rows, place = sheet.read(), str(sheet.path.resolve())
                names = numbered("\0".join(sheet.photos_of(row)) for row in rows)
                self._rows = {
                    digest_of_json([place, name]): row for name, row in zip(names, rows, strict=True)
                }
                shown = [
                    key
                    for key, row in self._rows.items()
                    if row.get(sheet.image) and (sheet.text_of(row) or not row.get("error"))
                ]
                self._order = sorted(shown, key=lambda key: _urgency(self._rows[key]))
                self._checked = {key for key in shown if _is_marked(self._rows[key])}
            yield


def _doubt(row: Cells) -> float | None:
    """A spreadsheet may have saved it with a decimal comma."""
    with suppress(ValueError):
        if math.isfinite(doubt := float(str(row.get("doubt")).replace(",", "."))):
            return doubt
    return None


def _urgency(row: Cells) -> float:
    return math.inf if (doubt := _doubt(row)) is None else -doubt


def _is_marked(row: Cells) -> bool:
    """A mark that cannot be read is shown again, and an answer mends it."""
    with suppress(UserError):
        return bool(is_checked(row))
    return False
