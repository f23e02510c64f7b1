"""The planner, as a pure function."""

import re
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers
from fairseq import options
from hypothesis import given
from hypothesis import strategies as st

import osct_plugin
from helpers import ROOT
from osct_plugin import UserError
from osct_plugin.data.options import DataOptions
from osct_plugin.formats.plan import Machine, Role
from osct_plugin.run import plan as planner
from osct_plugin.run.commands import stage_command
from osct_plugin.run.family import DataSize, Task
from osct_plugin.run.pretrained import Pretrained
from osct_plugin.run.scratch import Scratch, default_min_count

TWO_CORES, EIGHT_GPUS = Machine(2), Machine(64, 8)


@pytest.fixture(autouse=True)
def nominal_cpu(monkeypatch):
    monkeypatch.setattr("osct_plugin.run.family.measure_speedup", lambda precision: 1.0)


def captions(images):
    return DataSize(images, 5 * images, 12, 27)


def make_plan(data, machine, model="meshed_transformer", minutes=None, effort=1, recipe="default"):
    family = Pretrained(str(model)) if isinstance(model, Path) else Scratch(model)
    return planner.make_plan(family, Task(data, machine, effort, follows_paper=recipe == "paper"), minutes)


def commands(plan, **options):
    return [
        stage_command(stage, Path("data"), Path("my run"), plan.machine, **options)
        for stage in plan.trained_stages
    ]


def captioner(folder, layers=32, width=960):
    """Only a config, by default of SmolVLM2-500M's size."""
    text = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
        "intermediate_size": 2560,
        "vocab_size": 49280,
    }
    transformers.AutoConfig.for_model("idefics3", text_config=text).save_pretrained(folder)
    return folder


def table_row(images, machine):
    plan = make_plan(captions(images), machine)
    stages = [f"{stage.epochs:.1f} epochs of {stage.batch_size}" for stage in plan.stages]
    size = "small" if plan.model.endswith("_small") else "full"
    return " | ".join(
        [f"{images:,}", str(machine), size, str(default_min_count(5 * images, "subwords")), *stages]
    )


@pytest.mark.parametrize("machine", [TWO_CORES, EIGHT_GPUS], ids=str)
@pytest.mark.parametrize("images", [80, 6000, 120_000])
def test_the_docs_table_is_what_the_planner_gives(images, machine):
    assert f"| {table_row(images, machine)} |" in (ROOT / "docs/training.md").read_text()


@pytest.mark.parametrize("machine", [TWO_CORES, EIGHT_GPUS], ids=str)
def test_more_images_get_more_updates_and_no_stage_is_absurd(machine):
    plans = [make_plan(captions(images), machine) for images in (80, 6000, 120_000)]
    for few, some, many in zip(*(plan.stages for plan in plans), strict=True):
        assert few.updates < some.updates < many.updates
        assert all(1 <= stage.epochs <= 40 for stage in (few, some, many))
    assert [plan.model.endswith("_small") for plan in plans] == [True, True, not machine.gpus]
    assert [default_min_count(5 * images, "subwords") for images in (80, 6000)] == [2, 10]


@given(
    images=st.integers(1, 10**6),
    references=st.integers(1, 7),
    length=st.integers(2, 300),
    gpus=st.integers(0, 16),
    minutes=st.none() | st.floats(0.1, 1e4),
)
def test_any_plan_uses_every_gpu_and_fits_its_budget(images, references, length, gpus, minutes):
    data = DataSize(images, images * references, length / 2, length)
    plan = make_plan(data, Machine(8, gpus), minutes=minutes)
    for stage, command in zip(plan.stages, commands(plan), strict=True):
        flags = dict(pairwise(command))
        assert int(flags["--distributed-world-size"]) == max(1, gpus)
        assert int(flags["--batch-size"]) * max(1, gpus) == stage.batch_size
        assert stage.updates > 0 and stage.minutes > 0 and 1e-6 < stage.rate < 1e-2
    if minutes:
        assert 0.8 * minutes < sum(stage.minutes for stage in plan.stages) <= minutes


