"""A ban or a penalty on words that would repeat an n-gram."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from osct_plugin.devices import copy_on
from osct_plugin.priors.base import BANNED_LOGIT
from osct_plugin.text.vocabulary import END, Vocabulary


@lru_cache(maxsize=1)
def spellings_in(vocabulary: Vocabulary) -> Tensor:
    """(vocabulary, most): for each token, all that equal it but for case and a space, padded with `END`."""
    alike: defaultdict[str | int, list[int]] = defaultdict(list)
    rows = []
    for token in range(len(vocabulary.symbols)):
        text = vocabulary.spell([token]).casefold()
        # Spaces, special tokens and the bytes of a character have no text by which to tell them apart.
        rows.append(alike[text if text and "\N{REPLACEMENT CHARACTER}" not in text else token])
        rows[-1].append(token)
    most = max(map(len, rows))
    return torch.tensor([row + [END] * (most - len(row)) for row in rows])


@dataclass(frozen=True, eq=False)
class Repetition:
    spellings: Tensor
    """From `spellings_in`."""
    size: int = 3
    penalty: float = -BANNED_LOGIT
    """Taken from a word's logit for each earlier occurrence of its n-gram. The default is a ban."""

    def add_to(self, bias: Tensor, prefixes: Tensor, end: int) -> None:
        """Lower `bias` (rows, vocabulary) for prefixes (rows, length). The end token is never touched."""
        if prefixes.size(1) > self.size:
            spellings = copy_on(prefixes.device, self.spellings)[prefixes]
            ngrams = spellings[..., 0].unfold(1, self.size, 1)
            same_start = (ngrams[..., :-1] == ngrams[:, -1:, 1:]).all(dim=2)
            last_words = spellings[:, self.size - 1 :]
            repeats = (same_start & (ngrams != end).all(dim=2)).unsqueeze(2) & (last_words != end)
            bias.scatter_add_(1, last_words.flatten(1), torch.where(repeats, -self.penalty, 0.0).flatten(1))
