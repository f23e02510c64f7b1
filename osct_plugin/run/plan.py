"""The planner: which model to train, on how many images, in which stages and for how long.

Its decisions use fixed, nominal costs and never a clock, so the same inputs give the same plan.
"""

import math
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from osct_plugin.data.example import UNCAPTIONED, UNCAPTIONED_SHARE
from osct_plugin.data.options import DataOptions
from osct_plugin.formats.extractor import commit_to_load, located
from osct_plugin.formats.plan import PARENT, Plan, Role, Stage
from osct_plugin.rewards.spec import require_without_references, weights_of
from osct_plugin.run import recipes
from osct_plugin.run.earlier_model import EarlierModel
from osct_plugin.run.family import MIN_UPDATES, ModelFamily, Task
from osct_plugin.run.pretrained import ARCH, RECIPE, Pretrained
from osct_plugin.run.recipe import CONFIG, Recipe, apply_flags, apply_recipe
from osct_plugin.run.scratch import Scratch, is_architecture, split_size
from osct_plugin.util.errors import require
from osct_plugin.util.progress import wrapped
from osct_plugin.vlm.loading import is_vlm

TRAINING_SHARE = 0.9
"""Of a budget. The rest is for the test and the report."""
HELD_OUT_SHARE = 1 / 3
"""Of the time, what the held-out images get when it is short."""
VALIDATION_SHARE = 1 / 4
"""Of those held-out images."""
_SCRATCH_OPTIONS = ("extractor", "vocabulary", "image_size", "grid", "pooling", "regions")


def choose_family(
    options: DataOptions,
    features: dict[str, Any] | None = None,
    model: str | None = None,
    earlier: EarlierModel | None = None,
    prefers_vlm: bool = False,
) -> ModelFamily:
    """Take the model that the user named, or else the one that the features are for, or else the default.

    Args:
        features: their extractor's identity, if they exist already.
    """
    require(
        not (model and Path(model).is_file()), f"--model {model} is a file. To tune it, give --from {model}."
    )
    if earlier:
        model = _model_of(earlier, model)
    if model and "/" not in model and not Path(model, "config.json").exists():
        return Scratch(model, earlier)
    if features is not None:
        features = located(features)
        vlm = features["name"] if features.get("captioner") and not options.vocabulary else None
        require(
            not model or _is_same(model, vlm),
            f"--model {model} needs its own features. Name the captions and images as SOURCE.",
        )
        return Pretrained(vlm, earlier, commit_to_load(vlm, features.get("revision"))) if vlm else Scratch()
    if model:
        revision = earlier.extractor["revision"] if earlier else None
        return Pretrained(model, earlier, commit_to_load(model, revision))
    if options.extractor and not options.vocabulary and is_vlm(options.extractor, options.image_size):
        return Pretrained(options.extractor)
    if prefers_vlm and not any(getattr(options, name) for name in _SCRATCH_OPTIONS):
        return Pretrained(recipes.load("pretrained")["model"], is_default=True)
    return Scratch()


def _model_of(earlier: EarlierModel, asked: str | None) -> str:
    if earlier.arch == ARCH:
        model = earlier.extractor["name"]
        agrees = _is_same(asked or model, model)
    else:
        architecture, size = split_size(earlier.arch)
        require(
            is_architecture(architecture),
            f"--from {earlier.path} is a {architecture}, which cannot be tuned. "
            "Name a captioner, and give --user-dir if its architecture is your own.",
        )
        model = f"{architecture}_{size or 'full'}"
        agrees = asked in (None, architecture, model)
    require(agrees, f"--from {earlier.path} is a {model}, and cannot become a {asked}. Leave out --model.")
    return model


def _is_same(name: str, other: str | None) -> bool:
    return other is not None and Path(name).resolve() == Path(other).resolve()


@dataclass(frozen=True)
class Choice:
    family: ModelFamily
    max_images: dict[str, int] = field(default_factory=dict)
    """Of each split that is not read whole."""
    reasons: list[str] = field(default_factory=list)


