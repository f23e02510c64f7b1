"""Planning for osct's own architectures, which train from scratch or continue an earlier model."""

import math
from dataclasses import dataclass
from typing import Any

from osct_plugin.data.features.extractors import ExtractorOptions
from osct_plugin.data.folder import learn_words
from osct_plugin.data.options import DataOptions
from osct_plugin.data.source import Source
from osct_plugin.formats.plan import CORES_PER_GPU, Flags, Machine, Role, Stage
from osct_plugin.run.earlier_model import EarlierModel
from osct_plugin.run.family import MIN_UPDATES, OPTIMISER, ModelFamily, Task
from osct_plugin.run.recipes import DEFAULTS
from osct_plugin.text.vocabulary import Vocabulary, learn_subwords, pieces_of
from osct_plugin.util.errors import require

ARCHITECTURES = ("meshed_transformer", "convcap", "show_attend_tell", "show_tell", "gru_captioner")
SIZES = DEFAULTS["sizes"]


def is_architecture(name: str) -> bool:
    """Whether it is one of osct's, or one that the code of --user-dir has given to `register_sizes`."""
    if name in ARCHITECTURES:
        return True
    from osct_plugin.register import USER_PACKAGES

    return any(f"{name}_small" in package.names for package in USER_PACKAGES.values())


def default_min_count(references: int, vocabulary: str) -> int:
    """How often a token must occur to enter a vocabulary of "words" or "subwords"."""
    return max(count for start, count in DEFAULTS["min_count"][vocabulary] if references >= start)


def choose_behaviour(machine: Machine) -> str:
    """The behaviour policy's architecture. Adaptive softmax saves time only on a CPU."""
    return "gru_captioner" if machine.gpus else "gru_sampler"


def split_size(name: str) -> tuple[str, str | None]:
    """Split "convcap_small" into the architecture and its size, which is `None` if the name has none."""
    architecture, _, size = name.rpartition("_")
    return (architecture, size) if size in SIZES else (name, None)


def _extractor_key(images: int, machine: Machine) -> str:
    is_slow = not machine.gpus and images >= DEFAULTS["light_from_images_per_core"] * machine.cores
    return "light_features" if is_slow else "features"


