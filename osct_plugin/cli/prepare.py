"""Turn captions, with photos or their features, into a DATA folder for fairseq."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tabulate import tabulate

from osct_plugin.cli.arguments import add_column_arguments, add_language_argument, options_from, positive
from osct_plugin.pipeline.prepare import MIN_COUNT, Prepared, PrepareOptions, prepare


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a caption file or dataset folder, in any format")
    add("--out", type=Path, required=True, metavar="DATA", help="the folder to write")
    add_options(parser, planned=False)


def add_options(parser: ArgumentParser, planned: bool) -> None:
    """The options that `osct train` shares. If `planned`, its plan chooses some of their defaults."""

    def default(usual: object) -> str:
        return "(default: the plan chooses)" if planned else f"(default: {usual})"

    add = parser.add_argument
    add("--images", type=Path, metavar="DIR", help="where the photos are (default: anywhere below SOURCE)")
    add("--skip-missing", action="store_true", help="leave out images without a readable photo or features")
    add("--seed", type=int, default=1, help="for all that is drawn at random (default: %(default)s)")

    captions = parser.add_argument_group("captions")
    add_column_arguments(captions)
    add = captions.add_argument
    add("--group-column", metavar="NAME", help="such as a patient's id: its images are drawn into one split")
    add_language_argument(captions)
    about = (
        f"words, subwords, or a checkpoint whose own to use (default: {'subwords' if planned else 'words'})"
    )
    add("--vocabulary", metavar="KIND", help=about)
    add("--no-restval", action="store_true", help="leave Karpathy's restval images out of training")
    min_count, about = (
        None if planned else MIN_COUNT,
        f"rarer words are unknown, or in pieces {default(MIN_COUNT)}",
    )
    add("--min-count", type=positive, default=min_count, metavar="N", help=about)
    add("--max-length", type=positive, metavar="N", help="in tokens (default: fits 99.5%% of the references)")
    add("--join-captions", action="store_true", help="join an image's captions into one long reference")

    add = parser.add_argument_group("features").add_argument
    add(
        "--extractor",
        metavar="NAME",
        help="a Hugging Face vision model or detector, or 'patches' for raw pixels "
        f"{default('facebook/dinov2-small')}; with --features, your name for what made them",
    )
    add(
        "--image-size",
        type=lambda text: text if text == "native" else positive(text),
        metavar="PIXELS",
        help="squeeze photos to this square, or 'native' to keep their size (default: the extractor's own)",
    )
    add("--grid", type=positive, metavar="N", help="keep N x N regions (default: 3)")
    add(
        "--pooling",
        choices=["mean", "max", "summary"],
        help="within a cell of the grid; summary is mean, after SigLIP's own vector (default: mean)",
    )
    add("--regions", type=positive, metavar="N", help="keep a detector's N surest regions (default: 50)")
    about = f"auto is bfloat16 where the hardware has it {default('float32')}"
    add("--extractor-precision", choices=["float32", "auto"], help=about)
    about = "import TSV, NumPy or HDF5 files or folders, or reuse a DATA folder's"
    add("--features", type=Path, nargs="+", metavar="PATH", help=about)
    add("--feature-lists", type=Path, nargs="+", metavar="FILE", help="each DenseCap file's list of paths")


def call(args: Namespace) -> Prepared:
    return prepare(args.source, args.out, options_from(args, PrepareOptions))


def run(args: Namespace) -> None:
    prepared = call(args)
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
