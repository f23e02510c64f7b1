"""A DATA folder and checkpoints of each stored format must open whole in every later release.

`fixtures/format1` holds 20 prepared demo scenes and what `fairseq-train` made of them. Never rewrite it.
"""

import shutil

import torch

from helpers import PLUGIN, ROOT, logged, train
from programs import command

FIXTURE = ROOT / "tests/fixtures/format1"


def test_format_1_generates_what_it_did():
    output = command(
        "fairseq-generate", "data", *PLUGIN, "--path", "offpolicy.pt", "--beam", 2, cwd=FIXTURE, fresh=True
    ).stdout
    texts = [line.split("\t")[2] for line in output.splitlines() if line.startswith("H-")]
    assert texts == (FIXTURE / "generated.txt").read_text().splitlines()


def test_format_1_resumes(tmp_path):
    shutil.copy(FIXTURE / "offpolicy.pt", tmp_path / "checkpoint_last.pt")
    flags = ["--criterion", "offpolicy_scst", "--behaviour-path", FIXTURE / "gru.pt", "--lr", "1e-3"]
    sizes = ["--width", 8, "--feed-forward-width", 8]
    result = train(FIXTURE / "data", tmp_path, *flags, *sizes, "--max-update", 3)
    assert logged(result, "valid")[-1]["valid_num_updates"] == 3
    optimiser = torch.load(tmp_path / "checkpoint_last.pt")["task_state"]["tracking_policy"]["optimiser"]
    assert optimiser["state"][0]["step"] == 3
