"""Photos by their content, which tells them from others wherever their files are."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from osct_plugin.errors import require, some_of
from osct_plugin.files import digest_of, digest_of_json
from osct_plugin.progress import tracked
from osct_plugin.sources.captions.embedded import is_embedded
from osct_plugin.sources.example import Example


def with_digests(examples: Sequence[Example]) -> list[Example]:
    """Take examples whose photos have been found. Those that have their digests are not read again."""
    paths = [*dict.fromkeys(path for example in examples if not example.digests for path in example.images)]
    with ThreadPoolExecutor() as pool:
        found = tracked(pool.map(_photo_digest, paths), "Reading photos", len(paths))
        digests = {path: digest for digest, path in zip(found, paths, strict=True)}
    return [replace(one, digests=one.digests or [digests[path] for path in one.images]) for one in examples]


def digests_of(examples: Sequence[Example]) -> dict[str, str]:
    """A digest for each part of the examples, so that a message can name the one that has changed."""
    return {
        "captions": digest_of_json([(one.id, one.references) for one in examples]),
        "columns": digest_of_json([one.fields for one in examples if one.fields]),
        "photos": digest_of_json([one.digests for one in examples]),
    }


def marks_of(example: Example) -> set[str]:
    """By which a model knows a training example again: its photos, and its id with its texts."""
    return {digest[:12] for digest in (*example.digests, digest_of_json([example.id, example.references]))}


def has_own_photos(example: Example) -> bool:
    """Whether its paths lead to the photos that it was prepared from. Before format 3, any file will do."""
    if not example.digests:
        return bool(example.images) and all(Path(path).is_file() for path in example.images)
    return [*map(_photo_digest, example.images)] == example.digests


def require_photos(examples: Sequence[Example], needed_by: str, remedy: str) -> None:
    missing = [one.id for one in examples if not has_own_photos(one)]
    require(not missing, f"{needed_by} needs the photos of {some_of(missing)}. {remedy}")


def _photo_digest(path: str) -> str:
    return path[-32:] if is_embedded(path) else digest_of(Path(path))
