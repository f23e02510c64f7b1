"""The headline experiment for real, at its smallest, and the arithmetic of its table."""

import json
import os
import runpy
import subprocess
import sys

import pytest
from PIL import Image

from helpers import ROOT, osct
from osct_plugin import history
from osct_plugin.data.folder import DataFolder


def rows_of(path):
    lines = path.read_text().split("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_the_table_has_the_scores_of_the_stages_that_were_trained(animals, tmp_path):
    env = {
        "PROFILE": "smoke",
        "METHODS": "offpolicy",
        "METRICS": "BLEU-4",
        "OUT": str(tmp_path),
        "GPUS": "0",
        "OMP_NUM_THREADS": "1",
    }
    subprocess.run([ROOT / "scripts/experiments/headline.sh", animals], env=os.environ | env, check=True)
    texts = tmp_path / "offpolicy-1/generate-test.txt"
    osct(
        "score",
        "--references",
        animals,
        "--hypotheses",
        texts,
        "--metrics",
        "CIDEr",
        "--out",
        tmp_path / "s.json",
    )
    row = rows_of(tmp_path / "headline.md")["offpolicy"]
    assert row["CIDEr"] == f"{json.loads((tmp_path / 's.json').read_text())['CIDEr']:.1f}"
    assert row["updates"] == "10" and Image.open(tmp_path / "headline.png").width > 500


def test_seeds_are_averaged_and_compared_with_the_row_to_beat(animals, tmp_path, monkeypatch):
    right = [image.references[0] for image in DataFolder(animals).examples("test")]
    wrong = ["quokka"] * len(right)
    stages = {"xe": wrong, "poor-1": wrong, "poor-2": wrong, "mixed-1": right, "mixed-2": wrong}
    stages["mixed_again-1"] = right
    for number, (name, texts) in enumerate(stages.items()):
        (tmp_path / name).mkdir()
        (tmp_path / name / "generate-test.txt").write_text(
            "".join(f"H-{n}\t0\t{t}\n" for n, t in enumerate(texts))
        )
        for updates, cider in (0, 99), (5, 10 * number), (10, 1):
            record = {"kind": "valid", "updates": updates, "seconds": 6 * updates * number, "cider": cider}
            history.append(tmp_path / name / history.FILE, record)
    arguments = [animals, tmp_path, "table", "xe", "poor", "mixed", "--over", "poor", "--columns", "minutes"]
    monkeypatch.syspath_prepend(ROOT / "scripts/lib")
    monkeypatch.setattr(sys, "argv", ["summary", *map(str, arguments)])
    runpy.run_path(str(ROOT / "scripts/lib/summary.py"), run_name="__main__")

    best, worst = (trial["CIDEr"] for trial in json.loads((tmp_path / "table.json").read_text())["mixed"])
    row = rows_of(tmp_path / "table.md")["mixed"]
    assert best > 100 and worst == 0
    assert (row["seeds"], row["minutes"], row["valid CIDEr"]) == ("2", "3.5", "35.0 ± 7.1")
    assert row["CIDEr"] == f"{best / 2:.1f} ± {best / 2**0.5:.1f}"
    gain, low, high = (float(word.strip("()")) for word in row["less poor (95%)"].split() if word != "to")
    assert gain == pytest.approx(best / 2, abs=0.06) and 0 < low < gain < high


def test_a_curve_begins_at_the_warm_starts_best_checkpoint(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/lib")
    from trials import Trial

    def trial(*rows):
        names = "updates", "seconds", "cider", "cider_stripped"
        return Trial("stage", None, {"valid": [dict(zip(names, row, strict=False)) for row in rows]})

    start = trial((10, 1, 50, 48), (20, 2, 60, 57), (30, 3, 55, 54))
    continued = trial((0, 0, 60), (5, 4, 62, 61)).continuing(start)
    assert continued == trial((0, 0, 60, 57), (5, 4, 62, 61))


def test_the_race_counts_the_samplers_time_and_compares_means_over_seeds(tmp_path, monkeypatch):
    stages = {"behaviour": [5], "scst-1": [50, 62, 57], "scst-2": [50, 54, 61], "scst-3": [50, 99]}
    stages |= {"offpolicy-1": [50, 60, 70], "offpolicy-2": [50, 56, 60]}
    for name, scores in stages.items():
        folder = tmp_path / f"race_{name}"
        folder.mkdir()
        if name != "scst-3":
            (folder / "finished").touch()
        for step, cider in enumerate(scores, start=name == "behaviour"):
            seconds = step * (180 if "scst" in name else 60)
            record = {"kind": "valid", "updates": step, "seconds": seconds, "cider": cider}
            history.append(folder / history.FILE, record)
    monkeypatch.setattr(sys, "argv", ["race", str(tmp_path)])
    runpy.run_path(str(ROOT / "scripts/lib/race.py"), run_name="__main__")
    rows = rows_of(tmp_path / "race.md")
    assert [*rows["scst"].values()] == ["scst", "6.0", "59.0", "62.0, 61.0", "6.0"]
    assert [*rows["offpolicy_scst"].values()] == ["offpolicy_scst", "3.0", "65.0", "70.0, 60.0", "3.0"]
