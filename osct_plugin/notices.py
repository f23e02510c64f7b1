"""The one way to warn of something that may happen many times: once, with a count and a few examples."""

import logging
from collections.abc import Sequence

from osct_plugin.errors import some_of

logger = logging.getLogger(__name__)


class Notices:
    """What a command has to say about its data. A DATA folder keeps these, for the report."""

    def __init__(self) -> None:
        self.skipped: list[str] = []
        self.warnings: list[str] = []

    def skip(self, what: str, names: Sequence[object]) -> None:
        if names:
            self.skipped.append(f"{len(names):,} {what}")
            warn_counted(f"Skipped COUNT {what}", names)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        logger.warning(message)


def warn_counted(message: str, names: Sequence[object]) -> None:
    """The first COUNT in `message` becomes the number. Without names, nothing is said."""
    if names:
        logger.warning(
            "%s: %s", message.replace("COUNT", f"{len(names):,}", 1), some_of([*dict.fromkeys(names)])
        )
