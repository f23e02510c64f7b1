"""--reuse through fairseq's trainer."""

import torch

from helpers import logged, train
from osct_plugin.history import read_history


def test_an_update_has_a_step_for_each_use_and_resumes_exactly(animals, warm_start, tmp_path):
    flags = [
        "--criterion",
        "offpolicy_scst",
        "--reuse",
        3,
        "--update-freq",
        2,
        "--batch-size",
        4,
        "--samples",
        4,
    ]
    flags += [
        "--finetune-from-model",
        warm_start.checkpoint,
        "--lr",
        "1e-3",
        "--max-update",
        10,
        "--validations",
        1,
    ]
    whole = train(animals, tmp_path / "whole", *flags, "--save-interval-updates", 7)
    last = torch.load(tmp_path / "whole/checkpoint_last.pt")
    assert {state["step"] for state in last["last_optimizer_state"]["state"].values()} == {30}
    # A paced run saves between its validations without adding any.
    assert [line["valid_num_updates"] for line in logged(whole, "valid")] == [10]
    # After the first step, the samples are an earlier target's.
    (line,) = read_history(tmp_path / "whole/history.jsonl").records["train"]
    assert line["updates"] == 10 and 0.5 < line["weight"] < 0.999

    (tmp_path / "resumed").mkdir()
    (tmp_path / "whole/checkpoint_1_7.pt").rename(tmp_path / "resumed/checkpoint_last.pt")
    train(animals, tmp_path / "resumed", *flags)
    resumed = torch.load(tmp_path / "resumed/checkpoint_last.pt")
    torch.testing.assert_close(resumed["model"], last["model"], atol=0, rtol=0)
