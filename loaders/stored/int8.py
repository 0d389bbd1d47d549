"""INT8 codes with a scale for the weight or for each row, as a layer in ComfyUI's `int8_tensorwise`."""

from __future__ import annotations

from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

from ..checkpoint import KitchenLayerSpec
from ..errors import shortened
from ..files.header import Entry
from ..kitchen_formats import INT8_LABEL, INTEGER_FORMATS
from .layer import StoredLayer, suffix
from .specs import matrix_shape


def check_rotation(layer: StoredLayer, size: Any, columns: int) -> None:
    """ConvRot's matrices are Kronecker powers of a 4 by 4 one."""
    if type(size) is not int or size < 1 or columns % size:
        cause = f"Its declared convrot_groupsize, {shortened(str(size))}, does not divide its {columns} columns."
        raise layer.error(cause)
    if size != 4 ** (size.bit_length() // 2):
        raise layer.error(f"Its declared convrot_groupsize, {size}, is not a power of 4.")


def is_on(layer: StoredLayer, name: str) -> bool:
    """A declared switch. ComfyUI would take the text "false" for true."""
    value = layer.fields.get(name)
    if value not in (True, False, None):
        raise layer.error(f"Its declared {name}, {shortened(repr(value))}, is neither true nor false.")
    return bool(value)


def scales_rows(codes: Entry, scale: Entry) -> bool:
    """Whether there is one scale for a matrix, or one for each of its rows."""
    if len(codes.shape) != 2:
        return False
    return scale.numel == 1 or (scale.shape[:1] == codes.shape[:1] and scale.numel == codes.shape[0])


def int8_spec(layer: StoredLayer, codes: Entry, scale: Entry, rotation: Any = 1) -> KitchenLayerSpec:
    """weight = (codes * scale) @ H, where H rotates each run of `rotation` columns."""
    shape = matrix_shape(layer, codes)
    if codes.dtype != torch.int8:
        raise layer.error(f"Its {suffix(codes)} has type {codes.type_name}, where this format needs I8.")
    if not scales_rows(codes, scale):
        raise layer.wrong_shape(scale, shape)
    check_rotation(layer, rotation, shape[1])
    settings = {"convrot": True, "convrot_groupsize": rotation} if rotation > 1 else {}
    declaration: dict[str, Any] = {"format": INT8_LABEL, **settings}
    if layer.full_precision:
        declaration["full_precision_matrix_mult"] = True
    load_scale, layout = layer.floats(scale), INTEGER_FORMATS[INT8_LABEL].layout

    def stored() -> dict[str, torch.Tensor]:
        return {"weight": layer.tensor(codes), "weight_scale": load_scale().reshape((-1, 1) if scale.numel > 1 else ())}

    def load(dtype: torch.dtype) -> torch.Tensor:
        tensors = stored()
        params = get_layout_class(layout).Params(
            scale=tensors["weight_scale"], orig_dtype=dtype, orig_shape=shape, **settings
        )
        return QuantizedTensor(tensors["weight"], layout, params)

    return KitchenLayerSpec(INT8_LABEL, shape, codes.nbytes + 4 * scale.numel, declaration, stored, load)
