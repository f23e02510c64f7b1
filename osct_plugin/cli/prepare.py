"""Turn captions and photos into a DATA folder for fairseq."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tabulate import tabulate

from osct_plugin.cli.arguments import positive


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source", type=Path, metavar="SOURCE", help="a caption file or dataset folder; its format is detected"
    )
    add("--out", type=Path, required=True, metavar="DATA", help="the folder to write")
    add("--images", type=Path, metavar="DIR", help="where the photos are (default: anywhere below SOURCE)")
    add(
        "--extractor",
        default="facebook/dinov2-small",
        metavar="NAME",
        help="a Hugging Face vision model, or 'patches' for raw pixels (default: %(default)s)",
    )
    add("--grid", type=positive, default=3, metavar="N", help="keep N x N regions (default: %(default)s)")
    add("--image-size", type=positive, metavar="PIXELS", help="default: the extractor's own")
    add("--min-count", type=positive, default=5, metavar="N", help="rarer words are unknown (default: 5)")
    add("--max-length", type=positive, metavar="N", help="in tokens (default: fits 99.5%% of the references)")
    add("--join-captions", action="store_true", help="join an image's captions into one long reference")
    add("--skip-missing", action="store_true", help="leave out images whose photo is missing")
    add("--seed", type=int, default=1, help="for drawn splits and --join-captions (default: %(default)s)")


def run(args: Namespace) -> None:
    from osct_plugin.data import selection
    from osct_plugin.data.captions import read_captions

    images = selection.with_splits(selection.with_words(read_captions(args.source)), args.seed)
    root = args.images or (args.source if args.source.is_dir() else args.source.parent)
    images = selection.with_files(images, root, args.skip_missing)
    if args.join_captions:
        images = [selection.joined(image, args.seed) for image in images]

    from osct_plugin.data.extractors import build_extractor
    from osct_plugin.data.prepare import prepare

    extractor = build_extractor(args.extractor, args.grid, args.image_size)
    manifest = prepare(images, extractor, args.out, args.min_count, args.max_length)
    rows = [
        {
            "split": split,
            "images": count["images"],
            "references": count["references"],
            "mean tokens": count["tokens"] / count["references"],
            "unknown %": 100 * count["unknown_tokens"] / count["tokens"],
            f"cut at {manifest.max_length} tokens": count["cut_references"],
        }
        for split, count in manifest.counts.items()
    ]
    print(tabulate(rows, headers="keys", floatfmt=".1f"))
