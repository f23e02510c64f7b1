"""The DATA folder: what `osct prepare` writes and all else reads."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from osct_plugin.data.staging import MANIFEST, current
from osct_plugin.errors import UserError
from osct_plugin.sources.example import SPLITS, Example, Fields
from osct_plugin.text.segmenters import stored_segmenter
from osct_plugin.text.subwords import restore_vocabulary
from osct_plugin.text.vocabulary import Vocabulary

FORMAT = 2
DICTIONARY, SUBWORDS, FEATURES = "dict.txt", "tokenizer.json", "features.h5"


@dataclass(frozen=True)
class Manifest:
    tokeniser: str
    extractor: dict[str, Any]
    feature_width: int
    max_length: int
    """The most tokens that a model reads or writes, the end token included."""
    counts: dict[str, dict[str, int]]
    language: str | None = None
    vocabulary: str = "words"
    format: int = FORMAT


def is_data_folder(path: Path) -> bool:
    return current(path, MANIFEST).exists()


class DataFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_dir():
            raise UserError(
                f"There is no DATA folder {path}. Check the path, or make it with `osct prepare`."
            )
        with self.reading(MANIFEST) as file:
            fields = json.loads(file.read_bytes())
            if fields["format"] > FORMAT:
                raise UserError(f"{path} was written by a newer osct. Upgrade osct, or prepare it again.")
            self.manifest = Manifest(**fields)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """It has the folder's segmenter."""
        segmenter = stored_segmenter(self.manifest.tokeniser, self.manifest.language)
        with self.reading(DICTIONARY) as file:
            lines = file.read_text("utf-8").split("\n")[:-1] or [""]
            symbols = [symbol for symbol, _count in (line.rsplit(" ", 1) for line in lines)]
        with self.reading(SUBWORDS) as file:
            subwords = file.read_text("utf-8") if self.manifest.vocabulary == "subwords" else None
        return restore_vocabulary(symbols, subwords, segmenter)

    def examples(self, split: str) -> list[Example]:
        """The split's examples, in the order that numbers the lines of `fairseq-generate`."""
        if split not in self.manifest.counts:
            raise UserError(f"{self.path} has no split {split!r}. Use {' or '.join(self.manifest.counts)}.")
        with self.reading(f"{split}.jsonl") as file, file.open(encoding="utf-8") as lines:
            return [_example(json.loads(line), split) for line in lines]

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """The path of one of the folder's files. A failure to read it becomes a message."""
        try:
            yield current(self.path, name)
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UserError(
                f"{self.path} is not a whole DATA folder: cannot read {name} ({error}). "
                "Make one with `osct prepare SOURCE --out DATA`."
            ) from error


def _example(row: dict[str, Any], split: str) -> Example:
    images = row.get("paths") or ([row["path"]] if "path" in row else [])
    return Example(row["id"], row["references"], images, split, Fields(row.get("fields", {})))


def write_text_files(
    folder: Path,
    manifest: Manifest,
    examples: list[Example],
    vocabulary: Vocabulary,
    counts: Mapping[str, int],
) -> None:
    """Write all of a DATA folder but its features. `counts` says how often training uses each token."""
    for split in SPLITS:
        with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
            for example in examples:
                if example.split == split:
                    print(json.dumps(_row(example)), file=file)
    lines = [f"{symbol} {counts.get(symbol, 0)}\n" for symbol in vocabulary.ids]
    (folder / DICTIONARY).write_text("".join(lines), "utf-8")
    if vocabulary.subwords:
        (folder / SUBWORDS).write_text(vocabulary.subwords, "utf-8")
    (folder / MANIFEST).write_text(json.dumps(asdict(manifest), indent=2) + "\n", "utf-8")


def _row(example: Example) -> dict[str, Any]:
    row: dict[str, Any] = {"id": example.id, "references": example.references}
    if example.images:
        row["path"] = example.images[0]
    if len(example.images) > 1:
        row["paths"] = example.images
    if example.fields:
        row["fields"] = example.fields
    return row
