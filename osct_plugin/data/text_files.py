"""Text and JSON from the files that users bring, and writing a file whole."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from osct_plugin.errors import UserError


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    # With every encoding as a candidate, short Western files are taken for other scripts.
    match = from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(match)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which becomes `path` once it is whole."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank. Unlike `str.splitlines`, a U+2028 inside a caption ends no line."""
    lines = enumerate(io.StringIO(text, newline=None), start=1)
    return [(number, line.rstrip("\n")) for number, line in lines if line.strip()]


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: broken JSON ({error.msg}). Mend that line.") from error
    except RecursionError as error:
        raise UserError(f"{path} nests its JSON too deeply to be a caption file. Check the path.") from error


def json_field(record: Any, name: str, kinds: type | tuple[type, ...], place: str) -> Any:
    """One field of a JSON object, or an error that says where it is missing or of the wrong kind."""
    value = record.get(name) if isinstance(record, dict) else None
    if not isinstance(value, kinds) or isinstance(value, bool):
        raise UserError(f'{place} has no usable "{name}". Mend or remove it: {json.dumps(record)[:100]}')
    return value
