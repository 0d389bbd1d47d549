"""ComfyUI's weight adapters, which the wrapper uses too, read as ours. Their tensors are shared, not copied."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...ops.lora.adapter import Adapter
from ...ops.lora.forms import FactoredKronecker, Form, Hadamard, Kronecker, LowRank

# (strength, value, strength_model, offset, function). The wrapper's strength may be a list, one value a step.
Patch = tuple[Any, ...]

_NAMES = {"lora": "LoRA", "loha": "LoHa", "lokr": "LoKr", "glora": "GLoRA", "oft": "OFT", "boft": "BOFT"}


class _Parts(NamedTuple):
    form: Form
    alpha: float | None
    rank: int | None  # What `alpha` is divided by.
    magnitude: torch.Tensor | None
    unsupported: tuple[Any, ...]  # A convolution's, a new shape, or fields of a later ComfyUI. All must be None.


def _lora(up: Any, down: Any, alpha: Any, mid: Any, magnitude: Any, *rest: Any) -> _Parts:
    return _Parts(LowRank(up, down), alpha, len(down), magnitude, (mid, *rest))


def _loha(up1: Any, down1: Any, alpha: Any, up2: Any, down2: Any, t1: Any, t2: Any, dora: Any, *rest: Any) -> _Parts:
    return _Parts(Hadamard(up1, down1, up2, down2), alpha, len(down1), dora, (t1, t2, *rest))


def _lokr(outer: Any, inner: Any, alpha: Any, *fields: Any) -> _Parts:
    outer_up, outer_down, inner_up, inner_down, tucker, magnitude, *rest = fields
    inners, rank = ((inner,), None) if inner is not None else ((inner_up, inner_down), len(inner_down))
    if outer is not None:
        return _Parts(Kronecker(outer, *inners), alpha, rank, magnitude, (tucker, *rest))
    form = FactoredKronecker(outer_up, outer_down, *inners)
    return _Parts(form, alpha, rank or len(outer_down), magnitude, (tucker, *rest))


_READERS: dict[str, Callable[..., _Parts]] = {"lora": _lora, "loha": _loha, "lokr": _lokr}


def _parts(patch: Patch) -> _Parts | None:
    reader = _READERS.get(getattr(patch[1], "name", ""))
    try:
        return None if reader is None else reader(*patch[1].weights)
    except (TypeError, ValueError):  # Another pack's adapter of the same name, with fewer fields.
        return None


def schedule(patch: Patch) -> tuple[float, ...]:
    return tuple(map(float, patch[0] if isinstance(patch[0], list) else [patch[0]]))


def is_tagged(patch: Patch, tag: str) -> bool:
    return isinstance(patch[1], tuple) and isinstance(patch[1][0], str) and patch[1][0] == tag


def has_effect(patch: Patch) -> bool:
    return any(schedule(patch)) or patch[2] != 1.0 or is_tagged(patch, "set")


def kind(patch: Patch) -> str:
    """What users call it."""
    value = patch[1]
    if isinstance(value, list):
        return "model merge"
    if not hasattr(value, "weights"):
        return "full-size diff"
    parts = _parts(patch)
    if parts is not None and parts.magnitude is not None:
        return "DoRA"
    return _NAMES.get(value.name, str(value.name))


def as_adapter(patch: Patch) -> Adapter | None:
    """None for a patch that only ComfyUI's own arithmetic can apply."""
    _, _, strength_model, offset, function = patch[:5]
    parts = _parts(patch)
    if parts is None or strength_model != 1.0 or function is not None:
        return None
    if any(field is not None for field in parts.unsupported):
        return None
    if not all(isinstance(tensor, torch.Tensor) and tensor.dim() == 2 for tensor in parts.form.tensors):
        return None
    rows, columns = parts.form.shape
    if parts.magnitude is not None and (rows == 1 or parts.magnitude.shape not in ((rows, 1), (1, columns))):
        return None
    start = [0, 0]
    if offset is not None:
        start[offset[0]] = offset[1]
    alpha = 1.0 if parts.alpha is None or parts.rank is None else float(parts.alpha) / parts.rank
    return Adapter(parts.form, schedule(patch), alpha, start[0], start[1], parts.magnitude)


def fitting_adapter(key: str, patch: Patch, shape: tuple[int, int]) -> Adapter | None:
    """`as_adapter`, but it raises for one of another size. ComfyUI would log a line and sample without it."""
    adapter, offset, size = as_adapter(patch), patch[3], list(shape)
    if adapter is None:
        return None
    if offset is not None:
        axis, start, size[offset[0]] = offset
        if start + size[axis] > shape[axis]:
            return None
    if list(adapter.form.shape) != size or not adapter.form.is_consistent:
        held, wanted = ("x".join(map(str, each)) for each in (adapter.form.shape, size))
        raise ValueError(
            f"A LoRA does not fit layer {key}: it is {held}, and the layer is {wanted}. "
            "It was made for another model or model size; remove it or pick the matching one."
        )
    return adapter
