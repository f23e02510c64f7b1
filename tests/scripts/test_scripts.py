"""The shell scripts' own logic. Stand-in programs record what would have been run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fairseq import options
from fairseq.dataclass.initialize import add_defaults, hydra_init
from hydra.experimental import compose, initialize_config_dir

from helpers import ROOT
from osct_plugin.cli.main import build_parser
from osct_plugin.files import write_text
from osct_plugin.run.plan import DataSize, Machine, Wishes, make_plan
from osct_plugin.run.run_folder import Record, RunFolder

# It leaves the files that the scripts read. An off-policy stage takes 30 seconds, and any other 20.
RECORDER = """#!/bin/bash
[[ $1 != */lib/sizes.py && $1 != */lib/reuse.py ]] || exec "$REAL_PYTHON" "$@"
printf '%s\\t' "${0##*/}" "$@" >>"$CALLS" && echo >>"$CALLS"
[[ $* != *"${FAIL_ON:-never}"* ]] || exit 1
[[ $* == *offpolicy_scst* ]] && seconds=30 || seconds=20
for word; do
  case $1/${flag:-} in
    */--results-path) mkdir -p "$word" && sleep 0.01 && touch "$word/generate-test.txt" ;;
    */--save-dir) printf '{"kind": "valid", "seconds": %s, "cider": 1}\\n' $seconds >"$word/history.jsonl" ;;
  esac
  flag=$word
