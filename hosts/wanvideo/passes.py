"""Runs our code around each pass of the transformer.

Forward hooks will not do: ComfyUI cancels with a `BaseException`, after which torch calls none.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch


@dataclass
class Pass:
    transformer: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    forward: Callable[..., Any]  # It may be replaced before it is called.


Around = Callable[[Pass], AbstractContextManager[Any]]


class _Untraced:
    """Enters and leaves a context eagerly, even where the whole model is compiled."""

    @torch.compiler.disable
    def __init__(self, around: Around, current: Pass) -> None:
        self._context = around(current)

    @torch.compiler.disable
    def __enter__(self) -> None:
        self._context.__enter__()

    @torch.compiler.disable
    def __exit__(self, *error: Any) -> bool | None:
        return self._context.__exit__(*error)


def surround_passes(transformer: torch.nn.Module, around: Around) -> None:
    """From now on each pass runs inside `around(the_pass)`, which goes outside any that was added earlier."""
    earlier = vars(transformer).get("forward")
    reference = weakref.ref(transformer)  # A cycle would keep its VRAM until the next garbage collection.

    @torch.compiler.disable(recursive=False)
    def forward(*args: Any, **kwargs: Any) -> Any:
        model: Any = reference()
        current = Pass(model, args, kwargs, earlier or partial(type(model).forward, model))
        with _Untraced(around, current):
            return current.forward(*args, **kwargs)

    vars(transformer)["forward"] = forward
