"""Score captions against references, and compare systems."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from tabulate import tabulate

from osct_plugin.cli.arguments import add_column_arguments, columns_of, metric_names, positive, whole
from osct_plugin.data.collector import collector_paused
from osct_plugin.data.hypotheses import HypothesisFile, coco_results, short_names
from osct_plugin.data.references import References, read_corpus, read_references
from osct_plugin.data.spreadsheet import write_csv
from osct_plugin.data.text_files import write_text
from osct_plugin.errors import require
from osct_plugin.metrics.names import ALL_METRICS, METRICS
from osct_plugin.metrics.tables import score_table

if TYPE_CHECKING:
    from osct_plugin.metrics.scores import Scored

Systems = dict[str, dict[str, str]]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--references", type=Path, required=True, metavar="R", help="a DATA folder or a caption file")
    add(
        "--hypotheses",
        type=Path,
        nargs="+",
        required=True,
        metavar="H",
        help="fairseq-generate output or a caption file, for each system; "
        "the rest are compared with the first",
    )
    add("--split", metavar="S", help="train, valid or test (default for DATA: the one generated, or test)")
    add_column_arguments(parser)
    add(
        "--metrics",
        type=metric_names,
        default=METRICS,
        metavar="M,M",
        help=f"all, or among {', '.join(ALL_METRICS)}",
    )
    add(
        "--cider-corpus", type=Path, metavar="R", help="take CIDEr's document frequencies from these captions"
    )
    add("--perplexity-lm", type=Path, metavar="FILE", help="a KenLM model, for the texts' perplexity")
    add(
        "--resamples",
        type=positive,
        default=1000,
        metavar="N",
        help="of the bootstrap (default: %(default)s)",
    )
    add("--seed", type=whole, default=1, help="of the bootstrap (default: %(default)s)")

    add = parser.add_argument_group("output").add_argument
    add("--format", choices=["text", "json", "markdown", "latex"], default="text", help="default: text")
    add("--json", action="store_const", const="json", dest="format", help="short for --format json")
    add("--examples", type=positive, metavar="N", help="print the texts of N images above the text table")
    add("--out", type=Path, metavar="FILE.json", help="write the scores as JSON too")
    add("--per-image", type=Path, metavar="FILE.csv", help="write each image's texts and scores")
    add("--coco-results", type=Path, metavar="FILE.json", help="write one system's file for the COCO server")


def run(args: Namespace) -> None:
    from osct_plugin.metrics.language_model import LanguageModel
    from osct_plugin.metrics.scores import Scorer

    paths = args.hypotheses
    require(
        len(paths) == 1 or not args.coco_results, "--coco-results is for one system. Give one --hypotheses."
    )
    taken = [
        path.resolve() for path in (args.references, *paths, args.cider_corpus, args.perplexity_lm) if path
    ]
    for out in filter(None, (args.out, args.per_image, args.coco_results)):
        require(
            out.resolve() not in taken, f"{out} is named twice, and would be overwritten. Name another file."
        )
        taken.append(out.resolve())
    model = args.perplexity_lm and LanguageModel(args.perplexity_lm)
    files = [HypothesisFile(path) for path in paths]
    references = read_references(args.references, args.split, files, columns_of(args))
    corpus = args.cider_corpus and read_corpus(args.cider_corpus)
    systems = {
        name: file.captions(references.images) for name, file in zip(short_names(paths), files, strict=True)
    }
    with collector_paused():
        scored = Scorer(references, args.metrics, model, corpus).score_all(systems, args.resamples, args.seed)

    results = {name: system.scores for name, system in scored.items()}
    as_json = json.dumps(results if len(results) > 1 else next(iter(results.values())), indent=2)
    if args.format == "text":
        _print_examples(systems, references, args.examples or 0)
    metrics = [*args.metrics, *(["perplexity"] if model else [])]
    print(as_json if args.format == "json" else score_table(results, metrics, args.format))
    if args.out:
        write_text(args.out, as_json + "\n")
    if args.per_image:
        _write_per_image(args.per_image, systems, scored)
    if args.coco_results:
        write_text(args.coco_results, json.dumps(coco_results(*systems.values())) + "\n")


def _print_examples(systems: Systems, references: References, count: int) -> None:
    shown = [key for key in references.images if all(key in captions for captions in systems.values())][
        :count
    ]
    for key in shown:
        rows = [("reference", references.images[key].references[0])]
        rows += [(name, texts[key]) for name, texts in systems.items()]
        print(key, tabulate(rows, tablefmt="plain", disable_numparse=True), "", sep="\n")


def _write_per_image(path: Path, systems: Systems, scored: dict[str, "Scored"]) -> None:
    metrics = [*dict.fromkeys(metric for system in scored.values() for metric in system.statistics)]
    rows = []
    for name, system in scored.items():
        found = {
            metric: statistics.by_image.round(4).tolist() for metric, statistics in system.statistics.items()
        }
        for row, key in enumerate(system.ids):
            rows.append(
                [name, key, systems[name][key], *(found[m][row] if m in found else "" for m in metrics)]
            )
    write_csv(path, ["system", "image", "caption", *metrics], rows)
