"""Score captions against references, and compare systems."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from osct_plugin.cli.arguments import (
    add_column_arguments,
    add_language_argument,
    metric_names,
    options_from,
    positive,
    whole,
)
from osct_plugin.metrics.names import ALL_METRICS, METRICS
from osct_plugin.metrics.tables import score_table

if TYPE_CHECKING:
    from osct_plugin.pipeline.score import Scoring


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--references", type=Path, required=True, metavar="R", help="a DATA folder or a caption file")
    about = "each system's fairseq-generate output or caption file; the rest are compared with the first"
    add("--hypotheses", type=Path, nargs="+", required=True, metavar="H", help=about)
    add("--split", metavar="S", help="train, valid or test (default for DATA: the one generated, or test)")
    add_column_arguments(parser, hypotheses=True)
    add_language_argument(parser)
    known = ", ".join([*ALL_METRICS, "FILE.py:FUNCTION"])
    add("--metrics", type=metric_names, default=METRICS, metavar="M,M", help=f"all, or among {known}")
    add("--cider-corpus", type=Path, metavar="R", help="take CIDEr's document frequencies from these texts")
    add("--perplexity-lm", type=Path, metavar="FILE", help="a KenLM model, for the texts' perplexity")
    add("--resamples", type=positive, default=1000, metavar="N", help="of the bootstrap (default: 1000)")
    add("--seed", type=whole, default=1, help="of the bootstrap (default: %(default)s)")

    add = parser.add_argument_group("output").add_argument
    add("--format", choices=["text", "json", "markdown", "latex"], default="text", help="default: text")
    add("--json", action="store_const", const="json", dest="format", help="short for --format json")
    add("--examples", type=positive, metavar="N", help="print the texts of N images above the text table")
    add("--out", type=Path, metavar="FILE.json", help="write the scores as JSON too")
    add("--per-image", type=Path, metavar="FILE.csv", help="write each image's texts and scores")
    add("--coco-results", type=Path, metavar="FILE.json", help="write one system's file for the COCO server")


def call(args: Namespace) -> dict[str, Any]:
    return _score(args).as_json()


def run(args: Namespace) -> None:
    scoring = _score(args)
    if args.format == "json":
        print(json.dumps(scoring.as_json(), indent=2))
        return
    if args.format == "text":
        _print_examples(scoring, args.examples or 0)
    metrics = [*args.metrics, *(["perplexity"] if args.perplexity_lm else [])]
    print(score_table(scoring.results, metrics, args.format))


def _score(args: Namespace) -> "Scoring":
    from osct_plugin.pipeline.score import ScoreOptions, score

    return score(options_from(args, ScoreOptions))


def _print_examples(scoring: "Scoring", count: int) -> None:
    images, systems = scoring.references.images, scoring.systems
    in_all_systems = [key for key in images if all(key in texts for texts in systems.values())]
    for key in in_all_systems[:count]:
        rows = [("reference", text) for text in images[key].references[:1]]
        rows += [(name, texts[key]) for name, texts in systems.items()]
        print(key, tabulate(rows, tablefmt="plain", disable_numparse=True), "", sep="\n")
