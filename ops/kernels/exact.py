"""The kernels that leave the input as it is."""

import torch
import torch.nn.functional as F

from .. import cpu
from ..packed import PackedWeight
from .backend import Dequantize
from .call import Call, activate, smooth
from .lora_folding import fold_branch, fold_gains


def exact_linear(call: Call[PackedWeight], dequantize: Dequantize) -> torch.Tensor:
    """Dequantizes, then multiplies in the input's dtype."""
    x, gains = activate(call.x, call.input_act), None
    if x.dtype == torch.float16 and call.weight.scheme.matmul != "exact":  # A bf16 weight would lose a small LoRA.
        gains = fold_gains(call, dequantize)
    values = dequantize(call.weight, x.dtype) if gains is None else fold_branch(call, dequantize, gains, 1.0)
    return call.add_branch(F.linear(smooth(x, call.smoothing), values, call.bias), x)


def cpu_linear(call: Call[PackedWeight]) -> torch.Tensor:
    x = activate(call.x, call.input_act)
    multiply = cpu.exact_linear if call.weight.scheme.matmul == "exact" else cpu.linear
    return call.add_branch(multiply(smooth(x, call.smoothing), call.weight, call.bias), x)
