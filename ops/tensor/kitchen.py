"""What can be done with a weight in any layout, ours or comfy-kitchen's: take it apart, and put it together again.

A weight is its *parts*, which are its codes and its scales, and its *form*, a text that says all the rest.

Kitchen's own kernels all quantize the activations, so `matmul=exact` gives such a weight a layout that decodes it
instead. Only the layout's name changes, since a weight is rebuilt from that name whenever it is moved or copied.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import lru_cache, partial
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class, register_layout_class, register_layout_op
from comfy_kitchen.tensor.base import dequantize_args

from ..scheme import Scheme
from . import NAMESPACE

_EXACT = f"{NAMESPACE}.exact."
# Kitchen's handler for `t` gives its own layout back, and with it the kernel.
_OPERATIONS = (torch.ops.aten.linear, torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.t)
_ROW_AXES = {"scale": 0, "s_channel": 0, "correction": 1}  # A codebook serves every row.
_AWQ_ROW_AXES = {"scale": 1, "zeros": 1}


def parts_of(weight: torch.Tensor) -> list[torch.Tensor]:
    """The codes, then each scale. A float weight is its only part."""
    if not isinstance(weight, QuantizedTensor):
        return [weight]
    return [weight._qdata, *_scales(weight).values()]


def _scales(weight: QuantizedTensor) -> dict[str, torch.Tensor]:
    values = {field.name: getattr(weight._params, field.name) for field in fields(weight._params)}
    return {name: value for name, value in values.items() if torch.is_tensor(value)}


def form_of(weight: QuantizedTensor) -> str:
    """The text is the same in every process, and does not say which dtype the weight computes in."""
    scales = _scales(weight)
    names = [field.name for field in fields(weight._params) if field.name not in (*scales, "orig_dtype")]
    settings = {name: getattr(weight._params, name) for name in names}
    if "scheme" in settings:
        settings["scheme"] = settings["scheme"].text
    return json.dumps([weight._layout_cls, list(scales), settings])


@lru_cache(maxsize=1024)
def _parse_form(form: str) -> tuple[str, list[str], dict[str, Any]]:
    layout, scale_names, given = json.loads(form)
    _ensure_registered(layout)
    settings = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    if "scheme" in given:
        settings["scheme"] = Scheme.from_text(given["scheme"])
    return layout, scale_names, settings


def shape_of(form: str) -> tuple[int, ...]:
    return tuple(_parse_form(form)[2]["orig_shape"])


def assemble(form: str, parts: Sequence[torch.Tensor], dtype: torch.dtype) -> QuantizedTensor:
    layout, scale_names, settings = _parse_form(form)
    scales = dict(zip(scale_names, parts[1:], strict=True))
    return QuantizedTensor(parts[0], layout, get_layout_class(layout).Params(**scales, **settings, orig_dtype=dtype))


def map_parts(weight: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The weight with `change` applied to each of its parts, in their order."""
    if not isinstance(weight, QuantizedTensor):
        return change(weight)
    codes = change(weight._qdata)
    params = replace(weight._params, **{name: change(scale) for name, scale in _scales(weight).items()})
    return QuantizedTensor(codes, weight._layout_cls, params)


def _is_awq(weight: QuantizedTensor) -> bool:
    return hasattr(weight._params, "zeros")


def with_dtype(weight: QuantizedTensor, dtype: torch.dtype) -> QuantizedTensor:
    """The same memory, computing in another dtype."""
    params = replace(weight._params, orig_dtype=dtype)
    if _is_awq(weight):  # Its kernel and decoder compute in the dtype of its scales.
        params = replace(params, scale=params.scale.to(dtype), zeros=params.zeros.to(dtype))
    return weight._copy_with(params=params)


def have_one_form(first: QuantizedTensor, second: QuantizedTensor) -> bool:
    """Whether one's tensors can be copied over the other's."""
    sizes = [[(part.shape, part.dtype) for part in parts_of(weight)] for weight in (first, second)]
    return form_of(first) == form_of(second) and sizes[0] == sizes[1]


def kitchen_rows(weight: QuantizedTensor, rows: torch.Tensor) -> QuantizedTensor:
    """weight[rows] in one of kitchen's integer layouts, whose rotations act within a row."""
    params = weight._params.clone()  # What serves every row is copied too, or safetensors would refuse to save it.
    scales = {}
    for name, axis in (_AWQ_ROW_AXES if _is_awq(weight) else _ROW_AXES).items():
        scale = getattr(params, name, None)
        if scale is not None and scale.numel() > 1:
            scales[name] = scale.index_select(axis, rows)
    params = replace(params, orig_shape=(len(rows), weight.shape[1]), **scales)
    return QuantizedTensor(weight._qdata[rows], weight._layout_cls, params)


def requantize_kitchen(values: torch.Tensor, like: QuantizedTensor, seed: int) -> QuantizedTensor:
    """`values` [N, K], rounded stochastically to a weight in the same layout of kitchen's as `like`."""
    if not _is_awq(like):
        return like.requantize_from_float(values, scale="recalculate", stochastic_rounding=seed).to(like.dtype)
    # Kitchen has no quantizer for this one. Its values are (code - 8) * scale + zero, by groups along K.
    params = like._params
    groups = values.float().unflatten(1, (-1, params.group_size))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scale = ((high - low) / 15).to(params.scale.dtype)
    zeros = (low + 8 * scale).to(params.zeros.dtype)
    noise = torch.rand(groups.shape, generator=torch.Generator().manual_seed(seed)).to(groups.device)
    codes = (((groups - zeros) / scale).nan_to_num_(0) + 8 + noise).clamp_(0, 15).to(torch.uint8).flatten(1)
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).view(like._qdata.dtype)
    scale, zeros = (each.squeeze(2).t().contiguous() for each in (scale, zeros))
    return QuantizedTensor(packed, like._layout_cls, replace(params, scale=scale, zeros=zeros))


def _on_floats(operation: Any, _: QuantizedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operation(*dequantize_args(args), **dequantize_args(kwargs))


def _no_fused_path(*_: Any, **__: Any) -> Any:
    return NotImplemented


def _register_exact(name: str) -> None:
    members = {"is_exact": True, "linear_input_act": staticmethod(_no_fused_path)}
    layout = type(f"Exact{name}", (get_layout_class(name),), members)
    register_layout_class(_EXACT + name, layout)
    for operation in _OPERATIONS:
        register_layout_op(operation.default, layout)(partial(_on_floats, operation.default))


def is_exact(weight: QuantizedTensor) -> bool:
    return bool(weight._layout_cls.startswith(_EXACT))


def kitchen_layout(weight: QuantizedTensor) -> str:
    """Kitchen's name for the layout, whether or not the weight was made exact."""
    return str(weight._layout_cls.removeprefix(_EXACT))


def make_exact(weight: QuantizedTensor) -> QuantizedTensor:
    """The same memory, as a weight that is dequantized for every product."""
    layout = _EXACT + kitchen_layout(weight)
    _ensure_registered(layout)
    return QuantizedTensor(weight._qdata, layout, weight._params)


def _ensure_registered(layout: str) -> None:
    """An exact layout is made on first use, which may be the reading of a weight that another process saved."""
    try:
        get_layout_class(layout)
    except KeyError:
        if not layout.startswith(_EXACT):
            raise
        _register_exact(layout.removeprefix(_EXACT))
