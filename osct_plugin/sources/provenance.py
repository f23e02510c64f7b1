"""FILE.osct, beside a file from `osct caption`: what wrote its texts, and where its photos are."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from osct_plugin.errors import UserError, require
from osct_plugin.files import write_text
from osct_plugin.options import AnyPath
from osct_plugin.sources.example import SPLIT_NAMES
from osct_plugin.sources.image_names import find_images

FORMAT = 1


@dataclass(frozen=True)
class Provenance:
    model: str
    """Its digest."""
    settings: dict[str, Any]
    """The options that change a text, by flag."""
    photos: str
    """The folder that the names lead from, as a path from the file's own."""
    are_paths: bool
    """Whether osct wrote the names, as paths. Else they are a table's own."""
    first_photos: list[str]
    """A few digests, by which that folder is known again once it has moved."""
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


@dataclass(frozen=True)
class PhotoFolder:
    path: Path
    is_exact: bool = False
    """Whether a name is a whole path. If that is gone, a photo of the same name elsewhere is another."""

    @classmethod
    def of(cls, source: Path, images: AnyPath | None, name: str) -> "PhotoFolder":
        """That of a source's photos, of which `name` is one. `images` is --images."""
        if provenance := Provenance.of(source):
            own = cls(provenance.root(source), provenance.are_paths)
            if not images or cls(own.path, True).find([name])[0]:
                return own
        return cls(Path(images or (source if source.is_dir() else source.parent)))

    def find(self, names: Sequence[str]) -> list[Path | None]:
        root = self.path.absolute()
        if not self.is_exact:
            return find_images(root, names, SPLIT_NAMES)
        # pathlib would raise on a name that is too long.
        return [root / name if os.path.isfile(root / name) else None for name in names]  # noqa: PTH113

    def __str__(self) -> str:
        return str(self.path)


def _beside(file: Path) -> Path:
    return file.parent / f"{file.name}.osct"
