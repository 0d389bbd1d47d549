"""A product with a weight in one of comfy-kitchen's own layouts, as one op that torch.compile does not look into.

Its W4A4 and W4A8 code keeps rotation matrices in a cache, which a trace can neither read nor safely fill.
"""

from __future__ import annotations

import json
from dataclasses import fields
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

from ..custom_ops import NAMESPACE


def _described(weight: QuantizedTensor) -> tuple[str, list[torch.Tensor]]:
    """The text is the same in every process, since inductor keeps compiled graphs on the disk."""
    values = {field.name: getattr(weight._params, field.name) for field in fields(weight._params)}
    tensors = {name: value for name, value in values.items() if torch.is_tensor(value)}
    dtypes = {name: str(value) for name, value in values.items() if isinstance(value, torch.dtype)}
    plain = {name: value for name, value in values.items() if name not in tensors and name not in dtypes}
    return json.dumps([weight._layout_cls, list(tensors), dtypes, plain]), [weight._qdata, *tensors.values()]


@lru_cache(maxsize=1024)
def _parsed(description: str) -> tuple[str, list[str], dict[str, Any]]:
    layout, tensor_names, dtypes, plain = json.loads(description)
    settings = {name: tuple(value) if isinstance(value, list) else value for name, value in plain.items()}
    settings |= {name: getattr(torch, dtype.removeprefix("torch.")) for name, dtype in dtypes.items()}
    return layout, tensor_names, settings


def _linear(x: torch.Tensor, bias: torch.Tensor | None, description: str, parts: list[torch.Tensor]) -> torch.Tensor:
    layout, tensor_names, settings = _parsed(description)
    params = get_layout_class(layout).Params(**dict(zip(tensor_names, parts[1:], strict=True)), **settings)
    with torch.inference_mode():  # Otherwise the layout sees `t` and `addmm`, which some have no kernel for.
        y = F.linear(x, QuantizedTensor(parts[0], layout, params), bias).to(x.dtype).contiguous()
    return y if torch.is_inference_mode_enabled() else y.clone()


def _linear_shape(x: torch.Tensor, bias: torch.Tensor | None, description: str, _: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], _parsed(description)[2]["orig_shape"][0]))


_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define("kitchen_linear(Tensor x, Tensor? bias, str description, Tensor[] parts) -> Tensor")
_library.impl("kitchen_linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake(f"{NAMESPACE}::kitchen_linear", _linear_shape, lib=_library)
_linear_op = getattr(torch.ops, NAMESPACE).kitchen_linear.default


def traceable_linear(x: torch.Tensor, weight: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` for a layout's handler, where `x` is a tensor subclass if it is being traced. It has no gradient."""
    if type(x) is torch.Tensor:
        return F.linear(x, weight, bias)
    return _linear_op(x, bias, *_described(weight))
