"""Write one HTML file with the scores, curves and texts of one run or several."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from osct_plugin.cli.arguments import metric_names, positive, whole
from osct_plugin.errors import require
from osct_plugin.files import check_outputs, write_text
from osct_plugin.metrics.names import QUICK_METRICS
from osct_plugin.sources.example import SPLITS
from osct_plugin.web import GALLERY


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="the --out of osct train, or a --save-dir")
    add("--out", type=Path, required=True, metavar="FILE.html", help="the file to write")
    add("--split", choices=SPLITS, default="test", help="reads generate-SPLIT.txt (default: %(default)s)")
    add("--data", type=Path, metavar="DATA", help="the DATA folder, if it has moved since training")
    quick = ",".join(QUICK_METRICS)
    add("--metrics", type=metric_names, default=quick, metavar="M,M", help=f"as in osct score ({quick})")
    add(
        "--gallery", type=positive, default=GALLERY, metavar="N", help="images to show (default: %(default)s)"
    )
    add(
        "--seed",
        type=whole,
        default=1,
        help="for the bootstrap, and ties in the gallery (default: %(default)s)",
    )


def run(args: Namespace) -> None:
    from osct_plugin.web.report import build_report, render_report
    from osct_plugin.web.runs import find_stages

    is_page = args.out.suffix.lower() in (".html", ".htm") or (args.out.exists() and not args.out.is_file())
    require(is_page, f"--out {args.out} must end in .html.")
    report = build_report(find_stages(args.runs), args.split, args.data, args.metrics, args.seed)
    check_outputs(args.out)
    write_text(args.out, render_report(report, args.metrics, args.gallery, args.seed))
    print(f"Wrote {args.out}")