done
"""


@pytest.fixture
def script(tmp_path):
    checkout = tmp_path / "checkout"
    for folder in ("scripts", "configs"):
        shutil.copytree(ROOT / folder, checkout / folder)
    (checkout / "scripts/setup.sh").write_text("#!/bin/sh\n")
    (checkout / ".venv/bin").mkdir(parents=True)
    for name in ("osct", "python", "fairseq-train", "fairseq-hydra-train", "fairseq-generate"):
        (checkout / ".venv/bin" / name).write_text(RECORDER)
        (checkout / ".venv/bin" / name).chmod(0o755)

    def script(name, *arguments, **env):
        calls = tmp_path / "calls"
        calls.write_text("")
        env = {**os.environ, "CALLS": str(calls), "GPUS": "0", "REAL_PYTHON": sys.executable, **env}
        command = [checkout / "scripts" / name, *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        result.calls = [line.split("\t")[:-1] for line in calls.read_text().splitlines()]
        result.trained = [value(call, "--save-dir") for call in result.calls if "--save-dir" in call]
        return result

    return script


def value(call, flag):
    return call[call.index(flag) + 1]


def assert_accepted(calls, data):
    for program, *arguments in calls:
        if program == "osct":
            build_parser().parse_args(arguments)
        elif program in ("fairseq-train", "fairseq-generate"):
            parser = (
                options.get_training_parser if program == "fairseq-train" else options.get_generation_parser
            )
            assert options.parse_args_and_arch(parser(), arguments).data == data


def composed(arguments):
    """The config as fairseq-hydra-train would have it. A misspelt key or value raises."""
    hydra_init(name := value(arguments, "--config-name"))
    with initialize_config_dir(str(ROOT / "configs")):
        cfg = compose(name, arguments[arguments.index(name) + 1 :], strict=False)
    add_defaults(cfg)
    return cfg


def test_the_quickstart_is_osct_train_from_scratch(script, tmp_path):
    demo = script("quickstart.sh", "--out", "my run")
    assert [call[1:3] for call in demo.calls] == [["demo-data", "my run/scenes"], ["train", "my run/scenes"]]
    assert demo.stderr.count("\n$ ") == 2
    (tmp_path / "photos").mkdir()
    (own,) = script("quickstart.sh", "photos/", "--recipe", "paper").calls
    args = build_parser().parse_args(own[1:])
    assert (str(args.out), args.recipe, args.model) == ("runs/photos-paper", "paper", "meshed_transformer")
    assert_accepted(demo.calls, None)


@pytest.fixture
def experiment(script, tmp_path):
    def experiment(name="headline.sh", max_length=20, **env):
        (tmp_path / "my data").mkdir(exist_ok=True)
        (tmp_path / "my data/manifest.json").write_text(json.dumps({"max_length": max_length}, indent=2))
        result = script(f"experiments/{name}", "my data", **env)
        result.stages = {Path(value(c, "--save-dir")).name: c for c in result.calls if "--save-dir" in c}
        return result

    return experiment


def test_every_experiment_is_accepted_at_the_papers_size_and_trains_a_shared_stage_once(experiment):
    names = {path.name for path in ROOT.glob("scripts/experiments/*")} - {"race.sh"}
    results = [experiment(name, PROFILE="paper") for name in sorted(names)]
    assert len(results) == 10 and not any(result.returncode for result in results)
    calls = [call for result in results for call in result.calls]
    assert_accepted(calls, "my data")
    configs = [composed(call[1:]) for call in calls if call[0] == "fairseq-hydra-train"]
    stages = {Path(cfg.checkpoint.save_dir).name: cfg for cfg in configs}
    assert len(stages) == len(configs) and {cfg.task.data for cfg in configs} == {"my data"}

    ablation = stages["ris_alpha0.8_beta0.05-1"]
    wanted = {"ratio": "ris", "truncation": "none", "rl_weight": 0.8, "kl_weight": 0.05, "samples": 1}
    assert all(ablation.criterion[name] == setting for name, setting in wanted.items())
    assert (ablation.model._name, ablation.optimization.max_epoch) == ("meshed_transformer", 8)
    plain, lstm = stages["ed_sc-1"], stages["ed_lstm-1"]
    assert (plain.task.prior, plain.criterion.samples, plain.dataset.batch_size) == ("none", 1, 50)
    assert (lstm.model._name, lstm.task.prior, lstm.dataset.batch_size) == ("show_tell", "neural", 20)
    assert lstm.checkpoint.finetune_from_model.endswith("/ed/checkpoint_best.pt")


@pytest.mark.parametrize(("profile", "length"), [("smoke", 20), ("small", 20), ("small", 90), ("paper", 90)])
def test_each_profile_is_accepted_and_gives_scst_the_same_time(experiment, profile, length):
    result = experiment(max_length=length, PROFILE=profile)
    assert result.returncode == 0
    assert_accepted(result.calls, "my data")
    flag = "--max-epoch" if profile == "paper" else "--max-update"
    lengths = {name: int(value(call, flag)) for name, call in result.stages.items()}
    assert (
        lengths["control-1"]
        == lengths["scst-1"]
        == lengths["offpolicy-1"]
        == lengths["scst_equal_time-1"] / 1.5
    )
    assert value(result.stages["xe"], "--repetition") == (
        "ban" if (profile, length) == ("small", 90) else "none"
    )


def test_the_race_gives_both_methods_the_same_settings_and_has_no_papers_size(experiment):
    result = experiment("race.sh", max_length=90, SEEDS="4")
    assert result.returncode == 0
    assert_accepted(result.calls, "my data")
    on_policy, off_policy = result.stages["race_scst-4"], result.stages["race_offpolicy-4"]
    for flag in "--decoder-layers", "--samples", "--extremes", "--lr", "--finetune-from-model", "--seed":
        assert value(on_policy, flag) == value(off_policy, flag)
    assert "Give PROFILE=small" in experiment("race.sh", PROFILE="paper").stderr


def test_new_seeds_share_the_warm_start_and_the_behaviour_policy(experiment):
    assert [*experiment(SEEDS="2", METHODS="offpolicy").stages] == ["xe", "behaviour", "offpolicy-2"]
    more = experiment(SEEDS="2 3", METHODS="control offpolicy")
    seeds = {name: value(call, "--seed") for name, call in more.stages.items()}
    assert seeds == {"control-2": "2", "control-3": "3", "offpolicy-3": "3"}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"PROFILE": "big"}, "not big"),
        ({"SEEDS": "one"}, "whole numbers"),
        ({"METHODS": "ls"}, "has ls"),
        ({"METRICS": "SPICE"}, "has SPICE"),
    ],
)
def test_mistakes_stop_an_experiment_before_any_work(experiment, env, message):
    result = experiment(**env)
    assert result.returncode != 0 and result.calls == [] and message in result.stderr


def test_a_failed_stage_stops_an_experiment_and_is_where_it_resumes(experiment):
    failed = experiment(METHODS="offpolicy", FAIL_ON="gru_captioner")
    assert failed.returncode != 0 and [*failed.stages] == ["xe", "behaviour"]
    assert [*experiment(METHODS="offpolicy").stages] == ["behaviour", "offpolicy-1"]
    assert experiment(METHODS="offpolicy").stages == {}


def test_a_stage_finished_with_other_settings_is_not_passed_off_as_new(experiment):
    experiment(METHODS="scst")
    result = experiment(METHODS="scst", max_length=90)
    assert result.returncode != 0 and "xe was trained with other settings" in result.stderr


@pytest.mark.parametrize(("gpus", "expected"), [(0, (64, 1, 20, 1)), (3, (32, 2, 10, 2)), (8, (8, 8, 4, 5))])
def test_the_total_batch_size_is_kept_on_any_number_of_gpus(experiment, gpus, expected):
    calls = experiment(METHODS="scst", GPUS=str(gpus)).stages.values()
    flags = ("--batch-size", "--distributed-world-size")
    assert tuple(int(value(call, flag)) for call in calls for flag in flags) == expected


def test_an_experiment_on_a_runs_data_reuses_its_stages_and_their_sizes(script, tmp_path):
    run = RunFolder(tmp_path / "run")
    plan = make_plan(DataSize(500, 2500, 12, 20), Machine(2), Wishes(model="meshed_transformer_tiny"))
    run.begin(Record("digest", {}, {}, plan))
    write_text(run.data / "manifest.json", '{"max_length": 20}')
    write_text(run.path / "results.json", "{}")
    for stage in plan.stages:
        write_text(run.path / stage.name / "checkpoint_best.pt", stage.name)
        write_text(run.path / stage.name / "history.jsonl", '{"kind": "valid", "updates": 77, "cider": 1}')

    result = script("experiments/headline.sh", "run/data", METHODS="scst offpolicy")
    assert result.returncode == 0 and result.trained == ["run/experiments/scst-1"]
    (call,) = (call for call in result.calls if "--save-dir" in call)
    sizes = [value(call, flag) for flag in ("--arch", "--max-update", "--batch-size")]
    assert sizes == ["meshed_transformer_tiny", "77", str(plan.stages[-1].batch_size)]
    assert (run.path / "experiments/offpolicy-1/checkpoint_best.pt").read_text() == "offpolicy"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["phots"], "no dataset phots"),
        (["--recipe", "papr"], "default or paper"),
        (["--out"], "needs a folder"),
    ],
)
def test_mistakes_stop_the_script_before_any_work(script, arguments, message):
    result = script("quickstart.sh", *arguments)
    assert result.returncode != 0 and result.calls == [] and message in result.stderr


def test_the_gpu_check_says_when_there_is_no_gpu():
    env = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([ROOT / "scripts/gpu_check.sh"], env=env, capture_output=True, text=True)
    assert result.returncode == 1 and "There is no GPU" in result.stderr and not result.stdout


def test_setup_names_all_that_is_missing(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copytree(ROOT / "hook", tmp_path / "hook")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for python, missing in (
        ("no-python", ["Python 3.10", "C++ compiler"]),
        (sys.executable, ["C++ compiler"]),
    ):
        env = {**os.environ, "PYTHON": python, "CXX": "no-compiler"}
        result = subprocess.run([tmp_path / "scripts/setup.sh"], env=env, capture_output=True, text=True)
        lines = result.stderr.splitlines()
        assert result.returncode == 1 and all(a in b for a, b in zip(missing, lines, strict=True))
    assert not (tmp_path / ".venv").exists()