@dataclass(frozen=True)
class Scratch(ModelFamily):
    model: str = ARCHITECTURES[0]
    # A ban long enough for paragraphs to obey lets such a model write one sentence five times, nearly alike.
    repetition_for_paragraphs = "penalty"

    def __post_init__(self) -> None:
        require(
            is_architecture(split_size(self.model)[0]),
            f"--model {self.model} is unknown. Choose among {', '.join(ARCHITECTURES)}, "
            "with or without _tiny, _small or _full after it, a pretrained VLM as ORG/NAME, "
            "or an architecture that the code of --user-dir gives to register_sizes.",
        )

    def default_extractor(self, options: DataOptions, images: int, machine: Machine) -> ExtractorOptions:
        if options.extractor:
            return ExtractorOptions(options.extractor)
        return ExtractorOptions(**DEFAULTS[_extractor_key(images, machine)], precision="auto")

    def vocabulary(self, source: Source, options: DataOptions) -> Vocabulary:
        """Learn a vocabulary. It keeps all of an earlier model's tokens."""
        if model := EarlierModel.of_vocabulary(options):
            return model.vocabulary_for(source.segmenter, options.language)
        unit = str(options.vocabulary or "subwords")
        captions = source.training_captions
        min_count = options.min_count or default_min_count(len(captions), unit)
        old = self.earlier.vocabulary if self.earlier else None
        if unit == "subwords":
            return learn_subwords(captions, min_count, source.segmenter, pieces_of(old) if old else [])
        return learn_words(captions, min_count, source.segmenter, old.ids if old and not old.subwords else [])

    def describe(self, task: Task) -> str:
        require(task.prompt is None, "--prompt is for a pretrained VLM. Name one with --model.")
        size, reason = self._size(task)
        arch = split_size(self.model)[0] + SIZES[size]["suffix"]
        return f"{self.earlier.path}, a {arch}" if self.earlier else f"{arch}, {reason}"

    def why_on_policy(self, task: Task) -> str | None:
        if self.earlier:
            return "a new GRU would lag a model that is trained already"
        if task.data.style == "paragraphs" and self._size(task)[0] != "full":
            return "on paragraphs a behaviour policy has repaid its training only at full size"
        return None

    def stage(self, name: str, role: Role, task: Task) -> Stage:
        data = task.data
        machine = task.machine
        size, _ = self._size(task)
        recipe = self._recipe(task)
        default = recipe[role]
        examples = task.rl_images if role == Role.RL else data.references
        data_scale = examples / recipe["images" if role == Role.RL else "references"]

        # Less data or less effort gets smaller batches, and more data fills the GPUs.
        batch_scale = math.sqrt(data_scale * min(1, task.effort))
        batch_scale = min(max(batch_scale, 0.5 if role == Role.RL else 0.25), machine.ranks)
        batch_size = machine.ranks * math.ceil(round(default["batch_size"] * batch_scale) / machine.ranks)
        lr = default["lr"] * recipe.get("lr_scale", SIZES[size]["lr"])
        lr *= math.sqrt(min(batch_scale, 4 if size == "full" else 1))
        if self.earlier and role == Role.WARM_START:
            lr *= DEFAULTS["lr_scale_when_tuning"]

        # Less data gets more epochs.
        epochs = min(default["epochs"] / data_scale ** (1 / 3), DEFAULTS["max_epochs"])
        if machine.gpus and data_scale > 1:
            epochs *= min(data_scale, DEFAULTS["epochs_on_gpus"])
        updates_per_epoch = math.ceil(examples / batch_size)
        updates = max(MIN_UPDATES, round(epochs * updates_per_epoch))

        architecture = choose_behaviour(machine) if role == Role.BEHAVIOUR else split_size(self.model)[0]
        seconds_per_update = DEFAULTS["min_seconds_per_update"] + batch_size * self._seconds(role, task)
        mebibytes_per_token = DEFAULTS["mebibytes_per_token"][role] * SIZES[size]["cost"]
        return Stage(
            name,
            role,
            architecture + SIZES[size]["suffix"],
            updates,
            updates_per_epoch,
            batch_size,
            rate=float(f"{lr:.2g}"),
            minutes=updates * seconds_per_update / 60,
            criterion="cross_entropy",
            mebibytes=[DEFAULTS["min_mebibytes"], mebibytes_per_token * data.max_length],
        ).with_flags(default.get("flags", {}) | self.repetition_flags(role, task) | OPTIMISER)

    def final_flags(self, stage: Stage, task: Task) -> Flags:
        """Regularise a long stage, which would overfit. Dropout and noise only slow a short one."""
        recipe = self._recipe(task)
        if stage.role != Role.RL:
            return {"--dropout": "0"} if stage.epochs < recipe["dropout_from_epochs"] else {}
        flags = recipe["rl"].get("offpolicy_flags", {}) if stage.criterion == "offpolicy_scst" else {}
        noise = recipe["rl"].get("feature_noise")
        is_noisy = noise and stage.epochs >= DEFAULTS["noise_from_epochs"]
        return flags | ({"--feature-noise": str(noise)} if is_noisy else {})

    def seconds_to_decode(self, task: Task) -> float:
        return self._seconds(Role.WARM_START, task)

    def seconds_to_extract(self, images: int, machine: Machine) -> float:
        return DEFAULTS["seconds_to_extract"][_extractor_key(images, machine)] / machine.speed

    def _recipe(self, task: Task) -> Any:
        """The settings for this kind of text: those of the model's own size, if it has any."""
        style = task.data.style
        return DEFAULTS.get(f"{style}_at_{self._size(task)[0]}_size", DEFAULTS[style])

    def _size(self, task: Task) -> tuple[str, str]:
        """The model's size, and the reason for it."""
        needed = DEFAULTS["references_for_full_size"]
        if size := split_size(self.model)[1]:
            return size, "as you asked"
        if not task.machine.gpus:
            return "small", "since the full size needs a GPU"
        if task.data.references < needed:
            return "small", f"since the full size needs some {needed:,} references"
        return "full", "at full size, since there are GPUs and enough references"

    def _seconds(self, role: Role, task: Task) -> float:
        """The nominal time to train on one example."""
        # Small matrices parallelise badly.
        cores = task.machine.gpus * CORES_PER_GPU or task.machine.cores**0.6
        work = (task.data.mean_length + 1) * SIZES[self._size(task)[0]]["cost"]
        return work / (DEFAULTS["tokens_per_second"][role] * cores) + task.reward_seconds(role)
