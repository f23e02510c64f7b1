"""A system's outputs: what `fairseq-generate` prints, or a caption file such as COCO's results."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from os.path import commonprefix
from pathlib import Path

from osct_plugin.errors import UserError, some_of
from osct_plugin.sources.captions.discovery import read_rows
from osct_plugin.sources.captions.record import Columns, checked, clean
from osct_plugin.sources.example import Example, References
from osct_plugin.sources.image_names import grouped, is_photo, stem
from osct_plugin.sources.text_files import numbered_lines, read_text
from osct_plugin.text.segmenters import Segmenter

logger = logging.getLogger(__name__)

_HYPOTHESIS = re.compile(r"H-(\d+)\t[^\t]*(?:\t(.*))?")
_TARGET = re.compile(r"^T-(\d+)\t(.*)", re.MULTILINE)
_FOOTER = re.compile(r"^Generate (\w+) with beam=", re.MULTILINE)


class Texts(dict[str, str]):
    """One system's texts by example id, as its file has them."""

    def __init__(self, texts: Mapping[str, str], polish: Callable[[str], str] = str) -> None:
        super().__init__(texts)
        self._polish = polish

    def printed(self, key: str) -> str:
        """As `osct caption` would print it. Only text that a model wrote as tokens differs."""
        return self._polish(self[key])


class HypothesisFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = read_text(path)
        self.by_row = re.search(r"^H-\d+\t", self._text, re.MULTILINE) is not None
        """Whether this is `fairseq-generate` output, which numbers images by their row in a split."""
        footer = _FOOTER.search(self._text)
        self.split = footer[1] if footer else None

    def texts(self, references: References) -> Texts:
        """Each example's text, by its id."""
        examples = references.images
        captions = self._generated(references) if self.by_row else self._listed(examples)
        if not captions:
            raise UserError(f"{self.path} holds no captions. Check the path.")
        if unknown := sorted(captions.keys() - examples.keys()):
            raise UserError(
                f"{self.path} has captions for {len(unknown):,} images without references: "
                f"{some_of(unknown)}. Check --references and --split."
            )
        vocabulary = references.vocabulary if self.by_row else None
        return Texts(captions, vocabulary.polish if vocabulary else str)

    def _generated(self, references: References) -> dict[str, str]:
        ids, targets = list(references.images), _TARGET.findall(self._text)
        self._refuse_repeats([row for row, _ in targets], "rows")
        known = [(text, references.images[ids[int(row)]]) for row, text in targets if int(row) < len(ids)]
        if not all(_shows(text, example.references[0], references.segmenter) for text, example in known):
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
                captions.setdefault(ids[row], checked(match[2] or "", f"{self.path}, line {number}"))
        return captions

    def _listed(self, references: Mapping[str, Example]) -> dict[str, str]:
        rows = read_rows(self._text, self.path, Columns(of_system=True))
        pairs = [(clean(row.id), checked(text, row.place)) for row in rows for text in row.captions]
        if not any(key in references for key, _ in pairs):
            # `osct caption` knows a photo, or an array, by its path alone.
            ids = list(references)
            named = grouped((image.image_names[0] for image in references.values()), stem)
            sole = {name: ids[row] for name, (row, *others) in named.items() if not others}
            as_photos = [re.sub(r"\.np[yz]$", ".jpg", key) for key, _ in pairs]
            pairs = [
                (sole.get(stem(photo), key) if is_photo(photo) else key, text)
                for photo, (key, text) in zip(as_photos, pairs, strict=True)
            ]
        self._refuse_repeats([key for key, _ in pairs], "images")
        return dict(pairs)

    def _refuse_repeats(self, keys: list[str], what: str) -> None:
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise UserError(f"{self.path} repeats these {what}: {some_of(repeated)}. Keep one text for each.")


def _shows(target: str, reference: str, segmenter: Segmenter) -> bool:
    """Whether a T- line is this reference, which fairseq prints cut and with its unknown words masked."""
    pairs = zip(target.split(), segmenter.tokens(reference), strict=False)
    as_words = all(shown in (token, "<<unk>>") for shown, token in pairs)
    return as_words or "".join(reference.split()).startswith("".join(target.split()).rstrip("\ufffd"))


def short_names(paths: Sequence[Path]) -> list[str]:
    """Name each path by the parts that are not the same in all, such as `xe` and `offpolicy`."""
    parts = [path.parts for path in paths]
    start, end = len(commonprefix(parts)), len(commonprefix([path[::-1] for path in parts]))  # noqa: RUF071
    names = ["/".join(path[start : len(path) - end]) for path in parts]
    names = names if all(names) and len(set(names)) == len(set(parts)) else [str(path) for path in paths]
    names = [name.encode(errors="replace").decode() for name in names]
    counts = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return [name if count == 1 else f"{name} ({count})" for name, count in zip(names, counts, strict=True)]


def coco_results(captions: Mapping[str, str]) -> list[dict[str, int | str]]:
    """What the COCO server takes. Its ids are numbers, but 007 is no number."""
    return [
        {"image_id": int(key) if re.fullmatch("0|[1-9][0-9]{0,17}", key) else key, "caption": text}
        for key, text in captions.items()
    ]
