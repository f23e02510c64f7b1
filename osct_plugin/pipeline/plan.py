"""What to train and for how long: a pure function of the data's size, the machine and the user's wishes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from osct_plugin.errors import require
from osct_plugin.options import flag_of
from osct_plugin.pipeline import recipes

TARGETS = ("meshed_transformer", "convcap", "show_attend_tell", "show_tell", "gru_captioner")
PRETRAINED = "pretrained"
"""The architecture of every pretrained captioner."""
FEWEST_UPDATES = 10
TRAINING_SHARE = 0.9
"""Of a budget. The rest is for the test and the report."""


@dataclass(frozen=True)
class DataSize:
    """Of the training split."""

    photos: int
    references: int
    mean_length: float
    max_length: int
    repeating: float = 1.0
    """The share of references that repeat a trigram of tokens."""

    @property
    def kind(self) -> str:
        """A few long texts among short ones do not make paragraphs."""
        is_short = self.mean_length < recipes.load("default")["shortest_mean_paragraph"]
        return "captions" if is_short else kind_of_text(self.max_length)


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int = 0

    def __str__(self) -> str:
        count, unit = (self.gpus, "GPU") if self.gpus else (self.cores, "CPU core")
        return f"{count} {unit}{'s' * (count > 1)}"


@dataclass(frozen=True)
class Wishes:
    """The options of `osct train` that shape its plan."""

    model: str | None = None
    minutes: float | None = None
    recipe: str = "default"
    effort: float = 1.0
    seed: int = 1
    reward: str | None = None
    from_: Path | None = None
    prompt: str | None = None

    @property
    def reward_flags(self) -> list[str]:
        return ["--reward", self.reward] if self.reward else []


@dataclass(frozen=True)
class Stage:
    name: str
    role: str
    """warm_start, behaviour or rl."""
    arch: str
    updates: int
    updates_an_epoch: int
    batch_size: int
    """Over all GPUs."""
    rate: float
    minutes: float
    flags: list[str]
    most_updates: int | None = None
    """Under a budget `updates` is a first guess, which timing may raise as far as this."""

    @property
    def epochs(self) -> float:
        return self.updates / self.updates_an_epoch


@dataclass(frozen=True)
class Plan:
    model: str
    minutes: float
    """The budget, or else a rough estimate."""
    stages: list[Stage]
    reasons: list[str]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Plan":
        stages = [Stage(**stage) for stage in stored["stages"]]
        return cls(stored["model"], stored["minutes"], stages, stored["reasons"])


def rarest_token(references: int, vocabulary: str) -> int:
    """How often a token must occur to enter a vocabulary of "words" or "subwords"."""
    counts = recipes.load("default")["rarest_token"][vocabulary]
    return max(count for start, count in counts if references >= start)


def choose_features(photos: int, machine: Machine) -> dict[str, Any]:
    """The extractor and its settings, as options of `osct prepare`."""
    recipe = recipes.load("default")
    is_slow = not machine.gpus and photos >= recipe["light_from_photos_a_core"] * machine.cores
    return recipe["light_features" if is_slow else "features"]


def choose_behaviour(machine: Machine) -> str:
    """The behaviour policy's architecture. A GPU computes every logit anyway, so clusters spare it none."""
    return "gru_captioner" if machine.gpus else "gru_sampler"


def is_architecture(model: str) -> bool:
    """Whether --model names one of osct's own, rightly or not, and no pretrained captioner."""
    return "/" not in model and not (Path(model) / "config.json").exists()


def kind_of_text(max_length: int) -> str:
    return "paragraphs" if max_length > recipes.load("default")["longest_caption"] else "captions"


def make_plan(data: DataSize, machine: Machine, wishes: Wishes, size_flags: Sequence[str] = ()) -> Plan:
    """`size_flags` are those of a model that is being tuned, whose architecture is `wishes.model`."""
    require(wishes.prompt is None, "--prompt is for a pretrained captioner. Name one with --model.")
    planner = _Planner(data, machine, wishes)
    family, size, reason = planner.choose_model()
    warm_start = planner.stage("xe", "warm_start", family, size)
    tuned = f"{wishes.from_}, a {warm_start.arch}"
    reasons = [f"Model: {tuned}." if wishes.from_ else f"Model: {warm_start.arch}, {reason}."]
    if data.kind == "paragraphs":
        reasons.append("The texts are long, so the model may not repeat a trigram.")
    elif planner.bans_repeats:
        reasons.append("The references seldom repeat a trigram, so the model's texts may not.")

    stages = with_effort([warm_start, *planner.off_policy_stages(family, size)], wishes.effort)
    if why := planner.why_on_policy(behaviour=stages[1]):
        on_policy = planner.stage("scst", "rl", family, size, "--criterion", "scst")
        stages = with_effort([warm_start, on_policy], wishes.effort)
        reasons.append(f"RL is on-policy, since {why}.")

    target_flags = [*size_flags, *wishes.reward_flags]
    stages = [
        stage if stage.role == "behaviour" else replace(stage, flags=[*stage.flags, *target_flags])
        for stage in stages
    ]
    plan = within_budget(warm_start.arch, stages, reasons, wishes.minutes)
    return replace(plan, stages=[*map(planner.regularised, plan.stages)])


