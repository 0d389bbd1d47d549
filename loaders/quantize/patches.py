"""What LoRAs do to a checkpoint that is being converted, whoever matched them to it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ..spec import Reading
from .values import RowPatch


@dataclass(frozen=True)
class Lora:
    path: Path
    strength: float = 1.0


@dataclass
class Merge:
    reading: Reading  # The checkpoint, with any layer widened that a LoRA needs wider.
    patches: dict[str, RowPatch] = field(default_factory=dict)  # By the key that each changes.
    # Keys that do nothing, by LoRA. One that turns out not to fit is added as its patch runs.
    unmatched: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # From a host, for each LoRA: the tensors that it has no use for, and whether it used any.
    leftovers: dict[Lora, tuple[dict[str, torch.Tensor], bool]] = field(default_factory=dict)
