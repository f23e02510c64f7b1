"""A text file beside each photo, with a caption on each line."""

from collections.abc import Iterator
from pathlib import Path

from osct_plugin.notices import Notices
from osct_plugin.sources.captions.record import Row, clean
from osct_plugin.sources.example import SPLIT_NAMES
from osct_plugin.sources.image_names import files_below, is_photo
from osct_plugin.sources.text_files import numbered_lines, read_texts


def find_sidecars(folder: Path) -> tuple[dict[Path, Path | None], list[Path]]:
    """Each photo's text file, and the other text files."""
    files = files_below(folder)
    texts: dict[str, Path] = {}
    for path in files:
        if path.suffix.lower() in (".txt", ".caption"):
            texts.setdefault(_stem(path), path)
    pairs = {path: texts.get(_stem(path)) for path in files if is_photo(path.name)}
    return pairs, sorted(
        {path for path in files if path.suffix.lower() in (".txt", ".caption")} - {*pairs.values()}
    )


def read_sidecars(
    folder: Path, pairs: dict[Path, Path | None], lone: list[Path], encoding: str | None, notices: Notices
) -> Iterator[Row]:
    notices.skip("text file(s) without a photo, or second to another", lone)
    sidecars = [sidecar for sidecar in pairs.values() if sidecar]
    texts = dict(zip(sidecars, read_texts(sidecars, encoding), strict=True))
    for photo, sidecar in pairs.items():
        name = photo.relative_to(folder)
        lines = [line for _, line in numbered_lines(texts[sidecar])] if sidecar else []
        split = name.parts[0] if name.parts[0].lower() in SPLIT_NAMES else None
        yield Row(str(sidecar or photo), name.as_posix(), lines, [name.as_posix()], split)


def _stem(path: Path) -> str:
    """The same for photo.jpg, photo.txt and photo.jpg.txt."""
    bare = path.with_suffix("")
    return clean(str(bare.with_suffix("") if is_photo(bare.name) else bare))
