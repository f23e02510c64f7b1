"""Finds the feature files, and pairs their entries with captioned images."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import chain
from pathlib import Path

from osct_plugin.errors import UserError, require
from osct_plugin.progress import tracked
from osct_plugin.sources import image_names
from osct_plugin.sources.example import Example
from osct_plugin.sources.features.arrays import index_array
from osct_plugin.sources.features.bottom_up import index_tsv
from osct_plugin.sources.features.entry import Entry, joined_entry
from osct_plugin.sources.features.hdf5 import index_hdf5
from osct_plugin.sources.regions import FeatureSource

_ARRAYS, _HDF5, _TSV = (".npy", ".npz"), (".h5", ".hdf5", ".hdf"), re.compile(r"(.*\.tsv)(\.\d+)?", re.I)
_KINDS = ".tsv, .npy, .npz, .h5 or .hdf5"


def is_feature_file(path: Path) -> bool:
    return path.suffix.lower() in _ARRAYS + _HDF5 or _TSV.fullmatch(path.name) is not None


def index_features(paths: Sequence[Path], paths_lists: Sequence[Path] = ()) -> list[Entry]:
    """Every image in these files and folders. `paths_lists` has DenseCap's list for each HDF5 file."""
    files = {file: path for path in paths for file in _files_at(path)}
    hdf5 = [file for file in files if file.suffix.lower() in _HDF5]
    require(
        len(paths_lists) in (0, len(hdf5)),
        f"--feature-lists needs a list for each of the {len(hdf5)} HDF5 files, in the same order.",
    )
    lists = dict(zip(hdf5, paths_lists, strict=False))
    entries: list[Entry] = []
    for file, given in tracked(files.items(), "Finding features", len(files)):
        if file.suffix.lower() in _ARRAYS:
            name = file.relative_to(given if given.is_dir() else file.parent)
            entries.append(index_array(file, name.with_suffix("").as_posix()))
        else:
            entries += index_hdf5(file, lists.get(file)) if file.suffix.lower() in _HDF5 else index_tsv(file)
    require(bool(entries), f"{paths[0]} holds no features. Download or extract them again.")
    return entries


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        files = [*filter(is_feature_file, image_names.files_below(path))]
        # The folder may hold captions in a TSV file too, or the DATA folder itself.
        files = [file for file in files if not file.with_name("manifest.json").exists()]
        files = [file for file in files if not _TSV.fullmatch(file.name)] or files
    elif (name := _TSV.fullmatch(path.name)) and path.parent.is_dir():
        parts = ((file, _TSV.fullmatch(file.name)) for file in sorted(path.parent.iterdir()))
        files = [file for file, part in parts if part and part[1] == name[1]]
    else:
        files = [path] if path.is_file() and is_feature_file(path) else []
    require(bool(files), f"There is no {_KINDS} file at {path}. Check the path.")
    return files


def match_entries(examples: Sequence[Example], entries: Sequence[Entry]) -> list[Entry | None]:
    """Each example's features: those under its id, or else those of all its images, joined."""
    several = [example for example in examples if len(example.images) > 1]
    found = _match([replace(one, images=[]) if len(one.images) > 1 else one for one in examples], entries)
    if not several:
        return found
    names = [*dict.fromkeys(name for example in examples for name in example.image_names)]
    by_name = dict(zip(names, _match([Example(name) for name in names], entries), strict=True))
    for row, example in enumerate(examples):
        parts = [entry for name in example.image_names if (entry := by_name[name])]
        if found[row] is None and len(parts) == len(example.image_names):
            found[row] = joined_entry(parts)
    return found


def _match(images: Sequence[Example], entries: Sequence[Entry]) -> list[Entry | None]:
    """Each image's entry. One way of naming serves all, so that no image gets another's by chance."""
    forms: list[Callable[[str], str]] = [image_names.portable, image_names.bare, image_names.stem]
    forms += [image_names.coco_number]
    if all(entry.unpadded for entry in entries):
        forms += [lambda name: re.sub(r"^0+(?=\d+$)", "", image_names.stem(name))]
    keys = [entry.key for entry in entries]
    namings = [[image.id for image in images], [image.image_names[0] for image in images]]
    if {image_names.bare(key) for key in keys if "/" in key} & {*map(image_names.bare, chain(*namings))}:
        # Both sides have the same folders, so a name in another folder is another image.
        forms = forms[:2]
    ways = (([*map(form, names)], image_names.grouped(keys, form)) for form in forms for names in namings)
    names, groups = max(ways, key=lambda way: len(way[1].keys() & way[0]))

    owners: dict[str, str] = {}
    for image, name in zip(images, names, strict=True):
        if len(rows := groups.get(name, [])) > 1:
            raise UserError(
                f"The id {name} is repeated: in {entries[rows[0]].place} and {entries[rows[1]].place}. "
                "Keep one set of features for each image."
            )
        if rows and owners.setdefault(name, image.id) != image.id:
            raise UserError(
                f"{entries[rows[0]].place} could be {owners[name]} or {image.id}. Rename one of them."
            )
    return [entries[groups[name][0]] if name in groups else None for name in names]


def imported_features(entries: Sequence[Entry], label: str | None) -> FeatureSource:
    """Without a `label` for their extractor, a digest of one image's features tells them from others."""
    for entry in entries:
        entry.check()
    ((width, count),) = Counter(entry.width for entry in entries).most_common(1)
    if odd := next((entry for entry in entries if entry.width != width), None):
        raise UserError(
            f"{odd.place}: expected width {width}, as {count:,} other images have, but found {odd.width}. "
            "Extract it again, with the width on the last axis."
        )
    first = min(entries, key=lambda entry: image_names.coco_number(entry.key))
    label = label or f"features-{sha256(first.read().features.tobytes()).hexdigest()[:12]}"
    return FeatureSource(
        {"name": label, "imported": True},
        [entry.count for entry in entries],
        width,
        all(entry.has_boxes for entry in entries),
        lambda start: map(Entry.read, entries[start:]),
        [*dict.fromkeys(entry.file for entry in entries)],
    )
