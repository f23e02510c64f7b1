"""The DATA folder: what `osct prepare` writes and all else reads."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from osct_plugin.data.staging import MANIFEST, current
from osct_plugin.errors import UserError
from osct_plugin.sources.example import SPLITS, Example
from osct_plugin.text.segmenters import ENGLISH
from osct_plugin.text.vocabulary import WordVocabulary

FORMAT = 1
DICTIONARY, FEATURES = "dict.txt", "features.h5"


@dataclass(frozen=True)
class Manifest:
    tokeniser: str
    extractor: dict[str, Any]
    feature_width: int
    max_length: int
    """The most tokens that a model reads or writes, the end token included."""
    counts: dict[str, dict[str, int]]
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
            if fields["format"] > FORMAT or fields["tokeniser"] != ENGLISH.name:
                raise UserError(f"{path} was written by a newer osct. Upgrade osct, or prepare it again.")
            self.manifest = Manifest(**fields)

    def vocabulary(self) -> WordVocabulary:
        with self.reading(DICTIONARY) as file:
            lines = file.read_text("utf-8").split("\n")[:-1] or [""]
            return WordVocabulary(symbol for symbol, _count in (line.rsplit(" ", 1) for line in lines))

    def examples(self, split: str) -> list[Example]:
        """The split's examples, in the order that numbers the lines of `fairseq-generate`."""
        if split not in self.manifest.counts:
            raise UserError(f"{self.path} has no split {split!r}. Use {' or '.join(self.manifest.counts)}.")
        with self.reading(f"{split}.jsonl") as file, file.open(encoding="utf-8") as lines:
            records = map(json.loads, lines)
            return [Example(row["id"], row["references"], row.get("path"), split) for row in records]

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


def write_text_files(
    folder: Path, manifest: Manifest, images: list[Example], vocabulary: Mapping[str, int]
) -> None:
    """Write all of a DATA folder but its features."""
    for split in SPLITS:
        with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
            for image in images:
                if image.split == split:
                    record = {"id": image.id, "references": image.references}
                    print(json.dumps(record | ({"path": image.file} if image.file else {})), file=file)
    (folder / DICTIONARY).write_text("".join(f"{word} {n}\n" for word, n in vocabulary.items()), "utf-8")
    (folder / MANIFEST).write_text(json.dumps(asdict(manifest), indent=2) + "\n", "utf-8")
