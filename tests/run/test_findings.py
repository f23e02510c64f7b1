from pathlib import Path
from types import SimpleNamespace

import pytest

from osct_plugin.history import History
from osct_plugin.run.findings import Gain, find_problems
from osct_plugin.run.trained import Trained


def problems(
    photos=6000, unknown=0, different=200, labels=200, after=60, interval=(2, 9), weight=1, arch="m_small"
):
    def stage(name, role, cider, parent):
        past = History({}, {"train": [], "valid": [{"updates": 9, "cider": cider}], "warning": []})
        return Trained(Path(name), role, arch, past, parent, {"cider": 1}, "cider")

    counts = {"train": {"images": photos}, "valid": {"tokens": 100, "unknown_tokens": unknown}}
    texts = {
        name: {row: f"text {row % count}" for row in range(200)}
        for name, count in (("xe", different), ("rl", 200))
    }
    images = {row: SimpleNamespace(references=[f"label {row % labels}"]) for row in range(200)}
    stages = [stage("xe", "warm_start", 50, None), stage("rl", "rl", after, Path("xe"))]
    gains = [Gain("rl", "test", "CIDEr", weight, 50, 55, interval)]
    manifest = SimpleNamespace(counts=counts, warnings=[])
    return [*map(str, find_problems(stages, manifest, SimpleNamespace(images=images), texts, gains))]


def test_a_good_run_has_no_warning_even_if_its_references_repeat():
    assert problems() == problems(different=3, labels=3) == problems(interval=(-9, -2), weight=-1) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"photos": 100}, "100 photos are too few for a model from scratch"),
        ({"photos": 2000, "arch": "convcap"}, "--model convcap_small"),
        ({"unknown": 60}, "--vocabulary subwords"),
        ({"different": 4}, "xe writes the same text for many photos: it has 4 different texts for 200"),
        ({"after": 49}, "no better than the warm start on validation: 49.0 against 50.0"),
        ({"interval": (-1, 9)}, "beyond the noise of these test photos"),
        ({"interval": (-40, -30)}, "did harm"),
        ({"weight": -1}, "did harm"),
    ],
)
def test_each_problem_is_named_alone(change, words):
    (problem,) = problems(**change)
    assert words in problem
