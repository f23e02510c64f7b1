"""What a person sees of long work. All of it goes to stderr, which leaves stdout to the results."""

import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 30


def wrapped(text: str, indent: str = "") -> str:
    """Break a paragraph to fit the terminal. A file or a pipe gets it whole, which is easy to search."""
    if not sys.stderr.isatty():
        return text
    width = min(shutil.get_terminal_size().columns, 100) - 1
    return textwrap.fill(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Progress:
    """A bar in a terminal, and anywhere else a plain line now and then."""

    def __init__(self, title: str, delay: float = 0) -> None:
        """Work that ends within `delay` seconds shows nothing."""
        self._title, self._delay = title, delay
        self._bar: tqdm | None = None
        self._start = self._last_shown = time.monotonic()
        self._first: tuple[float, float] | None = None
        self._note = ""

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, error: object, *details: object) -> None:
        elapsed = time.monotonic() - self._start
        if error is None and elapsed >= self._delay:
            self._show(1, f"took {tqdm.format_interval(elapsed)}")
        if self._bar is not None:
            self._bar.close()

    def update(self, done: float, note: str = "") -> None:
        """`done` is from 0 to 1. Resumed work may begin above 0."""
        now = time.monotonic()
        self._note = note
        self._first = self._first or (now, done)
        first_time, first_done = self._first
        pause = 0.2 if sys.stderr.isatty() else SECONDS_BETWEEN_LINES
        if now - self._start < self._delay or now - self._last_shown < pause:
            return
        if done > first_done:
            left = (now - first_time) * (1 - done) / (done - first_done)
            self._show(done, f"{tqdm.format_interval(left)} left")
        else:
            self._show(done, "starting")

    def _show(self, done: float, clock: str) -> None:
        self._last_shown = time.monotonic()
        status = f"{clock}, {self._note}" if self._note else clock
        if not sys.stderr.isatty():
            say(f"{self._title}: {done:.0%}, {status}")
            return
        if self._bar is None:
            layout = f"{self._title:<16} {{percentage:3.0f}}%|{{bar:14}}| {{desc}}"
            self._bar = tqdm(total=1, bar_format=layout, dynamic_ncols=True)
        self._bar.n = done
        self._bar.set_description_str(status)


def tracked(items: Iterable[Item], title: str, total: int, done: int = 0) -> Iterator[Item]:
    """Yield the items under a `Progress`. `done` of the `total` came before them."""
    with Progress(title, delay=2) as progress:
        for count, item in enumerate(items, start=done + 1):
            yield item
            progress.update(count / total)
