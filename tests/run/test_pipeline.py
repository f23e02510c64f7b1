"""`osct train` from end to end, at its smallest."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import osct_plugin
from helpers import assert_one_message, contents, osct
from osct_plugin import UserError
from osct_plugin.history import read_history
from osct_plugin.run.process import run_stage
from osct_plugin.run.run_folder import RunFolder
from programs import command

OPTIONS = {"extractor": "patches", "model": "meshed_transformer_tiny", "effort": 0.1}
FLAGS = [f"--{name}={value}" for name, value in OPTIONS.items()]
# Without Java on the PATH, METEOR costs no time.
ENVIRONMENT = {"PATH": "", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline") / "scenes"
    osct("demo-data", folder, "--scenes", 100)
    return folder


def processes_naming(path):
    listing = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if str(path) in line]


def wait_until(holds):
    deadline = time.monotonic() + 300
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_run_survives_a_kill_and_a_ctrl_c_and_ends_with_all_it_promised(scenes, tmp_path, capsys):
    run = tmp_path / "my run"
    arguments = ["train", scenes, "--out", run, *FLAGS]
    for stop, reached in (signal.SIGKILL, "xe/checkpoint_last.pt"), (signal.SIGINT, "offpolicy/train.log"):
        program = [Path(sys.executable).with_name("osct"), *arguments]
        # A shell's background jobs ignore Ctrl-C, and pass that on.
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(
            program, env=os.environ | ENVIRONMENT, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
        ) as process:
            wait_until((run / reached).exists)
            with pytest.raises(UserError, match="Another `osct train` is using"), RunFolder(run).locked():
                pass
            process.send_signal(stop)
            assert "Traceback" not in process.stderr.read()
        wait_until(lambda: not processes_naming(run))
    assert process.returncode == 130

    result = command("osct", *arguments, env=ENVIRONMENT)
    assert "Resuming" in result.stderr and "| INFO |" not in result.stderr and "\r" not in result.stderr
    assert result.stdout.splitlines()[-1] == f"Next: osct caption '{run}/model.pt' PHOTO"
    page = (run / "report.html").read_text()
    for warning in ("80 photos are too few for a model from scratch", "splits are too small"):
        assert warning in result.stdout and warning in page

    # The model is the best stage, and its scores are those of `osct caption`.
    results = json.loads((run / "results.json").read_text())
    assert list(results) == ["xe", "behaviour", "offpolicy", "model"]
    best = max(
        ("xe", "offpolicy"),
        key=lambda name: torch.load(run / name / "checkpoint_best.pt")["extra_state"]["best"],
    )
    assert results["model"] == results[best]
    osct("caption", run / "model.pt", *sorted(scenes.glob("images/*2.png")), "--json")
    (tmp_path / "texts.json").write_text(capsys.readouterr().out)
    scores = osct_plugin.score(run / "data", tmp_path / "texts.json", metrics=["CIDEr"])
    assert scores["CIDEr"] == pytest.approx(results["model"]["CIDEr"]) and scores["images"] == 10

    for stage in osct_plugin.train(scenes, run, dry_run=True, **OPTIONS)["stages"]:
        assert stage["command"] in (run / stage["name"] / "command.sh").read_text()
        assert (
            read_history(run / stage["name"] / "history.jsonl").records["valid"][-1]["updates"]
            == stage["updates"]
        )

    before = contents(run)
    with pytest.raises(UserError, match="begun with no --seed"):
        osct_plugin.train(scenes, run, seed=2, **OPTIONS)
    edited = shutil.copytree(scenes, tmp_path / "edited") / "metadata.jsonl"
    edited.write_text(edited.read_text().replace("circle", "disc"))
    with pytest.raises(UserError, match="other data"):
        osct_plugin.train(edited.parent, run, **OPTIONS)
    assert contents(run) == before


NOTEBOOK = """
import json, logging, sys
import osct_plugin
before = sys.excepthook, logging.root.level, list(logging.root.handlers)
osct_plugin.prepare(sys.argv[1], "data", extractor="patches")
results = osct_plugin.train("data", out="run", model="meshed_transformer_tiny", minutes=0.05)
osct_plugin.CaptionModel("run/model.pt").caption([sys.argv[1] + "/images/00000.png"])
assert before == (sys.excepthook, logging.root.level, logging.root.handlers)
print(json.dumps(results))
"""


def test_from_python_on_a_data_folder_with_a_budget(scenes, tmp_path):
    printed = command("python", "-c", NOTEBOOK, scenes, cwd=tmp_path, env=ENVIRONMENT).stdout
    assert json.loads(printed) == json.loads((tmp_path / "run/results.json").read_text())
    assert (tmp_path / "run/data").samefile(tmp_path / "data")
    for stage in ("xe", "scst"):
        last = torch.load(tmp_path / "run" / stage / "checkpoint_last.pt")
        assert last["last_optimizer_state"]["param_groups"][0]["lr"] == 0


def test_a_dry_run_writes_nothing(scenes, tmp_path, capsys):
    osct("train", scenes, "--out", tmp_path / "run", "--model", "convcap", "--dry-run", "--json")
    plan = json.loads(capsys.readouterr().out)
    assert list(plan) == ["model", "minutes", "stages"] and not any(tmp_path.iterdir())
    assert all(list(stage) == ["name", "arch", "updates", "epochs", "command"] for stage in plan["stages"])


def test_mistakes_leave_no_run_and_touch_no_ones_files(scenes, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/model.pt").write_text("a year's work")
    for out, options, message in (
        ("mine", {}, "did not make: model.pt"),
        ("mine/model.pt", {}, "is a file"),
        ("run", {"model": "resnet"}, "resnet is unknown"),
        ("run", {"minutes": -1}, "above 0"),
        ("run", {"minuets": 3}, "--minuets"),
        ("run", {"extractor": "patches", "image_size": 7}, "multiple of --grid"),
    ):
        with pytest.raises(UserError, match=message):
            osct_plugin.train(scenes, tmp_path / out, **options)
    assert contents(tmp_path) == {Path("mine/model.pt"): b"a year's work"} and not (tmp_path / "run").exists()
    assert_one_message(command("osct", "train", tmp_path / "nothing", check=False), "There is no")


def test_a_failed_stage_gives_its_cause(tmp_path):
    failing = [
        "fairseq-train",
        str(tmp_path / "no data"),
        "--user-dir",
        "osct_plugin",
        "--task",
        "captioning",
    ]
    with pytest.raises(UserError, match=r"xe failed: There is no DATA folder .* Its log is .*train\.log"):
        run_stage("Warm start", [*failing, "--arch", "convcap", "--batch-size", "1"], tmp_path / "xe")


def test_a_first_release_run_keeps_its_finished_stages(demo_run, tmp_path, monkeypatch):
    run = tmp_path / "run"
    for name in ("scenes", "data", "xe"):
        shutil.copytree(demo_run / name, run / name)
    shutil.copytree(demo_run / "rl", run / "offpolicy")
    (run / "inputs.txt").write_text("demo with the default recipe\n")
    (run / "xe/finished").write_text(
        " 16 fairseq-train --arch meshed_transformer_tiny --criterion cross_entropy\n"
    )
    warm_start, trained = contents(run / "xe"), []

    def stop_at_first_stage(title, arguments, folder):
        trained.append(arguments[arguments.index("--arch") + 1])
        raise InterruptedError

    monkeypatch.setattr("osct_plugin.run.train.run_stage", stop_at_first_stage)
    with pytest.raises(UserError, match="holds a run of demo with the default recipe"):
        osct_plugin.train(run / "scenes", run, recipe="paper")
    with pytest.raises(UserError):
        osct_plugin.train(run / "scenes", run, model="meshed_transformer", extractor="patches")
    assert trained == ["gru_sampler_tiny"] and contents(run / "xe") == warm_start
    assert (run / "unfinished/offpolicy/checkpoint_last.pt").exists()
