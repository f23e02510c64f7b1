"""The shell scripts' own logic. Stand-in programs record what would have been run."""

import os
import shutil
import subprocess
import sys

import pytest
from fairseq import options

from helpers import ROOT
from osct_plugin.cli.main import build_parser

RECORDER = """#!/bin/bash
printf '%s\\t' "${0##*/}" "$@" >>"$CALLS" && echo >>"$CALLS"
[[ $* != *"${FAIL_ON:-never}"* ]]
"""


@pytest.fixture
def script(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    (checkout / "scripts/setup.sh").write_text("#!/bin/sh\n")
    (checkout / ".venv/bin").mkdir(parents=True)
    for name in ("osct", "fairseq-train", "fairseq-hydra-train", "fairseq-generate"):
        (checkout / ".venv/bin" / name).write_text(RECORDER)
        (checkout / ".venv/bin" / name).chmod(0o755)

    def script(name, *arguments, **env):
        calls = tmp_path / "calls"
        calls.write_text("")
        env = {**os.environ, "CALLS": str(calls), "GPUS": "0", **env}
        command = [checkout / "scripts" / name, *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        result.calls = [line.split("\t")[:-1] for line in calls.read_text().splitlines()]
        result.trained = [call[call.index("--save-dir") + 1] for call in result.calls if "--save-dir" in call]
        return result

    return script


def test_every_command_is_printed_and_accepted_by_its_parser(script):
    runs = [script(name, "--out", "my run") for name in ("quickstart.sh", "compare.sh")]
    stages = ["xe", "behaviour", "offpolicy", "control", "scst"]
    assert runs[0].trained + runs[1].trained == [f"my run/{stage}" for stage in stages]
    assert runs[0].stderr.count("\n$ ") == len(runs[0].calls)
    for program, *arguments in runs[0].calls + runs[1].calls:
        if program == "osct":
            build_parser().parse_args(arguments)
        else:
            parser = (
                options.get_training_parser if program == "fairseq-train" else options.get_generation_parser
            )
            assert options.parse_args_and_arch(parser(), arguments).data == "my run/data"


def test_a_failed_stage_stops_the_run_and_is_where_it_resumes(script):
    failed = script("quickstart.sh", FAIL_ON="gru_captioner")
    assert failed.returncode != 0 and failed.trained == ["runs/demo/xe", "runs/demo/behaviour"]
    assert script("quickstart.sh").trained == ["runs/demo/behaviour", "runs/demo/offpolicy"]
    assert script("quickstart.sh").trained == []


def test_a_stage_finished_with_other_settings_is_not_passed_off_as_new(script, tmp_path):
    script("quickstart.sh")
    assert script("quickstart.sh", "--out", tmp_path / "runs/demo").returncode == 0
    stages = tmp_path / "checkout/scripts/lib/stages.sh"
    stages.write_text(stages.read_text().replace("  RL=(", "  RL=(1"))
    result = script("quickstart.sh")
    assert result.returncode != 0 and "runs/demo/offpolicy was trained with other settings" in result.stderr


@pytest.mark.parametrize(("gpus", "expected"), [(0, (32, 1, 12, 1)), (3, (16, 2, 4, 3)), (8, (4, 8, 2, 6))])
def test_the_total_batch_size_is_kept_on_any_number_of_gpus(script, gpus, expected):
    xe, _, rl = (call for call in script("quickstart.sh", GPUS=str(gpus)).calls if "--save-dir" in call)
    flags = ("--batch-size", "--distributed-world-size")
    assert tuple(int(call[call.index(flag) + 1]) for call in (xe, rl) for flag in flags) == expected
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
