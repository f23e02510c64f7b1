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

# It leaves the files that the scripts read. An off-policy stage takes 30 seconds, and any other 20.
RECORDER = """#!/bin/bash
printf '%s\\t' "${0##*/}" "$@" >>"$CALLS" && echo >>"$CALLS"
[[ $* != *"${FAIL_ON:-never}"* ]] || exit 1
[[ $* == *offpolicy_scst* ]] && seconds=30 || seconds=20
for word; do
  case $1/${flag:-} in
    prepare/--out) mkdir -p "$word" && echo "{\\"max_length\\": ${LENGTH:-20}}" >"$word/manifest.json" ;;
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
        env = {**os.environ, "CALLS": str(calls), "GPUS": "0", **env}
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


def test_every_command_is_printed_and_accepted_by_its_parser(script):
    result = script("quickstart.sh", "--out", "my run")
    assert result.trained == [f"my run/{stage}" for stage in ("xe", "behaviour", "offpolicy")]
    assert result.stderr.count("\n$ ") == len(result.calls)
    assert_accepted(result.calls, "my run/data")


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
    results = [experiment(path.name, PROFILE="paper") for path in sorted(ROOT.glob("scripts/experiments/*"))]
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


def test_a_failed_stage_stops_the_run_and_is_where_it_resumes(script):
    failed = script("quickstart.sh", FAIL_ON="gru_captioner")
    assert failed.returncode != 0 and failed.trained == ["runs/demo/xe", "runs/demo/behaviour"]
    assert script("quickstart.sh").trained == ["runs/demo/behaviour", "runs/demo/offpolicy"]
    assert script("quickstart.sh").trained == []


def test_a_stage_finished_with_other_settings_is_not_passed_off_as_new(script, tmp_path):
    script("quickstart.sh")
    assert script("quickstart.sh", "--out", tmp_path / "runs/demo").returncode == 0
    stages = tmp_path / "checkout/scripts/lib/profiles.sh"
    stages.write_text(stages.read_text().replace(" RL=(", " RL=(1"))
    result = script("quickstart.sh")
    assert result.returncode != 0 and "runs/demo/offpolicy was trained with other settings" in result.stderr


@pytest.mark.parametrize(("gpus", "expected"), [(0, (16, 1, 12, 1)), (3, (8, 2, 4, 3)), (8, (2, 8, 2, 6))])
def test_the_total_batch_size_is_kept_on_any_number_of_gpus(script, gpus, expected):
    xe, _, rl = (call for call in script("quickstart.sh", GPUS=str(gpus)).calls if "--save-dir" in call)
    flags = ("--batch-size", "--distributed-world-size")
    assert tuple(int(value(call, flag)) for call in (xe, rl) for flag in flags) == expected
    assert script("quickstart.sh", GPUS="2").returncode == 0


def test_the_papers_recipe_uses_its_config_and_its_own_folder(script):
    calls = [" ".join(call) for call in script("quickstart.sh", "--recipe", "paper", "--out", "r").calls]
    assert "--arch gru_autoencoder_small" in calls[3] and "--config-name offpolicy_paper" in calls[4]
    mixed = script("quickstart.sh", "--out", "r")
    assert mixed.calls == [] and "r holds a run of demo with the paper recipe" in mixed.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["phots"], "no dataset phots"),
        (["--recipe", "papr"], "default or paper"),
        (["--out"], "needs a folder"),
        (["--out", "a:b"], "cannot use a path"),
    ],
)
def test_mistakes_stop_the_script_before_any_work(script, arguments, message):
    result = script("quickstart.sh", *arguments)
    assert result.returncode != 0 and result.calls == [] and message in result.stderr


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