class _Planner:
    def __init__(self, data: DataSize, machine: Machine, wishes: Wishes) -> None:
        self.data, self.machine, self.wishes = data, machine, wishes
        self.recipe = recipes.load("default")
        self.usual = self.recipe[data.kind]
        self.bans_repeats = wishes.recipe == "default" and data.repeating < self.recipe["seldom_repeating"]

    def choose_model(self) -> tuple[str, str, str]:
        """The architecture, its size, and why that size."""
        name = self.wishes.model or TARGETS[0]
        family, _, size = name.rpartition("_")
        if family in TARGETS and size in self.recipe["sizes"]:
            return family, size, "as you asked"
        require(
            name in TARGETS,
            f"--model {name} is unknown. Choose among {', '.join(TARGETS)}, "
            "with or without _tiny, _small or _full after it, or name a pretrained captioner as ORG/NAME.",
        )
        needed = self.recipe["references_for_full_size"]
        if not self.machine.gpus:
            return name, "small", "since the full size needs a GPU"
        if self.data.references < needed:
            return name, "small", f"since the full size needs some {needed:,} references"
        return name, "full", "at full size, since there are GPUs and enough references"

    def off_policy_stages(self, family: str, size: str) -> list[Stage]:
        """The behaviour policy's training, and the RL that it draws for."""
        if self.wishes.recipe == "paper":
            behaviour = self.stage("behaviour", "behaviour", "gru_autoencoder", size)
            return [behaviour, self.paper_stage(family, size)]
        behaviour = self.stage("behaviour", "behaviour", choose_behaviour(self.machine), size)
        return [behaviour, self.stage("offpolicy", "rl", family, size, "--criterion", "offpolicy_scst")]

    def why_on_policy(self, behaviour: Stage) -> str | None:
        """The reason to do without this behaviour policy, if there is one."""
        if self.wishes.recipe == "paper":
            return None
        if self.wishes.from_:
            return "a new GRU would lag a model that is trained already"
        if self.data.kind == "paragraphs":
            return "on long texts a behaviour policy has not repaid its training"
        # A behaviour policy that is no fair captioner yet draws samples that teach nothing.
        if self.wishes.minutes is not None and self.wishes.minutes < 2 * max(1, behaviour.minutes):
            return "the budget has no room to train a behaviour policy"
        return None

    def stage(self, name: str, role: str, family: str, size: str, *flags: str) -> Stage:
        usual, sizing = self.usual[role], self.recipe["sizes"][size]
        unit = "photos" if role == "rl" else "references"
        items = getattr(self.data, unit)
        scale = items / self.usual[unit]

        # Less data gets more epochs. It and less effort get smaller batches. More data fills the GPUs.
        ranks = max(1, self.machine.gpus)
        work = scale * min(1, self.wishes.effort)
        growth = min(max(math.sqrt(work), 0.25 if role != "rl" else 0.5), ranks)
        batch_size = ranks * math.ceil(round(usual["batch_size"] * growth) / ranks)
        rate = float(usual["rate"]) * sizing["rate"] * math.sqrt(min(growth, 1 if size != "full" else 4))
        if self.wishes.from_ and role == "warm_start":
            rate *= self.recipe["rate_when_tuning"]
        epochs = min(usual["epochs"] / scale ** (1 / 3), self.recipe["most_epochs"])
        if self.machine.gpus and scale > 1:
            epochs *= min(scale, self.recipe["epochs_on_gpus"])

        if role != "rl":
            rule = "ban" if self.bans_repeats else self.usual["repetition"]
            flags = ("--criterion", "cross_entropy", "--repetition", rule)
        elif self.bans_repeats and self.usual["repetition"] == "none":
            flags = (*flags, "--repetition-in", "evaluation")
        updates_an_epoch = math.ceil(items / batch_size)
        updates = max(FEWEST_UPDATES, round(epochs * updates_an_epoch))
        return Stage(
            name=name,
            role=role,
            arch=family + sizing["suffix"],
            updates=updates,
            updates_an_epoch=updates_an_epoch,
            batch_size=batch_size,
            rate=float(f"{rate:.2g}"),
            minutes=updates * self._seconds_an_update(role, size, batch_size) / 60,
            flags=[*flags, *usual.get("flags", []), *OPTIMISER],
        )

    def regularised(self, stage: Stage) -> Stage:
        """Dropout and noise keep a stage from learning its photos by heart. A short one they only slow."""
        usual = self.usual[stage.role]
        if self.wishes.recipe == "paper":
            return stage
        if stage.role != "rl" and stage.epochs < self.recipe["dropout_from_epochs"]:
            return replace(stage, flags=[*stage.flags, "--dropout", "0"])
        if "feature_noise" in usual and stage.epochs >= self.recipe["noise_from_epochs"]:
            return replace(stage, flags=[*stage.flags, "--feature-noise", str(usual["feature_noise"])])
        return stage

    def paper_stage(self, family: str, size: str) -> Stage:
        """The RL of Yan et al., at their batch size and fixed rate, and for no more than their epochs."""
        config = recipes.load("papers/offpolicy_paper")
        settings = dict(config["criterion"])
        flags = ["--criterion", settings.pop("_name")]
        for name, value in settings.items():
            if value is not None:
                flags += [flag_of(name), str(value)]
        flags += ["--repetition-in", "evaluation", "--optimizer", "adam", "--lr-scheduler", "fixed"]

        usual = self.stage("offpolicy", "rl", family, size)
        batch_size = config["dataset"]["batch_size"]
        updates_an_epoch = math.ceil(self.data.photos / batch_size)
        epochs = min(usual.epochs, config["optimization"]["max_epoch"])
        updates = max(FEWEST_UPDATES, round(epochs * updates_an_epoch))
        return replace(
            usual,
            updates=updates,
            updates_an_epoch=updates_an_epoch,
            batch_size=batch_size,
            rate=float(config["optimization"]["lr"][0]),
            # It draws one sample, where the default draws 16.
            minutes=updates * self._seconds_an_update("rl", size, batch_size) / 60 / 2,
            flags=flags,
        )

    def _seconds_an_update(self, role: str, size: str, batch_size: int) -> float:
        # Small matrices share badly among cores.
        cores = self.machine.gpus * self.recipe["cores_in_a_gpu"] or self.machine.cores**0.6
        work = batch_size * (self.data.mean_length + 1) * self.recipe["sizes"][size]["cost"]
        return self.recipe["least_seconds_an_update"] + work / (self.recipe["tokens_a_second"][role] * cores)


