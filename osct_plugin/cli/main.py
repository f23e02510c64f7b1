"""The entry point. Subcommands import what is slow only when they run, so that `--help` is instant."""

import argparse
import logging
from collections.abc import Sequence

from osct_plugin import __version__
from osct_plugin.cli import demo_data, estimate_lm, prepare, score
from osct_plugin.errors import UserError, report_user_errors

COMMANDS = {"demo-data": demo_data, "prepare": prepare, "score": score, "estimate-lm": estimate_lm}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("osct", description="Data and scores for self-critical captioning.")
    parser.add_argument("--version", action="version", version=f"osct {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    report_user_errors()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("osct_plugin").setLevel(logging.INFO)
    args = build_parser().parse_args(argv)
    try:
        args.run(args)
    except OSError as error:
        raise UserError(f"{error}. Check the path, its permissions and the free space.") from error
