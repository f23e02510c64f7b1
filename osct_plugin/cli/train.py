"""Train a captioner, from captioned photos to a model, its scores and a report. Run it again to resume."""

import json
import logging
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from osct_plugin.cli import prepare
from osct_plugin.cli.arguments import above_zero, options_from
from osct_plugin.metrics.tables import number, span
from osct_plugin.progress import say, wrapped

if TYPE_CHECKING:
    from osct_plugin.pipeline.outcome import Outcome
    from osct_plugin.pipeline.train import Training

EXAMPLES = 3


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a caption file, a dataset folder or a DATA folder")
    add("--out", type=Path, metavar="RUN", help="the folder to write (default: runs/ and SOURCE's name)")
    about = "an architecture such as convcap or convcap_small, or a pretrained captioner's name or folder"
    add("--model", metavar="NAME", help=about)
    add("--from", type=Path, dest="from_", metavar="CHECKPOINT", help="tune this model on the new data")
    about = "terms joined by commas, each NAME or NAME=WEIGHT: cider, bleu4, rouge_l or FILE.py:FUNCTION"
    add("--reward", metavar="SPEC", help=about)
    add("--prompt", metavar="TEXT", help="what a pretrained captioner is asked")
    add("--minutes", type=above_zero, metavar="N", help="a budget for all that follows feature extraction")
    add("--effort", type=above_zero, default=1.0, metavar="X", help="plan X times the usual work")
    about = "paper is the exact RL of the off-policy paper, by Yan et al."
    add("--recipe", choices=["default", "paper"], default="default", help=about)
    add("--dry-run", action="store_true", help="print the plan and its commands, and write nothing")
    add("--json", action="store_true", help="print the results, or the plan, as JSON")
    prepare.add_options(parser, planned=True)


def call(args: Namespace) -> dict[str, Any]:
    training = _training(args)
    return training.dry_run() if args.dry_run else training.run().results


def run(args: Namespace) -> None:
    for name in ("osct_plugin.tasks", "osct_plugin.metrics"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        if args.json:
            print(json.dumps(call(args), indent=2))
        elif args.dry_run:
            print("\n\n".join(f"# {stage['name']}\n{stage['command']}" for stage in call(args)["stages"]))
        else:
            _print_outcome(_training(args).run())
    except KeyboardInterrupt:
        say("Stopped. Run the same command again to resume.")
        raise


def _training(args: Namespace) -> "Training":
    from osct_plugin.pipeline.plan import Wishes
    from osct_plugin.pipeline.prepare import PrepareOptions
    from osct_plugin.pipeline.train import Training

    return Training(args.source, args.out, options_from(args, Wishes), options_from(args, PrepareOptions))


def _print_outcome(outcome: "Outcome") -> None:
    report = outcome.report
    section = report.sections[0]
    images, systems = section.comparison.references.images, section.comparison.systems
    print(f"\n{_score_table(outcome)}")
    for gain in section.gains:
        print(wrapped(str(gain)))

    warm_start, rl = "xe", [*systems][-1]
    for key in list(images)[:EXAMPLES]:
        print(f"\n{_printable(key)}")
        for name in (warm_start, rl):
            print(wrapped(f"  {name:<10} {_printable(systems[name].printed(key))}", " " * 13))

    if section.findings:
        print()
    for finding in section.findings:
        print(wrapped(f"Warning: {finding}", "  "))
    model, page = (shlex.quote(str(outcome.run / name)) for name in ("model.pt", "report.html"))
    print(f"\nThe model is {outcome.best_stage}'s, the best on validation. The report is {page}.")
    print(f"Next: osct caption {model} PHOTO")


def _score_table(outcome: "Outcome") -> str:
    stages = outcome.report.stages
    _, *functions = stages[-1].goals
    others = functions or [
        name for name in ("BLEU-4", "METEOR") if outcome.results["model"][name] is not None
    ]
    rows = []
    for stage in stages:
        scores = outcome.results[stage.name]
        interval = scores.get("intervals", {}).get("CIDEr")
        row = [f"{stage.name} (reconstructs)" if "autoencoder" in stage.arch else stage.name]
        row.append(number(stage.metric, stage.best_validation) if stage.metric == stages[-1].metric else "-")
        row += [number("CIDEr", scores["CIDEr"]), span("CIDEr", interval) if interval else "-"]
        rows.append(row + [number(name, scores[name]) for name in others])
    validation = "valid CIDEr" if stages[-1].metric == "cider" else "valid reward"
    scored = "test CIDEr" if outcome.report.sections[0].comparison.split == "test" else "with a beam"
    header = ["stage", validation, scored, "95% interval", *others]
    return str(
        tabulate(
            rows, header, "plain", disable_numparse=True, colalign=["left", *["right"] * (len(header) - 1)]
        )
    )


def _printable(text: str) -> str:
    """The data's own text must not move the terminal's cursor."""
    return "".join(character if character.isprintable() else " " for character in text)
