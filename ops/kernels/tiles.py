"""The sizes that our Triton kernels are launched with: a default, others worth trying, and each card's winners."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from .. import devices
from ..devices import Card


class Tile(NamedTuple):
    rows: int  # Divides 128, the height of a tile of block scales.
    columns: int
    warps: int
    stages: int = 1


# The first of each is the default. A kernel that reads a row twice takes few rows a program, so that the rows in
# flight fit in the L2 cache. A LoRA's product needs 16 at least, and reads its factor once for each program.
CANDIDATES = {
    "dequantize": (Tile(4, 512, 4), Tile(1, 2048, 4), Tile(8, 512, 8), Tile(16, 256, 4)),
    "expand": (Tile(1, 2048, 4), Tile(1, 4096, 8), Tile(2, 1024, 4)),
    "quantize_tokens": (Tile(1, 2048, 8), Tile(1, 1024, 4), Tile(2, 1024, 8)),
    "quantize": (Tile(8, 256, 4, 3), Tile(4, 512, 4, 3), Tile(16, 256, 8, 3), Tile(2, 1024, 4, 3)),
    "quantize_with_lora": (Tile(32, 64, 8, 2), Tile(16, 64, 4, 2), Tile(32, 64, 8, 3), Tile(64, 64, 8, 2)),
    "rescale": (Tile(8, 256, 4), Tile(2, 1024, 4), Tile(16, 256, 8)),
    "gemm": (Tile(128, 128, 8, 4), Tile(128, 128, 8, 3), Tile(64, 128, 4, 4), Tile(64, 128, 8, 2)),
}
# tests/ops/test_compilation.py holds each default to no spills and to its card's shared memory.
_DEFAULTS_BY_FAMILY = {
    ("gemm", "ada"): Tile(128, 128, 8, 3),
    ("gemm", "hopper"): Tile(64, 128, 4, 4),  # Two programs an SM: one scales its sums while the other multiplies.
    ("gemm", "amd"): Tile(64, 128, 8, 2),
}

_winners: dict[Card, Mapping[str, Tile]] = {}


def default_tile(name: str, card: Card) -> Tile:
    return _DEFAULTS_BY_FAMILY.get((name, card.family), CANDIDATES[name][0])


def use_tiles(card: Card, winners: Mapping[str, Tile]) -> None:
    """Replaces the card's winners. Kernels without one take their default."""
    _winners[card] = winners


def tile_for(name: str, device: torch.device) -> Tile:
    card = devices.identify(device)
    return _winners.get(card, {}).get(name) or default_tile(name, card)
