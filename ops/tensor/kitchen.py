"""`matmul=exact` for weights in comfy-kitchen's own layouts, whose kernels all quantize the activations.

The bytes, the parameters and the decoder stay kitchen's. Only the layout's name changes, since a weight is rebuilt
from that name whenever it is moved or copied.

Some rows of a weight in one of comfy-kitchen's integer layouts. Their rotations act within a row.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class, register_layout_class, register_layout_op
from comfy_kitchen.tensor.base import dequantize_args

from .custom_ops import NAMESPACE

_PREFIX = f"{NAMESPACE}.exact."
# Kitchen's handler for `t` gives its own layout back, and with it the kernel.
_OPERATIONS = (torch.ops.aten.linear, torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.t)


def _on_floats(operation: Any, _: QuantizedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operation(*dequantize_args(args), **dequantize_args(kwargs))


def _no_fused_path(*_: Any, **__: Any) -> Any:
    return NotImplemented


def _register(name: str) -> None:
    members = {"is_exact": True, "linear_input_act": staticmethod(_no_fused_path)}
    layout = type(f"Exact{name}", (get_layout_class(name),), members)
    register_layout_class(_PREFIX + name, layout)
    for operation in _OPERATIONS:
        register_layout_op(operation.default, layout)(partial(_on_floats, operation.default))


def is_exact(weight: QuantizedTensor) -> bool:
    return bool(weight._layout_cls.startswith(_PREFIX))


def kitchen_layout(weight: QuantizedTensor) -> str:
    """Kitchen's name for the layout, whether or not the weight was made exact."""
    return str(weight._layout_cls.removeprefix(_PREFIX))


def made_exact(weight: QuantizedTensor) -> QuantizedTensor:
    """The same memory, as a weight that is dequantized for every product."""
    layout = _PREFIX + kitchen_layout(weight)
    ensure_registered(layout)
    return QuantizedTensor(weight._qdata, layout, weight._params)


def ensure_registered(layout: str) -> None:
    """An exact layout is made on first use, which may be the reading of a weight that another process saved."""
    try:
        get_layout_class(layout)
    except KeyError:
        if not layout.startswith(_PREFIX):
            raise
        _register(layout.removeprefix(_PREFIX))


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
