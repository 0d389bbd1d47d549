"""Some rows of a weight in one of comfy-kitchen's integer layouts. Their rotations act within a row."""

from __future__ import annotations

from dataclasses import replace

import torch
from comfy_kitchen.tensor import QuantizedTensor

_ROW_AXES = {"scale": 0, "s_channel": 0, "correction": 1}  # A codebook serves every row.


def kitchen_rows(weight: QuantizedTensor, rows: torch.Tensor) -> QuantizedTensor:
    params = weight._params.clone()  # What serves every row is copied too, or safetensors would refuse to save it.
    scales = {}
    for name, axis in _ROW_AXES.items():
        scale = getattr(params, name, None)
        if scale is not None and scale.numel() > 1:
            scales[name] = scale.index_select(axis, rows)
    params = replace(params, orig_shape=(len(rows), weight.shape[1]), **scales)
    return QuantizedTensor(weight._qdata[rows], weight._layout_cls, params)
