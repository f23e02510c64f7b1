"""`osct prepare`, `osct train` and `osct score` as functions. Their options are the flags, as keywords."""

import os
from argparse import ArgumentParser
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from osct_plugin.cli import prepare as prepare_command
from osct_plugin.cli import score as score_command
from osct_plugin.cli import train as train_command
from osct_plugin.errors import UserError, file_errors_explained
from osct_plugin.files import forget_inputs
from osct_plugin.metrics.functions import forget_imports
from osct_plugin.options import flag_of

AnyPath = str | os.PathLike[str]
_JOINED_BY_COMMAS = ("metrics",)


def prepare(source: AnyPath, out: AnyPath, **options: Any) -> None:
    """Write the DATA folder `out`, as in `prepare("photos", "data", min_count=2)`."""
    _call(prepare_command, [source], {"out": out, **options})


def train(source: AnyPath, out: AnyPath | None = None, **options: Any) -> dict[str, Any]:
    """Train into the folder `out`, as in `train("photos", "run", minutes=20)`.

    Returns:
        The test scores of each stage and of the model. With `dry_run=True`, the plan.
    """
    return _call(train_command, [source], {"out": out, **options})


def score(references: AnyPath, hypotheses: AnyPath | Sequence[AnyPath], **options: Any) -> dict[str, Any]:
    """Score files of texts, as in `score("data", "texts.json", metrics=["CIDEr"])`.

    Returns:
        One system's scores, or for several a dictionary of them.
    """
    return _call(score_command, [], {"references": references, "hypotheses": hypotheses, **options})


class _RaisingParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _call(command: ModuleType, positional: list[AnyPath], options: dict[str, Any]) -> Any:
    """The command's own parser checks the options, so both ways of calling accept the same."""
    words = []
    for name, value in options.items():
        flag = flag_of(name.rstrip("_"))
        if value is True:
            words.append(flag)
        elif isinstance(value, (list, tuple)) and name in _JOINED_BY_COMMAS:
            words.append(f"{flag}={','.join(value)}")
        elif isinstance(value, (list, tuple)):
            words += [flag, *map(str, value)]
        elif value is not None and value is not False:
            words.append(f"{flag}={value}")
    if positional:
        words += ["--", *map(str, positional)]
    forget_imports()
    forget_inputs()
    parser = _RaisingParser(add_help=False, allow_abbrev=False)
    command.add_arguments(parser)
    with file_errors_explained():
        return command.call(parser.parse_args(words))
