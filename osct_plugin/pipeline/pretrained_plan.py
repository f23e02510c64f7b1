"""The plan for a pretrained captioner: a warm start of its adapter, then on-policy RL."""

import math
from collections.abc import Sequence

from osct_plugin.errors import require
from osct_plugin.pipeline import recipes
from osct_plugin.pipeline.plan import (
    FEWEST_UPDATES,
    OPTIMISER,
    PRETRAINED,
    DataSize,
    Machine,
    Plan,
    Stage,
    Wishes,
    with_effort,
    within_budget,
)


def captioner_for(photos: int) -> str | None:
    """The pretrained captioner to tune, if the photos are too few to learn from scratch."""
    recipe = recipes.load("pretrained")
    return recipe["model"] if photos < recipe["below_photos"] else None


def make_pretrained_plan(
    data: DataSize, machine: Machine, wishes: Wishes, name: str, weights: int, size_flags: Sequence[str] = ()
) -> Plan:
    """`weights` counts those of the captioner's language model, which an update's time follows."""
    require(
        wishes.recipe == "default",
        "--recipe paper is for a model from scratch. Give --model meshed_transformer.",
    )
    recipe, kind = recipes.load("pretrained"), data.kind
    ranks = max(1, machine.gpus)
    batch_size = ranks * math.ceil(recipe["batch_size"] / ranks)
    # An adapter that is tuned further has its own prompt among `size_flags`.
    text = wishes.prompt or (None if size_flags else recipe["prompts"][kind])
    prompt = ["--prompt", text] if text else []
    shared = [*size_flags, *prompt, *wishes.reward_flags, *OPTIMISER]
    least_seconds = recipes.load("default")["least_seconds_an_update"]
    tokens = recipe["prefix_as_tokens"] + data.mean_length
    cost = tokens / (recipe["prefix_as_tokens"] + recipe["tokens"]) * weights / recipe["weights"]
    stages = []
    for stage_name, role in ("xe", "warm_start"), ("scst", "rl"):
        usual, updates_an_epoch = recipe[role], math.ceil(data.photos / batch_size)
        epochs = usual["epochs"] * min(2, (recipe["photos"] / data.photos) ** recipe["epochs_fall_by"])
        updates = max(FEWEST_UPDATES, round(epochs * updates_an_epoch))
        seconds = least_seconds + batch_size * usual["seconds_a_photo"] * cost / _cores(machine)
        flags = [*usual["flags"], *shared]
        stages.append(
            Stage(
                stage_name,
                role,
                PRETRAINED,
                updates,
                updates_an_epoch,
                batch_size,
                float(usual["rate"]),
                updates * seconds / 60,
                flags,
            )
        )
    why = (
        ""
        if wishes.model or wishes.from_
        else f", since {data.photos:,} photos are too few to learn from scratch"
    )
    reasons = [f"Model: the pretrained {name}, with an adapter{why}."]
    return within_budget(name, with_effort(stages, wishes.effort), reasons, wishes.minutes)


def extraction_minutes(photos: int, machine: Machine) -> float:
    """A rough figure for a pretrained captioner, whose vision tower takes longer than its tuning."""
    return photos * recipes.load("pretrained")["seconds_to_extract"] / _cores(machine) / 60


def _cores(machine: Machine) -> float:
    return machine.gpus * recipes.load("default")["cores_in_a_gpu"] or machine.cores