@pytest.mark.parametrize("wishes", [{}, {"recipe": "paper"}, {"minutes": 1}, {"minutes": 60}])
def test_fairseq_accepts_the_commands(wishes):
    parsed = [
        options.parse_args_and_arch(options.get_training_parser(), command[1:])
        for command in commands(make_plan(DataSize(6000, 6000, 60, 90), TWO_CORES, **wishes))
    ]
    assert parsed[0].repetition == ("ban" if "recipe" in wishes else "penalty")
    assert parsed[-1].finetune_from_model == "my run/xe/checkpoint_best.pt"
    assert (parsed[-1].criterion == "scst") == ("recipe" not in wishes)
    if "recipe" in wishes:
        assert (parsed[1].arch, parsed[2].truncate_at, parsed[2].lr) == (
            "gru_autoencoder_small",
            0.95,
            [4e-5],
        )


@pytest.mark.parametrize(
    ("data", "model", "minutes", "rl"),
    [
        (captions(6000), "meshed_transformer", None, "offpolicy"),
        (captions(6000), "meshed_transformer", 20, "offpolicy"),
        (captions(6000), "meshed_transformer", 3, "scst"),
        (DataSize(6000, 6000, 60, 90), "meshed_transformer_small", None, "scst"),
        (DataSize(6000, 6000, 60, 90), "meshed_transformer_full", None, "offpolicy"),
        (DataSize(6000, 6000, 60, 90), "meshed_transformer_full", 3, "scst"),
    ],
)
def test_a_behaviour_policy_needs_time_and_on_long_captions_the_full_size(data, model, minutes, rl):
    plan = make_plan(data, TWO_CORES, model, minutes)
    parsed = options.parse_args_and_arch(options.get_training_parser(), commands(plan)[-1][1:])
    assert plan.stages[-1].name == rl and hasattr(parsed, "behaviour_path") == (rl == "offpolicy")


@pytest.mark.parametrize(("machine", "arch"), [(TWO_CORES, "gru_sampler"), (EIGHT_GPUS, "gru_captioner")])
def test_only_a_cpu_gets_the_behaviour_policy_with_clusters(machine, arch):
    assert make_plan(captions(6000), machine).stages[1].arch == f"{arch}_small"


def test_a_model_may_be_named_with_or_without_its_size():
    names = ["convcap", "convcap_tiny", "meshed_transformer_full"]
    chosen = [make_plan(captions(100), TWO_CORES, model=name).model for name in names]
    assert chosen == ["convcap_small", "convcap_tiny", "meshed_transformer"]
    with pytest.raises(UserError, match=re.escape("--model gru_autoencoder is unknown")):
        make_plan(captions(100), TWO_CORES, model="gru_autoencoder")


def test_only_a_cpu_with_many_images_gets_the_light_extractor():
    choose_features = partial(Scratch().extractor, DataOptions())
    light, usual = choose_features(120_000, TWO_CORES), choose_features(6000, TWO_CORES)
    assert light != usual == choose_features(120_000, EIGHT_GPUS)


def test_only_long_stages_get_dropout_and_feature_noise():
    usual, short = (make_plan(captions(6000), TWO_CORES, effort=effort) for effort in (1, 0.1))
    assert ["--feature-noise" in stage.flags for stage in usual.stages] == [False, False, True]
    assert not any("--feature-noise" in stage.flags for stage in short.stages)
    assert not any("--dropout" in stage.flags for stage in usual.stages)
    assert ["--dropout" in stage.flags for stage in short.stages] == [True, True, False]


def test_a_few_long_captions_do_not_make_captions_paragraphs():
    usual, with_outliers = (make_plan(DataSize(300, 1500, 13, limit), TWO_CORES) for limit in (27, 70))
    assert commands(with_outliers) == commands(usual)


def test_the_ban_has_the_size_that_the_references_obey(tmp_path):
    for model in "meshed_transformer", captioner(tmp_path):
        warm_start, *_, rl = commands(make_plan(DataSize(6000, 30_000, 12, 27, 7), TWO_CORES, model))
        assert {"--repetition": "ban", "--repetition-size": "7"}.items() <= dict(pairwise(warm_start)).items()
        assert dict(pairwise(rl))["--repetition-in"] == "evaluation"


def test_paragraphs_get_the_penalty_from_scratch_and_the_ban_from_a_vlm(tmp_path):
    paragraphs = DataSize(6000, 6000, 60, 100, 11)
    for model, rule in ("meshed_transformer", ("penalty", None)), (captioner(tmp_path), ("ban", "11")):
        flags = dict(pairwise(commands(make_plan(paragraphs, TWO_CORES, model))[0]))
        assert (flags["--repetition"], flags.get("--repetition-size")) == rule


