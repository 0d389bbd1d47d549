"""What we rely on inside ComfyUI beyond its API for nodes, and the check that it is still there.

ComfyUI builds a model from an `operations` class, whose layers fetch their weights through `cast_bias_weight`. Its
patcher merges patches into resident weights, and gives an offloaded layer a list of functions to run on each fetched
copy. It keeps its own notes as attributes on models and layers; only this file names those.

Everything is found by feature and never by version. What a newer ComfyUI adds passes the check.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.quant_ops
import comfy.sd
import torch
from comfy.patcher_extension import CallbacksMP
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class, register_layout_class, register_layout_op

from ...ops.tensor.custom_ops import NAMESPACE

# Functions that we call or override, and the arguments that we pass by name.
_FUNCTIONS = {
    "ops.cast_bias_weight": ("dtype", "device", "bias_dtype", "offloadable", "compute_dtype", "want_requant"),
    "ops.uncast_bias_weight": (),
    "ops.run_every_op": (),
    "ops.mixed_precision_ops": ("full_precision_mm", "disabled"),
    "lora.calculate_weight": ("intermediate_dtype", "original_weights"),
    "lora.calculate_shape": (),
    "sd.load_diffusion_model_state_dict": ("metadata", "disable_dynamic"),
    "sd.load_text_encoder_state_dicts": ("clip_type", "model_options", "disable_dynamic"),
    "sd.load_state_dict_guess_config": ("model_options", "te_model_options", "metadata", "disable_dynamic"),
    "model_patcher.ModelPatcher.load": ("force_patch_weights",),
    "model_patcher.ModelPatcher.partially_load": ("force_patch_weights",),
    "model_patcher.ModelPatcher.partially_unload": (),
    "model_patcher.ModelPatcher.unpatch_model": ("unpatch_weights",),
    "model_patcher.ModelPatcher.patch_weight_to_device": ("return_weight",),
    "model_patcher.ModelPatcher.patch_hooks": (),
    "model_patcher.ModelPatcher.unpatch_hooks": (),
    "model_patcher.ModelPatcher.get_combined_hook_patches": (),
    "model_patcher.ModelPatcher.model_state_dict": (),
    "model_patcher.ModelPatcher.model_state_dict_for_saving": (),
}
_PATCHER_ATTRIBUTES = (
    "patches",
    "patches_uuid",
    "backup",
    "hook_patches",
    "current_hooks",
    "object_patches",
    "weight_wrapper_patches",
    "force_cast_weights",
)
_MODEL_ATTRIBUTES = ("current_weight_patches_uuid", "model_lowvram", "model_loaded_weight_memory")
_REASONS = "quantloader_forward_reasons"
_FLAG_BEFORE = "quantloader_forward_before"
# ComfyUI 0.33 has no flag that keeps a layer out of its fused path, and goes by the name of the weight's layout. There
# the weight takes a second name for the same layout.
_FUSED = "TensorWiseINT8Layout"
_UNFUSED = f"{NAMESPACE}.unfused.{_FUSED}"

WeightFunction = Callable[[torch.Tensor], torch.Tensor]


class HostError(RuntimeError):
    """This ComfyUI is not one that we can work with."""


def _require(condition: object, what_changed: str) -> None:
    if not condition:
        raise HostError(
            f"This ComfyUI works differently inside from those that quantloader knows: {what_changed}. "
            "Update both quantloader and ComfyUI. Until then, use ComfyUI's own loader nodes."
        )


def _takes(function: Callable[..., Any], argument: str) -> bool:
    parameters = inspect.signature(function).parameters
    # Other packs wrap ComfyUI's functions in ones that take anything.
    return argument in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def check_host(host: Any = comfy) -> None:
    for path, arguments in _FUNCTIONS.items():
        function = host
        for name in path.split("."):
            function = getattr(function, name, None)
        _require(callable(function), f"it has no comfy.{path}")
        for argument in arguments:
            _require(_takes(function, argument), f"comfy.{path} takes no {argument}")


def check_patcher(patcher: Any) -> None:
    for name in _PATCHER_ATTRIBUTES:
        _require(hasattr(patcher, name), f"its model patcher has no {name}")
    for name in _MODEL_ATTRIBUTES:
        _require(hasattr(patcher.model, name), f"its models have no {name}")


def when_cloned(patcher: Any, callback: Callable[[Any, Any], None]) -> None:
    """`callback(original, clone)` runs for this patcher's clones, and for theirs."""
    patcher.add_callback(CallbacksMP.ON_CLONE, callback)


def loaded_patches(model: Any) -> Any:
    """The `patches_uuid` of the patcher that loaded the model. None if it is not loaded."""
    return model.current_weight_patches_uuid


def set_loaded_patches(model: Any, mark: Any) -> None:
    model.current_weight_patches_uuid = mark


def holds_weights_on_device(model: Any) -> bool:
    return bool(model.model_loaded_weight_memory)


def offloaded_modules(model: Any) -> list[torch.nn.Module]:
    if not model.model_lowvram:
        return []
    return [each for each in model.modules() if hasattr(each, "prev_comfy_cast_weights") and not is_resident(each)]


def is_resident(layer: Any) -> bool:
    """Whether ComfyUI has loaded the layer for good, and so takes its patches to be in its weights."""
    return bool(getattr(layer, "comfy_patched_weights", False))


