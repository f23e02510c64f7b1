"""The planner, as a pure function."""

import re
from itertools import pairwise
from pathlib import Path

import pytest
from fairseq import options
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT
from osct_plugin import UserError
from osct_plugin.run.commands import stage_command
from osct_plugin.run.plan import DataSize, Machine, Wishes, choose_features, make_plan, rarest_token
from osct_plugin.run.pretrained_plan import make_pretrained_plan

TWO_CORES, EIGHT_GPUS = Machine(2), Machine(64, 8)


def captions(photos):
    return DataSize(photos, 5 * photos, 12, 27)


def commands(plan, gpus=0):
    return [stage_command(plan, stage, Path("data"), Path("my run"), Wishes(), gpus) for stage in plan.stages]


def table_row(photos, machine):
    plan = make_plan(captions(photos), machine, Wishes())
    stages = [f"{stage.epochs:.1f} epochs of {stage.batch_size}" for stage in plan.stages]
    size = "small" if plan.model.endswith("_small") else "full"
    return " | ".join([f"{photos:,}", str(machine), size, str(rarest_token(5 * photos, "subwords")), *stages])


@pytest.mark.parametrize("machine", [TWO_CORES, EIGHT_GPUS], ids=str)
@pytest.mark.parametrize("photos", [80, 6000, 120_000])
def test_the_docs_table_is_what_the_planner_gives(photos, machine):
    assert f"| {table_row(photos, machine)} |" in (ROOT / "docs/training.md").read_text()


@pytest.mark.parametrize("machine", [TWO_CORES, EIGHT_GPUS], ids=str)
def test_more_photos_get_more_updates_and_no_stage_is_absurd(machine):
    plans = [make_plan(captions(photos), machine, Wishes()) for photos in (80, 6000, 120_000)]
    for few, some, many in zip(*(plan.stages for plan in plans), strict=True):
        assert few.updates < some.updates < many.updates
        assert all(1 <= stage.epochs <= 40 for stage in (few, some, many))
    assert [plan.model.endswith("_small") for plan in plans] == [True, True, not machine.gpus]
    assert [rarest_token(5 * photos, "subwords") for photos in (80, 6000)] == [2, 10]


@given(
    photos=st.integers(1, 10**6),
    references=st.integers(1, 7),
    length=st.integers(2, 300),
    gpus=st.integers(0, 16),
    minutes=st.none() | st.floats(0.1, 1e4),
)
def test_any_plan_uses_every_gpu_and_fits_its_budget(photos, references, length, gpus, minutes):
    data = DataSize(photos, photos * references, length / 2, length)
    plan = make_plan(data, Machine(8, gpus), Wishes(minutes=minutes))
    for stage, command in zip(plan.stages, commands(plan, gpus), strict=True):
        flags = dict(pairwise(command))
        assert int(flags["--distributed-world-size"]) == max(1, gpus)
        assert int(flags["--batch-size"]) * max(1, gpus) == stage.batch_size
        assert stage.updates > 0 and stage.minutes > 0 and 1e-6 < stage.rate < 1e-2
    if minutes:
        assert 0.8 * minutes < sum(stage.minutes for stage in plan.stages) <= minutes


@pytest.mark.parametrize("wishes", [Wishes(), Wishes(recipe="paper"), Wishes(minutes=1), Wishes(minutes=60)])
def test_fairseq_accepts_the_commands(wishes):
    parsed = [
        options.parse_args_and_arch(options.get_training_parser(), command[1:])
        for command in commands(make_plan(DataSize(6000, 6000, 60, 90), TWO_CORES, wishes))
    ]
    assert parsed[0].repetition == "ban" and parsed[-1].finetune_from_model == "my run/xe/checkpoint_best.pt"
    assert (parsed[-1].criterion == "scst") == (wishes.recipe == "default")
    if wishes.recipe == "paper":
        assert (parsed[1].arch, parsed[2].truncate_at, parsed[2].lr) == (
            "gru_autoencoder_small",
            0.95,
            [4e-5],
        )


@pytest.mark.parametrize(("minutes", "rl"), [(None, "offpolicy"), (20, "offpolicy"), (3, "scst")])
def test_captions_get_a_behaviour_policy_if_there_is_time_for_it(minutes, rl):
    plan = make_plan(captions(6000), TWO_CORES, Wishes(minutes=minutes))
    parsed = options.parse_args_and_arch(options.get_training_parser(), commands(plan)[-1][1:])
    assert plan.stages[-1].name == rl and hasattr(parsed, "behaviour_path") == (rl == "offpolicy")


@pytest.mark.parametrize(("machine", "arch"), [(TWO_CORES, "gru_sampler"), (EIGHT_GPUS, "gru_captioner")])
def test_only_a_cpu_gets_the_behaviour_policy_with_clusters(machine, arch):
    assert make_plan(captions(6000), machine, Wishes()).stages[1].arch == f"{arch}_small"


def test_a_model_may_be_named_with_or_without_its_size():
    names = ["convcap", "convcap_tiny", "meshed_transformer_full"]
    chosen = [make_plan(captions(100), TWO_CORES, Wishes(model=name)).model for name in names]
    assert chosen == ["convcap_small", "convcap_tiny", "meshed_transformer"]
    with pytest.raises(UserError, match=re.escape("--model gru_autoencoder is unknown")):
        make_plan(captions(100), TWO_CORES, Wishes(model="gru_autoencoder"))


def test_only_a_cpu_with_many_photos_gets_the_light_extractor():
    light, usual = choose_features(120_000, TWO_CORES), choose_features(6000, TWO_CORES)
    assert light != usual == choose_features(120_000, EIGHT_GPUS)


def test_only_long_stages_get_dropout_and_feature_noise():
    usual, short = (make_plan(captions(6000), TWO_CORES, Wishes(effort=effort)) for effort in (1, 0.1))
    assert ["--feature-noise" in stage.flags for stage in usual.stages] == [False, False, True]
    assert not any("--feature-noise" in stage.flags for stage in short.stages)
    assert not any("--dropout" in stage.flags for stage in usual.stages)
    assert ["--dropout" in stage.flags for stage in short.stages] == [True, True, False]


def test_a_few_long_texts_do_not_make_captions_paragraphs():
    usual, with_outliers = (
        make_plan(DataSize(300, 1500, 13, limit), TWO_CORES, Wishes()) for limit in (27, 70)
    )
    assert with_outliers == usual


@pytest.mark.parametrize(("repeating", "rule"), [(0.005, "ban"), (0.3, "none")])
def test_captions_may_repeat_a_trigram_only_if_their_references_do(repeating, rule):
    plan = make_plan(DataSize(6000, 30_000, 12, 27, repeating), TWO_CORES, Wishes())
    warm_start, _, rl = (dict(pairwise(stage.flags)) for stage in plan.stages)
    assert warm_start["--repetition"] == rule
    assert rl.get("--repetition-in") == ("evaluation" if rule == "ban" else None)


def test_a_larger_pretrained_captioner_gets_the_same_updates_and_a_longer_estimate():
    small, large = (
        make_pretrained_plan(captions(100), TWO_CORES, Wishes(), "org/name", weights)
        for weights in (10**8, 10**9)
    )
    assert [stage.updates for stage in small.stages] == [stage.updates for stage in large.stages]
    assert large.minutes == pytest.approx(10 * small.minutes, rel=0.05)
