"""Parquet, as Hugging Face datasets download, with the photos inside or beside it."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from osct_plugin.errors import UserError
from osct_plugin.files import note_input, replacing
from osct_plugin.sources.captions.documents import read_records
from osct_plugin.sources.captions.record import Columns, Row
from osct_plugin.sources.example import Example

_INSIDE = re.compile(r"(.*\.parquet)#([0-9a-f]{32})", re.IGNORECASE | re.DOTALL)
"""A photo inside a file is named by that file, and a digest of its bytes."""


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def is_inside_parquet(name: str) -> bool:
    return _INSIDE.fullmatch(name) is not None


def read_parquet(path: Path, chosen: Columns) -> Iterator[Row]:
    own_names: dict[str, str] = {}

    def name_photo(content: bytes, own_name: str | None) -> str:
        digest = _digest(content)
        name = f"{path.absolute()}#{digest}"
        own_names.setdefault(name, own_name or digest)
        return name

    records = [
        # Dates and other such values become text, as in JSON.
        (f"{path}, row {number}", json.loads(json.dumps(_with_photos(record, name_photo), default=str)), None)
        for number, record in enumerate(_records(path), start=1)
    ]
    # Datasets often give many photos one name, such as image.jpg.
    uses = Counter(own_names.values())
    ids = {name: own if uses[own] == 1 else name[-32:] for name, own in own_names.items()}
    for row in read_records(records, path, chosen):
        named_by_files = row.files and row.id == "+".join(row.files)
        yield row._replace(id="+".join(ids.get(name, name) for name in row.files)) if named_by_files else row


def unpack_photos(examples: Sequence[Example], folder: Path) -> list[Example]:
    """Write the photos that are inside Parquet files into `folder`, and give the examples their paths."""
    inside = [found for example in examples for name in example.images if (found := _INSIDE.fullmatch(name))]
    paths = {found[0]: folder.absolute() / found[2] for found in inside}
    missing = {found[2] for found in inside if not paths[found[0]].exists()}

    def save(content: bytes, own_name: str | None) -> str:
        digest = _digest(content)
        if digest in missing:
            with replacing(folder / digest) as unfinished:
                unfinished.write_bytes(content)
            missing.remove(digest)
        return digest

    for file in dict.fromkeys(found[1] for found in inside if found[2] in missing):
        for record in _records(Path(file)):
            _with_photos(record, save)
    return [replace(one, images=[str(paths.get(name, name)) for name in one.images]) for one in examples]


def _records(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowException, parquet

    note_input(path)
    try:
        for batch in parquet.ParquetFile(path).iter_batches(batch_size=64):
            yield from batch.to_pylist()
    except (ArrowException, OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {path} as Parquet: {str(error).rstrip('.')}. Download it again."
        ) from error


def _with_photos(value: Any, name_photo: Callable[[bytes, str | None], str]) -> Any:
    """The value, with a name in place of each photo. Hugging Face stores one as its bytes and its path."""
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
        return name_photo(value["bytes"], value.get("path"))
    if isinstance(value, dict):
        return {key: _with_photos(part, name_photo) for key, part in value.items()}
    if isinstance(value, list):
        return [_with_photos(part, name_photo) for part in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return name_photo(value, None)
    return value


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:32]


def with_distinct_ids(rows: list[Row]) -> list[Row]:
    """Each split of a dataset may number its photos afresh. Then an id needs its split, to tell it apart."""
    inside = [row for row in rows if row.files and is_inside_parquet(row.files[0])]
    photo_in_split: dict[str, dict[str | None, str]] = defaultdict(dict)
    for row in inside:
        photo_in_split[row.id][row.split] = row.files[0][-32:]
    if all(len({*photos.values()}) == 1 for photos in photo_in_split.values()):
        return rows
    return [row._replace(id=f"{row.split}/{row.id}") for row in rows]