def test_the_users_repetition_rule_and_learning_rate_reach_every_stage(demo_run, tmp_path):
    options = {"model": "meshed_transformer", "repetition": "none", "lr": 0.000123, "dry_run": True}
    stages = osct_plugin.train(demo_run / "data", tmp_path / "run", **options)["stages"]
    flags = [dict(pairwise(stage["command"].split())) for stage in stages]
    assert {stage["--lr"] for stage in flags} == {"0.000123"}
    assert {stage.get("--repetition", "none") for stage in flags} == {"none"}


def test_a_larger_vlm_gets_the_same_updates_and_a_longer_estimate(tmp_path):
    small, large = (make_plan(captions(100), TWO_CORES, captioner(tmp_path / str(n), n)) for n in (10, 100))
    assert [stage.updates for stage in small.stages] == [stage.updates for stage in large.stages]
    # A layer has 9.8 million weights, and the embeddings and the output layer have 94.6 together.
    assert large.minutes == pytest.approx((983 + 94.6) / (98.3 + 94.6) * small.minutes, rel=0.05)


@pytest.mark.parametrize("minutes", [None, 20])
def test_a_faster_cpu_gets_the_same_stages_and_a_shorter_estimate(minutes, monkeypatch):
    nominal = make_plan(captions(6000), TWO_CORES, minutes=minutes)
    monkeypatch.setattr("osct_plugin.run.family.measure_speedup", lambda precision: 4.0)
    fast = make_plan(captions(6000), TWO_CORES, minutes=minutes)
    assert fast.stages == nominal.stages
    assert fast.minutes == (minutes or nominal.minutes / 4)


def test_a_gpu_gets_the_recipe_of_a_cpu(tmp_path):
    plans = [make_plan(captions(800), machine, captioner(tmp_path)) for machine in (TWO_CORES, EIGHT_GPUS)]
    on_cpu, on_gpus = ([(stage.updates, stage.rate) for stage in plan.trained_stages] for plan in plans)
    assert on_cpu == on_gpus and on_cpu[0][0] == 200


def test_a_vlm_validates_once_and_still_saves_often(tmp_path):
    plan = make_plan(captions(1000), TWO_CORES, captioner(tmp_path))
    for stage, command in zip(plan.stages[1:], commands(plan), strict=True):
        flags = dict(pairwise(command))
        assert (
            flags["--validations"] == "1"
            and int(flags["--save-interval-updates"]) * stage.minutes / stage.updates < 4
        )


@pytest.mark.parametrize(
    ("tokens", "gibibytes", "gpus", "passes"),
    [(30, 16, 0, 1), (200, 24, 0, 1), (200, 12, 0, 2), (200, 8, 0, 4), (200, 15, 1, 2)],
)
def test_a_batch_that_would_not_fit_is_accumulated(tokens, gibibytes, gpus, passes, tmp_path):
    """At 30 and 200 tokens, this model's RL keeps 2.1 and 11.6 GiB for four images, beside 3 for itself."""
    task = Task(DataSize(100, 500, tokens / 2, tokens), Machine(2, gpus, 1024 * gibibytes), reward="cider")
    plan = planner.make_plan(Pretrained(str(captioner(tmp_path))), task)
    flags = dict(pairwise(commands(plan)[-1]))
    assert int(flags.get("--update-freq", 1)) == passes
    assert int(flags["--batch-size"]) * passes == plan.stages[-1].batch_size == 4


def test_the_user_may_lower_the_examples_max_batch_size_and_keeps_the_batch():
    flags = dict(pairwise(commands(make_plan(captions(6000), TWO_CORES), max_batch_size=7)[-1]))
    assert (flags["--batch-size"], flags["--update-freq"], flags["--batch-size-valid"]) == ("5", "4", "35")


def test_a_gpu_with_a_broken_driver_means_a_plan_for_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Machine.here().gpus == 0 and 0 < Machine.here().mebibytes < float("inf")


@pytest.mark.parametrize(("minutes", "is_warned"), [(0.5, True), (60, False)])
def test_a_budget_that_cannot_be_kept_is_said_to_be(minutes, is_warned, tmp_path):
    plan = make_plan(DataSize(100, 500, 12, 27, held_out=40), TWO_CORES, captioner(tmp_path), minutes)
    assert ("cannot be kept" in planner.describe_plan(plan)) == is_warned


