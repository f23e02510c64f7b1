"""Write a small checkpoint to share, with its prior and without optimiser or behaviour policy."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a checkpoint from fairseq-train")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the file to write")


def run(args: Namespace) -> None:
    from osct_plugin.inference.export import export

    export(args.model, args.out)
    after, before = (path.stat().st_size / 1e6 for path in (args.out, args.model))
    if args.out.is_file():
        print(f"Wrote {args.out}: {after:.1f} MB, from {before:.1f} MB")
