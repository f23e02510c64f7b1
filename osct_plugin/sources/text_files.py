"""Text and JSON from the files that users bring."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from osct_plugin import limits
from osct_plugin.errors import UserError


def read_text(path: Path) -> str:
    """The file's text, with every line end as a line feed."""
    try:
        if path.stat().st_size > limits.TEXT_FILE_BYTES:
            raise UserError(
                f"{path} is past the limit of {limits.TEXT_FILE_BYTES >> 20} MiB of text. Check the path."
            )
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    # With every encoding as a candidate, short Western files are taken for other scripts.
    # UTF-8 that also passes for Windows-1252 is longer when read so: €5 becomes â‚¬5.
    text = min(map(str, from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"])), key=len, default=None)
    if text is None or "\0" in text:
        raise UserError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV or JSON in UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank. Unlike `str.splitlines`, a U+2028 inside a caption ends no line."""
    return [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=partial(_object, path))
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: broken JSON ({error.msg}). Mend that line.") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path} nests its JSON too deeply, or has a huge number. Check the path.") from error


def _object(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's own rule, that the last of a repeated key wins, would drop captions in silence."""
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f'{path} has "{key}" twice in one object. Give it once, with a list.')
    return found


def json_field(record: Any, name: str, kinds: type | tuple[type, ...], place: str) -> Any:
    """One field of a JSON object, or an error that says where it is missing or of the wrong kind."""
    value = record.get(name) if isinstance(record, dict) else None
    if not isinstance(value, kinds) or isinstance(value, bool):
        raise UserError(f'{place} has no usable "{name}". Mend or remove it: {json.dumps(record)[:100]}')
    return value
