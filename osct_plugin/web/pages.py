"""What both pages are made with."""

import io
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from osct_plugin.vision.photos import load_photo

TEMPLATES = Environment(
    loader=PackageLoader("osct_plugin.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def thumbnail(path: Path, longest_side: int) -> bytes:
    """A JPEG with the photo's pixels and none of its metadata."""
    photo, encoded = load_photo(path), io.BytesIO()
    photo.thumbnail((longest_side, longest_side))
    photo.info.clear()
    photo.save(encoded, "JPEG", quality=88, subsampling=0)
    return encoded.getvalue()
