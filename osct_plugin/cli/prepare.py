"""Turn captions, with photos or their features, into a DATA folder for fairseq."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tabulate import tabulate

from osct_plugin.cli.arguments import add_column_arguments, columns_of, positive
from osct_plugin.data import selection, staging
from osct_plugin.data.captions import read_captions
from osct_plugin.data.folder import DataFolder
from osct_plugin.errors import require

if TYPE_CHECKING:
    from osct_plugin.data.features import FeatureSource
    from osct_plugin.data.prepare import TextSummary

_FOR_PHOTOS = ("image_size", "grid", "pooling", "regions")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source", type=Path, metavar="SOURCE", help="a caption file or dataset folder; its format is detected"
    )
    add("--out", type=Path, required=True, metavar="DATA", help="the folder to write")
    add("--images", type=Path, metavar="DIR", help="where the photos are (default: anywhere below SOURCE)")
    add("--skip-missing", action="store_true", help="leave out images without a readable photo or features")
    add("--seed", type=int, default=1, help="for drawn splits and --join-captions (default: %(default)s)")

    captions = parser.add_argument_group("captions")
    add_column_arguments(captions)
    add = captions.add_argument
    add("--no-restval", action="store_true", help="leave Karpathy's restval images out of training")
    add("--min-count", type=positive, default=5, metavar="N", help="rarer words are unknown (default: 5)")
    add("--max-length", type=positive, metavar="N", help="in tokens (default: fits 99.5%% of the references)")
    add("--join-captions", action="store_true", help="join an image's captions into one long reference")

    add = parser.add_argument_group("features").add_argument
    add(
        "--extractor",
        metavar="NAME",
        help="a Hugging Face vision model or detector, or 'patches' for raw pixels "
        "(default: facebook/dinov2-small); with --features, your name for what made them",
    )
    add(
        "--image-size",
        type=lambda text: text if text == "native" else positive(text),
        metavar="PIXELS",
        help="squeeze photos to this square, or 'native' to keep their size (default: the extractor's own)",
    )
    add("--grid", type=positive, metavar="N", help="keep N x N regions (default: 3)")
    add("--pooling", choices=["mean", "max"], help="within a cell of the grid (default: mean)")
    add("--regions", type=positive, metavar="N", help="keep a detector's N surest regions (default: 50)")
    add(
        "--features",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="import TSV, NumPy or HDF5 files or folders, or reuse a DATA folder's",
    )
    add("--feature-lists", type=Path, nargs="+", metavar="FILE", help="each DenseCap file's list of paths")


def run(args: Namespace) -> None:
    from osct_plugin.data.prepare import summarise, write_folder

    for name in _FOR_PHOTOS if args.features else ("feature_lists",):
        state = "with" if args.features else "without"
        require(
            not vars(args)[name], f"--{name.replace('_', '-')} has no use {state} --features. Leave it out."
        )
    staging.check_destination(args.out)
    chosen = selection.Selection(read_captions(args.source, columns_of(args)), not args.no_restval)
    chosen.keep_those_with_words()
    chosen.settle_splits(args.seed)
    root = args.images or (args.source if args.source.is_dir() else args.source.parent)
    if args.features:
        from osct_plugin.data import importers

        found = importers.match_entries(
            chosen.images, importers.index_features(args.features, args.feature_lists or ())
        )
        entries = chosen.keep_found(found, f"features in {args.features[0]}", "--features", args.skip_missing)
        origin = importers.prepared_among(args.features)
        require(not (origin and args.extractor), f"{origin} names its own extractor. Leave out --extractor.")
        reused = DataFolder(origin).manifest.extractor if origin else None
        chosen.note_photos(root if reused and not reused.get("imported") else args.images)
    else:
        photos = chosen.keep_those_with_photos(root, args.skip_missing)
    images = (
        [selection.joined(image, args.seed) for image in chosen.images]
        if args.join_captions
        else chosen.images
    )
    text = summarise(images, args.min_count, args.max_length)

    if args.features:
        features = importers.imported_features(entries, args.extractor)
        features = replace(features, identity=reused or features.identity)
    else:
        from osct_plugin.data.extractors import DEFAULT_MODEL, ExtractorOptions, build_extractor

        options = ExtractorOptions(
            args.extractor or DEFAULT_MODEL, *(vars(args)[name] for name in _FOR_PHOTOS)
        )
        features = build_extractor(options).source(photos)
    write_folder(args.out, images, text, features)
    _print_summary(args.out, text, features, chosen.skipped)


def _print_summary(out: Path, text: "TextSummary", features: "FeatureSource", skipped: list[str]) -> None:
    rows = [
        {
            "split": split,
            "images": count["images"],
            "references": count["references"],
            "mean tokens": count["tokens"] / count["references"],
            "longest": count["longest"],
            "unknown %": 100 * count["unknown_tokens"] / count["tokens"],
            f"cut at {text.max_length} tokens": count["cut_references"],
        }
        for split, count in text.counts.items()
    ]
    regions = " to ".join(map(str, sorted({min(features.counts), max(features.counts)})))
    print(f"Wrote {out}\n{tabulate(rows, headers='keys', floatfmt='.1f')}")
    print(f"Vocabulary: {len(text.vocabulary):,} words")
    print(
        f"Features: {regions} regions of width {features.width}{', with boxes' * features.has_boxes}, "
        f"from {features.identity['name']}"
    )
    print(f"Skipped: {'; '.join(skipped) or 'nothing'}")
