"""Loading into a module that `fully_shard` has cut up, so that each rank keeps only its share."""

from __future__ import annotations

import sys
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...ops.tensor.shards import Packing, WeightShard, as_shard


def is_sharded(tensor: object) -> bool:
    """Imports nothing: some builds of torch have no `torch.distributed`, and it is slow to import."""
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def rank_device(module: nn.Module) -> torch.device | None:
    """Where this rank computes, or None if the module is not sharded."""
    sharded: Any = next(filter(is_sharded, module.parameters()), None)
    return None if sharded is None else torch.empty(0, device=sharded.device_mesh.device_type).device


def _cuts(old: Any) -> list[tuple[int, range]]:
    """Each axis that `old` is cut along, and this rank's part of it."""
    cuts, mesh = [], old.device_mesh
    for mesh_axis, placement in enumerate(old.placements):
        if not placement.is_replicate():
            length = old.shape[placement.dim]
            step = -(-length // mesh.size(mesh_axis))
            start = min(step * mesh.get_local_rank(mesh_axis), length)
            cuts.append((placement.dim, range(start, min(start + step, length))))
    return cuts


def why_not_shardable(value: torch.Tensor, old: Any) -> str:
    axes, is_quantized = [axis for axis, _ in _cuts(old)], isinstance(value, QuantizedTensor)
    if len(set(axes)) < len(axes) or (is_quantized and any(axes)):
        return "The model shards it by columns or twice, and load_model knows only fully_shard's default placement."
    local = old._local_tensor
    held = local.packing if isinstance(local, WeightShard) else None
    if not local.is_meta and held != (Packing.of(value) if is_quantized else None):
        return "The sharded model holds it in another format, and FSDP cannot resize what it gathers."
    return ""


def share_of(value: torch.Tensor, old: Any, device: torch.device) -> torch.Tensor:
    """This rank's copy of its part of `value`, placed as `old` is. No rank talks to another."""
    local, cuts = value, _cuts(old)
    if isinstance(value, QuantizedTensor):
        local = as_shard(value, cuts[0][1] if cuts else None)
    else:
        for axis, part in cuts:
            local = local.narrow(axis, part.start, len(part))
        local = local.clone(memory_format=torch.contiguous_format)
    return type(old).from_local(local, old.device_mesh, old.placements, shape=old.shape, stride=old.stride()).to(device)


def announce_new_shares(module: nn.Module) -> None:
    """FSDP keeps its own list of parameters, and reads the module's again after any `load_state_dict`."""
    module.load_state_dict({}, strict=False)
