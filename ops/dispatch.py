"""A linear layer's tensors as a `Call`, for the selector or for one of comfy-kitchen's own layouts."""

from __future__ import annotations

import torch
from comfy_kitchen.tensor import QuantizedTensor, TensorWiseINT8Layout

from .kernels.backend import Int8Weight
from .kernels.call import Call, activate, smooth
from .lora.side_branch import SideBranch
from .packed import PackedWeight
from .select import selector
from .select.case import sample_tokens

MaybeTensor = torch.Tensor | None


def _flatten(x: torch.Tensor, codes: torch.Tensor, shape: tuple[int, ...], input_act: str | None) -> torch.Tensor:
    width = 2 * shape[1] if input_act == "swiglu" else shape[1]
    if x.dim() == 0 or x.shape[-1] != width:
        raise RuntimeError(f"An input of shape {tuple(x.shape)} does not fit a {shape[0]}x{shape[1]} quantized weight.")
    if not x.is_floating_point() or x.element_size() == 1:
        raise RuntimeError(f"A quantized linear layer needs a 16-, 32- or 64-bit float input, not {x.dtype}.")
    if x.device != codes.device:
        raise RuntimeError(f"The input is on {x.device}, but the quantized weight is on {codes.device}.")
    return x if x.dim() == 2 else x.reshape(-1, width)


def _in_dtype(bias: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    return bias if bias is None or bias.dtype == dtype else bias.to(dtype)


def packed_linear(
    x: torch.Tensor,
    weight: PackedWeight,
    bias: MaybeTensor,
    smoothing: MaybeTensor = None,
    branch: SideBranch | None = None,
    input_act: str | None = None,
    layer_key: MaybeTensor = None,
) -> torch.Tensor:
    """`ops.linear.linear` for a weight in one of our layouts, with no gradient."""
    rows, outputs = _flatten(x, weight.qdata, weight.scheme.shape, input_act), weight.scheme.shape[0]
    if not len(rows):
        return x.new_empty((*x.shape[:-1], outputs))
    key = weight.qdata if layer_key is None else layer_key
    call = Call(rows, weight, _in_dtype(bias, x.dtype), key, smoothing, branch, input_act)
    y = selector.linear(call, sample_tokens(x.shape))
    return y if x.dim() == 2 else y.view(*x.shape[:-1], outputs)


def _is_plain_int8(weight: QuantizedTensor) -> bool:
    params, layout = weight._params, weight.layout_cls
    if not issubclass(layout, TensorWiseINT8Layout) or getattr(layout, "is_exact", False):
        return False
    return not getattr(params, "transposed", False) and not getattr(params, "tiled", False)


@torch._disable_dynamo
def kitchen_linear(
    x: torch.Tensor,
    weight: QuantizedTensor,
    bias: MaybeTensor,
    smoothing: MaybeTensor = None,
    branch: SideBranch | None = None,
    input_act: str | None = None,
    layer_key: MaybeTensor = None,
) -> torch.Tensor:
    """The same for a weight in one of comfy-kitchen's layouts."""
    if _is_plain_int8(weight) and x.numel():
        params, codes = weight._params, weight._qdata
        stored = Int8Weight(codes, params.scale, params.convrot_groupsize if params.convrot else 0)
        rows, key = _flatten(x, codes, codes.shape, input_act), codes if layer_key is None else layer_key
        call = Call(rows, stored, _in_dtype(bias, x.dtype), key, smoothing, branch, input_act)
        return selector.int8_linear(call, sample_tokens(x.shape)).view(*x.shape[:-1], len(codes))
    x = activate(x, input_act)
    # Outside inference_mode, `F.linear` reaches a layout as `t` and `addmm`, which some have no kernel for.
    operands = smooth(x, smoothing), weight, bias
    y = QuantizedTensor.__torch_dispatch__(torch.ops.aten.linear.default, (QuantizedTensor,), operands)
    return y if branch is None else branch.add_to(y, x)
