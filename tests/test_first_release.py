"""Programs written against osct 0.1 keep working. `fixtures/release1` is from it: never rewrite it."""

import json
import re

import pytest
import torch

import interface
from helpers import ROOT, batch, build, generate

FIXTURE = ROOT / "tests/fixtures/release1"


def test_commands_flags_defaults_and_exported_names_remain():
    before, now = json.loads((FIXTURE / "interface.json").read_text()), interface.describe()
    assert len(before) > 200
    # A flag may gain a choice.
    now["osct prepare --pooling"][-1].remove("summary")
    assert {name: now.get(name) for name in before} == before


def test_scripts_and_configs_remain():
    experiments = "behaviour_policies convcap convergence headline importance_weights kl_weight priors"
    scripts = [
        f"experiments/{name}" for name in f"{experiments} rl_weight server_and_study truncation".split()
    ]
    configs = [
        f"prior_paper_{name}" for name in ("att_3gram", "att_4gram", "att_lstm", "ed_3gram", "ed_4gram")
    ]
    paths = [f"scripts/{name}.sh" for name in (*scripts, "quickstart", "setup", "test", "benchmark")]
    paths += [f"configs/{name}.yaml" for name in (*configs, "offpolicy_paper", "warm_start_paper")]
    assert [path for path in paths if not (ROOT / path).is_file()] == []


def test_the_example_model_prior_and_reward_train_and_generate_together(animals):
    for example in re.findall(r"```python\n(.*?)```", (FIXTURE / "contributing.md").read_text(), re.DOTALL):
        exec(example, {"__name__": "example"})
    run = build(animals, "--criterion", "brief_scst", "--prior", "whole", arch="elman_tiny")
    sample = batch(run, range(20))
    loss, _, log = run.criterion(run.model.train(), sample)
    loss.backward()
    assert run.model.decoder.recur.weight.grad.any()
    assert log["bad_endings"] <= log["cut"] and log["constrained"] > 0

    dictionary, scorer = run.task.target_dictionary, run.task.dataset("train").scorer
    stops = torch.full((20, 1, 3), dictionary.index("."))
    assert run.criterion.reward(stops, scorer, sample["references"]) == pytest.approx(
        torch.full((20, 1), -0.03)
    )

    # A model that wants to write "the" and end.
    run.model.decoder.output.bias.data[
        [dictionary.eos(), dictionary.index("the"), dictionary.index("cat")]
    ] = torch.tensor([30.0, 20, 19])
    run.model.eval()
    texts = {dictionary.string(found["tokens"]) for beams in generate(run, sample, beam=2) for found in beams}
    assert "cat" in texts and not any(text.endswith("the") for text in texts)