def weigh_families(vlm: Pretrained, task: Task, budget: float | None) -> Choice:
    """Keep the default VLM, if need be on a part of the images, unless it lacks the language or the time."""
    data = task.data
    max_images = _affordable_images(vlm, task, budget)
    part = replace(task, data=data.limited_to(max_images))
    minutes = _total_minutes(vlm, part)

    foreign = RECIPE["foreign"]
    is_foreign = data.images >= foreign["images"] and data.tokens_per_word >= foreign["tokens_per_word"]
    # Enough to tune it on a hundred images, and to score it and the untuned model.
    min_seconds = 100 * vlm.seconds(Role.WARM_START, part) + 2 * part.data.held_out * vlm.seconds_to_decode(
        part
    )
    lacks_time = budget and data.images >= RECIPE["scratch_from_images"] and budget < min_seconds / 60
    if (is_foreign or lacks_time) and not task.prompt:
        why = "knows little of this language" if is_foreign else "needs more than this budget"
        reason = f"The pretrained VLM {why}. --model {vlm.model} would take over {minutes:,} min."
        return Choice(Scratch(), reasons=[reason])

    reasons = [
        f"Without a budget, all this takes very roughly {minutes:,} min. --model {Scratch.model} would take "
        f"{_total_minutes(Scratch(), task):,} and caption much faster, but is likely to score lower."
    ]
    if part.data != data:
        reasons.append(
            f"There is time to read {part.data.images:,} training images and at most {part.data.held_out:,} "
            f"held-out ones. --effort or --minutes buys more, and --model {vlm.model} reads all."
        )
    return Choice(vlm, max_images, reasons)


def _affordable_images(vlm: Pretrained, task: Task, budget: float | None) -> dict[str, int]:
    """The most images of each split that there is time for. A budget does not count feature extraction."""
    data = task.data
    if task.machine.gpus and not budget:
        return {}
    seconds = 60 * (TRAINING_SHARE * budget if budget else RECIPE["usual_minutes"] * task.effort)
    extraction = 0 if budget else data.images_per_example * vlm.seconds_to_extract(data.images, task.machine)
    has_rl = task.rl_reward or not vlm.why_no_rl(task, None)
    left = seconds - (60 * task.effort * vlm.stage("", Role.RL, task).minutes if has_rl else 0)
    per_training_image = extraction + vlm.seconds(Role.WARM_START, task)
    # The untuned model and the warm start caption it. RL adds its own caption, and the greedy ones.
    per_held_out_image = extraction + (4 if has_rl else 2) * vlm.seconds_to_decode(task)

    held_out = max(HELD_OUT_SHARE * seconds, left - data.images * per_training_image) / per_held_out_image
    counts = {"train": (left - min(held_out, data.held_out) * per_held_out_image) / per_training_image}
    if held_out < data.held_out:
        counts |= {"valid": VALIDATION_SHARE * held_out, "test": (1 - VALIDATION_SHARE) * held_out}
    return {split: max(round(count), RECIPE["min_images"][split]) for split, count in counts.items()}


