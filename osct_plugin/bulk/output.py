"""--out: rows reach the disk as they are made, and a row that is there already is never made again."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from osct_plugin.bulk.inputs import Inputs, Item
from osct_plugin.errors import UserError, require
from osct_plugin.files import check_outputs, digest_of
from osct_plugin.sources.captions.cells import OWN_COLUMNS, checked_column, is_checked, named
from osct_plugin.sources.captions.columns import GENERAL_IDS, IDS
from osct_plugin.sources.provenance import Provenance
from osct_plugin.sources.sheet import Cells, Sheet, numbered


class Output:
    """Its rows are known by their examples' places among the inputs."""

    def __init__(
        self, path: Path, inputs: Inputs, model: str, settings: dict[str, Any], encoding: str | None
    ) -> None:
        check_outputs(path)
        self._items, self._keeps_names = inputs.items, inputs.root is not None
        self._columns = [
            *dict.fromkeys([*OWN_COLUMNS, *(name for item in self._items for name in item.fields)])
        ]
        self._sheet, self._root = Sheet(path, self._columns, encoding), (inputs.root or path.parent).resolve()
        self._real_folder = lru_cache(os.path.realpath)
        self._last_place = -1
        self._is_in_order = True
        self.written: set[int] = set()
        self.failed: set[int] = set()
        """Of those written, the ones that have an error and no text."""
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.path.relpath(self._root, path.parent.resolve())
        first = [
            digest_of(Path(item.images[0])) for item in self._items[:3] if isinstance(item.images[0], str)
        ]
        ours = Provenance(model, settings, folder, not self._keeps_names, [*filter(None, first)])
        with self._sheet.turn():
            if path.exists() and path.stat().st_size:
                self._check(ours)
            rows = self._read()
            self._check_photos(rows)
            ours.save(path)
            self._rewrite(rows, {})

    def row(self, item: Item, text: str, doubt: float | None = None, error: str = "") -> Cells:
        names = self._names(item)
        image = names[0] if len(names) == 1 else names
        return {"image": image, "caption": text, "doubt": doubt, "error": error, **item.fields}

    def put(self, rows: dict[int, Cells]) -> None:
        with self._sheet.turn():
            if self._sheet.has_changed or not self.written.isdisjoint(rows):
                self._rewrite(self._read(), rows)
            elif rows:
                self._sheet.append([*rows.values()])
                self._is_in_order &= min(rows) > self._last_place
                self._last_place = max(rows)
                self.written |= rows.keys()
                self.failed |= {place for place, row in rows.items() if row["error"]}

    def finish(self) -> None:
        if not self._is_in_order:
            with self._sheet.turn():
                self._rewrite(self._read(), {}, sort=True)

    def texts(self) -> dict[int, str]:
        with self._sheet.turn():
            rows = self._by_place(Sheet(self._sheet.path).read())
        return {place: self._sheet.text_of(row) for place, row in rows.items() if place < len(self._items)}

    def _check(self, ours: Provenance) -> None:
        """Refuse a file that has the texts of another model, or of other photos."""
        path = self._sheet.path
        if not (theirs := Provenance.of(path)):
            raise UserError(
                f"{path} exists, and no {path.name}.osct beside it says that this model wrote it. "
                "Give another --out."
            )
        require(theirs.model == ours.model, f"{path} has another model's texts. Give another --out.")
        before, now = theirs.settings, ours.settings
        changed = [name for name in before | now if before.get(name) != now.get(name)]
        require(not changed, f"{path} was begun with another {' and '.join(changed)}. Give another --out.")
        require(
            theirs.root(path) == self._root
            or bool({*theirs.first_photos} & {*ours.first_photos} and self._keeps_names),
            f"{path} is of the photos under {theirs.root(path)}. Give another --out.",
        )

    def _check_photos(self, rows: dict[int, Cells]) -> None:
        """Refuse a file of none of these photos, if its own are gone."""
        path = self._sheet.path
        if rows and min(rows) >= len(self._items):
            photos = (self._root / name for row in rows.values() for name in self._sheet.photos_of(row))
            require(
                any(map(os.path.exists, photos)),
                f"The photos of {path} are no longer where it says. Move them back, or give another --out.",
            )

    def _read(self) -> dict[int, Cells]:
        return self._by_place(self._sheet.read())

    def _rewrite(self, rows: dict[int, Cells], new: dict[int, Cells], sort: bool = False) -> None:
        """Write the file again, as others have left it. Only failures and drafts that are now checked go."""
        sheet = self._sheet
        sheet.columns += [name for name in self._columns[2:] if name not in sheet.columns]

        def has_failed(row: Cells) -> bool:
            return bool(row.get("error")) and not sheet.text_of(row)

        results = sheet.caption, "doubt", "error", checked_column(sheet.columns) or ""
        for place, row in new.items():
            row = {
                {"image": sheet.image, "caption": sheet.caption}.get(name, name): row[name] for name in row
            }
            if place not in rows:
                rows[place], self._is_in_order = row, False
            elif has_failed(rows[place]) or (is_checked(row) and not is_checked(rows[place])):
                rows[place] |= {name: row[name] for name in results if name in row}
        sheet.write([rows[place] for place in (sorted(rows) if sort else rows)])
        self.written = {place for place in rows if place < len(self._items)}
        self.failed = {place for place in self.written if has_failed(rows[place])}
        self._last_place = max(rows, default=-1)

    def _by_place(self, rows: Sequence[Cells]) -> dict[int, Cells]:
        """Rows for other photos come after all of the inputs."""
        keys = numbered(self._told_apart(self._key(self._sheet.photos_of(row)), row) for row in rows)
        return {
            self._places.get(key, len(self._items) + number): row
            for number, (key, row) in enumerate(zip(keys, rows, strict=True))
        }

    @cached_property
    def _places(self) -> dict[str, int]:
        keys = numbered(self._told_apart(self._key(self._names(item)), item.fields) for item in self._items)
        return {key: place for place, key in enumerate(keys)}

    @cached_property
    def _shared(self) -> set[str]:
        counts = Counter(self._key(self._names(item)) for item in self._items if item.fields)
        return {key for key, count in counts.items() if count > 1}

    def _told_apart(self, key: str, cells: Mapping[str, Any]) -> str:
        """Examples that share a photo have ids of their own."""
        ids = named(cells, (*IDS, *GENERAL_IDS)) if key in self._shared else []
        return "\0".join([key, *(str(cells[name]) for name in ids)])

    def _names(self, item: Item) -> list[str]:
        """A lone table's own, or else paths that lead from the file's folder."""
        if self._keeps_names and item.listed:
            return [*item.listed]
        names = [image if isinstance(image, str) else image.key for image in item.images]
        return [
            name if name is not image or Path(name).is_absolute() else self._from_root(name)
            for name, image in zip(names, item.images, strict=True)
        ]

    def _from_root(self, path: str) -> str:
        folder, name = os.path.split(path)
        real = Path(self._real_folder(folder), name)
        # A link below the file's folder may lead elsewhere, and its own path is the plainer.
        plain = Path(path).absolute()
        is_below = ".." not in plain.parts and plain.is_relative_to(self._root)
        return os.path.relpath(plain if is_below else real, self._root)

    def _key(self, names: Sequence[str]) -> str:
        """The same for a photo however its path is spelt, and as the file gives it back."""
        paths = [
            os.path.split(self._root / name.encode(errors="backslashreplace").decode()) for name in names
        ]
        return "\0".join(f"{self._real_folder(folder)}/{name}" for folder, name in paths)
