"""Turn captions, with photos or their features, into a DATA folder for fairseq."""

from argparse import ArgumentParser, Namespace

from tabulate import tabulate

from osct_plugin import api
from osct_plugin.cli.arguments import add_options, options_from
from osct_plugin.data.options import PrepareOptions


def add_arguments(parser: ArgumentParser) -> None:
    add_options(parser, PrepareOptions)


def run(args: Namespace) -> None:
    prepared = api.prepare(**vars(options_from(args, PrepareOptions)))
    text, features = prepared.text, prepared.features
    rows = [
        {
            "split": split,
            "images": count["images"],
            "references": count["references"],
            "mean tokens": count["tokens"] / max(count["references"], 1),
            "longest": count["longest"],
            "unknown %": 100 * count["unknown_tokens"] / max(count["tokens"], 1),
            f"cut at {text.max_length} tokens": count["cut_references"],
        }
        for split, count in text.counts.items()
    ]
    regions = " to ".join(map(str, sorted({min(features.counts), max(features.counts)})))
    print(f"Wrote {args.out}\n{tabulate(rows, headers='keys', floatfmt='.1f')}")
    print(f"Vocabulary: {len(text.vocabulary.ids):,} {'subwords' if text.vocabulary.subwords else 'words'}")
    print(
        f"Features: {regions} regions of width {features.width}{', with boxes' * features.has_boxes}, "
        f"from {features.identity['name']}"
    )
    print(f"Skipped: {'; '.join(prepared.skipped) or 'nothing'}")
