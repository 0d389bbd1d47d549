"""Layers that stay in ComfyUI's own layouts: integer formats, formats newer than this pack, and banks of experts."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from ..errors import shortened
from ..evidence.declarations import FLOAT_FORMATS, INTEGER_FORMATS
from ..files.header import Entry, whole_numbers
from ..reading.stored import Specs, StoredFile, StoredLayer
from ..spec import ForeignLayer

# For each format: kitchen's layout, the weights in a byte, and the tensor behind each of the layout's parameters.
_LAYOUTS: dict[str, tuple[str, int, dict[str, str]]] = {
    "int8_tensorwise": ("TensorWiseINT8Layout", 1, {"scale": "weight_scale"}),
    "convrot_w4a4": ("TensorCoreConvRotW4A4Layout", 2, {"scale": "weight_scale"}),
    "asym_w4a8_int8": ("AsymW4A8Int8Layout", 2, {"scale": "weight_s_rel", "s_channel": "weight_s_channel"}),
    "float8_e4m3fn": ("TensorCoreFP8Layout", 1, {"scale": "weight_scale"}),
    "float8_e5m2": ("TensorCoreFP8Layout", 1, {"scale": "weight_scale"}),
    "mxfp8": ("TensorCoreMXFP8Layout", 1, {"scale": "weight_scale"}),
    "nvfp4": ("TensorCoreNVFP4Layout", 2, {"scale": "weight_scale_2", "block_scale": "weight_scale"}),
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "int8_tensorwise": {"convrot": False, "convrot_groupsize": 256},
    "convrot_w4a4": {"convrot_groupsize": 256, "linear_dtype": "int4"},
    "asym_w4a8_int8": {"group_size": 16, "convrot_groupsize": 256},
}
_OPTIONAL = ("weight_codebook", "input_scale")


def claims(layer: StoredLayer) -> bool:
    weight = layer.parts.get("weight")
    if weight is None or not layer.format or weight.is_float:
        return False
    if layer.format not in FLOAT_FORMATS:
        return True
    # An FP8 Conv1d has three axes too, and is decoded.
    is_bank = "num_experts" in layer.declaration or "expert" in layer.name or not layer.format.startswith("float8")
    return len(weight.shape) == 3 and layer.format in _LAYOUTS and is_bank


def _settings(layer: StoredLayer) -> dict[str, Any]:
    nested = layer.declaration.get("params")
    given = (nested if isinstance(nested, dict) else {}) | layer.declaration
    settings = {}
    for name, default in _SETTINGS.get(layer.format, {}).items():
        try:
            settings[name] = type(default)(given.get(name, default))
        except (TypeError, ValueError, OverflowError):
            raise layer.error(f"Its declared {name}, {shortened(str(given[name]))}, is not a number.") from None
    return settings


def _stored(layer: StoredLayer, parts: dict[str, Entry]) -> dict[str, torch.Tensor]:
    tensors = {name: layer.tensor(entry) for name, entry in parts.items()}
    for name, tensor in tensors.items():
        if name != "weight" and tensor.is_floating_point():
            layer.finite(tensor.float(), shortened(name))
    if layer.format.startswith("float8") and tensors["weight"].dtype == torch.uint8:
        tensors["weight"] = tensors["weight"].view(getattr(torch, layer.format, torch.uint8))
    return tensors


def _load(layer: StoredLayer, parts: dict[str, Entry], shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

    try:
        layout, _, keys = _LAYOUTS[layer.format]
        make_params = partial(get_layout_class(layout).Params, orig_dtype=dtype, orig_shape=shape[-2:])
    except KeyError:
        cause = f'Its format, "{shortened(layer.format)}", is not one that this comfy-kitchen can load by itself.'
        raise layer.error(cause, "Update ComfyUI and comfy-kitchen, and load the model in a native graph.") from None
    stored, settings = _stored(layer, parts), _settings(layer)
    scales = {name: stored[key].clone() for name, key in keys.items()}
    for name, scale in scales.items():
        if scale.dtype == torch.uint8:
            scales[name] = scale.view(torch.float8_e8m0fnu if layer.format == "mxfp8" else torch.float8_e4m3fn)
    if "weight_codebook" in stored:
        settings["codebook"] = stored["weight_codebook"].clone()
    if layer.format == "int8_tensorwise" and len(shape) == 2 and scales["scale"].numel() > 1:
        scales["scale"] = scales["scale"].reshape(-1, 1)
    try:
        if len(shape) == 2:
            return QuantizedTensor(stored["weight"], layout, make_params(**scales, **settings))
        # Kitchen's layouts hold one matrix, so outside ComfyUI a bank is decoded.
        experts = []
        for index, codes in enumerate(stored["weight"]):
            own = {name: scale[index] if scale.dim() else scale for name, scale in scales.items()}
            experts.append(QuantizedTensor(codes, layout, make_params(**own, **settings)).dequantize())
        return torch.stack(experts)
    except (ValueError, TypeError, IndexError, RuntimeError, ArithmeticError) as error:
        raise layer.error(f"comfy-kitchen rejects its {layer.format} tensors ({error}).") from None


def _spec(layer: StoredLayer) -> ForeignLayer:
    weight = layer.need("weight")
    if layer.format in _LAYOUTS:
        _, per_byte, keys = _LAYOUTS[layer.format]
        if len(weight.shape) not in (2, 3) or (layer.format in INTEGER_FORMATS and weight.dtype != torch.int8):
            raise layer.error(f"Its weight, {weight.type_name} of {list(weight.shape)}, is not {layer.format}.")
        parts = {key: layer.need(key) for key in keys.values()}
        parts |= {key: layer.parts.pop(key) for key in _OPTIONAL if key in layer.parts}
        shape = (*weight.shape[:-1], weight.shape[-1] * per_byte)
        if layer.format in ("int8_tensorwise", "convrot_w4a4"):
            scale, rows = parts["weight_scale"], shape[:-1]
            if scale.numel != 1 and scale.shape not in (rows, (*rows, 1), rows[:-1], (*rows[:-1], 1, 1)):
                raise layer.wrong_shape(scale, shape)
        _settings(layer)
    else:
        parts = {key: layer.parts.pop(key) for key in list(layer.parts) if key != "bias"}
        declared = layer.declaration.get("orig_shape")
        shape = tuple(declared) if whole_numbers(declared, 1) and math.prod(declared) >= weight.numel else weight.shape
    parts["weight"] = weight
    nbytes = sum(entry.nbytes for entry in parts.values())
    loaders = partial(_stored, layer, parts), partial(_load, layer, parts, shape)
    return ForeignLayer(layer.format, shape, nbytes, layer.declaration, *loaders)


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["ComfyUI"] += len(layers)
    return ((layer, _spec(layer)) for layer in layers)