OPTIMISER = (
    *("--optimizer", "adam", "--adam-betas", "0.9,0.98", "--clip-norm", "1"),
    *("--lr-scheduler", "linear_to_end"),
)


def minutes_of(stages: list[Stage]) -> float:
    return sum(stage.minutes for stage in stages)


def share_out(stages: list[Stage], minutes: float) -> list[Stage]:
    """Stretch or shorten the stages to this estimated time.

    RL learns little from a poor start, so the stages before it keep their length until they take half.
    """
    *before, rl = stages
    proportional = minutes * minutes_of(before) / minutes_of(stages)
    minutes_before = max(proportional, min(minutes_of(before), minutes / 2))
    scales = [minutes_before / minutes_of(before)] * len(before) + [(minutes - minutes_before) / rl.minutes]
    return [
        replace(
            stage, updates=max(FEWEST_UPDATES, round(stage.updates * scale)), minutes=stage.minutes * scale
        )
        for stage, scale in zip(stages, scales, strict=True)
    ]


def with_effort(stages: list[Stage], effort: float) -> list[Stage]:
    return share_out(stages, effort * minutes_of(stages))


def within_budget(model: str, stages: list[Stage], reasons: list[str], budget: float | None) -> Plan:
    if budget is None:
        return Plan(model, minutes_of(stages), stages, reasons)
    fitted = []
    for usual, shared in zip(stages, share_out(stages, TRAINING_SHARE * budget), strict=True):
        # Cross-entropy soon memorises its references. RL gains for far longer, and gets what time is left.
        most_updates = usual.updates * (20 if usual.role == "rl" else 2)
        fitted.append(replace(shared, updates=min(shared.updates, most_updates), most_updates=most_updates))
    return Plan(model, budget, fitted, reasons)
