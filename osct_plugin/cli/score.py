"""Score captions against references: BLEU, METEOR, ROUGE-L and CIDEr-D."""

import json
import logging
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from os.path import commonprefix
from pathlib import Path

from tabulate import tabulate

from osct_plugin.cli.arguments import positive
from osct_plugin.data.hypotheses import HypothesisFile
from osct_plugin.metrics import readability
from osct_plugin.metrics.scores import BLEU, METRICS, Scores, score

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--references", type=Path, required=True, metavar="R", help="a DATA folder or a caption file")
    add(
        "--hypotheses",
        type=Path,
        nargs="+",
        required=True,
        metavar="H",
        help="fairseq-generate output or COCO results JSON, a file for each system",
    )
    add("--split", metavar="S", help="train, valid or test (default for DATA: the one generated, or test)")
    add("--metrics", type=_metrics, default=METRICS, metavar="M,M", help=f"among {', '.join(METRICS)}")
    add("--perplexity-lm", type=Path, metavar="FILE", help="a KenLM model, for the texts' perplexity")
    add("--json", action="store_true", help="print JSON, keyed by system if there are several")
    add("--out", type=Path, metavar="FILE", help="write that JSON to a file too")
    add("--examples", type=positive, metavar="N", help="print the texts of N images above the table")


def run(args: Namespace) -> None:
    from osct_plugin.data.references import read_references
    from osct_plugin.metrics.language_model import LanguageModel

    model = args.perplexity_lm and LanguageModel(args.perplexity_lm)
    paths = list(dict.fromkeys(args.hypotheses))
    files = [HypothesisFile(path) for path in paths]
    references = read_references(args.references, args.split, files)
    images = len(references.by_image)
    systems = {
        name: file.captions(references.by_image)
        for name, file in zip(system_names(paths), files, strict=True)
    }
    results = {}
    for name, captions in systems.items():
        if len(captions) < images:
            logger.warning("%s covers %d of %d images. Only those are scored.", name, len(captions), images)
        logger.info("Scoring %s", name)
        results[name] = score(captions, references.by_image, references.training_texts, args.metrics, model)

    as_json = json.dumps(results if len(results) > 1 else next(iter(results.values())), indent=2)
    if args.json:
        print(as_json)
    else:
        _print_examples(systems, references.by_image, args.examples or 0)
        _print_table(results, [*args.metrics, *(["perplexity"] if model else [])])
    if args.out:
        args.out.write_text(as_json + "\n", "utf-8")


def system_names(paths: list[Path]) -> list[str]:
    """Name each file by the parts of its path that are not the same in all, such as `xe` and `offpolicy`."""
    parts = [path.parts for path in paths]
    start, end = len(commonprefix(parts)), len(commonprefix([path[::-1] for path in parts]))  # noqa: RUF071
    names = ["/".join(path[start : len(path) - end]) for path in parts]
    return names if all(names) and len(set(names)) == len(names) else [str(path) for path in paths]


def _metrics(text: str) -> list[str]:
    known = {name.lower(): [name] for name in METRICS} | {"bleu": [*BLEU], "cider-d": ["CIDEr"]}
    try:
        return [name for wanted in text.lower().split(",") for name in known[wanted.strip()]]
    except KeyError as error:
        raise ArgumentTypeError(f"unknown metric {error}; choose among {', '.join(METRICS)}") from error


def _print_examples(systems: dict[str, dict[str, str]], references: dict[str, list[str]], count: int) -> None:
    shown = [key for key in references if all(key in captions for captions in systems.values())][:count]
    for key in shown:
        rows = [("reference", references[key][0]), *((name, texts[key]) for name, texts in systems.items())]
        print(key, tabulate(rows, tablefmt="plain", disable_numparse=True), "", sep="\n")


def _print_table(results: dict[str, Scores], metrics: list[str]) -> None:
    rows = []
    for name, scores in results.items():
        rows.append([name, *(scores[metric] for metric in metrics)])
        if scores["bad_endings"] and any(scores["stripped"].values()):
            rows.append([f"{name}, stripped", *(scores["stripped"].get(metric) for metric in metrics)])
    print(tabulate(rows, ["system", *metrics], floatfmt=".1f", missingval="-", disable_numparse=[0]))
    for name, scores in results.items():
        if scores["bad_endings"]:
            print(f"commonest bad endings of {name}: {readability.listed(scores['commonest_endings'])}")
    for signature in dict.fromkeys(scores["signature"] for scores in results.values()):
        print(f"signature: {signature}")
