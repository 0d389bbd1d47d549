"""Keeps an INT8 weight out of the fused path of a ComfyUI that has no flag for that, as 0.33 has none.

That path goes by the name of the weight's layout. So the weight takes a second name for the same layout.
"""

from __future__ import annotations

from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class, register_layout_class, register_layout_op

from ...ops.tensor.custom_ops import NAMESPACE

_FUSED = "TensorWiseINT8Layout"
_UNFUSED = f"{NAMESPACE}.unfused.{_FUSED}"


class _UnfusedLayout(get_layout_class(_FUSED)):  # type: ignore[misc]
    pass


register_layout_class(_UNFUSED, _UnfusedLayout)


# Kitchen's handler checks the name too. Its `t`, through which the other spellings go, gives the first name back.
@register_layout_op(torch.ops.aten.linear.default, _UnfusedLayout)
def _linear(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    operands = [
        QuantizedTensor(arg._qdata, _FUSED, arg._params) if getattr(arg, "_layout_cls", "") == _UNFUSED else arg
        for arg in args
    ]
    return torch.ops.aten.linear.default(*operands, **kwargs)


def set_unfused(weight: Any, unfused: bool) -> None:
    """In place, so that the tensor stays pinned and listed wherever ComfyUI has it."""
    if isinstance(weight, QuantizedTensor) and weight._layout_cls in (_FUSED, _UNFUSED):
        weight._layout_cls = _UNFUSED if unfused else _FUSED
