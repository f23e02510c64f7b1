"""Planning for a pretrained VLM, which brings its own extractor and vocabulary, and learns a LoRA adapter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from osct_plugin.data.example import Example
from osct_plugin.data.features.extractors import ExtractorOptions
from osct_plugin.data.options import DataOptions
from osct_plugin.data.source import Source
from osct_plugin.formats.plan import Flags, Machine, Role, Stage
from osct_plugin.run.family import MIN_UPDATES, OPTIMISER, ModelFamily, Task
from osct_plugin.run.recipes import DEFAULTS, load
from osct_plugin.run.scratch import Scratch
from osct_plugin.text.vocabulary import SubwordVocabulary, Vocabulary
from osct_plugin.util.errors import require
from osct_plugin.vlm import loading
from osct_plugin.vlm.prompts import Prompt

ARCH = "pretrained"
RECIPE = load("pretrained")
MINUTES_BETWEEN_SAVES = 3


@dataclass(frozen=True)
class Pretrained(ModelFamily):
    commit: str | None = None
    """The hub's revision, if an earlier model or existing features have fixed it."""
    is_default: bool = False
    """Whether the user left the model open, so that the planner may still choose another."""
    precision = "auto"

    def __post_init__(self) -> None:
        loading.load_config(self.model, self.commit)

    def default_extractor(self, options: DataOptions, images: int, machine: Machine) -> ExtractorOptions:
        require(
            options.extractor in (None, self.model) and not (options.vocabulary or options.image_size),
            f"{self.model} brings its own extractor and vocabulary. "
            "Leave out --extractor, --image-size and --vocabulary.",
        )
        return ExtractorOptions(self.model, precision="auto")

    def vocabulary(self, source: Source, options: DataOptions) -> Vocabulary:
        return SubwordVocabulary(loading.answer_tokenizer(self.model, self.commit), source.segmenter)

    def describe(self, task: Task) -> str:
        require(
            not task.follows_paper,
            "--recipe paper is for a model from scratch. Give --model meshed_transformer.",
        )
        if task.prompt:
            loading.check_prompt(self.model, task.prompt, self.commit)
        adapter = f"the adapter of {self.earlier.path}" if self.earlier else "an adapter"
        return f"the pretrained {self.model}, with {adapter}"

    def with_prefix_tokens(self, task: Task, examples: Sequence[Example]) -> Task:
        processor = loading.load_processor(self.model, self.commit)
        prompt = self.prompt(task.prompt)
        image_tokens = loading.prompt_inputs(processor, "?", 1)["input_ids"].size(1)
        sampled = examples[:: math.ceil(len(examples) / 200)]
        prompt_tokens = fmean(len(processor.tokenizer.encode(prompt(example.fields))) for example in sampled)
        prefix_tokens = task.data.images_per_example * image_tokens + prompt_tokens
        return replace(task, data=replace(task.data, prefix_tokens=prefix_tokens))

    def prompt(self, given: str | None) -> Prompt:
        template = given or (self.earlier.settings["prompt"] if self.earlier else "")
        return Prompt(template, loading.load_processor(self.model, self.commit).tokenizer)

    def why_no_rl(self, task: Task, budget: float | None) -> str | None:
        if task.data.style == "paragraphs" and not task.machine.gpus:
            return "sampling paragraphs from this model would take a CPU hours"
        needed = self.stage("", Role.WARM_START, task).minutes + self.stage("", Role.RL, task).minutes / 2
        return "the budget is better spent on the warm start" if budget and budget < needed else None

    def why_on_policy(self, task: Task) -> str | None:
        return "a GRU is a poor captioner beside a pretrained VLM"

    def stage(self, name: str, role: Role, task: Task) -> Stage:
        if role == Role.BEHAVIOUR:
            # Only this GRU can do without embeddings for the tokens that the references never use.
            return replace(Scratch("gru_captioner_small").stage(name, role, task), arch="gru_captioner_small")
        data = task.data
        default = RECIPE[role]
        batch_size = default["batch_size"]
        if role == Role.RL:
            images = task.rl_images
            wanted = default["images_for_own_reward" if task.rl_reward else "images"]
            epochs = wanted / images
        else:
            images = data.images
            epochs = max(default["images"] / images, 1)
        updates_per_epoch = math.ceil(images / batch_size)
        updates = max(MIN_UPDATES, round(min(epochs, default["max_epochs"]) * updates_per_epoch))

        lr = default["lr"]
        if role == Role.WARM_START and not self.earlier:
            lr *= min(max(math.sqrt(default["updates"] / updates), 1), default["max_lr_scale"])
        if role == Role.RL and data.images >= RECIPE["gentle_rl"]["images"] and not task.rl_reward:
            lr = RECIPE["gentle_rl"]["lr"]

        seconds_per_update = DEFAULTS["min_seconds_per_update"] + batch_size * self.seconds(role, task)
        return Stage(
            name,
            role,
            ARCH,
            updates,
            updates_per_epoch,
            batch_size,
            rate=float(f"{lr:.2g}"),
            minutes=updates * seconds_per_update / 60,
            criterion="image_cross_entropy",
            # An earlier adapter has its own prompt among its flags.
            prompt=task.prompt or (None if self.earlier else RECIPE["prompts"][data.style]),
            batch_size_valid=25,
            # With this flag, each epoch has other batches.
            flags={"--update-ordered-indices-seed": None},
            mebibytes=self._mebibytes(task),
        ).with_flags(OPTIMISER | self.repetition_flags(role, task))

    def final_flags(self, stage: Stage, task: Task) -> Flags:
        """Validate seldom, since the best of many scores on a small split would only be the luckiest."""
        if stage.most_updates or task.effort > 1:
            # Such a stage may be long, and needs enough scores for early stopping.
            return {}
        # Reward hacking shows only in how the scores move.
        validations = min(3, max(1, stage.updates // 15)) if stage.role == Role.RL and task.rl_reward else 1
        between_saves = math.ceil(MINUTES_BETWEEN_SAVES * stage.updates / stage.minutes)
        return {"--validations": str(validations), "--save-interval-updates": str(between_saves)}

    def seconds_to_decode(self, task: Task) -> float:
        return self.seconds("decoding", task)

    def seconds_to_extract(self, images: int, machine: Machine) -> float:
        return RECIPE["seconds_to_extract"] / machine.speed

    def seconds(self, work: str, task: Task) -> float:
        """The nominal time for one example, in a stage of this role or in "decoding"."""
        prefixes, captions = RECIPE["passes"][work]
        if work == Role.WARM_START:
            captions = min(captions, task.data.references / task.data.images)
        tokens = prefixes * task.data.prefix_tokens + captions * (task.data.mean_length + 1)
        size = loading.language_weights(self.model, self.commit) / RECIPE["weights"]
        return tokens * RECIPE["seconds_per_token"] * size / task.machine.speed + task.reward_seconds(work)

    def _mebibytes(self, task: Task) -> list[float]:
        config = loading.load_config(self.model, self.commit).text_config
        weights = loading.weights_mebibytes(self.model, self.commit, task.machine)
        per_token = RECIPE["bytes_per_hidden_value"] * config.num_hidden_layers * config.hidden_size / 2**20
        tokens = RECIPE["prefix_share"] * task.data.prefix_tokens + task.data.max_length
        return [DEFAULTS["min_mebibytes"] + weights, per_token * tokens]
