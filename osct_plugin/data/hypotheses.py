"""Readers for a system's outputs: COCO results JSON, or what `fairseq-generate` prints."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from osct_plugin.data.text_files import json_field, numbered_lines, parse_json, read_text
from osct_plugin.data.tokeniser import model_tokens
from osct_plugin.errors import UserError, some_of

logger = logging.getLogger(__name__)

_HYPOTHESIS = re.compile(r"H-(\d+)\t[^\t]*(?:\t(.*))?")
_TARGET = re.compile(r"^T-(\d+)\t(.*)", re.MULTILINE)
_FOOTER = re.compile(r"^Generate (\w+) with beam=", re.MULTILINE)


class HypothesisFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = read_text(path)
        self.by_row = re.search(r"^H-\d+\t", self._text, re.MULTILINE) is not None
        """Whether this is `fairseq-generate` output, which numbers images by their row in a split."""
        footer = _FOOTER.search(self._text)
        self.split = footer[1] if footer else None

    def captions(self, references: Mapping[str, Sequence[str]]) -> dict[str, str]:
        """Each image's caption, given each image's references in row order."""
        captions = self._generated(references) if self.by_row else self._coco_results()
        if not captions:
            raise UserError(f"{self.path} holds no captions. Check the path.")
        if unknown := sorted(captions.keys() - references.keys()):
            raise UserError(
                f"{self.path} has captions for {len(unknown):,} images without references: "
                f"{some_of(unknown)}. Check --references and --split."
            )
        return captions

    def _generated(self, references: Mapping[str, Sequence[str]]) -> dict[str, str]:
        ids, targets = list(references), _TARGET.findall(self._text)
        self._refuse_repeats([row for row, _ in targets], "rows")
        if not all(
            int(row) >= len(ids) or _shows(text, references[ids[int(row)]][0]) for row, text in targets
        ):
            logger.warning(
                "The T- lines of %s are not these references, so its scores may be meaningless. "
                "Was it generated from another DATA folder or split?",
                self.path,
            )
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


def _shows(target: str, reference: str) -> bool:
    """Whether a T- line is this reference, which fairseq prints cut and with its unknown words masked."""
    pairs = zip(target.split(), model_tokens(reference), strict=False)
    return all(shown in (token, "<<unk>>") for shown, token in pairs)
