"""Progress and time left on stderr: one line rewritten in a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..convert.progress import Pace
from ..loaders.state_dict import Progress


@contextmanager
def progress_line(verb: str) -> Iterator[Progress]:
    pace, terminal = Pace(), sys.stderr.isatty()
    shown: float | None = None

    def show(done: int, total: int) -> None:
        nonlocal shown
        text = f"{verb}: {pace.text(done, total)}"
        if shown is None or done == total or time.monotonic() - shown >= (0.2 if terminal else 5):
            shown = time.monotonic()
            print(f"\r{text:<44}" if terminal else text, end="" if terminal else "\n", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if terminal and shown is not None:
            print(file=sys.stderr)
