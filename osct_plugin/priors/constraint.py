"""A prior and repetition rules together, as the roll-out, the rescoring and beam search use them."""

from dataclasses import dataclass
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor

from osct_plugin.priors.base import BANNED_LOGIT, Allowed, Prior, prefixes_along, unwritten
from osct_plugin.priors.repetition import Repetition


@dataclass(frozen=True, eq=False)
class Constraint:
    """Where the rules ban every word of the prior, the rules hold and the prior is set aside."""

    dictionary: Dictionary
    prior: Prior | None = None
    rules: tuple[Repetition, ...] = ()

    @property
    def capturable(self) -> bool:
        return self.prior is None or self.prior.capturable

    def allowed(self, prefixes: Tensor, memory: dict[str, Any]) -> Allowed:
        """As `Prior.allowed`."""
        return self._with_rules(self.prior.allowed(prefixes, memory) if self.prior else None, prefixes)

    def allowed_along(self, texts: Tensor, cells: Tensor | None) -> Allowed:
        """As `Prior.allowed_along`."""
        allowed = self.prior.allowed_along(texts, cells) if self.prior else None
        return self._with_rules(allowed, prefixes_along(texts, cells, self.dictionary.eos()))

    def _with_rules(self, allowed: Allowed | None, prefixes: Tensor) -> Allowed:
        if allowed and not self.rules:
            return allowed
        rows, size = len(prefixes), len(self.dictionary)
        penalties = torch.zeros(rows, size, device=prefixes.device)
        for rule in self.rules:
            rule.add_to(penalties, prefixes, self.dictionary.eos())
        if allowed is None:
            never = prefixes.new_zeros(rows, dtype=torch.bool)
            return Allowed(
                penalties, prefixes.new_full((rows,), size - len(unwritten(self.dictionary))), never, never
            )
        bias = allowed.bias.add_(penalties)
        stuck = bias.amax(dim=1) <= BANNED_LOGIT
        bias = torch.where(stuck.unsqueeze(1), penalties, bias)
        return Allowed(bias, allowed.count, allowed.backed_off, allowed.fallback | stuck)
