"""A loaded layer's smoothing and low-rank term: in its `forward`, in its state dict, and when diffusers fuses it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn
from torch.utils.hooks import RemovableHandle

from ...loaders.save import LOW_RANK_KEYS
from ...ops.tensor.layout import is_packed
from ...ops.tensor.parts import have_one_form, parts_of
from ...ops.tensor.weight import Weight, from_record, is_record
from ..bypass import Watched
from ..layer import float_weight

SMOOTHING = "pre_quant_scale"
_INSTALLED = "_quantloader_corrections"


@dataclass(frozen=True)
class Corrections:
    """The layer's whole weight is `(weight + up @ down) * smoothing`, as in a file."""

    smoothing: torch.Tensor | None = None
    low_rank: tuple[torch.Tensor, torch.Tensor] | None = None  # (down, up)

    def __bool__(self) -> bool:
        return self.smoothing is not None or self.low_rank is not None

    def to(self, device: torch.device, dtype: torch.dtype) -> Corrections:
        smoothing = None if self.smoothing is None else self.smoothing.to(device, copy=True)
        if self.low_rank is None:
            return Corrections(smoothing)
        down, up = self.low_rank
        return Corrections(smoothing, (down.to(device, dtype, copy=True), up.to(device, dtype, copy=True)))

    def applied_to(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        values = float_weight(weight, None, dtype)
        if self.low_rank is not None:
            down, up = self.low_rank
            values = values + (up @ down).to(values)
        return float_weight(values, self.smoothing, dtype)


def _input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    return args[0] if args else kwargs["input"]


def _smooth_input(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = _input_of(args, kwargs)
    smoothed = x * layer.pre_quant_scale.to(x)
    return ((smoothed, *args[1:]), kwargs) if args else (args, kwargs | {"input": smoothed})


def _add_low_rank(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: torch.Tensor) -> torch.Tensor:
    x = _input_of(args, kwargs).to(y.device)
    return y + F.linear(F.linear(x, layer.svdquant_lora_a.to(x)), layer.svdquant_lora_b.to(x))


class _Corrected(Watched):
    """Its corrections apply only if it is called. Any other use of its weight is a bypass."""

    @property
    def is_more_than_its_weight(self) -> bool:  # type: ignore[override]
        return _INSTALLED in vars(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        sighting = vars(self).pop("sighting", None)
        try:
            return call(*args, **kwargs)
        finally:
            vars(self)["sighting"] = sighting

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Offloading wraps this method, so only in here have the corrections surely arrived on the device."""
        hooks, names = getattr(self, _INSTALLED, ((), ()))
        if SMOOTHING in names and not hooks:
            args, kwargs = _smooth_input(self, args, kwargs)
        y = super().forward(*args, **kwargs)  # type: ignore[misc]
        if LOW_RANK_KEYS[0] in names and not hooks:
            y = _add_low_rank(self, args, kwargs, y)
        return y

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that was made at run time by its name."""
        return _blank_layer, (type(self).__bases__[-1],), self.__getstate__()


@cache
def _corrected_class(base: type) -> type:
    return type(base.__name__, (_Corrected, base), {})


def _blank_layer(base: type) -> Any:
    return object.__new__(_corrected_class(base))


def correction_tensors(layer: nn.Module) -> dict[str, torch.Tensor]:
    """Those that `set_corrections` gave the layer, under the names that a file has for them."""
    _, names = vars(layer).get(_INSTALLED, ((), ()))
    return {name: getattr(layer, name) for name in names}


def _add_hooks(layer: nn.Module, corrections: Corrections) -> list[RemovableHandle]:
    """For a layer whose `forward` was replaced before the load, by code that may never call `_Corrected`'s."""
    hooks = []
    if corrections.smoothing is not None:
        hooks.append(layer.register_forward_pre_hook(_smooth_input, with_kwargs=True))
    if corrections.low_rank is not None:  # This hook sees the input after the first.
        hooks.append(layer.register_forward_hook(_add_low_rank, with_kwargs=True, prepend=True))
    return hooks


def set_corrections(layer: nn.Module, corrections: Corrections) -> None:
    """As unsaved buffers, in place of those of any earlier load."""
    hooks, buffers = vars(layer).pop(_INSTALLED, ((), ()))
    for hook in hooks:
        hook.remove()
    for name in buffers:
        delattr(layer, name)
    if not corrections:
        return
    buffers = {}
    if corrections.smoothing is not None:
        buffers[SMOOTHING] = corrections.smoothing
    if corrections.low_rank is not None:
        buffers |= dict(zip(LOW_RANK_KEYS, corrections.low_rank, strict=True))
    hooks = _add_hooks(layer, corrections) if "forward" in vars(layer) else []
    for name, tensor in buffers.items():
        layer.register_buffer(name, tensor, persistent=False)
    vars(layer)[_INSTALLED] = hooks, list(buffers)
    if not isinstance(layer, _Corrected):
        base: type = type(layer)
        layer.__class__ = _corrected_class(base)


_FLOATS_REFUSED = (
    "{key} is quantized in this model, and the state dict has plain {dtype} for it. To replace it with floats, pass "
    "assign=True. To read a checkpoint file, use quantloader.load_model."
)


def _add_corrections(layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """They are not saved as buffers, since which of them a layer has depends on the weight that it loads."""
    state.update({prefix + name: tensor for name, tensor in correction_tensors(layer).items()})


def _take_corrections(layer: nn.Module, state: dict[str, Any], prefix: str) -> Corrections:
    has_own_smoothing = hasattr(layer, SMOOTHING) and SMOOTHING not in correction_tensors(layer)
    smoothing = None if has_own_smoothing else state.pop(prefix + SMOOTHING, None)
    if not all(prefix + key in state for key in LOW_RANK_KEYS):
        return Corrections(smoothing)
    down, up = (state.pop(prefix + key) for key in LOW_RANK_KEYS)
    return Corrections(smoothing, (down, up))


def is_integer(weight: torch.Tensor) -> bool:
    return isinstance(weight, QuantizedTensor) and not is_packed(weight)


def _contiguous_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arg.contiguous() if torch.is_tensor(arg) else arg for arg in args)


def keep_integer_kernel(layer: nn.Module) -> None:
    """Outside inference_mode, torch gives a strided input a batched product, which kitchen's layouts dequantize for."""
    if _contiguous_input not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_contiguous_input)


def _have_same_codes(old: torch.Tensor, new: torch.Tensor) -> bool:
    if not all(isinstance(weight, QuantizedTensor) and not weight.is_meta for weight in (old, new)):
        return False
    old_codes, new_codes = parts_of(old)[0], parts_of(new)[0]
    return have_one_form(old, new) and torch.equal(old_codes, new_codes.to(old_codes.device))


def _prepare_to_load(
    layer: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *lists: Any
) -> None:
    """Gives the layer the new weight's format. Torch then copies or assigns as it would any tensor."""
    key, old, errors = f"{prefix}weight", layer._parameters["weight"], lists[-1]
    if is_record(state.get(key)):
        state[key] = from_record(state[key])
    new, assigns = state.get(key), metadata.get("assign_to_params_buffers", False)
    if old is None or not torch.is_tensor(new) or new.shape != old.shape:
        return  # Torch reports it.
    corrections = _take_corrections(layer, state, prefix)
    # The layer's own weight without them, as from `named_parameters`, still needs the layer's corrections.
    keeps_corrections = not corrections and bool(correction_tensors(layer)) and _have_same_codes(old, new)
    if isinstance(old, Weight) and not assigns:
        if not isinstance(new, QuantizedTensor):
            errors.append(_FLOATS_REFUSED.format(key=key, dtype=new.dtype))
            state[key] = old.detach()
            return
        old.data = Weight(new).to(old.device, old.dtype, copy=True)
    elif isinstance(new, QuantizedTensor):
        state[key] = Weight(new)
    if is_integer(new):
        keep_integer_kernel(layer)
    if not keeps_corrections:
        like = new if assigns else old
        set_corrections(layer, corrections.to(like.device, like.dtype))


def add_state_hooks(layer: nn.Module) -> None:
    if _add_corrections not in layer._state_dict_hooks.values():
        layer.register_state_dict_post_hook(_add_corrections)
        layer.register_load_state_dict_pre_hook(_prepare_to_load)


_METHODS = ("fuse_qkv_projections", "fuse_projections")  # A whole model's, and one attention module's.


def _projections(module: nn.Module) -> dict[str, nn.Module]:
    return {
        f"{name}.{child_name}".lstrip("."): child
        for name, attention in module.named_modules()
        if hasattr(type(attention), "fuse_projections")
        for child_name, child in attention.named_children()
    }


class _GuardedFusing:
    """Stands in for one module's method."""

    def __init__(self, module: nn.Module, method: str) -> None:
        self.module, self.method = module, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        projections = _projections(self.module)
        for name, layer in projections.items():
            if lost := correction_tensors(layer):
                raise RuntimeError(
                    f"Fusing the projections would drop {name}.{next(iter(lost))}, and change the model's output. "
                    "Leave them unfused."
                )
        if any(isinstance(getattr(layer, "weight", None), QuantizedTensor) for layer in projections.values()):
            warnings.warn(
                "Fused projections are floats: they take more memory, and lose their quantized kernels.", stacklevel=2
            )
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)


def guard_fusing(module: nn.Module) -> None:
    for part in module.modules():
        for method in _METHODS:
            if hasattr(type(part), method):
                vars(part)[method] = _GuardedFusing(part, method)
