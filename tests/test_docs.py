"""The docs' links lead somewhere, and the contributor's examples work."""

import re

import pytest
import torch

from helpers import ROOT, batch, build, generate

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_example_model_prior_and_reward_train_and_generate_together(animals):
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/contributing.md").read_text(), re.DOTALL):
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
