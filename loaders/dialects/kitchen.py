"""Layers that stay in ComfyUI's own layouts: integer formats, formats newer than this pack, and banks of experts."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...ops.formats import FORMATS, FP8
from ..checkpoint import KitchenLayerSpec
from ..errors import shortened
from ..evidence.rotation import refuse_lost_rotation
from ..evidence.scale_order import require_swizzled
from ..evidence.unknown_settings import check_declarations
from ..files.header import Entry, whole_numbers
from ..kitchen_formats import AWQ_LABEL, INT8_LABEL, INTEGER_FORMATS, KitchenFormat, kitchen_format
from ..stored.grouped import Grouped
from ..stored.int8 import check_rotation, is_on
from ..stored.layer import INTEGER, Dialect, Specs, StoredFile, StoredLayer

_HARMLESS_FIELDS = ("num_experts", "per_row", "per_channel", "quant_group_size", "bits")
_WIDTHS = (3, 4, 5, 6)  # Those of kitchen's grouped integers, which it tells from the size of a row.
_UPDATE = "Update ComfyUI and its requirements, which include comfy-kitchen."


def claims(layer: StoredLayer) -> bool:
    weight = layer.parts.get("weight")
    if weight is None or not layer.format or weight.is_float:
        return False
    if layer.declared_kind in ("", INTEGER):
        return layer.format in INTEGER_FORMATS or layer.format in layer.source.host_formats
    # An FP8 Conv1d has three axes too, and is decoded.
    is_bank = "num_experts" in layer.declaration or "expert" in layer.name or layer.declared_kind != FP8.name
    return len(weight.shape) == 3 and is_bank and kitchen_format(layer.format) is not None


def _settings(layer: StoredLayer, format: KitchenFormat) -> dict[str, Any]:
    settings = {}
    for name, default in format.settings.items():
        given = layer.fields.get(name, default)
        if isinstance(default, bool) and name in layer.fields:
            given = is_on(layer, name)
        try:
            settings[name] = type(default)(given)
        except (TypeError, ValueError, OverflowError):
            raise layer.error(f"Its declared {name}, {shortened(str(given))}, is not a number.") from None
    return settings


def _stored(layer: StoredLayer, parts: dict[str, Entry]) -> dict[str, torch.Tensor]:
    tensors = {name: layer.tensor(entry) for name, entry in parts.items()}
    for name, tensor in tensors.items():
        if name != "weight" and tensor.is_floating_point():
            layer.finite(tensor.float(), shortened(name))
    if layer.declared_kind == FP8.name and tensors["weight"].dtype == torch.uint8:
        tensors["weight"] = tensors["weight"].view(getattr(torch, layer.format))
    return tensors


def _layout(layer: StoredLayer, format: KitchenFormat | None, bits: int) -> tuple[KitchenFormat, Any]:
    import comfy_kitchen.tensor as kitchen

    if format is None:
        cause = f'Its format, "{shortened(layer.format)}", is one that only ComfyUI itself can load.'
        raise layer.error(cause, "Load the model in a native graph, or update the pack.")
    layout = getattr(kitchen, format.layout, None)
    # Before it had `bits`, the layout of grouped integers took every row for 4-bit codes.
    if layout is None or (bits not in (4, 8) and not hasattr(layout, "bits")):
        raise layer.error(f"Its format, {layer.format} with {bits} bits, needs a newer comfy-kitchen.", _UPDATE)
    return format, layout


def _load(layer: StoredLayer, parts: dict[str, Entry], shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    from comfy_kitchen.tensor import QuantizedTensor

    bits = 8 * parts["weight"].nbytes // max(math.prod(shape), 1)
    format, layout = _layout(layer, kitchen_format(layer.format), bits)
    stored = _stored(layer, parts)
    scales = {name: stored[key].clone() for name, key in (format.scales | format.optional).items() if key in stored}
    for name, scale in scales.items():
        if scale.dtype == torch.uint8 and format.byte_scales is not None:
            scales[name] = scale.view(format.byte_scales)
    if layer.format == INT8_LABEL and len(shape) == 2 and scales["scale"].numel() > 1:
        scales["scale"] = scales["scale"].reshape(-1, 1)
    if layer.format == AWQ_LABEL:  # Kitchen computes in the dtype of these scales.
        scales = {name: scale.to(dtype) for name, scale in scales.items()}
    make_params = partial(layout.Params, orig_dtype=dtype, orig_shape=shape[-2:], **_settings(layer, format))
    try:
        if len(shape) == 2:
            return QuantizedTensor(stored["weight"], format.layout, make_params(**scales))
        # Kitchen's layouts hold one matrix, so outside ComfyUI a bank is decoded.
        experts = []
        for index, codes in enumerate(stored["weight"]):
            own = {name: scale[index] if scale.dim() else scale for name, scale in scales.items()}
            experts.append(QuantizedTensor(codes, format.layout, make_params(**own)).dequantize())
        return torch.stack(experts)
    except (ValueError, TypeError, IndexError, RuntimeError, ArithmeticError) as error:
        raise layer.error(f"comfy-kitchen rejects its {layer.format} tensors ({error}).") from None


def _shape(layer: StoredLayer, format: KitchenFormat, weight: Entry, parts: dict[str, Entry]) -> tuple[int, ...]:
    settings, rows, row_bits = _settings(layer, format), weight.shape[:-1], weight.shape[-1] * 8
    scale, columns = parts[format.scales["scale"]], row_bits // format.bits
    if layer.format == AWQ_LABEL:
        for grid in (scale, parts["weight_zeros"]):
            if (
                not grid.is_float
                or len(grid.shape) != 2
                or (grid.shape[1], grid.shape[0] * settings["group_size"]) != (*rows, columns)
            ):
                raise layer.wrong_shape(grid, (*rows, columns))
    elif "group_size" in settings:
        grouped_columns = scale.shape[-1] * settings["group_size"] if scale.shape[:-1] == rows else 0
        if row_bits not in (bits * grouped_columns for bits in _WIDTHS):
            raise layer.wrong_shape(scale, (*rows, columns))
        columns = grouped_columns
    elif layer.declared_kind == INTEGER and scale.numel != 1:
        by_row_or_expert = (rows, (*rows, 1), rows[:-1], (*rows[:-1], 1, 1))
        if scale.shape not in by_row_or_expert:
            raise layer.wrong_shape(scale, (*rows, columns))
    if "convrot_groupsize" in settings and settings.get("convrot", True):
        check_rotation(layer, settings["convrot_groupsize"], columns)
    return (*rows, columns)


def _first_expert(layer: StoredLayer, weight: Entry, scales: Entry) -> Grouped:
    codes, grid = (
        replace(each, shape=each.shape[1:], nbytes=each.nbytes // weight.shape[0]) for each in (weight, scales)
    )
    unpadded = StoredLayer(layer.source, layer.name)  # A declared shape would be the whole bank's.
    return Grouped(unpadded, FORMATS[layer.declared_kind], codes, grid)


def _spec(layer: StoredLayer, banks: list[Grouped]) -> KitchenLayerSpec:
    weight = layer.need("weight")
    if format := kitchen_format(layer.format):
        is_integer = layer.declared_kind == INTEGER
        if len(weight.shape) not in (2, 3) or not weight.numel or (is_integer and weight.dtype != torch.int8):
            raise layer.error(f"Its weight, {weight.type_name} of {list(weight.shape)}, is not {layer.format}.")
        if layer.format == AWQ_LABEL and "weight_zero" in layer.parts:  # Some writers leave out the plural.
            layer.parts.setdefault("weight_zeros", layer.need("weight_zero"))
        parts = {key: layer.need(key) for key in format.scales.values()}
        parts |= {key: layer.parts.pop(key) for key in (*format.optional.values(), "input_scale") if key in layer.parts}
        for key in format.scales.values():
            if not parts[key].dtype.is_floating_point and not (format.byte_scales and parts[key].dtype == torch.uint8):
                raise layer.error(f"Its {key} has type {parts[key].type_name}, where a scale needs a float type.")
        shape = _shape(layer, format, weight, parts)
        if not is_integer and format.byte_scales is not None and len(parts["weight_scale"].shape) == 3:
            banks.append(_first_expert(layer, weight, parts["weight_scale"]))
    else:
        parts = {key: layer.parts.pop(key) for key in list(layer.parts) if key != "bias"}
        declared = layer.declaration.get("orig_shape")
        shape = tuple(declared) if whole_numbers(declared, 1) and math.prod(declared) >= weight.numel else weight.shape
    parts["weight"] = weight
    nbytes = sum(entry.nbytes for entry in parts.values())
    loaders = partial(_stored, layer, parts), partial(_load, layer, parts, shape)
    return KitchenLayerSpec(layer.format, shape, nbytes, layer.declaration, *loaders)


def _check_fields(layers: list[StoredLayer], source: StoredFile) -> None:
    for label in dict.fromkeys(layer.format for layer in layers):
        if format := kitchen_format(label):  # What any other format declares is for the host to judge.
            always_rotated = ("convrot",) if "convrot_groupsize" in format.settings else ()
            known = (*_HARMLESS_FIELDS, *format.settings, *always_rotated)
            check_declarations(source, [layer for layer in layers if layer.format == label], known)


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["ComfyUI"] += len(layers)
    banks: list[Grouped] = []
    silent = [layer.parts["weight"] for layer in layers if layer.format == INT8_LABEL and "convrot" not in layer.fields]
    for layer in layers:
        yield layer, _spec(layer, banks)
    refuse_lost_rotation([codes for codes in silent if len(codes.shape) == 2], source)
    _check_fields(layers, source)
    require_swizzled(banks, source, "ComfyUI's markers")


DIALECT = Dialect(claims, read, scale_keys=("weight_s_rel",), labels=dict.fromkeys(INTEGER_FORMATS, INTEGER))
