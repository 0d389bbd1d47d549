"""ComfyUI's weight patches, which the wrapper uses too, turned into a layer's side branch or rewrite."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import comfy.lora
import torch

from ....ops.adapters.side_branch import LowRank, SideBranch
from ..layer import PackedLayer, Rewrite

# (strength, value, strength_model, offset, function). The wrapper's strength may be a list, one value a step.
Patch = tuple[Any, ...]

_KIND_NAMES = {"lora": "LoRA", "loha": "LoHa", "lokr": "LoKr", "glora": "GLoRA", "oft": "OFT", "boft": "BOFT"}


def _schedule(patch: Patch) -> list[float]:
    return [float(value) for value in (patch[0] if isinstance(patch[0], list) else [patch[0]])]


def _is_tagged(patch: Patch, tag: str) -> bool:
    return isinstance(patch[1], tuple) and isinstance(patch[1][0], str) and patch[1][0] == tag


def has_effect(patch: Patch) -> bool:
    return any(_schedule(patch)) or patch[2] != 1.0 or _is_tagged(patch, "set")


def low_rank(key: str, patch: Patch, shape: tuple[int, int]) -> tuple[LowRank, float] | None:
    """A plain LoRA's factors and its alpha over rank. None for any other patch."""
    _, value, strength_model, offset, function = patch[:5]
    if getattr(value, "name", None) != "lora" or strength_model != 1.0 or function is not None:
        return None
    up, down, alpha, *extras = value.weights
    if any(extra is not None for extra in extras) or up.dim() != 2 or down.dim() != 2:
        return None
    start, size = [0, 0], list(shape)
    if offset is not None:
        axis, start[offset[0]], size[offset[0]] = offset
        if start[axis] + size[axis] > shape[axis]:
            return None
    if [up.shape[0], down.shape[1]] != size or up.shape[1] != down.shape[0]:
        # ComfyUI would log a line and sample without the LoRA.
        raise ValueError(
            f"A LoRA does not fit layer {key}: it is {up.shape[0]}x{down.shape[1]}, and the layer is "
            f"{size[0]}x{size[1]}. It was made for another model or model size; remove it or pick the matching one."
        )
    return LowRank(down, up, *start), 1.0 if alpha is None else float(alpha) / down.shape[0]


def _kind(patch: Patch) -> str:
    value = patch[1]
    if isinstance(value, list):
        return "model merge"
    if not hasattr(value, "weights"):
        return "full-size diff"
    if value.name == "lora" and value.weights[4] is not None:
        return "DoRA"
    return _KIND_NAMES.get(value.name, value.name)


def _adapter_tensors(patch: Patch) -> list[torch.Tensor]:
    return [part for part in getattr(patch[1], "weights", ()) if isinstance(part, torch.Tensor)]


def device_bytes(patches: Sequence[Patch], shape: tuple[int, int], dtype: torch.dtype) -> int:
    """What `attach` keeps on the device for these patches, before it has run."""
    total = 0
    for patch in patches:
        tensors = _adapter_tensors(patch)
        if getattr(patch[1], "name", None) == "lora" and len(tensors) == 2:
            total += tensors[1].shape[0] * sum(shape) * dtype.itemsize
        else:
            total += sum(tensor.nbytes for tensor in tensors)
    return total


class PatchedOnTheFly:
    """Applies patches with ComfyUI's own arithmetic.

    Adapters move to the device once. Full-size diffs and merged models stay where they are: together they are as
    large as the unquantized model.
    """

    device: torch.device

    def __init__(self, key: str, patches: Sequence[Patch], device: torch.device, earlier: object = None) -> None:
        self.key = key
        self.step = 0  # A host with scheduled strengths advances this.
        known = earlier.moved if isinstance(earlier, PatchedOnTheFly) and earlier.device == device else {}
        self.device = device
        # By id; holding the source keeps its id from being reused.
        self.moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {
            id(tensor): known.get(id(tensor)) or (tensor, tensor.to(device))
            for patch in patches
            for tensor in _adapter_tensors(patch)
        }
        self.patches = [(_schedule(patch), self._on_device(patch[1]), *patch[2:]) for patch in patches]

    def _on_device(self, value: Any) -> Any:
        if not hasattr(value, "weights"):
            return value
        adapter = copy.copy(value)
        adapter.weights = tuple(self.moved[id(p)][1] if isinstance(p, torch.Tensor) else p for p in value.weights)
        return adapter

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        patches = [(schedule[min(self.step, len(schedule) - 1)], *rest) for schedule, *rest in self.patches]
        needs_original = any(_is_tagged(patch, "model_as_lora") for patch in patches)
        original = {self.key: [(weight.clone(), None)]} if needs_original else None
        return comfy.lora.calculate_weight(patches, weight, self.key, original_weights=original)


def attach(
    layer: PackedLayer,
    key: str,
    patches: Sequence[Patch],
    shape: tuple[int, int],
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Makes `patches` the layer's only ones, reusing whatever is already on the device.

    A plain LoRA at strength 0 keeps its place in the branch, so that switching it on mid-run moves nothing.
    """
    factors = [low_rank(key, patch, shape) for patch in patches]
    others = [patch for patch, factor in zip(patches, factors, strict=True) if factor is None and has_effect(patch)]
    layer.left_kernel = bool(others)
    if others:
        # The order matters to DoRA and to merges, so the plain LoRAs go the same way.
        apply = PatchedOnTheFly(key, list(filter(has_effect, patches)), device, layer.rewrite and layer.rewrite.apply)
        kinds = ", ".join(sorted(set(map(_kind, others))))
        layer.side_branch = None
        layer.rewrite = Rewrite(apply, sum(moved.nbytes for _, moved in apply.moved.values()))
        layer.lora_note = f"patched on the fly ({kinds})"
        return

    terms: list[LowRank] = []
    strengths: list[list[float]] = []
    for factor, patch in zip(factors, patches, strict=True):
        if factor is not None:
            terms.append(factor[0])
            strengths.append([strength * factor[1] for strength in _schedule(patch)])

    layer.rewrite = None
    layer.lora_note = "side branch" if terms else ""
    if not terms:
        layer.side_branch = None
        return
    if layer.side_branch is None or not layer.side_branch.holds(terms, device, dtype):
        layer.side_branch = None  # Free the old one first.
        layer.side_branch = SideBranch(terms, shape, device, dtype)
    layer.side_branch.set_strengths(strengths)
