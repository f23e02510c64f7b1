"""From the prior flags, and the prior that a checkpoint carries, to the constraint in each place."""

import logging
from dataclasses import dataclass, fields
from typing import Any, Optional

from fairseq.data import Dictionary
from fairseq.dataclass import ChoiceEnum, FairseqDataclass

from osct_plugin.errors import UserError, require
from osct_plugin.options import option
from osct_plugin.priors.constraint import Constraint
from osct_plugin.priors.repetition import Repetition
from osct_plugin.tasks.prior_builders import (
    PRIOR_BUILDERS,
    PRIOR_DEFAULTS,
    PriorSource,
    Settings,
    TrainingTexts,
)

logger = logging.getLogger(__name__)

PLACES = ("sampling", "baseline", "evaluation")
RULE_DEFAULTS: dict[str, dict[str, Any]] = {"none": {}, "ban": {}, "penalty": {"repetition_penalty": 2.0}}
RULES: Any = ChoiceEnum([*RULE_DEFAULTS])


@dataclass
class PriorSettings(FairseqDataclass):
    """A setting that is not given is the checkpoint's, or else the default."""

    prior: Optional[str] = option(
        None, "which words may come next: none, ngram, kenlm or neural (default: the checkpoint's)"
    )
    prior_path: Optional[str] = option(
        None,
        "a KenLM model, a language model's checkpoint, or for ngram a DATA folder or a file of texts",
    )
    prior_order: Optional[int] = option(None, "n, for the ngram prior (default: 4)")
    prior_min_count: Optional[int] = option(None, "how often an n-gram must have been seen (default: 5)")
    prior_threshold: Optional[float] = option(
        None, "the probability that a word needs: kenlm 1e-3; neural 5e-5 (eta), doubling with each word"
    )
    prior_threshold_cap: Optional[float] = option(None, "where that doubling stops (default: 0.01)")
    repetition: Optional[RULES] = option(None, "what to do with a word that would repeat a trigram")
    repetition_penalty: Optional[float] = option(
        None, "taken from the word's logit for each earlier occurrence (default: 2)"
    )


@dataclass
class PriorConfig(PriorSettings):
    prior_in: str = option(",".join(PLACES), "where training uses the prior; evaluation includes generation")
    repetition_in: str = option(",".join(PLACES), "where training uses the repetition rule")


class Constraints:
    """The constraint, or `None`, for RL's `sampling`, its greedy `baseline`, and `evaluation`."""

    def __init__(
        self,
        cfg: PriorConfig,
        dictionary: Dictionary,
        training_texts: TrainingTexts,
        carried: dict[str, Any] | None,
        default_prior: str = "none",
    ) -> None:
        """`carried` is a checkpoint's, from `to_carry`."""
        given = {
            field.name: getattr(cfg, field.name) for field in fields(PriorSettings) if field.name != "_name"
        }
        given = {name: getattr(value, "value", value) for name, value in given.items() if value is not None}
        inherited = carried["settings"] if carried else {}
        self._prior_settings = _settle("prior", PRIOR_DEFAULTS, given, inherited, default_prior)
        self._rule_settings = _settle("repetition", RULE_DEFAULTS, given, inherited, "none")
        for name in given.keys() - self._prior_settings.keys() - self._rule_settings.keys():
            logger.warning(f"{_flag(name)} has no effect with this --prior and --repetition.")

        made_from = ("prior", "prior_order", "prior_min_count")
        same = all(self._prior_settings.get(name) == inherited.get(name) for name in made_from)
        content = carried["content"] if carried and same and "prior_path" not in given else None
        source = PriorSource(dictionary, self._prior_settings, content, training_texts)
        for name in source.settings.keys() & {"prior_threshold", "prior_threshold_cap"}:
            require(0 < source.settings[name] <= 1, f"{_flag(name)} is a probability, above 0 and at most 1.")
        prior = PRIOR_BUILDERS[source.settings["prior"]](source)
        rules = _build_rules(self._rule_settings)

        prior_in, rules_in = (
            _places(cfg.prior_in, "--prior-in"),
            _places(cfg.repetition_in, "--repetition-in"),
        )
        parts = [(prior if place in prior_in else None, rules * (place in rules_in)) for place in PLACES]
        # Places with the same parts share one object, and with it one roll-out.
        made = {part: Constraint(dictionary, *part) if any(part) else None for part in parts}
        self.sampling, self.baseline, self.evaluation = (made[part] for part in parts)
        for used, settings, places in (
            (prior, self._prior_settings, prior_in),
            (rules, self._rule_settings, rules_in),
        ):
            if used:
                flags = " ".join(f"{_flag(name)} {value}" for name, value in settings.items() if value)
                logger.info(f"{flags} applies to {', '.join(places)}")

    def to_carry(self) -> dict[str, Any] | None:
        """What evaluation uses, whole, so that the checkpoint generates as it was validated."""
        if self.evaluation is None:
            return None
        prior, rules = self.evaluation.prior, self.evaluation.rules
        settings = (self._prior_settings if prior else {}) | (self._rule_settings if rules else {})
        return {"settings": settings, "content": prior and prior.content()}


def _settle(
    choice: str, defaults: dict[str, Settings], given: Settings, inherited: Settings, default: str
) -> Settings:
    """The choice and its own settings. Those of another choice are not inherited."""
    kind = ({choice: default} | inherited | given)[choice]
    require(kind in defaults, f"{_flag(choice)} must be one of {', '.join(defaults)}, not {kind}.")
    known = (inherited if inherited.get(choice) == kind else {}) | given
    return {choice: kind} | {name: known.get(name, value) for name, value in defaults[kind].items()}


def _build_rules(settings: Settings) -> tuple[Repetition, ...]:
    if settings["repetition"] == "penalty":
        require(0 < settings["repetition_penalty"] <= 20, "--repetition-penalty is above 0 and at most 20.")
        return (Repetition(penalty=settings["repetition_penalty"]),)
    return (Repetition(),) if settings["repetition"] == "ban" else ()


def _places(text: str, flag: str) -> list[str]:
    places = [place.strip() for place in text.split(",")]
    if not set(places) <= set(PLACES):
        raise UserError(f"{flag} takes one or more of {', '.join(PLACES)}, joined by commas, not {text!r}.")
    return places


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
