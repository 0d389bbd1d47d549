"""One pass of the wrapper's transformer: how to run code around it, and which blocks it swaps.

A pass runs the VACE blocks, if it has VACE inputs, and then the main ones. Of each list the last few are swapped:
the pass calls `block.to(main_device)`, uses the block and its parts, and calls `block.to(offload_device)`. It skips
that last call for a block that skip-layer guidance leaves out, and a step cache may skip all blocks. With
`prefetch_blocks` it makes the first call early as well, but on the computing stream, so nothing overlaps.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .model import mentions, require

_SWAP_SETTINGS = ("blocks_to_swap", "vace_blocks_to_swap", "prefetch_blocks", "main_device", "offload_device")

Listener = Callable[[torch.nn.Module], None]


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
    """From now on each pass runs inside `around(the_pass)`, which goes outside any that was added earlier.

    Forward hooks will not do: ComfyUI cancels with a `BaseException`, after which torch calls none.
    """
    earlier = vars(transformer).get("forward")
    reference = weakref.ref(transformer)  # A cycle would keep its VRAM until the next garbage collection.

    @torch.compiler.disable(recursive=False)
    def forward(*args: Any, **kwargs: Any) -> Any:
        model: Any = reference()
        current = Pass(model, args, kwargs, earlier or partial(type(model).forward, model))
        with _Untraced(around, current):
            return current.forward(*args, **kwargs)

    vars(transformer)["forward"] = forward


def check_swapping(transformer: Any) -> None:
    has_settings = all(hasattr(transformer, name) for name in _SWAP_SETTINGS)
    require(has_settings and mentions(type(transformer).forward, "prefetch_blocks"), "it swaps blocks in a new way")


@dataclass(frozen=True)
class SwapPlan:
    """What a pass will swap."""

    gpu: torch.device
    home: torch.device
    vace_blocks: list[torch.nn.Module]
    main_blocks: list[torch.nn.Module]
    runs_vace: bool
    ahead: int  # How many blocks to hold on the GPU beyond the one that runs.


def _last(blocks: Any, count: int) -> list[torch.nn.Module]:
    return list(blocks)[-count:] if count > 0 else []


def plan_swap(transformer: Any, forward_kwargs: Mapping[str, Any]) -> SwapPlan | None:
    """Unless the user allowed VRAM for prefetching, one more block is swapped to make room for the one on its way."""
    vace_blocks = _last(getattr(transformer, "vace_blocks", ()), transformer.vace_blocks_to_swap)
    count = max(transformer.blocks_to_swap, 0)
    gpu, home = torch.device(transformer.main_device), torch.device(transformer.offload_device)
    if gpu == home or not (count or vace_blocks):
        return None
    if transformer.prefetch_blocks <= 0:
        count += 1
    runs_vace = forward_kwargs.get("vace_data") is not None
    ahead = max(transformer.prefetch_blocks, 1)
    return SwapPlan(gpu, home, vace_blocks, _last(transformer.blocks, count), runs_vace, ahead)


@contextmanager
def diverting_moves(transformer: Any, plan: SwapPlan, needed: Listener, done: Listener) -> Iterator[None]:
    """For one pass, the wrapper moves no block, but says when it needs each and when it is done with it."""

    @torch.compiler.disable
    def move(block: torch.nn.Module, device: torch.device, non_blocking: bool = False) -> torch.nn.Module:
        listener = needed if torch.device(device) == plan.gpu else done
        listener(block)
        return block

    blocks = [*plan.vace_blocks, *plan.main_blocks]
    settings = transformer.blocks_to_swap, transformer.prefetch_blocks
    transformer.blocks_to_swap, transformer.prefetch_blocks = len(plan.main_blocks), 0
    for block in blocks:
        vars(block)["to"] = partial(move, block)  # Not setattr, which a compiled block would pass on to its inner one.
    try:
        yield
    finally:
        transformer.blocks_to_swap, transformer.prefetch_blocks = settings
        for block in blocks:
            del vars(block)["to"]
