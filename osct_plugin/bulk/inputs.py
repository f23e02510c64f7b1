"""From the arguments of `osct caption` to the examples that get a text."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from osct_plugin.bulk.options import CaptionOptions
from osct_plugin.errors import UserError, require
from osct_plugin.notices import warn_counted
from osct_plugin.sources.captions.cells import OWN_COLUMNS, checked_column, has_own_results, plain
from osct_plugin.sources.captions.discovery import is_table, read_captions
from osct_plugin.sources.captions.embedded import is_embedded, unpack_photos
from osct_plugin.sources.example import Example, Fields
from osct_plugin.sources.features.index import index_features, is_feature_file
from osct_plugin.sources.image_names import files_below, is_photo
from osct_plugin.sources.provenance import PhotoFolder

logger = logging.getLogger(__name__)


class Item(NamedTuple):
    """Far smaller than an `Example`, since a folder may hold a million."""

    name: str
    images: tuple[Any, ...]
    """Paths, or the entries of a file of features."""
    listed: Sequence[str] = ()
    """The names that its table has for them."""
    fields: Mapping[str, Any] = {}
    checked_text: str | None = None

    @property
    def example(self) -> Example:
        return Example(self.name, images=[*self.images], fields=Fields(self.fields))


class Inputs:
    """An argument that cannot be read is named, and counted in `faults`, and the others go on."""

    def __init__(self, options: CaptionOptions, takes_photos: bool, unpacked: Path) -> None:
        """Photos that are inside a table are written to `unpacked`."""
        self._options, self._takes_photos, self._unpacked = options, takes_photos, unpacked
        self.items: list[Item] = []
        self.faults = 0
        self.root: Path | None = None
        """The folder that a lone table's names lead from."""
        self._arguments = [*map(str, options.inputs)]  # type: ignore[arg-type]
        self._entry_files: set[Path] = set()
        for given in self._arguments:
            try:
                self.items += self._expand(given)
            except UserError as error:
                if len(self._arguments) == 1:
                    raise
                logger.error("%s", error)
                self.faults += 1
        if options.together:
            require(not self.faults, "The images get no caption together, for the reasons above.")
            images = tuple(image for item in self.items for image in item.images)
            self.items, self.root = [Item("+".join(item.name for item in self.items), images)], None

    def _expand(self, given: str) -> list[Item]:
        path = Path(given)
        if not path.is_dir():
            return self._table(path) if _lists_photos(path) else [*self._file(given)]
        files = files_below(path)
        photos, features = [one for one in files if is_photo(one.name)], [*filter(is_feature_file, files)]
        taken = (photos or features) if self._takes_photos else (features or photos)
        if not taken:
            require(any(one.suffix == ".parquet" for one in files), f"{given} holds no photos.")
            return self._table(path)
        others = sorted(
            one for one in {*files} - {*taken} if one.suffix not in (".txt", ".csv", ".jsonl", ".osct")
        )
        warn_counted("Passed over COUNT file(s) of a kind that this model does not read", others)
        return [item for one in taken for item in self._file(os.fspath(one))]

    def _file(self, name: str) -> Iterator[Item]:
        if not is_feature_file(file := Path(name)) or file.suffix.lower() in (".npy", ".npz"):
            yield Item(name, (name,))
        elif file not in self._entry_files:
            # A TSV file brings its other parts with it.
            entries = index_features([file])
            self._entry_files |= {entry.file for entry in entries}
            yield from (Item(entry.key, (entry,)) for entry in entries)

    def _table(self, path: Path) -> list[Item]:
        options = self._options
        examples = read_captions(path, replace(options.columns, needs_texts=False))
        names = [name for one in examples for name in one.image_names if not is_embedded(name)]
        root = PhotoFolder.of(path, options.images, "".join(names[:1]))
        found = dict(zip(names, root.find(names), strict=True))
        require(not names or any(found.values()), f"No photo of {path} is under {root}. Check --images.")
        self.root = root.path if len(self._arguments) == 1 and not root.is_exact else None
        items = []
        for example, unpacked in zip(examples, unpack_photos(examples, self._unpacked), strict=True):
            listed = unpacked.image_names
            paths = tuple(_path_of(found.get(name) or root.path / name, name) for name in listed)
            fields, text = _other_columns(example), None
            if column := checked_column(fields):
                # The reader has kept the texts of checked rows alone.
                text = next(filter(None, example.references), None)
                fields[column] = "yes" if text else ""
            is_inside = listed != example.image_names
            items.append(Item(example.id, paths, () if is_inside else listed, fields, text))
        return items


def _path_of(photo: Path, name: str) -> str:
    """It is absolute only if the table's name is."""
    return (
        os.fspath(photo) if Path(name).is_absolute() else os.path.relpath(photo.parent.resolve() / photo.name)
    )


def _lists_photos(path: Path) -> bool:
    """Features and tables both come as TSV. A row of features starts with an id and two numbers."""
    if path.suffix.lower() == ".tsv" and path.is_file():
        with path.open("rb") as file:
            cells = file.read(1000).split(b"\t")
        return not (len(cells) > 4 and all(cell.replace(b".", b"").isdigit() for cell in cells[1:3]))
    return is_table(path)


def _other_columns(example: Example) -> dict[str, Any]:
    """Those that would be taken for osct's own are renamed, and an earlier model's results are dropped."""
    fields = dict(example.fields)
    if has_own_results(fields):
        del fields["doubt"], fields["error"]
    if example.id != "+".join(example.image_names) and example.id not in map(str, fields.values()):
        fields = {"image_id": example.id} | fields
    return {f"table_{name}" if plain(name) in OWN_COLUMNS else name: cell for name, cell in fields.items()}
