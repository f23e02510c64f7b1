"""A vocabulary turns text into a model's tokens, and back."""

from collections.abc import Iterable

from osct_plugin.text import ptb
from osct_plugin.text.readable import readable

SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
START, PAD, END, UNKNOWN = range(len(SPECIAL_SYMBOLS))
"""Their ids, which are fairseq's."""
UNWRITTEN = [START, PAD, UNKNOWN]
"""The tokens that no model writes."""


class WordVocabulary:
    """Lower-case words, the comma and the full stop. Any other word is unknown."""

    def __init__(self, symbols: Iterable[str]) -> None:
        """`symbols` names the tokens in the order of their ids, with or without the special ones."""
        self.symbols = list(dict.fromkeys([*SPECIAL_SYMBOLS, *symbols]))
        self.ids = {symbol: index for index, symbol in enumerate(self.symbols) if index > UNKNOWN}

    def tokenise(self, text: str) -> list[str]:
        return ptb.model_tokens(text)

    def encode(self, text: str) -> list[int]:
        """Token ids, without an end token. A "</s>" in a caption is an unknown word."""
        return [self.ids.get(token, UNKNOWN) for token in self.tokenise(text)]

    def spell(self, ids: Iterable[int]) -> str:
        """The text as `fairseq-generate` prints it."""
        return " ".join(self.symbols[index] for index in ids if index > UNKNOWN)

    def decode(self, ids: Iterable[int]) -> str:
        """The text as `osct caption` prints it."""
        return readable(self.spell(ids))
