"""The `captioning` task."""

import logging
from argparse import ArgumentParser
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Optional

import torch
from fairseq import utils
from fairseq.dataclass import ChoiceEnum
from fairseq.tasks import register_task
from omegaconf import MISSING, OmegaConf
from torch import Tensor

from osct_plugin.data.collector import collector_paused
from osct_plugin.data.features import FeatureFile
from osct_plugin.data.folder import FEATURES, DataFolder
from osct_plugin.data.tokeniser import model_tokens
from osct_plugin.errors import UserError
from osct_plugin.metrics.language_model import LanguageModel
from osct_plugin.metrics.token_scorer import TokenScorer
from osct_plugin.models.base import Captioner
from osct_plugin.models.packing import Packing
from osct_plugin.options import option
from osct_plugin.rl import diagnostics
from osct_plugin.rl.behaviour import BehaviourPolicy
from osct_plugin.rl.rollout import roll_out
from osct_plugin.tasks import checkpoints
from osct_plugin.tasks.dataset import CaptionDataset, load_dictionary
from osct_plugin.tasks.flags import check_training_flags
from osct_plugin.tasks.generation import DecodingTask
from osct_plugin.tasks.history import HistoryWriter
from osct_plugin.tasks.pacing import Pacer, PacingConfig
from osct_plugin.tasks.prior_options import Constraints, PriorConfig
from osct_plugin.tasks.updates import Updater
from osct_plugin.tasks.validation import FIGURES, Validator

logger = logging.getLogger(__name__)


PRECISIONS: Any = ChoiceEnum(["auto", "bfloat16", "float32"])


@dataclass
class CaptioningConfig(PriorConfig, PacingConfig):
    data: str = option(MISSING, "a DATA folder from `osct prepare`")
    precision: PRECISIONS = option(
        "auto", "of training's matrix products; auto is bfloat16 where the hardware has it, else float32"
    )
    eager: bool = option(False, "train without the CUDA graph, the fused optimiser or automatic bfloat16")
    perplexity_lm: Optional[str] = option(None, "a KenLM model, for the perplexity of validation's texts")


