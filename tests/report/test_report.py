import json
import os
import re
import shutil
import struct

import pytest
import torch
from tensorboardX.proto.event_pb2 import Event

from helpers import HOSTILE, osct
from osct_plugin.errors import UserError
from osct_plugin.files import locked
from osct_plugin.history import read_history


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_stands_alone_with_the_scores_curves_and_gallery(demo_run, page, tmp_path, capsys, width):
    osct("report", demo_run, "--out", tmp_path / "report.html", "--gallery", 3)
    capsys.readouterr()
    flags = ["--metrics", "CIDEr", "--json", "--hypotheses", demo_run / "rl/generate-test.txt"]
    osct("score", "--references", demo_run / "data", *flags)
    cider = json.loads(capsys.readouterr().out)["CIDEr"]

    page.set_viewport_size({"width": width, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator(".scores th[scope=row]").all_inner_texts() == ["xe", "rl\nagainst xe"]
    first = page.locator(".scores tbody tr:last-child td").first
    assert first.inner_text().split()[0] == f"{cider:.1f}" and first.bounding_box()["x"] + 80 < width
    verdict = page.locator(".verdict")
    assert f" to {cider:.1f} (" in verdict.inner_text() and verdict.bounding_box()["y"] < 400
    assert page.locator("h1").inner_text() == demo_run.name
    assert page.locator("h3").all_inner_texts() == ["Worst texts", "Most changed by RL", "Best texts"]
    shown = [
        float(card.locator("dt").last.inner_text().split()[-1]) for card in page.locator("article").all()
    ]
    assert min(shown) == shown[0] < cider < shown[2]
    assert (page.locator(".grid img").count(), page.locator("article img").count()) == (8, 3)
    assert page.locator("article").first.locator("li").count() == 5
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.requested == [(tmp_path / "report.html").as_uri()] and not page.complaints


def test_several_runs_and_hostile_text(demo_run, hostile, page, tmp_path):
    stage = shutil.copytree(demo_run / "rl", tmp_path / "_<img src=x onerror=alert(1)> $\\bad$")
    (stage / "generate-test.txt").write_text(f"H-0\t-1\t{HOSTILE}\nH-1\t-1\t{HOSTILE}\n")
    lines = (stage / "history.jsonl").read_text().splitlines()
    (stage / "history.jsonl").write_text(
        "\n".join([json.dumps(json.loads(lines[0]) | {"data": str(hostile.data)}), *lines[1:]])
    )
    osct("report", demo_run, stage, "--out", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("table.scores").count() == 2
    card = page.locator("article").last
    assert card.locator("li").inner_text() == HOSTILE and "<script>" in card.locator("dd").inner_text()
    assert (
        stage.name in card.locator("dt").inner_text()
        and "<img src=x" in card.locator("figcaption").inner_text()
    )
    assert page.locator("script, [onerror]").count() == 0 and len(page.requested) == 1 and not page.complaints


def test_the_history_agrees_with_the_checkpoint_and_tensorboard(demo_run):
    xe, rl = (read_history(demo_run / stage / "history.jsonl").records for stage in ("xe", "rl"))
    best = torch.load(demo_run / "xe/checkpoint_best.pt")["extra_state"]["best"]
    assert [(record["updates"], record["cider"]) for record in xe["valid"]] == [(80, best)]
    assert 0 < rl["train"][0]["seconds"] < rl["train"][1]["seconds"]
    (events,) = (demo_run / "board/train_inner").iterdir()
    content, logged = events.read_bytes(), {}
    while content:
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        logged |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    for record in rl["train"]:
        for name in ("reward", "kl", "weight", "weight_max", "bad_endings"):
            assert logged[record["updates"], name] == pytest.approx(record[name], abs=1e-3)


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(UserError, match=r"has no history\.jsonl"):
        osct("report", tmp_path, "--out", tmp_path / "report.html")


def notes_of(run, page, *others):
    osct("report", run, *others, "--out", run / "report.html", "--gallery", 3)
    page.goto((run / "report.html").as_uri())
    return " ".join(page.locator(".scores .note").all_inner_texts())


@pytest.fixture
def moved(demo_run, tmp_path):
    """The run, as if its photos had been in a place that is gone."""
    run = shutil.copytree(demo_run, tmp_path / "moved", ignore=shutil.ignore_patterns("checkpoint_last.pt"))
    for file in run.glob("data/*.jsonl"):
        file.write_text(file.read_text().replace(str(demo_run), "/gone/run"))
    return run


def test_a_moved_run_keeps_its_photos_and_doubtful_rows_get_notes(moved, page):
    assert notes_of(moved, page) == "" and page.locator("article img").count() == 3
    texts = moved / "rl/generate-test.txt"
    whole = texts.read_text()
    for changed, note in (
        (whole[: whole.index("H-5\t")], "of the 20 images"),
        (re.sub(r"(?m)^(T-\d+\t)", r"\1emu ", whole), "from other data"),
        (whole + "H-99\t-1\ta\n", "from other data"),
    ):
        texts.write_text(changed)
        assert note in notes_of(moved, page)
    texts.write_text(whole)
    os.utime(texts, (0, 0))
    with locked(moved / "xe/.lock", ""):
        assert re.search("still training.*older than its checkpoint", notes_of(moved, page))


def test_each_rl_stage_is_set_against_its_own_warm_start_and_all_fit_on_paper(
    demo_run, moved, page, tmp_path
):
    (moved / "xe/generate-test.txt").write_text("".join(f"H-{row}\t-1\ta\n" for row in range(20)))
    for seed in range(17):
        shutil.copytree(
            moved / "rl",
            moved / f"a-run-whose-name-differs-only-at-{seed}-in-the-middle-of-it",
            ignore=shutil.ignore_patterns("*.pt"),
        )
    notes_of(moved, page, demo_run)
    verdicts = page.locator(".verdict").all_inner_texts()
    assert len(verdicts) == 19 and all("raised test CIDEr from 0.0" in verdict for verdict in verdicts[:18])
    assert "from 0.0" not in verdicts[18]
    lines = page.locator(".legend line").evaluate_all("lines => lines.map(line => line.outerHTML)")
    assert len({*lines}) == len({*page.locator(".legend li").all_inner_texts()}) == 21
    assert page.locator(".grid img").first.bounding_box()["height"] > 150
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})
    assert all(table.bounding_box()["width"] <= 688 for table in page.locator("table").all())
