"""One call of a host's linear layer: its activation, its smoothing, its kernel and its LoRAs.

`F.linear` would reach the same kernels, but loses what they can use: which axis is the batch, and the branch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, register_layout_op

from .dispatch import MaybeTensor, kitchen_linear, packed_linear
from .kernels.call import activate, smooth
from .lora.side_branch import SideBranch
from .tensor.custom_ops import layer_op, linear_op, traceable_linear
from .tensor.layout import is_packed, unwrap


@register_layout_op(layer_op, QuantizedLayout)
def _unwrap_for_compiler(_: Any, args: Sequence[Any], __: dict[str, Any]) -> torch.Tensor:
    """A layout's handler, since compiled code cannot look into a weight that the host has just moved."""
    x, weight, bias, *extras = args
    if not is_packed(weight):
        return traceable_linear(*args)
    packed = unwrap(weight)
    return linear_op(
        x, bias, packed.scheme.text, packed.qdata, packed.scale, packed.block_scale, packed.input_scale, *extras
    )


def _needs_gradient(*tensors: MaybeTensor) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _is_autocast(x: torch.Tensor) -> bool:
    return x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: MaybeTensor,
    *,
    smoothing: MaybeTensor = None,
    branch: SideBranch | None = None,
    input_act: str | None = None,
    layer_key: MaybeTensor = None,
) -> torch.Tensor:
    """y = (a * smoothing) @ weight.T + bias + branch(a), where a = input_act(x).

    x: [..., K], or [..., 2K] for "swiglu". `input_act` is that, "gelu_tanh" or None.
    weight: [N, K], in any layout or none.
    layer_key: any tensor that the layer keeps until its weight gets other values. Kernels keep what they have worked
        out about the weight by it. Without one they go by the codes, and start again whenever those have moved.
    """
    is_plain_input = type(x) is not QuantizedTensor and (bias is None or bias.dim() == 1)
    if not isinstance(weight, QuantizedTensor) or not is_plain_input or _needs_gradient(x, bias, weight):
        x = activate(x, input_act)
        y = F.linear(smooth(x, smoothing), weight, bias)
        return y if branch is None else branch.add_to(y, x)
    if _is_autocast(x):
        dtype = torch.get_autocast_dtype(x.device.type)
        with torch.autocast(x.device.type, enabled=False):
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
            return linear(x, weight, bias, smoothing=smoothing, branch=branch, input_act=input_act, layer_key=layer_key)
    if torch.compiler.is_compiling():
        return layer_op(x, weight, bias, smoothing, input_act, layer_key, *(branch or ()))
    if is_packed(weight):
        return packed_linear(x, unwrap(weight), bias, smoothing, branch, input_act, layer_key)
    return kitchen_linear(x, weight, bias, smoothing, branch, input_act, layer_key)