def make_plan(
    family: ModelFamily, task: Task, budget: float | None = None, seed: int = 1, recipe: Recipe | None = None
) -> Plan:
    data = task.data
    reasons = [f"Model: {family.describe(task)}."]
    if family.repetition_rule(task) == "ban" and not task.follows_paper:
        reasons.append(
            f"The references seldom repeat {data.repetition_size} words in a row, so the model may not."
        )
    if data.uncaptioned:
        require(
            not task.follows_paper, "--recipe paper samples from references. Leave out it or --uncaptioned."
        )
        require_without_references(weights_of(task.rl_reward), "Or leave out --uncaptioned.")

    warm_start, behaviour, rl = _default_stages(family, task, seed)
    stages = _with_effort([warm_start, behaviour, rl], task.effort)
    behaviour = stages[1]
    why_on_policy = family.why_on_policy(task)
    # The samples of an undertrained behaviour policy teach nothing.
    if budget and budget < 2 * max(1, behaviour.minutes):
        why_on_policy = why_on_policy or "the budget has no room to train a behaviour policy"
    why_no_rl = family.why_no_rl(task, budget)
    if not data.has_validation:
        require(not recipe, "A recipe compares its variants, and nothing is held out. Add human captions.")
        reasons.append("Warning: there are too few human captions to hold out, so nothing is compared.")
        why_no_rl = "nothing could tell whether it helps"
    if why_no_rl and not (recipe or task.rl_reward):
        stages = _with_effort([warm_start], task.effort)
        reasons.append(f"There is no RL, since {why_no_rl}. --reward cider asks for it.")
    elif why_on_policy and not task.follows_paper:
        rl = replace(rl, name="scst", criterion="scst", needs={PARENT: warm_start.name})
        stages = _with_effort([warm_start, rl], task.effort)
        reasons.append(f"RL is on-policy by default, since {why_on_policy}.")

    if budget:
        stages = _within_budget(stages, budget)
    stages = [_finalised(stage, family, task) for stage in stages]
    if recipe:
        stages = apply_recipe(recipe, stages, _finalised(behaviour, family, task), data)

    minutes = _minutes_of(stages)
    if not budget:
        minutes = family.estimate(minutes, task.machine)
    elif not recipe:
        minutes = budget
        expected = TRAINING_SHARE * budget + _minutes_to_test(family, task, stages)
        if expected > 1.25 * budget:
            reasons.append(
                f"Warning: --minutes {budget:g} cannot be kept. Starting each stage and captioning the "
                f"held-out images take their own time. Expect very roughly {math.ceil(expected)} min."
            )
    max_images = {}
    if data.uncaptioned:
        max_images[UNCAPTIONED] = max(_uncaptioned_used(stage) for stage in stages if stage.role == Role.RL)
        reasons.append(
            f"RL has time for {min(max_images[UNCAPTIONED], data.uncaptioned):,} of the "
            f"{data.uncaptioned:,} uncaptioned images. Its reward is {task.rl_reward}."
        )

    model = family.model if isinstance(family, Pretrained) else stages[0].arch
    plan = Plan(model, minutes, _start_of(family) + stages, reasons, task.machine, most_photos=max_images)
    return replace(plan, beam=recipe.beam, split=recipe.split) if recipe else plan


def describe_plan(plan: Plan) -> str:
    rows = [
        [stage.name, stage.arch, stage.updates, stage.epochs, stage.batch_size, stage.rate]
        for stage in plan.trained_stages
    ]
    header = ["stage", "model", "updates", "epochs", "batch", "lr"]
    table = tabulate(rows, header, "plain", ["", "", "", ".1f", "", "g"], intfmt=",", disable_numparse=[0, 1])
    length = f"Training takes very roughly {max(1, round(plan.minutes)):,} min; --minutes sets a budget."
    if plan.stages[-1].most_updates:
        length = f"Each stage times its updates, and fits their number to the {plan.minutes:.3g} minutes."
    ending = wrapped(f"{length} A long stage stops early if its validation score no longer improves.")
    return "\n".join([*(wrapped(reason, "  ") for reason in plan.reasons), table, ending, ""])


def _start_of(family: ModelFamily) -> list[Stage]:
    """The model that the user has before any training, if any. It is the one to beat."""
    if family.earlier:
        return [Stage("start", Role.START, family.earlier.arch)]
    return [Stage("pretrained", Role.START, ARCH)] if isinstance(family, Pretrained) else []


def _default_stages(family: ModelFamily, task: Task, seed: int) -> tuple[Stage, Stage, Stage]:
    """The warm start, the behaviour policy and off-policy RL."""
    warm_start = replace(family.stage("xe", Role.WARM_START, task), seed=seed, reward=task.rl_reward)
    behaviour = replace(family.stage("behaviour", Role.BEHAVIOUR, task), seed=seed)
    rl = replace(
        family.stage("offpolicy", Role.RL, task),
        seed=seed,
        reward=task.rl_reward,
        criterion="offpolicy_scst",
        needs={PARENT: warm_start.name, "--behaviour-path": behaviour.name},
    )
    if family.earlier:
        sizes = family.earlier.size_flags
        if task.prompt:
            del sizes["--prompt"]
        warm_start = replace(warm_start.with_flags(sizes), needs={PARENT: "start"})
        rl = rl.with_flags(sizes)
    if task.follows_paper:
        # The RL of Yan et al., for no more than their epochs. One sample an image takes about half the time.
        paper = apply_flags(rl, {CONFIG: "offpolicy_paper"}, task.data)
        epochs = min(rl.epochs, paper.epochs)
        updates = max(MIN_UPDATES, round(epochs * paper.updates_an_epoch))
        rl = replace(paper, updates=updates, minutes=rl.minutes * epochs / rl.epochs / 2, asked={})
        behaviour = replace(apply_flags(behaviour, {"--arch": "gru_autoencoder"}, task.data), asked={})
    return warm_start, behaviour, rl


