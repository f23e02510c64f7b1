"""Opening photos."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageFilter, ImageOps

from osct_plugin import limits
from osct_plugin.errors import UserError

SHORTEST_SIDE = 64
HUGE = 25_000_000
"""Photos of more pixels are decoded one at a time, so that memory does not grow with the cores."""
_ONE_HUGE_PHOTO = threading.Lock()
# Pillow knows more formats, and would run Ghostscript on one of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def glance_at(path: Path) -> Image.Image:
    """The photo, small. It raises what `load_photo` would, and for a JPEG is far quicker."""
    with _opened(path) as stored:
        stored.draft(None, (128, 128))
        return upright_rgb(stored, in_place=True).resize((64, 64), Image.Resampling.BOX)


def load_photo(path: Path, shown_at: int | None = None) -> Image.Image:
    """The photo in RGB, and upright. A huge one comes smaller, with its own size as `info["size"]`.

    Args:
        shown_at: the side that it will be shrunk to. A JPEG is then decoded to no less than twice that.
    """
    with _opened(path) as stored:
        if shown_at:
            stored.draft(None, (2 * shown_at, 2 * shown_at))
        if stored.width * stored.height <= HUGE:
            return upright_rgb(stored)
        width, height = stored.size
        stored.draft(None, (limits.LONGEST_SIDE, limits.LONGEST_SIDE))
        is_turned = stored.getexif().get(ExifTags.Base.Orientation, 1) > 4
        photo = upright_rgb(stored, in_place=True)
        photo = photo.reduce(max(1, min(photo.size) // limits.LONGEST_SIDE))
        photo.info["size"] = (height, width) if is_turned else (width, height)
        return photo


def upright_rgb(stored: Image.Image, in_place: bool = False) -> Image.Image:
    """`in_place` spares the copies, but the result lasts only while `stored` is open."""
    if in_place:
        ImageOps.exif_transpose(stored, in_place=True)
    image = stored if in_place else ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, _background(image)), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_eight_bits(deep: Image.Image) -> Image.Image:
    """Scanners fill any number of a file's bits, so the brightest value is white. Pillow would clip them."""
    values = np.nan_to_num(np.array(deep, dtype=np.float32), copy=False, posinf=0, neginf=0)
    black, white = min(values.min(), 0), max(values.max(), 1 if deep.mode == "F" else 255)
    values -= black
    values *= 255 / (white - black)
    return Image.fromarray(values.round().astype(np.uint8))


def _background(image: Image.Image) -> str:
    """White, as on a page, unless much of the outline would vanish in it. Grey shows black and white."""
    alpha = image.getchannel("A")
    if alpha.getextrema()[0] == 255:
        return "white"
    beside_clear = np.asarray(alpha.filter(ImageFilter.MinFilter(3))) < 128
    outline = np.asarray(image.convert("L"))[beside_clear & (np.asarray(alpha) >= 128)]
    return "grey" if 4 * np.count_nonzero(outline > 230) > outline.size else "white"


def pixels_of(photo: Image.Image, side: int | None) -> np.ndarray:
    """The whole photo as (3, height, width), from 0 to 1: squeezed to a square, or else at its own size."""
    scale = min(1.0, limits.LONGEST_SIDE / max(photo.size))
    width, height = (side or max(SHORTEST_SIDE, round(scale * own)) for own in photo.size)
    resized = photo.resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(resized, dtype=np.float32).transpose(2, 0, 1) / 255


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as stored:
            if stored.width * stored.height > limits.PIXELS:
                raise ValueError(
                    f"{stored.width} x {stored.height} is past the limit of {limits.PIXELS:,} pixels"
                )
            with _ONE_HUGE_PHOTO if stored.width * stored.height > HUGE else nullcontext():
                yield stored
                # Its pixels go before the next one's come.
                stored.close()
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = f"it is none of {', '.join(_FORMATS)}" if unknown else str(error).rstrip(".")
        raise UserError(f"Cannot read the image {path}: {reason}. Replace or remove it.") from error
