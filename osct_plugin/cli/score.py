"""Score captions against references, and compare systems."""

import json
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from tabulate import tabulate

from osct_plugin.cli.arguments import add_options, options_from
from osct_plugin.metrics.options import ScoreOptions
from osct_plugin.metrics.tables import score_table

if TYPE_CHECKING:
    from osct_plugin.metrics.scoring import Scoring


def add_arguments(parser: ArgumentParser) -> None:
    add_options(parser, ScoreOptions)


def run(args: Namespace) -> None:
    from osct_plugin.metrics.scoring import score_files

    options = options_from(args, ScoreOptions)
    scoring = score_files(options)
    if options.json or options.format == "json":
        print(json.dumps(scoring.as_json(), indent=2))
        return
    if options.format == "text":
        _print_examples(scoring, options.examples or 0)
    metrics = [*options.metrics, *(["perplexity"] if options.perplexity_lm else [])]
    print(score_table(scoring.results, metrics, options.format))


def _print_examples(scoring: "Scoring", count: int) -> None:
    images, systems = scoring.references.images, scoring.systems
    in_all_systems = [key for key in images if all(key in texts for texts in systems.values())]
    for key in in_all_systems[:count]:
        rows = [("reference", text) for text in images[key].references[:1]]
        rows += [(name, texts[key]) for name, texts in systems.items()]
        print(key, tabulate(rows, tablefmt="plain", disable_numparse=True), "", sep="\n")
