"""ComfyUI's weight patches, which the wrapper uses too, attached to a layer as a stack or as a rewrite."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import comfy.lora
import torch

from ...loaders.corrections import Corrections
from ...ops.lora.adapter import Adapter
from ...ops.lora.stack import Stack, can_stack, stack_bytes
from ..layer import PackedLayer
from .adapters import Patch, as_adapter, fitting_adapter, has_effect, is_tagged, kind, schedule


def is_plain_lora(key: str, patch: Patch, shape: tuple[int, int]) -> bool:
    """Raises for an adapter that does not fit."""
    return fitting_adapter(key, patch, shape) is not None and kind(patch) == "LoRA"


def _adapter_tensors(patch: Patch) -> list[torch.Tensor]:
    return [part for part in getattr(patch[1], "weights", ()) if isinstance(part, torch.Tensor)]


def patched(key: str, patches: Sequence[Patch], weight: torch.Tensor) -> torch.Tensor:
    """ComfyUI's own arithmetic, which overwrites `weight`."""
    needs_original = any(is_tagged(patch, "model_as_lora") for patch in patches)
    original = {key: [(weight.clone(), None)]} if needs_original else None
    return comfy.lora.calculate_weight(patches, weight, key, weight.dtype, original)


class PatchedOnTheFly:
    """A layer's `Rewrite`.

    Adapters move to the device once. Full-size diffs and merged models stay where they are: together they are as
    large as the unquantized model.
    """

    device: torch.device

    def __init__(self, key: str, patches: Sequence[Patch], device: torch.device, earlier: object = None) -> None:
        self.key = key
        self.step = 0
        known = earlier.moved if isinstance(earlier, PatchedOnTheFly) and earlier.device == device else {}
        self.device = device
        # By id; holding the source keeps its id from being reused.
        self.moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {
            id(tensor): known.get(id(tensor)) or (tensor, tensor.to(device))
            for patch in patches
            for tensor in _adapter_tensors(patch)
        }
        self.nbytes = sum(moved.nbytes for _, moved in self.moved.values())
        self.patches = [(schedule(patch), self._on_device(patch[1]), *patch[2:]) for patch in patches]

    def _on_device(self, value: Any) -> Any:
        if not hasattr(value, "weights"):
            return value
        adapter = copy.copy(value)
        adapter.weights = tuple(self.moved[id(p)][1] if isinstance(p, torch.Tensor) else p for p in value.weights)
        return adapter

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        patches = [(strengths[min(self.step, len(strengths) - 1)], *rest) for strengths, *rest in self.patches]
        return patched(self.key, patches, weight)


def _adapters_and_obstacles(
    layer: PackedLayer, patches: Sequence[Patch], shape: tuple[int, int]
) -> tuple[list[Adapter], set[str]]:
    """The adapters for the layer's stack, and the kinds of patch that keep it from having one."""
    adapters = [] if layer.low_rank is None else [layer.low_rank]
    obstacles = set()
    for patch in patches:
        adapter = as_adapter(patch)
        if adapter is not None and (adapter.rows.stop > shape[0] or adapter.columns.stop > shape[1]):
            adapter = None
        if not has_effect(patch):
            # It keeps its place, so that a hook can switch it on mid-run and move nothing.
            if adapter is not None and adapter.form.is_cheap and adapter.magnitude is None:
                adapters.append(adapter)
        elif adapter is None:
            obstacles.add(kind(patch))
        elif not adapter.form.is_cheap:
            obstacles.add(f"{kind(patch)} of high rank")
        elif not can_stack([adapter], shape) and len(set(adapter.strengths)) == 1:
            obstacles.add("DoRA across part of a fused layer")
        else:
            adapters.append(adapter)
    if not can_stack(adapters, shape):
        obstacles.add("DoRA with scheduled strengths")
    return adapters, obstacles


def device_bytes(layer: PackedLayer, patches: Sequence[Patch], shape: tuple[int, int], dtype: torch.dtype) -> int:
    """What `attach` keeps on the device for these patches, before it has run."""
    adapters, obstacles = _adapters_and_obstacles(layer, patches, shape)
    if obstacles:
        return sum(tensor.nbytes for patch in filter(has_effect, patches) for tensor in _adapter_tensors(patch))
    return stack_bytes(adapters, shape, dtype)


def attach(
    layer: PackedLayer,
    key: str,
    patches: Sequence[Patch],
    shape: tuple[int, int],
    device: torch.device,
    dtype: torch.dtype,
    weight: torch.Tensor | None = None,
) -> None:
    """Makes `patches` the layer's only ones, reusing whatever is already on the device.

    `weight` is the layer's, on any device, if the module does not hold it now. Only a DoRA reads it.
    """
    for patch in patches:
        fitting_adapter(key, patch, shape)
    adapters, obstacles = _adapters_and_obstacles(layer, patches, shape)
    layer.left_kernel = bool(obstacles)
    if obstacles:
        # The order matters to DoRA and to merges, so the plain LoRAs go the same way.
        rewrite = PatchedOnTheFly(key, list(filter(has_effect, patches)), device, layer.rewrite)
        layer.free_lora()
        layer.rewrite, layer.lora_note = rewrite, f"patched on the fly ({', '.join(sorted(obstacles))})"
        return

    def values() -> torch.Tensor:
        source = layer.get_parameter("weight") if weight is None else weight  # type: ignore[attr-defined]
        return Corrections(layer.pre_quant_scale).whole_weight(source.to(device), torch.float32).clone()

    if layer.stack is None or not layer.stack.update_strengths(adapters, device, dtype):
        layer.free_lora()  # The old one goes first.
        if adapters:
            layer.stack = Stack(adapters, shape, device, dtype, values)
    layer.lora_note = ""
    if any(adapter is not layer.low_rank for adapter in adapters):
        kinds = sorted({kind(patch) for patch in patches if has_effect(patch)} - {"LoRA"})
        layer.lora_note = f"side branch ({', '.join(kinds)})" if kinds else "side branch"
