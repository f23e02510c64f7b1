"""`osct train`: prepare, warm start, behaviour policy, RL, test, export and report."""

import math
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from osct_plugin.data.folder import DataFolder
from osct_plugin.errors import UserError, require
from osct_plugin.pipeline.commands import START, stage_command
from osct_plugin.pipeline.earlier_model import EarlierModel
from osct_plugin.pipeline.outcome import Outcome, conclude
from osct_plugin.pipeline.plan import (
    TARGETS,
    TRAINING_SHARE,
    Machine,
    Plan,
    Stage,
    Wishes,
    make_plan,
)
from osct_plugin.pipeline.prepare import PrepareOptions
from osct_plugin.pipeline.pretrained_plan import extraction_minutes, make_pretrained_plan
from osct_plugin.pipeline.process import run_stage
from osct_plugin.pipeline.run_folder import Record, RunFolder
from osct_plugin.pipeline.training_data import TrainingData, given_flags
from osct_plugin.progress import say, wrapped
from osct_plugin.rewards.spec import parse_reward
from osct_plugin.vision.captioners import download_megabytes, language_weights
from osct_plugin.web.findings import too_few_photos

TITLES = {"warm_start": "Warm start", "behaviour": "Behaviour policy", "rl": "RL"}


class Training:
    """One run of `osct train`, new or resumed. Making it reads the source and writes nothing."""

    def __init__(self, source: Path, out: Path | None, wishes: Wishes, options: PrepareOptions) -> None:
        require(source.exists(), f"There is no {source}. Name a caption file, a dataset or a DATA folder.")
        self._source, self._wishes = source, wishes
        self._settings = given_flags(wishes) | given_flags(options)
        self._run = RunFolder(out or _default_run(source, wishes.recipe))
        self._machine = Machine(torch.get_num_threads(), torch.cuda.device_count())
        require(
            not re.search(r"\\|\$\{", wishes.prompt or ""),
            "fairseq cannot pass a --prompt with \\ or ${ in it. Reword it.",
        )
        self._terms = parse_reward(wishes.reward)
        self._earlier = EarlierModel.open(wishes.from_) if wishes.from_ else None
        self._data = TrainingData(source, options, self._run.data, self._earlier)

    def dry_run(self) -> dict[str, Any]:
        record = self._settle_record()
        _announce(record)
        stages = [
            {
                "name": stage.name,
                "arch": stage.arch,
                "updates": stage.updates,
                "epochs": round(stage.epochs, 2),
                "command": shlex.join(self._command(record.plan, stage)),
            }
            for stage in record.plan.stages
        ]
        return {"model": record.plan.model, "minutes": round(record.plan.minutes, 2), "stages": stages}

    def run(self) -> Outcome:
        with self._run.locked():
            record = self._settle_record()
            if self._run.record():
                say(f"Resuming {self._run.path}, with the plan that it began with.")
            else:
                self._run.begin(record)
            _announce(record)
            try:
                self._data.put_in_place(record.preparation)
                if self._earlier and not (self._run.path / START).exists():
                    from osct_plugin.inference.tuning import write_start

                    write_start(self._earlier.path, DataFolder(self._run.data), self._run.path / START)
            except UserError:
                self._run.abandon()
                raise
            for stage in record.plan.stages:
                if self._run.is_finished(stage.name):
                    say(f"{TITLES[stage.role]}: finished earlier")
                else:
                    self._train(record.plan, stage)
            functions = [term.function.spec for term in self._terms if term.function]
            return conclude(self._run, record.plan, functions, self._wishes.seed)

    def _settle_record(self) -> Record:
        """The record that the RUN began with, or else a new one."""
        digest = self._data.digest()
        if record := self._run.record():
            self._run.check_same_run(record, digest, self._settings)
            return record
        self._run.check_free(self._source, self._wishes.recipe)
        self._data.check_destination()
        wishes = self._wishes
        if finished := self._run.first_release_model():
            require(
                finished.startswith(wishes.model or ""),
                f"{self._run.path} has a warm start of {finished}. Leave out --model, or give another --out.",
            )
            wishes = replace(wishes, model=finished)
        captioner = self._data.settle_captioner(wishes.model, may_choose=wishes.recipe == "default")
        size, size_flags = self._data.size(), self._earlier.size_flags if self._earlier else ()
        if captioner:
            weights = language_weights(captioner)
            plan = make_pretrained_plan(size, self._machine, wishes, captioner, weights, size_flags)
        else:
            if self._earlier:
                wishes = replace(wishes, model=_model_to_tune(self._earlier, wishes.model))
            plan = make_plan(size, self._machine, wishes, size_flags)
        preparation = self._data.choose_preparation(self._machine)
        features = f" Features: {preparation['extractor']}." if "extractor" in preparation else ""
        if captioner and preparation:
            features = _cost_of_features(captioner, self._data.photos, self._machine)
        reasons = [
            f"Data: {size.photos:,} training photos, with {size.references:,} references of "
            f"{size.mean_length:.0f} tokens on average. Machine: {self._machine}.",
            *plan.reasons,
            self._data.describe_vocabulary() + features,
        ]
        if warning := too_few_photos(size.photos, plan.model, tuned=bool(self._earlier or captioner)):
            reasons.append(f"Warning: {warning.problem}")
        return Record(digest, self._settings, preparation, replace(plan, reasons=reasons))

    def _command(self, plan: Plan, stage: Stage, minutes: float | None = None) -> list[str]:
        return stage_command(
            plan, stage, self._data.folder, self._run.path, self._wishes, self._machine.gpus, minutes
        )

    def _train(self, plan: Plan, stage: Stage) -> None:
        minutes = self._minutes_for(plan, stage) if self._wishes.minutes else None
        # The extractor may have left memory on a GPU that the stage needs.
        torch.cuda.empty_cache()
        seconds = run_stage(
            TITLES[stage.role], self._command(plan, stage, minutes), self._run.path / stage.name
        )
        self._run.finish(stage.name, seconds)

    def _minutes_for(self, plan: Plan, stage: Stage) -> float:
        """The stage's share of what the finished stages have left of the budget."""
        finished = [other for other in plan.stages if self._run.is_finished(other.name)]
        left = (
            TRAINING_SHARE * plan.minutes - sum(self._run.seconds_of(other.name) for other in finished) / 60
        )
        share = stage.minutes / sum(other.minutes for other in plan.stages if other not in finished)
        return max(left * share, stage.minutes / 4)


