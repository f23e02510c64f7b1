"""`osct train` from end to end, at its smallest."""

import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import osct_plugin
from helpers import TINY, assert_one_message, contents, edit_records, osct, osct_train
from osct_plugin import UserError
from osct_plugin.data.folder import DataFolder
from osct_plugin.formats.history import read_history
from osct_plugin.formats.plan import Role, Stage
from osct_plugin.formats.run_record import read_record
from osct_plugin.inference.decoding import read_generated
from osct_plugin.run.commands import _progress, run_stage
from osct_plugin.run.runner import locked
from programs import command

OPTIONS = {name: value for name, value in TINY.items() if name != "metrics"}
FLAGS = [f"--{name}={value}" for name, value in OPTIONS.items()]
# Without Java on the PATH, METEOR costs no time.
ENVIRONMENT = {"PATH": "", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def scenes(finished):
    return finished / "scenes"


def processes_naming(path):
    listing = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if str(path) in line]


def wait_until(holds):
    deadline = time.monotonic() + 300
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_run_that_is_stopped_in_each_stage_ends_as_an_unbroken_one(finished, scenes, tmp_path, capsys):
    run = tmp_path / "my run"
    arguments = ["train", scenes, "--out", run, *FLAGS]
    stops = {"xe/checkpoint_last.pt": signal.SIGKILL, "behaviour/history.jsonl": signal.SIGKILL}
    stops |= {"offpolicy/train.log": signal.SIGINT, "xe/generate-test.txt": signal.SIGKILL}
    for reached, stop in stops.items():
        program = [Path(sys.executable).with_name("osct"), *arguments]
        # A shell's background jobs ignore Ctrl-C, and pass that on.
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(
            program, env=os.environ | ENVIRONMENT, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
        ) as process:
            wait_until((run / reached).exists)
            with pytest.raises(UserError, match="Another `osct train` is using"), locked(run):
                pass
            process.send_signal(stop)
            assert "Traceback" not in process.stderr.read()
        wait_until(lambda: not processes_naming(run))
        assert process.returncode == (130 if stop == signal.SIGINT else -stop)

    result = command("osct", *arguments, env=ENVIRONMENT)
    assert "Resuming" in result.stderr and "| INFO |" not in result.stderr and "\r" not in result.stderr
    assert result.stdout.splitlines()[-1] == f"Next: osct caption '{run}/model.pt' IMAGES --out drafts.csv"
    page = (run / "report.html").read_text()
    warning = "80 images are too few for a model from scratch"
    assert warning in result.stdout and warning in page
    ours, unbroken = (torch.load(folder / "model.pt")["model"] for folder in (run, finished))
    torch.testing.assert_close(ours, unbroken, rtol=0, atol=0)

    # The model is the best stage, and its scores are those of `osct caption`.
    results = json.loads((run / "results.json").read_text())
    assert list(results) == ["xe", "behaviour", "offpolicy", "model"]
    record = read_record(run)
    xe, rl = (record.entries[name].validation for name in ("xe", "offpolicy"))
    assert results["model"] == results["offpolicy" if rl["cider"] + rl["cider_error"] > xe["cider"] else "xe"]
    assert "For greedy captions it went from" in " ".join(result.stdout.split())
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
        ("run", {"minutes": -1}, "--minutes"),
        ("run", {"minuets": 3}, "--minuets"),
        ("run", {"extractor": "patches", "image_size": 7}, "--grid"),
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
        run_stage(
            Stage("xe", Role.WARM_START, "convcap"),
            [*failing, "--arch", "convcap", "--batch-size", "1"],
            tmp_path / "xe",
        )


def test_progress_comes_from_the_history(finished):
    stage = read_record(finished).entries["xe"].stage
    best = max(line["cider"] for line in read_history(finished / "xe/history.jsonl").records["valid"])
    halfway = replace(stage, updates=2 * stage.updates)
    assert _progress(halfway, finished / "xe", 0) == (0.5, f"best score {best:.4g}")
    assert _progress(stage, finished / "not begun", 0) == (0, "")
    assert _progress(stage.with_flags({"--minutes": "2"}), finished / "xe", 30)[0] == 0.25


def test_a_type_checker_and_help_see_each_option_of_the_functions():
    for function in osct_plugin.prepare, osct_plugin.train, osct_plugin.score:
        parameters = inspect.signature(function).parameters.values()
        assert all(
            field.annotation is not field.empty and field.kind != field.VAR_KEYWORD for field in parameters
        )
    assert inspect.signature(osct_plugin.train).parameters["minutes"].annotation == float | None


def test_prepare_makes_the_data_that_train_would(finished, scenes, tmp_path):
    osct_plugin.prepare(scenes, tmp_path / "data", extractor="patches")
    assert DataFolder(tmp_path / "data").digests() == DataFolder(finished / "data").digests()
    # No test downloads it, so the refusal names the default.
    for job in osct_plugin.prepare, partial(osct_plugin.train, model="meshed_transformer"):
        with pytest.raises(UserError, match="google/siglip2"):
            job(scenes, tmp_path / "other")


def test_rl_s_gain_is_given_for_greedy_captions_too(finished):
    results, data = json.loads((finished / "results.json").read_text()), DataFolder(finished / "data")
    images = [example.images for example in data.examples("test")]
    found = {}
    for stage in "xe", "offpolicy":
        texts = osct_plugin.CaptionModel(finished / stage / "checkpoint_best.pt").caption(images, beam=1)
        assert [text for _, text in read_generated(finished / stage / "greedy-test.txt")] == texts
        found[stage] = osct_plugin.score(data.path, finished / stage / "greedy-test.txt", metrics=["CIDEr"])
    gap = results["offpolicy"]["greedy"]["against"]["CIDEr"]["difference"]
    assert gap == pytest.approx(found["offpolicy"]["CIDEr"] - found["xe"]["CIDEr"]) and gap
    assert (
        f"For greedy captions it went from {found['xe']['CIDEr']:.1f} to"
        in (finished / "report.html").read_text()
    )


def test_a_stage_inherits_no_world_size(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    program = "import os; print(os.environ.get('WORLD_SIZE'))"
    run_stage(Stage("xe", Role.WARM_START, "convcap"), ["python", "-c", program], tmp_path)
    assert (tmp_path / "train.log").read_text() == "None\n"


def test_a_lone_test_image_still_gives_a_model_and_a_report(finished, tmp_path):
    scenes = shutil.copytree(finished / "scenes", tmp_path / "scenes")
    edit_records(
        scenes, lambda rows: [row for row in rows if row["split"] != "test"] + [rows[2] | {"split": "test"}]
    )
    results, _ = osct_train(scenes, tmp_path / "run", minutes=0.02, **TINY)
    assert results["model"]["images"] == 1 and (tmp_path / "run/report.html").exists()
