"""Progress and the time left, in tqdm's words."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ..loaders.state_dict import Progress

_BAR = "{desc}: |{bar}| {percentage:.0f}%, {remaining} left"


@contextmanager
def terminal_progress(verb: str) -> Iterator[Progress]:
    """A bar on stderr. It appears with the first step, so that an error before that stands alone."""
    bars: list[tqdm] = []

    def show(done: int, total: int) -> None:
        if not bars:
            interval = 0.2 if sys.stderr.isatty() else 5
            bars.append(tqdm(desc=verb, total=total, mininterval=interval, bar_format=_BAR))
        bars[0].update(done - bars[0].n)

    try:
        yield show
    finally:
        for bar in bars:
            bar.close()
