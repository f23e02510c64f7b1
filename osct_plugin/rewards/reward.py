"""The reward: from a batch's sampled tokens to their scores."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from osct_plugin.rewards.ngrams import EVALUATION_SIGMA, ReferenceNgrams, sentence_bleu
from osct_plugin.rewards.words import WordIds
from osct_plugin.sources.example import Example
from osct_plugin.text.segmenters import Segmenter
from osct_plugin.text.vocabulary import WordVocabulary


@dataclass(frozen=True)
class RewardSettings:
    """The defaults give CIDEr-D as it is reported."""

    sigma: float = EVALUATION_SIGMA
    end_token: bool = False
    bleu_weight: float = 0.0

    def signature(self, segmenter: Segmenter) -> str:
        end_token = "yes" if self.end_token else "no"
        cider = f"CIDEr-D|sigma:{self.sigma:g}|df:train"
        return f"{cider}|bleu4:{self.bleu_weight:g}|end-token:{end_token}|tok:{segmenter.name}"


class Reward:
    """Scores samples against the references of one split."""

    on_device = True
    """Whether it never makes the host wait, so that it can be part of a CUDA graph."""
    padding = ReferenceNgrams.PADDING

    def __init__(
        self,
        settings: RewardSettings,
        examples: Sequence[Example],
        vocabulary: WordVocabulary,
        segmenter: Segmenter,
    ) -> None:
        self.settings, self.word_ids = settings, WordIds(vocabulary, settings.end_token)
        references = [
            [self.word_ids.of_reference(segmenter.words(text)) for text in example.references]
            for example in examples
        ]
        self.ngrams = ReferenceNgrams(references, len(self.word_ids))

    def batch(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """What it will need to score these examples. The loader puts this in the batch, as "references"."""
        return self.ngrams.select(rows)

    def __call__(self, tokens: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """The scores (images, samples) of tokens (images, samples, length)."""
        words = self.word_ids.of_tokens(tokens)
        rewards = self.ngrams.cider(words, batch, self.settings.sigma)
        if self.settings.bleu_weight:
            rewards = rewards + self.settings.bleu_weight * sentence_bleu(words, batch)
        return rewards
