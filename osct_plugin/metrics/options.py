"""The options of `osct score`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from osct_plugin.metrics.functions import is_function
from osct_plugin.metrics.names import ALL_METRICS, BLEU, METRICS
from osct_plugin.options import AnyPath, Flag, positive, whole
from osct_plugin.sources.options import HYPOTHESIS_COLUMN, LANGUAGE, CaptionOptions

_of_output = partial(Flag, group="output")


def metric_names(text: str) -> list[str]:
    known = {name.lower(): [name] for name in ALL_METRICS} | {
        "bleu": [*BLEU],
        "cider-d": ["CIDEr"],
        "all": [*ALL_METRICS],
    }
    try:
        groups = [
            [one] if is_function(one) else known[one.lower()] for one in map(str.strip, text.split(","))
        ]
        return [*dict.fromkeys(name for group in groups for name in group)]
    except KeyError as error:
        raise ValueError(
            f"unknown metric {error}; choose among {', '.join(ALL_METRICS)}, or FILE.py:FUNCTION"
        ) from error


@dataclass(frozen=True)
class ScoreOptions(CaptionOptions):
    references: Annotated[AnyPath, Flag("a DATA folder or a caption file", "R", Path)]
    hypotheses: Annotated[
        Sequence[AnyPath] | AnyPath,
        Flag(
            "each system's fairseq-generate output or caption file; the rest are compared with the first",
            "H",
            Path,
            many=True,
        ),
    ]
    _: KW_ONLY
    split: Annotated[
        str | None, Flag("train, valid or test (default for DATA: the one generated, or test)", "S")
    ] = None
    hypothesis_column: Annotated[str | None, HYPOTHESIS_COLUMN] = None
    language: Annotated[str | None, LANGUAGE] = None
    metrics: Annotated[
        Sequence[str], Flag(f"all, or among {', '.join(ALL_METRICS)}, FILE.py:FUNCTION", "M,M", metric_names)
    ] = METRICS
    cider_corpus: Annotated[
        AnyPath | None, Flag("take CIDEr's document frequencies from these texts", "R", Path)
    ] = None
    perplexity_lm: Annotated[
        AnyPath | None, Flag("a KenLM model, for the texts' perplexity", "FILE", Path)
    ] = None
    resamples: Annotated[int, Flag("of the bootstrap (default: 1000)", "N", positive)] = 1000
    seed: Annotated[int, Flag("of the bootstrap (default: 1)", parse=whole)] = 1

    format: Annotated[str, _of_output("default: text", choices=("text", "json", "markdown", "latex"))] = (
        "text"
    )
    json: Annotated[bool, _of_output("short for --format json")] = False
    examples: Annotated[
        int | None, _of_output("print the texts of N images above the text table", "N", positive)
    ] = None
    out: Annotated[AnyPath | None, _of_output("write the scores as JSON too", "FILE.json", Path)] = None
    per_image: Annotated[
        AnyPath | None, _of_output("write each image's texts and scores", "FILE.csv", Path)
    ] = None
    coco_results: Annotated[
        AnyPath | None, _of_output("write one system's file for the COCO server", "FILE.json", Path)
    ] = None
