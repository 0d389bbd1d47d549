"""All that happens around one pass of a model that we loaded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...loaders.options import Options
from .block_swap import BlockSwap
from .internals.sampler import step_of
from .loras import Loras
from .passes import Pass
from .precise_steps import sparing_first_steps


class Sampling:
    def __init__(self, loras: Loras, options: Options) -> None:
        self.loras, self._options = loras, options
        self._block_swap = BlockSwap()

    def start_run(self) -> None:
        self._block_swap.start_run()

    @contextmanager
    def during(self, current: Pass) -> Iterator[None]:
        self.loras.go_to_step(current.transformer, step_of(current.kwargs))
        with sparing_first_steps(current, self._options), self._block_swap.during(current):
            yield
