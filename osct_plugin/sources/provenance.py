"""FILE.osct, beside a file from `osct caption`: what wrote its texts, and where its photos are."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from osct_plugin.errors import UserError, require
from osct_plugin.files import write_text

FORMAT = 1


@dataclass(frozen=True)
class Provenance:
    model: str
    """Its digest."""
    settings: dict[str, Any]
    """The options that change a text, by flag."""
    photos: str
    """The folder that the names lead from, as a path from the file's own."""
    format: int = FORMAT

    @classmethod
    def of(cls, file: Path) -> "Provenance | None":
        if not (path := _beside(file)).is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            require(stored["format"] <= FORMAT, f"{file} was written by a newer osct. Upgrade osct.")
            return cls(**stored)
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{path} is damaged. Restore it, or delete it.") from error

    def save(self, file: Path) -> None:
        write_text(_beside(file), json.dumps(asdict(self), indent=2) + "\n")

    def root(self, file: Path) -> Path:
        return Path(os.path.normpath(file.parent.resolve() / self.photos))


def photo_root(source: Path, images: Path | None, name: str) -> Path:
    """The folder of a source's photos, of which `name` is one. `images` is --images."""
    own = provenance.root(source) if (provenance := Provenance.of(source)) else None
    # pathlib would raise on a name that is too long.
    if own and own.is_dir() and (not images or os.path.isfile(own / name)):  # noqa: PTH113
        return own
    return images or (source if source.is_dir() else source.parent)


def _beside(file: Path) -> Path:
    return file.parent / f"{file.name}.osct"