def _finalised(stage: Stage, family: ModelFamily, task: Task) -> Stage:
    """Add what does not change a stage's length."""
    flags = {} if task.follows_paper else family.final_flags(stage, task)
    if not task.data.has_validation:
        # fairseq loads a validation split even if it never uses it.
        flags |= {"--disable-validation": None, "--valid-subset": "train"}
    return replace(stage.with_flags(flags), rate=task.lr or stage.rate)


def _uncaptioned_used(stage: Stage) -> int:
    """How many uncaptioned images an RL stage uses. Under a budget, it may be twice the first guess."""
    if not stage.updates:
        return sys.maxsize
    share = UNCAPTIONED_SHARE if stage.uncaptioned_share is None else stage.uncaptioned_share
    return max(1, math.ceil(stage.updates * stage.batch_size * share * (2 if stage.most_updates else 1)))


def _minutes_of(stages: list[Stage]) -> float:
    return sum(stage.minutes for stage in stages)


def _scaled_to(stages: list[Stage], minutes: float) -> list[Stage]:
    """Stretch or shorten the stages to this nominal time.

    RL learns little from a poor start, so the stages before it keep their length until they take half.
    """
    *before, last = stages
    usual = _minutes_of(before)
    allowed = max(minutes * usual / _minutes_of(stages), min(usual, minutes / 2))
    scales = [allowed / usual for _ in before] + [(minutes - allowed) / last.minutes]
    return [
        replace(stage, updates=max(MIN_UPDATES, round(stage.updates * scale)), minutes=stage.minutes * scale)
        for stage, scale in zip(stages, scales, strict=True)
    ]


def _with_effort(stages: list[Stage], effort: float) -> list[Stage]:
    return _scaled_to(stages, effort * _minutes_of(stages))


def _within_budget(stages: list[Stage], budget: float) -> list[Stage]:
    fitted = []
    for default, scaled in zip(stages, _scaled_to(stages, TRAINING_SHARE * budget), strict=True):
        # Cross-entropy soon overfits. RL gains for far longer, and gets what time is left.
        max_updates = default.updates * (20 if default.role == Role.RL else 2)
        fitted.append(replace(scaled, updates=min(scaled.updates, max_updates), most_updates=max_updates))
    return fitted


def _minutes_to_test(family: ModelFamily, task: Task, stages: list[Stage]) -> float:
    """Estimate the time to load each model and caption the held-out images, with RL's greedy captions."""
    models = len(_start_of(family) + stages)
    passes = models + 1 if stages[-1].role == Role.RL else models
    decoding = family.estimate(
        passes * task.data.held_out * family.seconds_to_decode(task) / 60, task.machine
    )
    return models * recipes.DEFAULTS["seconds_to_start"] / 60 + decoding


def minutes_to_extract(family: ModelFamily, task: Task, plan: Plan) -> float:
    data = task.data
    examples = data.images + data.held_out + min(data.uncaptioned, plan.most_photos.get(UNCAPTIONED, 0))
    seconds = examples * data.images_per_example * family.seconds_to_extract(examples, task.machine)
    return family.estimate(seconds / 60, task.machine)


def _total_minutes(family: ModelFamily, task: Task) -> int:
    """Estimate the time of a whole run without a budget."""
    plan = make_plan(family, replace(task, prompt=None))
    testing = _minutes_to_test(family, task, plan.trained_stages)
    return math.ceil(minutes_to_extract(family, task, plan) + plan.minutes + testing)
