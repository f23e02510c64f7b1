"""Readers for a system's outputs: COCO results JSON, or what `fairseq-generate` prints."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from osct_plugin.data.text_files import json_field, numbered_lines, parse_json, read_text
from osct_plugin.errors import UserError, some_of

_HYPOTHESIS = re.compile(r"H-(\d+)\t[^\t]*(?:\t(.*))?")
_TARGET = re.compile(r"^T-(\d+)\t", re.MULTILINE)
_FOOTER = re.compile(r"^Generate (\w+) with beam=", re.MULTILINE)


class HypothesisFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = read_text(path)
        self.by_row = re.search(r"^H-\d+\t", self._text, re.MULTILINE) is not None
        """Whether this is `fairseq-generate` output, which numbers images by their row in a split."""
        footer = _FOOTER.search(self._text)
        self.split = footer[1] if footer else None

    def captions(self, ids: Sequence[str]) -> dict[str, str]:
        """Each image's caption, given the ids of the references in row order."""
        captions = self._generated(ids) if self.by_row else self._coco_results()
        if not captions:
            raise UserError(f"{self.path} holds no captions. Check the path.")
        if unknown := sorted(captions.keys() - set(ids)):
            raise UserError(
                f"{self.path} has captions for {len(unknown):,} images without references: "
                f"{some_of(unknown)}. Check --references and --split."
            )
        return captions

    def _generated(self, ids: Sequence[str]) -> dict[str, str]:
        self._refuse_repeats(_TARGET.findall(self._text), "rows")
        captions: dict[str, str] = {}
        for number, line in numbered_lines(self._text):
            if match := _HYPOTHESIS.fullmatch(line):
                if (row := int(match[1])) >= len(ids):
                    raise UserError(
                        f"{self.path}, line {number} is for row {row}, but there are {len(ids):,} images. "
                        "Give the DATA folder and --split that it was generated from."
                    )
                # Of an n-best list, the first is the best.
                captions.setdefault(ids[row], match[2] or "")
        return captions

    def _coco_results(self) -> dict[str, str]:
        if not self._text.lstrip().startswith("["):
            raise UserError(
                f"{self.path} is neither COCO results JSON nor fairseq-generate output. "
                'Expected [{"image_id": ..., "caption": ...}], or lines that start with "H-".'
            )
        pairs = []
        for number, entry in enumerate(parse_json(self._text, self.path), start=1):
            place = f"{self.path}, entry {number}"
            key = str(json_field(entry, "image_id", (int, str), place))
            pairs.append((key, json_field(entry, "caption", str, place)))
        self._refuse_repeats([key for key, _ in pairs], "images")
        return dict(pairs)

    def _refuse_repeats(self, keys: list[str], what: str) -> None:
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise UserError(
                f"{self.path} repeats these {what}: {some_of(repeated)}. Keep one caption for each."
            )