@register_task("captioning", dataclass=CaptioningConfig)
class CaptioningTask(DecodingTask):
    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        # fairseq would round --batch-size 20 down to 16, and stop at 200 tokens whatever the data's limit.
        parser.set_defaults(required_batch_size_multiple=1, max_len_b=1_000_000)

    def __init__(self, cfg: CaptioningConfig) -> None:
        super().__init__(cfg)
        self.folder = DataFolder(Path(cfg.data))
        self._dictionary = load_dictionary(self.folder)
        with self.folder.reading(FEATURES) as path:
            self.features = FeatureFile(path)
        self.feature_width, self.max_length = self.features.width, self.folder.manifest.max_length
        self.data_description = checkpoints.describe_data(self.folder.manifest, self._dictionary)
        self._tokenised: dict[str, dict[str, list[list[str]]]] = {}

        self.start: dict[str, Any] | None = None
        """The `task_state` of the checkpoint that training starts from."""
        self._carried: dict[str, Any] | None = None
        self.updater: Updater | None = None
        self._history: HistoryWriter | None = None
        self._pacer: Pacer | None = None
        self.resumes = False
        self._model: Any = None
        self.validation_cider: float | None = None
        # An RL criterion sets these three.
        self.default_prior = "none"
        self.reward_end_token: bool | None = None
        self.behaviour: BehaviourPolicy | None = None

        # A task is handed its own part of the command's config. From Python, that may be all there is.
        root: Any = cfg._get_root() if OmegaConf.is_config(cfg) else {}
        self.run_cfg: Any = root if "common_eval" in root else None
        if self.run_cfg is not None and self.run_cfg.common_eval.path:
            paths = utils.split_paths(self.run_cfg.common_eval.path)
            opened = [checkpoints.open_checkpoint(path, "--path", self.data_description) for path in paths]
            self._carried = checkpoints.shared_prior([found["task_state"] for found in opened], cfg.prior)

    @cached_property
    def constraints(self) -> Constraints:
        return Constraints(
            self.cfg, self._dictionary, self._training_texts, self._carried, self.default_prior
        )

    @cached_property
    def validator(self) -> Validator:
        model = LanguageModel(Path(self.cfg.perplexity_lm)) if self.cfg.perplexity_lm else None
        return Validator(self._dictionary, self._training_texts(), model)

    @collector_paused()
    def _references(self, split: str) -> dict[str, list[list[str]]]:
        """The tokens of each image's references. The dataset, a prior and validation all need training's."""
        if split not in self._tokenised:
            images = self.folder.images(split)
            self._tokenised[split] = {image.id: [*map(model_tokens, image.references)] for image in images}
        return self._tokenised[split]

    def _training_texts(self) -> Iterator[list[str]]:
        return chain.from_iterable(self._references("train").values())

    def has_sharded_data(self, split: str) -> bool:
        """fairseq would take a colon in the folder's name for a list of shards."""
        return False

    @collector_paused()
    def load_dataset(self, split: str, **kwargs: Any) -> None:
        ids, references = [*self._references(split)], [*self._references(split).values()]
        # Only the trainer's call for its training data names a data_selector.
        training = "data_selector" in kwargs
        end_token = self.reward_end_token if training else False
        dataset = self.datasets[split] = CaptionDataset(
            split,
            ids,
            references,
            self.features,
            self._dictionary,
            self.max_length,
            per_reference=end_token is None,
            shuffle=training,
            scorer=None if end_token is None else TokenScorer(references, self._dictionary, end_token),
        )
        logger.info(
            f"{split}: {len(ids):,} images and {sum(map(len, references)):,} references, "
            f"of which {dataset.cut_references:,} are cut at {self.max_length} tokens"
        )

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Captioner:
        model = super().build_model(cfg, from_checkpoint)
        if not isinstance(model, Captioner):
            raise UserError("--task captioning needs a captioner, such as --arch meshed_transformer.")
        if self.run_cfg is not None and not from_checkpoint:
            self._check_training(self.run_cfg)
        if not from_checkpoint:
            # Training steps are handed it inside a wrapper, if there are several ranks.
            self._model = model
        return model

    def build_criterion(self, cfg: Any) -> Any:
        criterion = super().build_criterion(cfg)
        if self.reward_end_token is not None and self._model and self._model.reads_reference:
            raise UserError(
                "gru_autoencoder reads the reference, so it cannot be the target of RL. "
                "Give its checkpoint to --behaviour-path, and train another --arch."
            )
        # A mistake in their flags must show now, not at the first validation.
        _ = self.constraints, self.validator
        return criterion

    def _check_training(self, cfg: Any) -> None:
        """Catch mistakes now: later they would end in a traceback and leave a `crash.pt`."""
        check_training_flags(cfg)
        if cfg.distributed_training.ddp_backend in ("c10d", "pytorch_ddp"):
            # It fails on CPUs, and misses the gradients of a criterion that calls the decoder directly.
            cfg.distributed_training.ddp_backend = "legacy_ddp"
        if cfg.common.cpu or not torch.cuda.is_available():
            # fairseq's flat copy of the weights under --fp16 assumes a GPU.
            cfg.common.fp16_no_flatten_grads = True
        # Broadcasting a checkpoint would have to unpickle it.
        cfg.checkpoint.load_checkpoint_on_all_dp_ranks = True
        checkpoint, self.resumes = checkpoints.starting_checkpoint(cfg.checkpoint, self.data_description)
        if checkpoint is not None:
            checkpoints.check_fits_run(checkpoint, cfg, self.resumes)
            self.start, self._carried = checkpoint["task_state"], checkpoint["task_state"].get("prior")
        done = checkpoints.updates_of(checkpoint) if checkpoint and self.resumes else 0
        if Pacer.is_wanted(self.cfg):
            self._pacer = Pacer(cfg, self.start.get("pacing") if self.start and self.resumes else None, done)
        if 0 < cfg.optimization.max_update <= done:
            # fairseq would train one more.
            logger.info(f"The run has had its {done:,} updates. To go on, raise --max-update.")
            raise SystemExit(0)
        self._history = HistoryWriter(cfg, self.resumes)

    def state_dict(self) -> dict[str, Any]:
        state = {**self.data_description, "validation_cider": self.validation_cider}
        state["prior"] = self.constraints.to_carry()
        if self.behaviour and self.behaviour.tracks:
            state["tracking_policy"] = self.behaviour.state_dict()
        if self._pacer:
            state["pacing"] = self._pacer.state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoints.check_same_data(state_dict, self.data_description, "The checkpoint")

    def train_step(
        self,
        sample: dict[str, Any],
        model: Any,
        criterion: Any,
        optimizer: Any,
        update_num: int,
        ignore_grad: bool = False,
    ) -> tuple[Tensor, Any, dict[str, Any]]:
        model.train()
        model.set_num_updates(update_num)
        if self.updater is None or self.updater.optimiser is not optimizer:
            self.updater = Updater(self.cfg, self._model, criterion, optimizer, self._dictionary.pad())
        return self.updater(sample, ignore_grad)

    def optimizer_step(self, optimizer: Any, model: Any, update_num: int) -> None:
        super().optimizer_step(optimizer, model, update_num)
        if self.behaviour:
            self.behaviour.step(optimizer.get_lr())
        if self._pacer:
            self._pacer.after_update(update_num + 1)

    def valid_step(
        self, sample: dict[str, Any], model: Any, criterion: Any
    ) -> tuple[Tensor, Any, dict[str, Any]]:
        loss, sample_size, log = super().valid_step(sample, model, criterion)
        constraint = self.constraints.evaluation
        with torch.no_grad():
            tokens = roll_out(
                model.decoder, model.context(sample["net_input"]), 0, True, constraint=constraint
            )
        log |= self.validator.measure(tokens, self.datasets[sample["split"]].scorer, sample["references"])
        if constraint and constraint.prior:
            live = tokens != self._dictionary.pad()
            packing = Packing.of(live)
            log |= constraint.allowed_along(tokens[:, 0], packing.index).sums(packing.pack(live))
        return loss, sample_size, log

    def reduce_metrics(self, logging_outputs: list[dict[str, Any]], criterion: Any) -> None:
        super().reduce_metrics(logging_outputs, criterion)
        if any("decoded" in log for log in logging_outputs):
            self.validator.log(logging_outputs)
        elif hasattr(criterion, "watch"):
            sums = diagnostics.summed(logging_outputs)
            criterion.watch(sums)
            if self._history and "reward" in sums:
                self._history.observe(sums)

    def post_validate(self, model: Captioner, stats: dict[str, Any], meters: Any) -> None:
        self.validation_cider = stats.get("cider")
        self.validator.finish()
        if self._pacer:
            self._pacer.after_validation(float(stats[self.run_cfg.checkpoint.best_checkpoint_metric]))
        if self._history:
            self._history.add("valid", {name: float(stats[name]) for name in FIGURES if name in stats})

    def begin_epoch(self, epoch: int, model: Any) -> None:
        """A curve starts at the warm start's score, unless a prior now changes how that is measured."""
        cider = self.start and self.start["validation_cider"]
        if self._history and epoch == 1 and cider and not self.resumes:
            now, before = (
                prior and prior["settings"] for prior in (self.constraints.to_carry(), self._carried)
            )
            if now == before:
                self._history.add("valid", {"cider": cider})
