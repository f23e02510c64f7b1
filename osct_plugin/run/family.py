"""What the planner needs to know of the data, and of a model family: from scratch, or a VLM."""

import timeit
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

import torch

from osct_plugin.data.example import UNCAPTIONED_SHARE, Example, uncaptioned_per_epoch
from osct_plugin.data.features.extractors import ExtractorOptions
from osct_plugin.data.options import EXTRACTOR_OPTIONS, DataOptions
from osct_plugin.data.source import Source
from osct_plugin.formats.plan import Flags, Machine, Role, Stage
from osct_plugin.rewards.spec import weights_of
from osct_plugin.run.earlier_model import EarlierModel
from osct_plugin.run.recipes import DEFAULTS
from osct_plugin.text.vocabulary import Vocabulary
from osct_plugin.util import devices
from osct_plugin.vlm.int8 import Int8Linear

MIN_UPDATES = 10
OPTIMISER: Flags = {
    "--optimizer": "adam",
    "--adam-betas": "0.9,0.98",
    "--clip-norm": "1",
    "--lr-scheduler": "linear_to_end",
}
NOMINAL_FLOPS = 100e9
"""The speed of the core that the recipes' nominal costs describe."""


@cache
def measure_speedup(precision: str) -> float:
    """Time one matrix product, and return this CPU's speed relative to as many nominal cores."""
    cpu = torch.device("cpu")
    matrix = torch.ones(1024, 1024, dtype=devices.frozen_dtype(cpu, precision))
    # torch's own int8 product is slower than its float32 one, and is not what a model runs.
    product = Int8Linear(matrix) if devices.quantizes(cpu, precision) else matrix.matmul
    seconds = min(timeit.repeat(lambda: product(matrix), number=1, repeat=5))
    speedup = 2 * 1024**3 / seconds / (NOMINAL_FLOPS * Machine(torch.get_num_threads()).speed)
    # The rest of a model's work gains less from a fast CPU than its products do.
    return float(speedup**0.8)


@dataclass(frozen=True)
class DataSize:
    """Statistics of the training split, and the counts of `held_out` and `uncaptioned` images."""

    images: int
    references: int
    mean_length: float
    max_length: int
    repetition_size: int = 3
    """The shortest n for which the references seldom repeat an n-gram of words."""
    held_out: int = 0
    uncaptioned: int = 0
    tokens_per_word: float = 1.0
    images_per_example: float = 1.0
    prefix_tokens: float = 85
    """What a VLM reads before it answers: the images and the prompt."""
    has_validation: bool = True

    def limited_to(self, max_images: Mapping[str, int]) -> "DataSize":
        """The size when at most this many images are read of each split."""
        images = min(self.images, max_images.get("train", self.images))
        held_out = self.held_out
        if "valid" in max_images:
            held_out = min(held_out, max_images["valid"] + max_images["test"])
        references = self.references * images // self.images
        return replace(self, images=images, references=references, held_out=held_out)

    @property
    def style(self) -> str:
        """Either "captions" or "paragraphs". A few long captions among short ones do not make paragraphs."""
        is_long = self.max_length > DEFAULTS["longest_caption"]
        if is_long and self.mean_length >= DEFAULTS["shortest_mean_paragraph"]:
            return "paragraphs"
        return "captions"


@dataclass(frozen=True)
class Task:
    """The data, the machine and the user's options that a plan is made for."""

    data: DataSize
    machine: Machine
    effort: float = 1.0
    prompt: str | None = None
    follows_paper: bool = False
    reward: str | None = None
    repetition: str | None = None
    lr: float | None = None

    @property
    def rl_reward(self) -> str | None:
        """The reward that the user's options call for, which only RL can raise. `None` leaves it at CIDEr."""
        return self.reward or (DEFAULTS["reward_without_references"] if self.data.uncaptioned else None)

    @property
    def rl_images(self) -> int:
        """The images in an epoch of RL."""
        return self.data.images + uncaptioned_per_epoch(
            self.data.images, self.data.uncaptioned, UNCAPTIONED_SHARE
        )

    def reward_seconds(self, work: str) -> float:
        """The nominal time to score one example's samples. Only `match` is expensive."""
        if work == Role.RL and "match" in weights_of(self.rl_reward):
            return DEFAULTS["seconds_to_match_samples"] / self.machine.speed
        return 0.0


@dataclass(frozen=True)
class ModelFamily(ABC):
    model: str
    earlier: EarlierModel | None = None
    """The model of --from."""
    precision: ClassVar[str] = "float32"
    repetition_for_paragraphs: ClassVar[str] = "ban"

    def extractor(self, options: DataOptions, images: int, machine: Machine) -> ExtractorOptions:
        """The user's extractor options, on top of an earlier model's or else the default."""
        default = self.default_extractor(options, images, machine)
        earlier = self.earlier or EarlierModel.of_vocabulary(options)
        if earlier and not options.features and options.extractor in (None, earlier.extractor["name"]):
            default = earlier.extractor_options()
        given = {name.removeprefix("extractor_"): getattr(options, name) for name in EXTRACTOR_OPTIONS}
        return replace(default, **{name: value for name, value in given.items() if value})

    def estimate(self, nominal_minutes: float, machine: Machine) -> float:
        """Scale a nominal time to this machine. The result is only printed, and decides nothing."""
        return nominal_minutes if machine.gpus else nominal_minutes / measure_speedup(self.precision)

    def repetition_rule(self, task: Task) -> str:
        """RL teaches a model to repeat itself, so there is a rule. The paper has one only for paragraphs."""
        if task.data.style == "captions":
            return task.repetition or ("none" if task.follows_paper else "ban")
        return task.repetition or ("ban" if task.follows_paper else self.repetition_for_paragraphs)

    def repetition_flags(self, role: Role, task: Task) -> Flags:
        """RL inherits the warm start's rule, and samples under it only for paragraphs."""
        rule = self.repetition_rule(task)
        if role == Role.RL:
            samples_freely = rule != "none" and task.data.style == "captions"
            return {"--repetition-in": "evaluation"} if samples_freely else {}
        if rule != "ban" or task.follows_paper:
            return {"--repetition": rule}
        return {"--repetition": rule, "--repetition-size": str(task.data.repetition_size)}

    def with_prefix_tokens(self, task: Task, examples: Sequence[Example]) -> Task:
        """Add the sizes that depend on the model."""
        return task

    def why_no_rl(self, task: Task, budget: float | None) -> str | None:
        """The reason not to expect RL on CIDEr to repay its time, if there is one."""
        return None

    @abstractmethod
    def why_on_policy(self, task: Task) -> str | None:
        """The reason to do without a behaviour policy, if there is one."""

    @abstractmethod
    def default_extractor(self, options: DataOptions, images: int, machine: Machine) -> ExtractorOptions: ...

    @abstractmethod
    def vocabulary(self, source: Source, options: DataOptions) -> Vocabulary: ...

    @abstractmethod
    def describe(self, task: Task) -> str:
        """Say which model it is and why, and refuse options that it cannot follow."""

    @abstractmethod
    def stage(self, name: str, role: Role, task: Task) -> Stage:
        """The default stage of a role, before any effort or budget."""

    @abstractmethod
    def final_flags(self, stage: Stage, task: Task) -> Flags:
        """The flags that depend on the stage's final length and criterion."""

    @abstractmethod
    def seconds_to_decode(self, task: Task) -> float:
        """The nominal time to caption one example."""

    @abstractmethod
    def seconds_to_extract(self, images: int, machine: Machine) -> float:
        """The nominal time to extract the features of each of this many images."""
