"""What both pages are made with."""

import io
import math
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from osct_plugin.errors import require
from osct_plugin.vision.photos import load_photo

TEMPLATES = Environment(
    loader=PackageLoader("osct_plugin"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def thumbnail(paths: Sequence[str], longest_side: int) -> bytes:
    """A JPEG of an example's photos, side by side if there are several, with none of their metadata."""
    require(bool(paths), "The example has no photo.")
    columns = math.ceil(math.sqrt(len(paths)))
    side = longest_side if columns == 1 else longest_side * 3 // 2 // columns
    photos = []
    for path in paths:
        photos.append(load_photo(Path(path)))
        photos[-1].thumbnail((side, side))
    width, height = max(photo.width for photo in photos), max(photo.height for photo in photos)
    gap = 4 if columns > 1 else 0
    rows = math.ceil(len(photos) / columns)
    sheet = Image.new("RGB", (columns * (width + gap) - gap, rows * (height + gap) - gap), "grey")
    for place, photo in enumerate(photos):
        row, column = divmod(place, columns)
        sheet.paste(photo, (column * (width + gap), row * (height + gap)))
    encoded = io.BytesIO()
    sheet.save(encoded, "JPEG", quality=88, subsampling=0)
    return encoded.getvalue()


def embedded(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"
