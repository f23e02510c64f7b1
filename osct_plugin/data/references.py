"""The references to score against, from a DATA folder or a caption file."""

from dataclasses import dataclass
from pathlib import Path

from osct_plugin.data.captions import read_captions, split_named
from osct_plugin.data.folder import MANIFEST, DataFolder
from osct_plugin.data.hypotheses import HypothesisFile
from osct_plugin.data.selection import with_words
from osct_plugin.errors import UserError


@dataclass(frozen=True)
class References:
    by_image: dict[str, list[str]]
    """In row order."""
    training_texts: list[str]


def read_references(source: Path, split: str | None, systems: list[HypothesisFile]) -> References:
    """Without `split`, a DATA folder gives the split that was generated, or test, and a file gives all."""
    split = split and split_named(split, "--split")
    if (source / MANIFEST).exists():
        for system in systems:
            split = split or system.split
            if system.split not in (None, split):
                raise UserError(f"{system.path} holds the {system.split} split, not {split}. Check --split.")
        folder = DataFolder(source)
        images, training = folder.images(split or "test"), folder.images("train")
    else:
        images = with_words(read_captions(source))
        if generated := [system.path for system in systems if system.by_row]:
            raise UserError(
                f"{generated[0]} numbers its images by their rows in a DATA folder. "
                "Give that folder as --references."
            )
        training = [image for image in images if image.split == "train"]
        images = [image for image in images if split in (None, image.split)]
        if not images:
            raise UserError(f"{source} has no {split} split. Leave out --split.")
    texts = [text for image in training for text in image.references]
    return References({image.id: image.references for image in images}, texts)
