"""METEOR 1.5, from the Java program that pycocoevalcap ships, with pycocoevalcap's settings."""

import logging
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from pycocoevalcap.meteor import meteor as bundled

logger = logging.getLogger(__name__)

# METEOR prints and parses numbers in the machine's locale unless told otherwise.
_JAVA = ["java", "-Xmx2G", "-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]
SECONDS_TO_START, SECONDS_PER_WORD = 300.0, 0.01
# Its parameters for English, and the weights of exact, stem, synonym and paraphrase matches.
_ALPHA, _BETA, _GAMMA, _DELTA, _WEIGHTS = 0.85, 0.2, 0.6, 0.75, np.array([1.0, 0.6, 0.8, 0.6])

Pair = tuple[str, tuple[str, ...]]
"""A text and its references, each as words joined by spaces."""


def meteor_pair(words: Sequence[str], references: Sequence[Sequence[str]]) -> Pair:
    return " ".join(words), tuple(" ".join(reference) for reference in references)


class MeteorCounter:
    """Java takes seconds to start, so several systems' texts go through one run of it."""

    def __init__(self) -> None:
        self._known: dict[Pair, np.ndarray] = {}
        self._failed = False

    def prefetch(self, pairs: Iterable[Pair]) -> None:
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self._known]
        if new and not self._failed:
            counts = meteor_counts(*zip(*new, strict=True))
            self._failed = counts is None
            if counts is not None:
                self._known.update(zip(new, counts, strict=True))

    def counts(self, pairs: Sequence[Pair]) -> np.ndarray | None:
        """As `meteor_counts`."""
        self.prefetch(pairs)
        return None if self._failed else np.array([self._known[pair] for pair in pairs])


def meteor_counts(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray | None:
    """The program's 23 counts for each tokenised text, or `None` with the reason logged.

    They are pairs, for the text and for its best reference: words; function words; and for each kind of
    match, matched content words and matched function words. Then come the chunks, and a pair of all matches.
    """
    # The program wants as many references for every image. It takes the best, so repeats change nothing.
    most = max(map(len, references))
    padded = [texts[min(index, len(texts) - 1)] for texts in references for index in range(most)]
    seconds = SECONDS_TO_START + SECONDS_PER_WORD * sum(len(text.split()) for text in padded)
    jar = Path(bundled.__file__).with_name(bundled.METEOR_JAR)
    with tempfile.TemporaryDirectory() as scratch:
        for name, lines in (("hypotheses", hypotheses), ("references", padded)):
            Path(scratch, name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        command = [*_JAVA, "-jar", str(jar), "hypotheses", "references", "-l", "en", "-norm", "-r", str(most)]
        try:
            run = subprocess.run(
                [*command, "-ssOut"], cwd=scratch, capture_output=True, errors="replace", timeout=seconds
            )
        except OSError:
            logger.warning("METEOR is left out: it needs Java. Install a Java runtime, such as default-jre.")
            return None
        except subprocess.TimeoutExpired:
            logger.warning("METEOR is left out: Java gave no answer within %d seconds.", seconds)
            return None
    rows = re.findall(r"^(?:\d\S* ){22}\d\S*", run.stdout, re.MULTILINE)
    if len(rows) != len(hypotheses):
        logger.warning(
            "METEOR is left out: Java ended with status %d. %s", run.returncode, run.stderr.strip()[:300]
        )
        return None
    counts = np.array([row.split() for row in rows], float)
    # A text that matches whole and in one piece counts as having no chunk.
    counts[(counts[:, :2] == counts[:, -2:]).all(axis=1) & (counts[:, -3] == 1), -3] = 0
    return counts


def meteor(sums: np.ndarray) -> np.ndarray:
    """METEOR times 100, from sums (sets, 23) of `meteor_counts`."""
    words, function_words, matches = sums[:, :2], sums[:, 2:4], sums[:, 4:20].reshape(-1, 4, 2, 2)
    matched = np.einsum("skcp,k,c->sp", matches, _WEIGHTS, [_DELTA, 1 - _DELTA])
    with np.errstate(invalid="ignore"):
        precision, recall = (matched / (_DELTA * (words - function_words) + (1 - _DELTA) * function_words)).T
        mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall)
        return np.nan_to_num(100 * mean * (1 - _GAMMA * (sums[:, -3] / sums[:, -2:].mean(axis=1)) ** _BETA))
