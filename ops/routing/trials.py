"""The first-use check of a kernel: is it right?"""

from __future__ import annotations

from dataclasses import replace

import torch

from ..adapters.branch_call import BranchCall
from ..decode import decode
from ..kernels.backend import Backend
from ..packed import PackedWeight
from ..scheme import Scheme
from .plans import Case, Linear
from .samples import (
    DISTINCT_TOKENS,
    applied,
    integers,
    own_generator,
    repeated_input,
    sample_branch,
    sample_input,
    sample_weight,
)

_CHECKED_TOKENS = 131  # More than a tile, and aligned to nothing.
_CHECKED_ROWS = 256
_LORA_SHARE = 0.2  # Of a typical weight: a kernel that lost the LoRA would be off by about 0.8 somewhere.

# Of the worst element's error, as a share of a typical element. Three roundings to bfloat16 can reach 0.06.
_TOLERANCE = 0.1
_REQUANTIZED_TOLERANCE = 0.3
_REAL_WEIGHT_TOLERANCE = 0.6  # A tile that is lost, stale or misplaced is off by several.


def _shortened(scheme: Scheme) -> Scheme:
    """Fewer rows but the same alignment, so that a check runs the same compiled kernels as the layer."""
    outputs, inputs = scheme.shape
    return replace(scheme, shape=(min(outputs, _CHECKED_ROWS + outputs % 128), inputs))


def dequantizer_fault(backend: Backend, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str:
    """What is wrong with a dequantizer, or nothing."""
    weight = sample_weight(_shortened(scheme), own_generator())
    actual, expected = backend.dequantize(weight.to(device), dtype).cpu(), decode(weight, dtype)
    return "" if actual.dtype == dtype and torch.equal(actual, expected) else "it gave other values than the file holds"


def linear_fault(linear: Linear, case: Case, requantizes: bool) -> str:
    """What is wrong with a route, or nothing. The truth is in float64, on the CPU.

    The weight is made up, since a real one may be all zeros and prove nothing.
    """
    generator, device, dtype = own_generator(), case.device, case.dtype
    weight = sample_weight(_shortened(case.scheme), generator)
    outputs, inputs = weight.scheme.shape
    x, values = sample_input(_CHECKED_TOKENS, inputs, generator), decode(weight, torch.float32).double()
    row_sizes = values.norm(dim=1).clamp_min(1e-6) / inputs**0.5
    typical = x.norm(dim=1, keepdim=True) * row_sizes
    bias = (typical.amin(0) * (integers(0, 2, (outputs,), generator) * 2 - 1)).to(dtype)
    branch = None
    if case.has_lora:
        branch = sample_branch(weight.scheme.shape, _LORA_SHARE * float(row_sizes.min()), device, dtype)
        values += ((branch.down.cpu().double() * branch.gains.cpu()) @ branch.up.cpu().double()).t()
    x[1] = 0  # As padded conditioning is. A careless quantizer divides by it.
    product = x.double() @ values.t()

    tolerance = _REQUANTIZED_TOLERANCE if requantizes or case.has_lora else _TOLERANCE
    x, weight = x.to(device, dtype), weight.to(device)
    uncalibrated = replace(weight, input_scale=None)
    # Libraries have kernels of their own for one token, and scales come another way where a file gives none.
    for tokens, each, added in ((len(x), weight, bias), (len(x), uncalibrated, None), (1, weight, bias)):
        y = applied(linear, x[:tokens], each, None if added is None else added.to(device), branch)
        if (y.shape, y.dtype) != ((tokens, outputs), dtype):
            return "its result had the wrong shape or type"
        expected = product[:tokens] if added is None else product[:tokens] + added
        error = ((y.cpu().double() - expected).abs() / typical[:tokens]).max().item()
        if not error <= tolerance:
            return f"its result was off by {error:.0%}"
    return ""


def full_size_fault(
    linear: Linear,
    exact: Linear,
    weight: PackedWeight,
    dtype: torch.dtype,
    token_counts: list[int],
    branch: BranchCall | None,
) -> str:
    """The same for the layer's own weight, at each length that is timed: libraries pick their tiles by shape."""
    rows = repeated_input(DISTINCT_TOKENS, weight, dtype)
    expected = applied(exact, rows, weight, None, branch).float()
    if not expected.isfinite().all():  # The weight is damaged, or overflows on this input. That is no kernel's fault.
        return ""
    # A typical output: by the size of its token, and of its row of the weight or else of a hundredth of the others.
    token_sizes = rows.float().norm(dim=1, keepdim=True)
    row_sizes = (expected / token_sizes).square().mean(0).sqrt()
    typical = token_sizes * (row_sizes + row_sizes.mean() / 100) + torch.finfo(dtype).tiny
    for tokens in token_counts:
        y = applied(linear, repeated_input(tokens, weight, dtype), weight, None, branch)
        lowest, highest = torch.aminmax(y.view(-1, *expected.shape), dim=0)
        error = (torch.maximum(highest - expected, expected - lowest) / typical).max().item()
        if not error <= _REAL_WEIGHT_TOLERANCE:
            return f"its result for {tokens} tokens was off by {error:.0%}"
    return ""
