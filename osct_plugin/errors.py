"""How a user's mistake reaches the user: one message and no traceback."""

import sys
from collections.abc import Sequence
from types import TracebackType


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


def some_of(names: Sequence[object], shown: int = 5) -> str:
    """List the first few of many names, for a message."""
    listed = ", ".join(map(str, names[:shown]))
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown:,} more"


def report_user_errors() -> None:
    """Make an uncaught `UserError` print its message alone, even if fairseq has wrapped it in another."""
    print_traceback = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        cause: BaseException | None = error
        seen = set()
        while cause is not None and id(cause) not in seen:
            if isinstance(cause, UserError):
                print(f"osct: error: {cause}", file=sys.stderr)
                return
            seen.add(id(cause))
            cause = cause.__cause__ or cause.__context__
        print_traceback(kind, error, traceback)

    sys.excepthook = hook
