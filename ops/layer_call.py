"""One call of a host's linear layer: its smoothing, its kernel and its LoRAs.

`F.linear` would reach the same kernels, but loses what routing needs: which axis is the batch, and the branch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, register_layout_op

from .adapters.branch_call import at_step, with_branch
from .adapters.side_branch import SideBranch
from .custom_ops import layer_op, linear_op, linear_with_branch_op
from .layouts import is_packed
from .layouts.opaque import traceable_linear
from .sharing import Sharing, shared_input

MaybeTensor = torch.Tensor | None


def _plain_call(
    linear: Callable[..., torch.Tensor],
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: MaybeTensor,
    smoothing: MaybeTensor = None,
    down: MaybeTensor = None,
    up: MaybeTensor = None,
    gains: MaybeTensor = None,
    step: MaybeTensor = None,
) -> torch.Tensor:
    y = linear(x if smoothing is None else x * smoothing.to(x.device, x.dtype), weight, bias)
    if down is None or up is None or gains is None:
        return y
    return with_branch(y, x, down, at_step(gains, step), up)


def _unwrapped_call(_: Any, args: Sequence[Any], __: dict[str, Any]) -> torch.Tensor:
    """A layout's handler, since compiled code cannot look into a weight that the host has just moved."""
    x, weight, bias, *rest = args
    if not is_packed(weight):
        return _plain_call(traceable_linear, *args)
    params = weight._params
    op = linear_op if len(rest) < 2 or rest[1] is None else linear_with_branch_op  # `rest` is smoothing, then down.
    return op(x, bias, params.scheme.text, weight._qdata, params.scale, params.block_scale, params.input_scale, *rest)


register_layout_op(layer_op, QuantizedLayout)(_unwrapped_call)


def _needs_gradient(*tensors: MaybeTensor) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _is_autocast(x: torch.Tensor) -> bool:
    return x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64


def layer_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: MaybeTensor,
    *,
    smoothing: MaybeTensor = None,
    branch: SideBranch | None = None,
    step: MaybeTensor = None,
    sharing: Sharing = Sharing.ALONE,
) -> torch.Tensor:
    """`F.linear(x * smoothing, weight, bias)`, plus the branch of `x` at this sampling step. Any weight will do."""
    factors = (None, None, None, None) if branch is None else (branch.down, branch.up, branch.gains, step)
    is_plain_input = type(x) is not QuantizedTensor and (bias is None or bias.dim() == 1)
    if not isinstance(weight, QuantizedTensor) or not is_plain_input or _needs_gradient(x, bias, weight):
        return _plain_call(F.linear, x, weight, bias, smoothing, *factors)
    if _is_autocast(x):
        dtype = torch.get_autocast_dtype(x.device.type)
        with torch.autocast(x.device.type, enabled=False):
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
            return layer_linear(x, weight, bias, smoothing=smoothing, branch=branch, step=step, sharing=sharing)
    if torch.compiler.is_compiling():  # It reuses buffers, so one tensor may hold another input by the next call.
        return layer_op(x, weight, bias, smoothing, *factors)
    with shared_input(x, sharing if smoothing is None else Sharing.ALONE):
        return layer_op(x, weight, bias, smoothing, *factors)
