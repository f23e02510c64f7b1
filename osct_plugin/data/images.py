"""Finding and opening photos."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from osct_plugin.errors import UserError, some_of


def find_images(root: Path, names: Sequence[str]) -> list[Path | None]:
    """Find each name at that path under `root`, or else in any folder below it."""
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Name the folder of photos with --images.")
    # macOS stores accents in file names decomposed, and caption files hold them composed.
    by_name = defaultdict(list)
    for folder, _, files in os.walk(root, followlinks=True):
        for file in files:
            by_name[unicodedata.normalize("NFC", file)].append(Path(folder, file))

    def find(name: str) -> Path | None:
        wanted = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))
        if (root / wanted).is_file():
            return root / wanted
        found = [
            path
            for path in by_name[wanted.name]
            if unicodedata.normalize("NFC", path.as_posix()).endswith(f"/{wanted}")
        ]
        if len(found) > 1:
            raise UserError(f"{name} could be any of {some_of(found)}. Narrow the search with --images.")
        return found[0] if found else None

    return [find(name) for name in names]


def load_pixels(path: Path, size: int) -> np.ndarray:
    """The whole photo, upright and squeezed to (3, size, size), with values from 0 to 1."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit values, not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {error}. Replace or remove it.") from error
    return np.asarray(image, dtype=np.float32).transpose(2, 0, 1) / 255
