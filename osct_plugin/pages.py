"""What the pages are made with."""

import io
import math
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import regex
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from osct_plugin.errors import require
from osct_plugin.vision.photos import load_photo


def direction(text: str) -> str:
    """That of most of its words. A browser would go by the first, which in Arabic is often a Latin name."""
    words = regex.findall(r"\p{L}[\p{L}\p{M}]*", text)
    leftward = [word for word in words if regex.match(r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]", word)]
    # A word with a capital may be a name, which says less about the language around it.
    names = [word for word in words if word != word.lower()]
    rightward = len(words) - len(leftward) - len(names) / 2
    return "rtl" if leftward and len(leftward) >= rightward else "ltr"


TEMPLATES = Environment(
    loader=PackageLoader("osct_plugin"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals["direction"] = direction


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
