"""Keeps a loaded layer whole through what copies its tensors: `state_dict`, `load_state_dict` and diffusers' fusing."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...loaders.corrections import LOW_RANK_KEYS, SMOOTHING
from ...ops.tensor.kitchen import have_one_form, parts_of
from ...ops.tensor.layout import is_packed
from ...ops.tensor.weight import Weight, from_record, is_record
from .corrections import Stored, copy_to, correction_tensors, set_corrections

_FUSING_METHODS = ("fuse_qkv_projections", "fuse_projections")  # A whole model's, and one attention module's.
_FLOATS_REFUSED = (
    "{key} is quantized in this model, and the state dict has plain {dtype} for it. To replace it with floats, pass "
    "assign=True. To read a checkpoint file, use quantloader.load_model."
)


def _add_corrections(layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """They are not saved as buffers, since which of them a layer has depends on the weight that it loads."""
    state.update({prefix + name: tensor for name, tensor in correction_tensors(layer).items()})


def _take_corrections(layer: nn.Module, state: dict[str, Any], prefix: str) -> Stored:
    has_own_smoothing = hasattr(layer, SMOOTHING) and SMOOTHING not in correction_tensors(layer)
    names = [SMOOTHING] if prefix + SMOOTHING in state and not has_own_smoothing else []
    if all(prefix + key in state for key in LOW_RANK_KEYS):
        names += LOW_RANK_KEYS
    return {name: state.pop(prefix + name) for name in names}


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
        set_corrections(layer, copy_to(corrections, like.device, like.dtype))


def add_state_hooks(layer: nn.Module) -> None:
    if _add_corrections not in layer._state_dict_hooks.values():
        layer.register_state_dict_post_hook(_add_corrections)
        layer.register_load_state_dict_pre_hook(_prepare_to_load)


def _projections(module: nn.Module) -> dict[str, nn.Module]:
    return {
        f"{name}.{child_name}".lstrip("."): child
        for name, attention in module.named_modules()
        if hasattr(type(attention), "fuse_projections")
        for child_name, child in attention.named_children()
    }


class _GuardedFusing:
    """Stands in for one module's method, which builds float layers from the weights alone."""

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
        for method in _FUSING_METHODS:
            if hasattr(type(part), method):
                vars(part)[method] = _GuardedFusing(part, method)
