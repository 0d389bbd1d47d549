"""The table from layout and device to kernel, with the reason in words."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .decode import decode
from .kernels import cpu
from .packed import PackedWeight
from .scheme import Scheme


@dataclass(frozen=True)
class Choice:
    route: str  # A stable id, as counted in `calls`.
    title: str  # The kernel, in an artist's words.
    reason: str
    fallback: bool = False  # A faster kernel exists for this format on this device, but is not in use.
    remedy: str = ""


calls: defaultdict[Scheme, Counter[str]] = defaultdict(Counter)


def call_totals() -> Counter[str]:
    """How often each route has run in this process."""
    return sum(list(calls.values()), Counter())


def describe(scheme: Scheme, device: torch.device) -> Choice:
    """The route that a layer gets on a device, as far as is known now. Runs no kernel."""
    if device.type == "cpu" and scheme.matmul != "exact":
        return Choice("cpu", "chunked decode and matmul", "it runs on a CPU")
    return Choice("exact", "dequantize, then matmul", "it is the only route")


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    """A new contiguous tensor of the weight's logical shape."""
    return cpu.dequantize(weight, dtype) if weight.qdata.is_cpu else decode(weight, dtype)


def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
    """A new contiguous [M, N] of `x`'s dtype. `x` is [M, K] with M > 0 and any strides; `bias` is [N], of its dtype."""
    if x.is_cpu and weight.scheme.matmul != "exact":
        calls[weight.scheme]["cpu"] += 1
        return cpu.linear(x, weight, bias)
    calls[weight.scheme]["exact"] += 1
    return F.linear(x, dequantize(weight, x.dtype), bias)
