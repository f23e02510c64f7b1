"""The options of `osct train`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from functools import partial
from pathlib import Path

from osct_plugin.data.options import DataOptions
from osct_plugin.metrics.options import METRICS, metric_names
from osct_plugin.priors.settings import RULE_DEFAULTS
from osct_plugin.util.options import (
    AnyPath,
    AnyPaths,
    above_zero,
    flag,
    non_negative,
    paths_of,
    positive,
    user_dir_flag,
)

BUILT_IN_RECIPES = ("default", "paper")
_of_recipe = partial(flag, group="with --recipe FILE.yaml")


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _seeds(text: str) -> list[int]:
    return [non_negative(word) for word in _words(text)]


@dataclass(frozen=True)
class TrainOptions(DataOptions):
    source: AnyPaths = flag(
        "caption files or datasets, or a DATA folder", "SOURCE", Path, MISSING, positional=True, many=True
    )
    out: AnyPath | None = flag(
        "the folder to write (default: runs/ and SOURCE's name, with any recipe's)", "RUN", Path
    )
    _: KW_ONLY
    model: AnyPath | None = flag("such as convcap or convcap_small, or a pretrained VLM", "NAME")
    from_: AnyPath | None = flag("tune this model on the new data", "CHECKPOINT", Path)
    reward: str | None = flag(
        "a sum, as NAME=WEIGHT,NAME: cider, bleu4, rouge_l, match or FILE.py:FUNCTION", "SPEC"
    )
    prompt: str | None = flag("what a VLM is asked; {column} is the example's field", "TEXT")
    repetition: str | None = flag(
        "the rule against repeating a run of words (default: ban, or penalty for paragraphs from scratch)",
        choices=list(RULE_DEFAULTS),
    )
    lr: float | None = flag("every stage's learning rate (default: each has its own)", "X", above_zero)
    minutes: float | None = flag("a budget for all that follows feature extraction", "N", above_zero)
    effort: float = flag("plan X times the usual work", "X", above_zero, 1.0)
    recipe: AnyPath = flag(
        "variants to compare, or paper for Yan et al.'s exact RL", "FILE.yaml", str, "default"
    )
    user_dir: AnyPath | None = user_dir_flag()
    batch_size: int | None = flag("the most examples in a forward pass, if memory runs out", "N", positive)
    metrics: Sequence[str] = flag("the test scores, as in osct score", "M,M", metric_names, METRICS)
    dry_run: bool = flag("print the plan and its commands, and write nothing", default=False)
    json: bool = flag("print the results, or the plan, as JSON", default=False)

    variants: Sequence[str] | None = _of_recipe("only these; the first is the one to beat", "V,V", _words)
    seeds: Sequence[int] | None = _of_recipe("in place of the file's", "N,N", _seeds)
    profile: str | None = _of_recipe("one of the file's profiles, such as smoke", "NAME")

    @property
    def run(self) -> Path:
        source = paths_of(self.source)[0]
        recipe = Path(self.recipe).stem
        name = source.resolve().name if source.is_dir() else source.stem
        return Path(self.out or Path("runs", name if recipe == "default" else f"{name}-{recipe}"))