def set_resident(layer: Any, resident: bool) -> None:
    layer.comfy_patched_weights = resident


def is_streamed(layer: Any) -> bool:
    """Whether dynamic VRAM sends the layer's weight to the GPU."""
    return getattr(layer, "_v", None) is not None


def weight_functions(layer: Any) -> list[WeightFunction]:
    """Any fetch of the layer's weight dequantizes it and runs these."""
    return layer.weight_function


def set_weight_functions(layer: Any, functions: list[WeightFunction]) -> None:
    layer.weight_function = functions  # Never changed in place: layers share their class's empty list.


def fetch_weights(layer: Any, x: torch.Tensor, dtype: torch.dtype) -> tuple[Any, Any, Any]:
    """The weight and bias on `x`'s device, and what `release_weights` needs. `dtype` is what the layer computes in.

    Dynamic VRAM and offloading both work through this call. Any dtype for the weight but its own would dequantize it.
    """
    return comfy.ops.cast_bias_weight(
        layer,
        dtype=layer.weight.dtype,
        device=x.device,
        bias_dtype=dtype,
        offloadable=True,
        compute_dtype=dtype,
        want_requant=True,
    )


def release_weights(layer: Any, weight: Any, bias: Any, stream: Any) -> None:
    comfy.ops.uncast_bias_weight(layer, weight, bias, stream)


def disabled_formats(device: torch.device) -> frozenset[str]:
    """ComfyUI's own formats whose kernels this device lacks, such as INT8 on Apple's. Older hosts do not say."""
    ask = getattr(comfy.ops, "get_disabled_quant_formats", None)
    return frozenset(() if ask is None else ask(device))


def host_formats() -> tuple[str, ...]:
    return tuple(comfy.quant_ops.QUANT_ALGOS)


def set_full_precision(layer: Any, full_precision: bool) -> None:
    layer._full_precision_mm = full_precision


def has_forced_dtype(layer: Any) -> bool:
    """Text encoders have, and ComfyUI then multiplies their quantized weights as floats."""
    return bool(getattr(layer, "comfy_force_cast_weights", False))


def quantizes_input(format: str) -> bool:
    """Whether stock's layer quantizes the input for this format's kernel. The integer kernels do that inside."""
    return format in comfy.quant_ops.QUANT_ALGOS and comfy.quant_ops.QUANT_ALGOS[format].get("quantize_input", True)


def joined_groups(module: torch.nn.Module) -> list[tuple[Any, Sequence[Any]]]:
    """The module's groups of sibling layers that a newer ComfyUI may join into one GEMM, each with its members."""
    kind = getattr(comfy.ops, "CombinedLinear", ())
    groups = [each for each in (*vars(module).values(), *module.children()) if isinstance(each, kind)]
    for group in groups:
        _require(hasattr(group, "linears") and hasattr(group, "prepare"), "it joins layers in a new way")
    return [(group, group.linears) for group in groups]


def _decline(*_: Any, **__: Any) -> Any:
    return NotImplemented


def _leave_unjoined(*_: Any, **__: Any) -> None:
    pass


def keep_apart(group: Any) -> None:
    """The group never joins its members' weights, and its caller runs each member instead."""
    group.prepare, group.forward = _leave_unjoined, _decline


class _UnfusedLayout(get_layout_class(_FUSED)):  # type: ignore[misc]
    pass


register_layout_class(_UNFUSED, _UnfusedLayout)


# Kitchen's handler checks the name too. Its `t`, through which the other spellings go, gives the first name back.
@register_layout_op(torch.ops.aten.linear.default, _UnfusedLayout)
def _unfused_linear(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    operands = [
        QuantizedTensor(arg._qdata, _FUSED, arg._params) if getattr(arg, "_layout_cls", "") == _UNFUSED else arg
        for arg in args
    ]
    return torch.ops.aten.linear.default(*operands, **kwargs)


def force_forward(layer: Any, reason: str, forced: bool) -> None:
    """Keeps `ops.linear_input_act` from running its own kernel on the layer's weight, while any reason holds."""
    before = vars(layer).get(_REASONS, frozenset())
    reasons = vars(layer)[_REASONS] = before | {reason} if forced else before - {reason}
    if reasons and not before:
        vars(layer)[_FLAG_BEFORE] = getattr(layer, "comfy_force_forward", False)  # Other packs set it too.
        layer.comfy_force_forward = True
    elif before and not reasons:
        layer.comfy_force_forward = vars(layer).pop(_FLAG_BEFORE)
    if not hasattr(comfy.ops.CastWeightBiasOp, "comfy_force_forward"):
        weight = layer._parameters.get("weight")
        if isinstance(weight, QuantizedTensor) and weight._layout_cls in (_FUSED, _UNFUSED):
            weight._layout_cls = _UNFUSED if reasons else _FUSED  # In place, so that it stays pinned.


@contextmanager
def calling_forward(model: torch.nn.Module) -> Iterator[None]:
    """Within this, every linear layer of any loader's model runs through its `forward`, and so through its hooks."""
    layers = [layer for layer in model.modules() if hasattr(layer, "in_features")]
    for layer in layers:
        force_forward(layer, "hooks", True)
    try:
        yield
    finally:
        for layer in layers:
            force_forward(layer, "hooks", False)