def _default_run(source: Path, recipe: str) -> Path:
    name = source.resolve().name if source.is_dir() else source.stem
    return Path("runs", name if recipe == "default" else f"{name}-{recipe}")


def _cost_of_features(captioner: str, photos: int, machine: Machine) -> str:
    megabytes = download_megabytes(captioner)
    download = f" The model is a download of {megabytes:,} MB." if megabytes else ""
    minutes = math.ceil(extraction_minutes(photos, machine))
    return f"{download} Reading the photos takes very roughly {minutes} min, once."


def _model_to_tune(earlier: EarlierModel, asked: str | None) -> str:
    arch = earlier.settings["_name"]
    require(
        arch.startswith(TARGETS),
        f"--from {earlier.path} is a {arch}, which cannot be tuned. Name a captioner.",
    )
    require(
        arch.startswith((asked or "").removesuffix("_full")),
        f"--from {earlier.path} is a {arch}. Leave out --model.",
    )
    return f"{arch}_full" if arch in TARGETS else arch


def _announce(record: Record) -> None:
    plan = record.plan
    for reason in plan.reasons:
        say(wrapped(reason, "  "))
    rows = [
        (
            stage.name,
            stage.arch,
            f"{stage.updates:,}",
            f"{stage.epochs:.1f}",
            stage.batch_size,
            f"{stage.rate:g}",
        )
        for stage in plan.stages
    ]
    header = ["stage", "model", "updates", "epochs", "batch", "rate"]
    say(tabulate(rows, header, "plain", disable_numparse=True, colalign=["left"] * 2 + ["right"] * 4))
    if "--minutes" in record.settings:
        length = f"Each stage times its updates, and fits their number to the {plan.minutes:g} minutes."
    else:
        length = f"Training takes very roughly {max(1, round(plan.minutes)):,} min; --minutes sets a budget."
    say(wrapped(f"{length} A long stage ends early if its validation score stalls.") + "\n")
