"""A segmenter splits text into the words that metrics and rewards count."""

from osct_plugin.text import ptb


class Segmenter:
    """A subclass gives `name` and `words`."""

    name: str
    """Recorded in DATA folders, checkpoints and signatures."""

    def words(self, text: str) -> list[str]:
        """Lower-case words, without punctuation."""
        raise NotImplementedError


class PennTreebank(Segmenter):
    """English, as pycocoevalcap splits it."""

    name = ptb.NAME

    def words(self, text: str) -> list[str]:
        return ptb.scored_words(text)


ENGLISH = PennTreebank()
