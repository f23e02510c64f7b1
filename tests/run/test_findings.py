from pathlib import Path
from types import SimpleNamespace

import pytest

from osct_plugin.history import History
from osct_plugin.run.findings import find_problems
from osct_plugin.run.runs import Stage


def problems(
    photos=6000, held_out=200, unknown=0, different=200, labels=200, after=60, low=2, arch="m_small"
):
    def stage(name, criterion, cider):
        records = {"train": [], "valid": [{"updates": 9, "cider": cider}]}
        return Stage(name, Path(name), History({"arch": arch, "criterion": criterion}, records))

    split = {"images": held_out, "tokens": 100, "unknown_tokens": unknown}
    counts = {"train": split | {"images": photos}, "valid": split, "test": split}
    texts = {row: f"text {row % different}" for row in range(200)}
    images = {row: SimpleNamespace(references=[f"label {row % labels}"]) for row in range(200)}
    comparison = SimpleNamespace(
        split="test",
        data=SimpleNamespace(manifest=SimpleNamespace(counts=counts, warnings=[])),
        references=SimpleNamespace(images=images),
        systems={"xe": texts, "rl": texts},
    )
    scores = {"xe": {}, "rl": {"against": {"CIDEr": {"interval": [low, 9]}}}}
    stages = [stage("xe", "cross_entropy", 50), stage("rl", "scst", after)]
    return [str(finding) for finding in find_problems(stages, comparison, scores)]


def test_a_good_run_has_no_warning_even_if_its_references_repeat():
    assert problems() == problems(different=3, labels=3) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"photos": 100}, "100 photos are too few for a model from scratch"),
        ({"photos": 2000, "arch": "convcap"}, "--model convcap_small"),
        ({"unknown": 60}, "--vocabulary subwords"),
        ({"different": 4}, "4 different texts for 200, and the commonest serves 50"),
        ({"after": 49}, "no better than the warm start on validation: 49.0 against 50.0"),
        ({"low": -1}, "beyond the noise"),
        ({"held_out": 8}, "valid split has 8 and the test split has 8"),
    ],
)
def test_each_problem_is_named_alone(change, words):
    (problem,) = problems(**change)
    assert words in problem
