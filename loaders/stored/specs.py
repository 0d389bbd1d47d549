"""The specs of 8-bit layers, decoded tensors and low-rank terms, once a dialect has said which tensor is what."""

from __future__ import annotations

from functools import partial
from typing import cast

import torch

from ...ops.formats import FP8, INT8, PER_TENSOR, WHOLE
from ...ops.lora.forms import LowRank
from ...ops.packed import PackedWeight
from ...ops.scheme import Scheme
from ..checkpoint import LayerSpec, LowRankSpec, TensorSpec
from ..corrections import DOWN, SMOOTHING, UP, Corrections
from ..files.header import Entry
from .layer import ANY_FORMAT, CODES, INTEGER, Lazy, StoredLayer, suffix

_MOST_PADDING = 32  # ModelOpt pads the codes on request, and never the factors.


def one() -> torch.Tensor:
    return torch.ones((), dtype=torch.float32, device="cpu")


def usable_input_scale(input_scale: Lazy | None) -> torch.Tensor | None:
    """Calibration leaves zero on a layer that it never reached, and some exporters write 1 in place of none."""
    value = None if input_scale is None else input_scale()
    return value if value is not None and value > 0 and value != 1 else None


def whole_axes(block: tuple[int, int], shape: tuple[int, int]) -> tuple[int, int]:
    return WHOLE if block[0] >= shape[0] else block[0], WHOLE if block[1] >= shape[1] else block[1]


def matrix_shape(layer: StoredLayer, codes: Entry) -> tuple[int, int]:
    if len(codes.shape) != 2 or not codes.numel:
        raise layer.error(f"Its {suffix(codes)} has shape {list(codes.shape)}, where this format needs a matrix.")
    return codes.shape[0], codes.shape[1]


def code_type(layer: StoredLayer, codes: Entry) -> str:
    """The weight's dtype outranks any label. Only bytes need one."""
    if codes.dtype in CODES:
        return CODES[codes.dtype]
    if codes.dtype == torch.int8 and layer.declared_kind in ("", INTEGER, ANY_FORMAT):
        return INT8.codes
    if codes.dtype != torch.uint8:
        raise layer.error(f"Its {suffix(codes)} has type {codes.type_name}, where its scales call for FP8.")
    marked = layer.marker is not None and layer.marker.dtype == torch.float8_e5m2
    return "e5m2" if "e5m2" in layer.format or (marked and not layer.format) else "e4m3"


def scaled_spec(
    layer: StoredLayer,
    codes: Entry,
    scale: Lazy = one,
    block: tuple[int, int] = PER_TENSOR,
    input_scale: Lazy | None = None,
) -> LayerSpec:
    """FP8 or INT8 codes times a grid of scales. `scale` gives as many values as `block` needs, in row order."""
    shape = matrix_shape(layer, codes)
    if layer.sizes("orig_shape") not in (None, shape):
        raise layer.error(f"Its declared shape {layer.declaration['orig_shape']} does not fit codes of {list(shape)}.")
    block = whole_axes(block, shape)
    kind = code_type(layer, codes)
    format = INT8 if kind == INT8.codes else FP8
    scheme = Scheme(format.name, kind, shape, block, layer.full_precision, activations=layer.activations)

    def load() -> PackedWeight:
        qdata = layer.tensor(codes).view(torch.uint8)
        grid = scale().reshape(scheme.grid)
        if not grid.all():
            # A producer that divides an all-zero block by its zero scale leaves NaN codes there.
            rows, columns = scheme.block_shape
            zero = (grid == 0).repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]
            if qdata[zero].any():
                qdata = qdata.masked_fill(zero, 0)
        return PackedWeight(scheme, qdata, grid, None, usable_input_scale(input_scale))

    return LayerSpec(scheme, scheme.nbytes + (4 if input_scale else 0), load)


def decoded_spec(entry: Entry, load: Lazy) -> TensorSpec:
    return TensorSpec(entry.shape, torch.float32, entry.nbytes, load, decoded=True)


def _factor_spec(layer: StoredLayer, entry: Entry) -> TensorSpec:
    load = layer.floats(entry)
    return TensorSpec(entry.shape, entry.dtype, entry.nbytes, lambda: load().to(entry.dtype))


def _load_factors(layer: StoredLayer, down: Entry, up: Entry, smoothing: Entry | None) -> LowRank:
    stored = {DOWN: layer.floats(down)(), UP: layer.floats(up)()}
    if smoothing is not None:
        stored[SMOOTHING] = layer.floats(smoothing)().reshape(-1)
    return cast(LowRank, Corrections.from_stored(stored).low_rank)


def take_low_rank(layer: StoredLayer, spec: LayerSpec) -> LowRankSpec | None:
    """ModelOpt's SVDQuant: y = (x * pre_quant_scale) @ (codes + svdquant_lora_b @ svdquant_lora_a).T."""
    if DOWN not in layer.parts and UP not in layer.parts:
        return None
    down, up, smoothing = layer.need(DOWN), layer.need(UP), layer.parts.get(SMOOTHING)
    outputs, inputs = shape = spec.scheme.shape
    if len(down.shape) != 2 or not down.numel or not 0 <= inputs - down.shape[1] < _MOST_PADDING:
        raise layer.wrong_shape(down, shape)
    rank = down.shape[0]
    if len(up.shape) != 2 or up.shape[1] != rank or not 0 <= outputs - up.shape[0] < _MOST_PADDING:
        raise layer.wrong_shape(up, shape)
    if smoothing is not None and smoothing.numel != down.shape[1]:
        raise layer.wrong_shape(smoothing, shape)
    stored = {DOWN: _factor_spec(layer, down), UP: _factor_spec(layer, up)}
    return LowRankSpec(rank, down.nbytes + up.nbytes, partial(_load_factors, layer, down, up, smoothing), stored)
