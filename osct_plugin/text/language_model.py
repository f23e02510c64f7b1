"""An ARPA or binary model, read by KenLM. Every log-probability here is a natural one."""

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from osct_plugin.errors import UserError, require
from osct_plugin.files import note_input
from osct_plugin.text.ptb import FULL_STOP, PUNCTUATION
from osct_plugin.text.vocabulary import Vocabulary

_END = "</s>"
_OWN_TOKENS = "<tokens>"


def marks_of(vocabulary: Vocabulary) -> list[str]:
    """Unigrams that tie an ARPA file to its tokens, unless those are English words, which any tool makes."""
    if vocabulary.subwords:
        return [_OWN_TOKENS, f"<subwords:{sha256(' '.join(vocabulary.symbols).encode()).hexdigest()[:12]}>"]
    return [] if vocabulary.segmenter.is_english else [_OWN_TOKENS, f"<words:{vocabulary.segmenter.name}>"]


def _import_kenlm() -> ModuleType:
    try:
        import kenlm
    except ImportError as error:
        raise UserError(
            "--prior kenlm and --perplexity-lm need the kenlm package, which does not build on Python 3.13. "
            "Install osct on Python 3.10 to 3.12, or do without: --prior ngram and neural need no package."
        ) from error
    return kenlm


class LanguageModel:
    """Takes model tokens. To a model of unpunctuated sentences, a full stop is the end of a sentence."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"There is no language model {path}. Check the path, or run `osct estimate-lm`.")
        note_input(path)
        kenlm = _import_kenlm()
        self._new_state = kenlm.State
        options = kenlm.Config()
        options.show_progress, options.arpa_complain = False, kenlm.ARPALoadComplain.NONE
        try:
            self._model = kenlm.Model(str(path), options)
        except (OSError, UnicodeDecodeError) as error:
            reason = " ".join(str(error.__cause__ or error).split()).rpartition("threw ")[2]
            raise UserError(
                f"KenLM cannot read {path}: {reason[:200]!r}. "
                "Name an ARPA or KenLM binary model of order 2 to 6, or run `osct estimate-lm`."
            ) from error
        self._path, self.order = path, self._model.order
        self._is_marked = _OWN_TOKENS in self._model
        self.has_full_stops = self._is_marked or FULL_STOP in self._model
        """Whether it is of whole texts, and not of sentences without their punctuation."""

    def is_over(self, vocabulary: Vocabulary) -> bool:
        marks = marks_of(vocabulary)
        return all(mark in self._model for mark in marks) if marks else not self._is_marked

    def check_is_over(self, vocabulary: Vocabulary) -> None:
        require(
            self.is_over(vocabulary),
            f"The KenLM model {self._path} is over other tokens than this vocabulary's. "
            "Make one from the same DATA folder, with `osct estimate-lm`.",
        )

    def tokeniser_for(self, vocabulary: Vocabulary) -> Callable[[str], list[str]]:
        """How to split texts for their perplexity. A model of English words can judge any English text."""
        if vocabulary.segmenter.is_english and not self._is_marked:
            return vocabulary.segmenter.tokens
        self.check_is_over(vocabulary)
        return vocabulary.tokenise

    @classmethod
    def from_bytes(cls, file_bytes: np.ndarray) -> "LanguageModel":
        with tempfile.TemporaryDirectory() as scratch:
            file_bytes.tofile(Path(scratch, "model"))
            model = cls(Path(scratch, "model"))
        model.file_bytes = file_bytes
        return model

    @cached_property
    def file_bytes(self) -> np.ndarray:
        return np.fromfile(self._path, np.uint8)

    def knows(self, word: str) -> bool:
        return word in self._model or (word == FULL_STOP and not self.has_full_stops)

    def state_after(self, prefix: Sequence[str]) -> Any:
        """KenLM's state after the start of a text, or after its last `order` tokens. No end is added."""
        state, following = self._new_state(), self._new_state()
        self._model.BeginSentenceWrite(state)
        for word in prefix:
            if word == FULL_STOP and not self.has_full_stops:
                self._model.BeginSentenceWrite(state)
            else:
                self._model.BaseScore(state, word, following)
                state, following = following, state
        return state

    def log_probs(self, state: Any, words: Sequence[str]) -> list[float]:
        score, unused, to_natural = self._model.BaseScore, self._new_state(), math.log(10)
        stop = FULL_STOP if self.has_full_stops else _END
        return [to_natural * score(state, stop if word == FULL_STOP else word, unused) for word in words]

    def log_likelihood(self, tokens: Sequence[str]) -> tuple[float, int]:
        """A whole text's log-probability, and how many tokens that is over, with each end."""
        tokens = [token for token in tokens if token not in PUNCTUATION or self.knows(token)]
        texts = [tokens]
        if tokens and not self.has_full_stops:
            texts = [list(run) for is_stop, run in groupby(tokens, FULL_STOP.__eq__) if not is_stop]
        total = sum(self._model.score(" ".join(text)) for text in texts)
        return math.log(10) * total, sum(len(text) + 1 for text in texts)
