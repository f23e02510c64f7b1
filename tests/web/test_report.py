import json
import shutil
import struct

import pytest
import torch
from tensorboardX.proto.event_pb2 import Event

from helpers import HOSTILE, osct
from osct_plugin.errors import UserError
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
    assert page.locator(".scores th[scope=row]").all_inner_texts() == ["xe", "rl"]
    assert page.locator(".scores tr:last-child td").nth(3).inner_text().split()[0] == f"{cider:.1f}"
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
