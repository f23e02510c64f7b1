"""Arguments that the subcommands share."""

from argparse import ArgumentTypeError, Namespace, _ActionsContainer
from contextlib import suppress
from dataclasses import fields
from typing import TypeVar

from osct_plugin.metrics.functions import is_function
from osct_plugin.metrics.names import ALL_METRICS, BLEU
from osct_plugin.sources.captions.record import Columns

Options = TypeVar("Options")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def whole(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"expected a whole number from 0, not {text!r}")
    return int(text)


def above_zero(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise ArgumentTypeError(f"expected a number above 0 and below a million, not {text!r}")


def options_from(args: Namespace, options: type[Options]) -> Options:
    """A dataclass whose fields are named as the flags are."""
    return options(**{field.name: getattr(args, field.name) for field in fields(options)})  # type: ignore[arg-type]


def metric_names(text: str) -> list[str]:
    known = {name.lower(): [name] for name in ALL_METRICS} | {
        "bleu": [*BLEU],
        "cider-d": ["CIDEr"],
        "all": [*ALL_METRICS],
    }
    try:
        groups = [
            [one] if is_function(one) else known[one.lower()] for one in map(str.strip, text.split(","))
        ]
        return [*dict.fromkeys(name for group in groups for name in group)]
    except KeyError as error:
        raise ArgumentTypeError(
            f"unknown metric {error}; choose among {', '.join(ALL_METRICS)}, or FILE.py:FUNCTION"
        ) from error


def add_column_arguments(parser: _ActionsContainer, hypotheses: bool = False) -> None:
    for name, holds in (("image", "ids or file names"), ("text", "captions"), ("split", "splits")):
        about = f"the column or JSON field with the {holds}, if its name is unusual"
        parser.add_argument(f"--{name}-column", metavar="NAME", help=about)
    if hypotheses:
        parser.add_argument("--hypothesis-column", metavar="NAME", help="the one with a system's texts")
    parser.add_argument(
        "--encoding", metavar="NAME", help="of the captions, such as cp1250 (default: detected)"
    )


def add_language_argument(parser: _ActionsContainer) -> None:
    about = "such as de or zh: how text is split into the words that scores count"
    parser.add_argument("--language", metavar="CODE", help=about)


def columns_of(args: Namespace) -> Columns:
    return Columns(args.image_column, args.text_column, args.split_column, encoding=args.encoding)
