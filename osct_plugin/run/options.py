"""The options of `osct train`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from osct_plugin.data.options import DataOptions
from osct_plugin.metrics.names import METRICS
from osct_plugin.metrics.options import metric_names
from osct_plugin.options import AnyPath, Flag, above_zero, positive, whole

BUILT_IN_RECIPES = ("default", "paper")
_of_recipe = partial(Flag, group="with --recipe FILE.yaml")


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _seeds(text: str) -> list[int]:
    return [*map(whole, _words(text))]


@dataclass(frozen=True)
class TrainOptions(DataOptions):
    source: Annotated[
        AnyPath, Flag("a caption file, a dataset folder or a DATA folder", "SOURCE", Path, positional=True)
    ]
    out: Annotated[
        AnyPath | None, Flag("the folder to write (default: runs/ and SOURCE's name)", "RUN", Path)
    ] = None
    _: KW_ONLY
    model: Annotated[
        AnyPath | None,
        Flag(
            "an architecture such as convcap or convcap_small, or a pretrained captioner's name or folder",
            "NAME",
        ),
    ] = None
    from_: Annotated[AnyPath | None, Flag("tune this model on the new data", "CHECKPOINT", Path)] = None
    reward: Annotated[
        str | None,
        Flag(
            "terms joined by commas, each NAME or NAME=WEIGHT: cider, bleu4, rouge_l or FILE.py:FUNCTION",
            "SPEC",
        ),
    ] = None
    prompt: Annotated[str | None, Flag("what a pretrained captioner is asked", "TEXT")] = None
    minutes: Annotated[
        float | None, Flag("a budget for all that follows feature extraction", "N", above_zero)
    ] = None
    effort: Annotated[float, Flag("plan X times the usual work", "X", above_zero)] = 1.0
    recipe: Annotated[
        AnyPath, Flag("a file of variants to compare, or paper for the exact RL of Yan et al.", "FILE.yaml")
    ] = "default"
    batch_size: Annotated[
        int | None,
        Flag("the most examples in one pass, if memory runs out; the plan's batch is kept", "N", positive),
    ] = None
    metrics: Annotated[Sequence[str], Flag("the test scores, as in osct score", "M,M", metric_names)] = (
        METRICS
    )
    dry_run: Annotated[bool, Flag("print the plan and its commands, and write nothing")] = False
    json: Annotated[bool, Flag("print the results, or the plan, as JSON")] = False

    variants: Annotated[
        Sequence[str] | None, _of_recipe("only these; the first is the one to beat", "V,V", _words)
    ] = None
    seeds: Annotated[Sequence[int] | None, _of_recipe("in place of the file's", "N,N", _seeds)] = None
    profile: Annotated[str | None, _of_recipe("one of the file's profiles, such as smoke", "NAME")] = None

    @property
    def run(self) -> Path:
        source, recipe = Path(self.source), Path(self.recipe).stem
        name = source.resolve().name if source.is_dir() else source.stem
        return Path(self.out or Path("runs", name if recipe == "default" else f"{name}-{recipe}"))
