"""One call of a host's linear layer: its smoothing, its kernel and its LoRAs."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from .adapters.side_branch import SideBranch


def layer_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    smoothing: torch.Tensor | None = None,
    branch: SideBranch | None = None,
    step: torch.Tensor | None = None,
) -> torch.Tensor:
    """`F.linear(x * smoothing, weight, bias)`, plus the branch of `x` at this sampling step. Any weight will do."""
    y = F.linear(x if smoothing is None else x * smoothing.to(x.device, x.dtype), weight, bias)
    return y if branch is None else branch.add_to(y, x, step)
