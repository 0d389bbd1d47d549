"""The wrapper's block swap.

A pass runs the VACE blocks, if it has VACE inputs, and then the main ones. Of each list the last few are swapped:
the pass calls `block.to(main_device)`, uses the block and its parts, and calls `block.to(offload_device)`. It skips
that last call for a block that skip-layer guidance leaves out, and a step cache may skip all blocks. With
`prefetch_blocks` it makes the first call early as well, but on the computing stream, so nothing overlaps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .checks import mentions, require

_SETTINGS = ("blocks_to_swap", "vace_blocks_to_swap", "prefetch_blocks", "main_device", "offload_device")

Listener = Callable[[torch.nn.Module], None]


def check(transformer: Any) -> None:
    has_settings = all(hasattr(transformer, name) for name in _SETTINGS)
    require(has_settings and mentions(type(transformer).forward, "prefetch_blocks"), "it swaps blocks in a new way")


@dataclass(frozen=True)
class Swapping:
    """What a pass will swap."""

    card: torch.device
    home: torch.device
    vace_blocks: list[torch.nn.Module]
    main_blocks: list[torch.nn.Module]
    runs_vace: bool
    ahead: int  # How many blocks to hold on the card beyond the one that runs.


def _last(blocks: Any, count: int) -> list[torch.nn.Module]:
    return list(blocks)[-count:] if count > 0 else []


def swapping_of(transformer: Any, forward_kwargs: Mapping[str, Any]) -> Swapping | None:
    """Unless the user allowed VRAM for prefetching, one more block is swapped to make room for the one on its way."""
    vace_blocks = _last(getattr(transformer, "vace_blocks", ()), transformer.vace_blocks_to_swap)
    count = max(transformer.blocks_to_swap, 0)
    card, home = torch.device(transformer.main_device), torch.device(transformer.offload_device)
    if card == home or not (count or vace_blocks):
        return None
    if transformer.prefetch_blocks <= 0:
        count += 1
    runs_vace = forward_kwargs.get("vace_data") is not None
    ahead = max(transformer.prefetch_blocks, 1)
    return Swapping(card, home, vace_blocks, _last(transformer.blocks, count), runs_vace, ahead)


@contextmanager
def moves_diverted(transformer: Any, swapping: Swapping, needed: Listener, done: Listener) -> Iterator[None]:
    """For one pass, the wrapper moves no block, but says when it needs each and when it is done with it."""

    @torch.compiler.disable
    def move(block: torch.nn.Module, device: torch.device, non_blocking: bool = False) -> torch.nn.Module:
        listener = needed if torch.device(device) == swapping.card else done
        listener(block)
        return block

    blocks = [*swapping.vace_blocks, *swapping.main_blocks]
    settings = transformer.blocks_to_swap, transformer.prefetch_blocks
    transformer.blocks_to_swap, transformer.prefetch_blocks = len(swapping.main_blocks), 0
    for block in blocks:
        vars(block)["to"] = partial(move, block)  # Not setattr, which a compiled block would pass on to its inner one.
    try:
        yield
    finally:
        transformer.blocks_to_swap, transformer.prefetch_blocks = settings
        for block in blocks:
            del vars(block)["to"]
