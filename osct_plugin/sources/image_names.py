"""Finding the photo, or the features, that a caption file names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from pathlib import Path

from osct_plugin.errors import UserError, some_of

_PHOTO_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|avif|p[pgn]m|hei[cf])\s*$", re.IGNORECASE)


def is_photo(name: str) -> bool:
    return _PHOTO_SUFFIX.search(name) is not None


def files_below(root: Path) -> list[Path]:
    """In order of path, without hidden files and folders, such as macOS's ._photo.jpg."""
    found, seen = [], set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        again = os.path.realpath(folder) in seen
        seen.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and not again)
        found += [Path(folder, name) for name in files if name[0] != "." and not again]
    return sorted(found, key=str)


def portable(name: str) -> str:
    """macOS stores accents in file names decomposed, and Windows writes its own slashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def bare(name: str) -> str:
    return _PHOTO_SUFFIX.sub("", portable(name))


def stem(name: str) -> str:
    return bare(name).rpartition("/")[2]


def coco_number(name: str) -> str:
    """391895, from COCO_val2014_000000391895.jpg or 000000391895.jpg."""
    match = re.fullmatch(r"(?:COCO_\w+_)?(\d{12})", stem(name))
    return str(int(match[1])) if match else stem(name)


def grouped(names: Iterable[str], form: Callable[[str], str]) -> dict[str, list[int]]:
    """The positions of the names that have each form."""
    groups = defaultdict(list)
    for position, name in enumerate(names):
        groups[form(name)].append(position)
    return dict(groups)


def find_images(root: Path, names: Sequence[str], split_folders: Collection[str] = ()) -> list[Path | None]:
    """Find each name at that path under `root`, or else in any folder below it. It may lack its extension."""
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Name the folder of photos with --images.")
    files = files_below(root)
    paths = [portable(path.as_posix()) for path in files]

    @cache
    def by_tail(parts: int, fold: Callable[[str], str]) -> dict[str, list[int]]:
        return grouped(paths, lambda path: fold("/".join(path.split("/")[-parts:])))

    def ending_in(tail: str) -> list[int]:
        found = (by_tail(tail.count("/") + 1, fold).get(fold(tail)) for fold in (str, str.lower))
        return next(filter(None, found), [])

    def find(name: str) -> Path | None:
        wanted = portable(name)
        if os.path.isfile(root / wanted):  # noqa: PTH113 (pathlib would raise on a name that is too long)
            return root / wanted
        found, (top, _, rest) = ending_in(wanted), wanted.partition("/")
        if not found and not rest and not is_photo(wanted):
            found = [
                row for row in by_tail(1, coco_number).get(coco_number(wanted), []) if is_photo(paths[row])
            ]
        elif not found and re.match("/|[A-Za-z]:/|https?://", wanted):
            # An absolute path may be another machine's.
            found = ending_in(wanted.rpartition("/")[2])
        elif not found and rest and top.lower() in split_folders:
            # A split's captions may name photos further down its folder, or in one that all splits share.
            others = {*split_folders} - {top.lower()}
            found = [row for row in ending_in(rest) if not others & {*files[row].relative_to(root).parts}]
        if len(found) > 1:
            listed = some_of([files[row] for row in found])
            raise UserError(f"{name} could be any of {listed}. Narrow the search with --images.")
        return files[found[0]] if found else None

    return [find(name) for name in names]
