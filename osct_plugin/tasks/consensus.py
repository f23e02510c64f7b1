"""Consensus decoding, in the form of a fairseq generator: draw many texts, and keep the most typical."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from osct_plugin.metrics.consensus import agreement
from osct_plugin.models.base import Captioner, Tensors
from osct_plugin.priors.constraint import Constraint
from osct_plugin.rewards.words import Samples
from osct_plugin.rl.policy import Policy, Rescoring
from osct_plugin.rl.rollout import roll_out
from osct_plugin.text.vocabulary import END, PAD, Vocabulary

SAMPLES, TEMPERATURE = 64, 0.8


@dataclass(frozen=True)
class ConsensusGenerator:
    vocabulary: Vocabulary
    constraint: Constraint | None
    nbest: int
    eos = END

    @torch.no_grad()
    def generate(
        self, models: list[Captioner], sample: dict[str, Any], **_: Any
    ) -> list[list[dict[str, Any]]]:
        """Each image's different texts, up to `nbest`, the most typical first."""
        (model,) = models
        model.eval()
        context = model.context(sample["net_input"])
        return [
            self._texts_of(model, {name: part[row : row + 1] for name, part in context.items()})
            for row in range(len(sample["net_input"]["features"]))
        ]

    def _texts_of(self, model: Captioner, context: Tensors) -> list[dict[str, Any]]:
        device = model.decoder.banned.device
        # Each image starts from one seed, so that its text does not depend on the others in its batch.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(1)
            tokens, _ = roll_out(Policy(model.decoder, context, TEMPERATURE), SAMPLES, True, self.constraint)
        samples = Samples(tokens, self.vocabulary)
        first_row_of: dict[str, int] = {}
        for row in (-agreement(samples.words)).argsort(kind="stable").tolist():
            if samples.rows[row][0] != END:
                first_row_of.setdefault(samples.texts[row], row)
        best = tokens[:, [*first_row_of.values()][: self.nbest]]
        rescored = Rescoring(best, Policy(model.decoder, context, 1.0), None).finish()
        return [*map(_hypothesis, best[0], rescored.log_target[0])]


def _hypothesis(tokens: Tensor, log_probs: Tensor) -> dict[str, Any]:
    tokens, log_probs = tokens[tokens != PAD], log_probs[tokens != PAD]
    if tokens[-1] != END:
        # As in beam search, a cut text gets an end token.
        tokens = functional.pad(tokens, (0, 1), value=END)
    return {"tokens": tokens, "score": log_probs.mean(), "positional_scores": log_probs, "alignment": None}
