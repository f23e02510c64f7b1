"""The one rule by which another file's names are paired with examples, for results and features alike."""

import re
from collections.abc import Callable, Sequence

from osct_plugin.sources import image_names
from osct_plugin.sources.captions.columns import plain
from osct_plugin.sources.example import Example

_ID_FIELDS = ("id", "uid", "studyid", "caseid")


def pair_names(names: Sequence[str], examples: Sequence[Example], unpadded: bool = False) -> list[list[int]]:
    """For each name, the positions of the examples that it could mean.

    An example goes by its id, its photo or a general id among its fields: whole, without extension or folder,
    or as a COCO number. The way that pairs the most serves for all, so that no name pairs by chance.

    Args:
        unpadded: whether the names are numbers that have lost their leading zeros.
    """
    forms: list[Callable[[str], str]] = [image_names.portable, image_names.bare, image_names.stem]
    forms.append(image_names.coco_number)
    if unpadded:
        forms.append(lambda name: re.sub(r"^0+(?=\d+$)", "", image_names.stem(name)))
    namings = [[one.id for one in examples], [one.image_names[0] for one in examples]]
    if any(len(one.images) > 1 for one in examples):
        namings.append(["+".join(one.image_names) for one in examples])
    for field_name in [name for one in examples[:1] for name in one.fields if plain(name) in _ID_FIELDS]:
        namings.append([str(one.fields.get(field_name)) for one in examples])
    in_folders = {image_names.bare(name) for name in names if "/" in name}
    if in_folders & {image_names.bare(name) for naming in namings for name in naming}:
        # Both sides have the same folders, so a name in another folder is another image.
        forms = forms[:2]

    best: list[list[int]] = [[] for _ in names]
    for form in forms:
        formed = [form(name) for name in names]
        for naming in namings:
            groups = image_names.grouped(naming, form)
            best = max(best, [groups.get(name, []) for name in formed], key=_examples_paired)
            if _examples_paired(best) == len(examples):
                return best
    return best


def _examples_paired(pairing: list[list[int]]) -> int:
    return len({positions[0] for positions in pairing if positions})
