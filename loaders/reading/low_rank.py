"""ModelOpt's SVDQuant: two float factors beside the codes, which hold only what is left of the weight.

A layer computes `(x * pre_quant_scale) @ (codes + svdquant_lora_b @ svdquant_lora_a).T`.
"""

from __future__ import annotations

from functools import partial

import torch

from ..checkpoint import LayerSpec, LowRankSpec, TensorSpec
from ..files.header import Entry
from .stored import StoredLayer

_DOWN, _UP = "svdquant_lora_a", "svdquant_lora_b"
_MOST_PADDING = 32  # ModelOpt pads the codes on request, and never the factors.


def _checked(layer: StoredLayer, entry: Entry) -> TensorSpec:
    load = layer.floats(entry)
    return TensorSpec(entry.shape, entry.dtype, entry.nbytes, lambda: load().to(entry.dtype))


def _load(layer: StoredLayer, down: Entry, up: Entry, smoothing: Entry | None) -> tuple[torch.Tensor, torch.Tensor]:
    values = layer.floats(down)()
    if smoothing is not None:
        values *= layer.floats(smoothing)().reshape(-1)
    return values, layer.floats(up)()


def take_low_rank(layer: StoredLayer, spec: LayerSpec) -> LowRankSpec | None:
    if _DOWN not in layer.parts and _UP not in layer.parts:
        return None
    down, up, smoothing = layer.need(_DOWN), layer.need(_UP), layer.parts.get("pre_quant_scale")
    outputs, inputs = shape = spec.scheme.shape
    if len(down.shape) != 2 or not down.numel or not 0 <= inputs - down.shape[1] < _MOST_PADDING:
        raise layer.wrong_shape(down, shape)
    rank = down.shape[0]
    if len(up.shape) != 2 or up.shape[1] != rank or not 0 <= outputs - up.shape[0] < _MOST_PADDING:
        raise layer.wrong_shape(up, shape)
    if smoothing is not None and smoothing.numel != down.shape[1]:
        raise layer.wrong_shape(smoothing, shape)
    stored = {_DOWN: _checked(layer, down), _UP: _checked(layer, up)}
    return LowRankSpec(rank, down.nbytes + up.nbytes, partial(_load, layer, down, up, smoothing), stored)
