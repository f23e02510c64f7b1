"""A model that has seen a batch of images, and so can draw or judge texts for them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from osct_plugin.models.packing import Packing
from osct_plugin.rl.log_probs import Compared, Logits, compare_policies, log_probabilities, logits_of
from osct_plugin.text.vocabulary import PAD

if TYPE_CHECKING:
    from osct_plugin.models.base import CaptionDecoder
    from osct_plugin.priors.constraint import Constraint

MOST_TO_COMPARE = 128
"""Samples an image. Each is compared with each, to find the prefixes that they share."""


@dataclass(frozen=True)
class Policy:
    decoder: "CaptionDecoder"
    context: dict[str, Tensor]
    temperature: float

    def shares_prefixes(self, samples: int) -> bool:
        """On a GPU, finding the samples that start alike would make the host wait."""
        return self.decoder.shares_prefixes and self.decoder.banned.is_cpu and 1 < samples <= MOST_TO_COMPARE

    def logits(self, tokens: Tensor, packing: Packing) -> Logits:
        """One teacher-forced pass over texts (images, samples, length), to logits (tokens, vocabulary)."""
        shared = packing
        if self.shares_prefixes(tokens.size(1)):
            differs = (tokens.unsqueeze(1) != tokens.unsqueeze(2)).long()
            shared = Packing.sharing(tokens != PAD, differs.cumsum(dim=3) == differs)
        hidden = shared.repack(self.decoder.hidden_states(tokens, self.context, shared), packing)
        return logits_of(self.decoder, hidden / self.temperature, self.decoder.policy_bias(self.temperature))


def rescore(
    tokens: Tensor, target: Policy, behaviour: Policy | None, constraint: "Constraint | None", unmasked: bool
) -> tuple[Compared, dict[str, Tensor]]:
    """Both policies' view of texts (images, samples, length), under the constraint that they were drawn with.

    Returns:
        Tensors of the texts' shape, and the sums for a prior's diagnostics.
    """
    packing = Packing.of(tokens != PAD)
    packed, bias, prior_sums = packing.pack(tokens), None, {}
    if constraint:
        allowed = constraint.allowed_in_texts(tokens.flatten(0, 1), packing.index)
        bias = allowed.bias.div_(target.temperature)
        prior_sums = allowed.sums(packed != PAD) if constraint.prior else {}
    target_logits = target.logits(tokens, packing)
    behaviour_logits = behaviour.logits(tokens, packing) if behaviour else None
    compared = compare_policies(target_logits, behaviour_logits, packed, bias, unmasked)
    return Compared(*map(packing.unpack, compared)), prior_sums


def cross_entropy(
    decoder: "CaptionDecoder", context: dict[str, Tensor], references: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss summed over the tokens of references (images, texts, length), and their number."""
    mask = references != PAD
    packing = Packing.of(mask)
    logits = logits_of(decoder, decoder.hidden_states(references, context, packing))
    log_probs = log_probabilities(logits, packing.pack(references))
    return -(log_probs * packing.pack(mask)).sum(), mask.sum()