def weighed(folder, images, machine=TWO_CORES, budget=None, prompt=None, **size):
    data = replace(captions(images), **{"held_out": images // 3} | size)
    return planner.weigh_families(
        Pretrained(str(captioner(folder))), Task(data, machine, prompt=prompt), budget
    ), data


@pytest.mark.parametrize("machine", [Machine(1), TWO_CORES, Machine(16), EIGHT_GPUS], ids=str)
def test_more_images_never_get_another_kind_of_model_or_less_training(machine, tmp_path):
    trained = []
    for images in 100, 300, 999, 1000, 6000, 120_000:
        choice, data = weighed(tmp_path, images, machine, held_out=200)
        assert (
            isinstance(choice.family, Pretrained)
            and "--model meshed_transformer would take" in choice.reasons[0]
        )
        part = data.limited_to(choice.max_images)
        warm_start = planner.make_plan(choice.family, Task(part, machine)).stages[1]
        assert warm_start.epochs >= 1 and (len(choice.reasons) == 2) == (part.images < images)
        trained.append(part.images)
    assert trained == sorted(trained) and trained[3] == 1000
    assert (trained[-1] == 120_000) == bool(machine.gpus)


@pytest.mark.parametrize(
    ("images", "reward", "rate"), [(100, None, 1e-3), (1000, None, 3e-4), (1000, "match", 1e-3)]
)
def test_rl_is_gentler_after_a_long_warm_start_unless_it_has_a_goal_of_its_own(
    images, reward, rate, tmp_path
):
    task = Task(captions(images), TWO_CORES, reward=reward)
    assert Pretrained(str(captioner(tmp_path))).stage("", Role.RL, task).rate == rate


def test_held_out_images_are_cut_only_when_the_time_is_short(tmp_path):
    few, many = (weighed(tmp_path, images, Machine(1), held_out=400) for images in (100, 6000))
    assert few[1].limited_to(few[0].max_images) == few[1] and many[0].max_images["test"] < 300


@pytest.mark.parametrize("larger", [{"images_per_example": 3}, {"prefix_tokens": 300}], ids=str)
def test_fewer_are_read_of_examples_with_more_images_or_context(larger, tmp_path):
    plain, expensive = (weighed(tmp_path, 6000, **size)[0].max_images["train"] for size in ({}, larger))
    assert expensive < 0.8 * plain


@pytest.mark.parametrize("images", [1000, 6000, 120_000])
def test_two_cores_are_planned_under_three_hours(images, tmp_path):
    choice, _ = weighed(tmp_path, images)
    assert 90 < int(re.search(r"roughly (\d+) min", choice.reasons[0])[1]) < 180


@pytest.mark.parametrize(
    ("images", "wishes", "family"),
    [
        (6000, {"budget": 5}, Scratch),
        (6000, {"budget": 60}, Pretrained),
        (6000, {"budget": 5, "prompt": "Describe it."}, Pretrained),
        (100, {"budget": 5}, Pretrained),
        (6000, {"tokens_per_word": 2.5}, Scratch),
        (50, {"tokens_per_word": 2.5}, Pretrained),
    ],
)
def test_a_model_from_scratch_needs_images_and_a_short_budget_or_another_language(
    images, wishes, family, tmp_path
):
    choice, _ = weighed(tmp_path, images, **wishes)
    assert isinstance(choice.family, family) and " would take " in choice.reasons[0]


@pytest.mark.parametrize(
    ("data", "machine", "budget", "reward", "has_rl"),
    [
        (captions(100), TWO_CORES, None, None, True),
        (captions(100), TWO_CORES, 5, None, False),
        (captions(100), TWO_CORES, 5, "cider", True),
        (DataSize(250, 250, 100, 200), TWO_CORES, None, None, False),
        (DataSize(250, 250, 100, 200, uncaptioned=9), TWO_CORES, None, None, True),
        (DataSize(250, 250, 100, 200), EIGHT_GPUS, None, None, True),
    ],
)
def test_rl_is_planned_where_it_is_asked_for_or_should_pay(data, machine, budget, reward, has_rl, tmp_path):
    plan = planner.make_plan(Pretrained(str(captioner(tmp_path))), Task(data, machine, reward=reward), budget)
    assert (plan.stages[-1].role == "rl") == has_rl != ("There is no RL" in planner.describe_plan(plan))
