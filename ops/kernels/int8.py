"""comfy-kitchen's INT8 GEMM, for weights in any of our formats and for those that a file stores as INT8.

What a call makes of the weight lasts for that call, so no second copy stays in memory.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import comfy_kitchen
import torch

from .. import devices
from ..lora.side_branch import SideBranch, at_step
from ..packed import PackedWeight
from .backend import Backend, Int8Weight
from .call import FOLDED, Call, activate, smooth
from .operands import cropped, in_slices, padded, padded_bias, wide_dtype

_WIDEST_FUSED = 16384  # The longest K that kitchen rotates and quantizes in one kernel.
_ACTIVATED_AT_ONCE = 1 << 27  # Input values, where the activation cannot be fused. A whole video's take gigabytes.

# A column's norm, as a share of the root mean square of all.
_BALANCE_BELOW = 0.5  # Even columns give 41 dB, and no input can cost a layer more than this factor of that.
_SMALLEST_SHARE, _LARGEST_SHARE = 2.0**-9, 4.0  # A column of zeros has no norm to divide by.

_HADAMARD = ((1, 1, 1, -1), (1, 1, -1, 1), (1, -1, 1, 1), (-1, 1, 1, 1))  # Kitchen's are its Kronecker powers.


def _multiply(call: Call[Any], weight: Int8Weight, shape: tuple[int, int], gain: torch.Tensor | None) -> torch.Tensor:
    """(input_act(x) * gain) @ weight.T + bias, and the branch if it is not in the weight. `shape` has no padding."""
    outputs, inputs = weight.codes.shape
    bias = padded_bias(call.bias, outputs)
    options = {"out_dtype": call.x.dtype, "convrot": bool(weight.rotation), "convrot_groupsize": weight.rotation or 256}

    def gemm(x: torch.Tensor, **fused: str) -> torch.Tensor:
        y = comfy_kitchen.int8_linear(x, weight.codes, weight.scale, bias, **options, **fused)
        return cropped(y, len(x), shape[0])

    def unfused(x: torch.Tensor) -> torch.Tensor:
        x = activate(x, call.input_act)
        source = smooth(x, gain)
        if (
            weight.rotation and inputs > _WIDEST_FUSED
        ):  # Then the rotation is in x's dtype, and can grow it sixteenfold.
            source = source.to(wide_dtype(x.dtype))
        return call.add_branch(gemm(padded(source, (len(x), inputs))), x)

    input_act, needs_activated = call.input_act, call.branch is not None and call.lora_way != FOLDED
    if input_act is None:
        return in_slices(unfused, call.x, shape[0])
    if needs_activated or gain is not None or inputs != shape[1] or inputs > _WIDEST_FUSED:
        return in_slices(unfused, call.x, shape[0], _ACTIVATED_AT_ONCE)
    return in_slices(lambda x: gemm(x, input_act=input_act), call.x, shape[0])


def find_balance(norms: torch.Tensor) -> torch.Tensor | None:
    """A factor for each column, to divide the weight by and multiply the input by. None if the layer needs none.

    A rotation spreads the rounding error of an input's largest channels over all columns. Trained layers meet such
    channels with small weights, and lose up to 15 dB once the error reaches the large ones. The factors are the
    norms themselves, scaled to at most 1 so that no input overflows, and rounded so that any 16-bit float holds them.
    """
    shares = norms / norms.square().mean().sqrt()
    if not shares.min() < _BALANCE_BELOW:
        return None
    return (shares.clamp_(_SMALLEST_SHARE, _LARGEST_SHARE) / _LARGEST_SHARE).bfloat16().float()


def _column_norms(call: Call[PackedWeight], backend: Backend) -> torch.Tensor:
    """[K]. A LoRA counts too: it may fill a column that the weight leaves empty."""
    norms = torch.linalg.vector_norm(backend.dequantize(call.weight, torch.bfloat16), dim=0, dtype=torch.float32)
    if call.branch is None:
        return norms
    up = call.branch.up.to(norms.device).float()
    down = call.unsmoothed_down().float() * call.branch.gains.to(norms.device).abs().amax(0)
    energies = ((down @ (up @ up.t())) * down).sum(1).nan_to_num_(0, 0, 0).clamp_min_(0)
    return (norms.square() + energies).sqrt()


def rotated_linear(call: Call[PackedWeight], backend: Backend) -> torch.Tensor:
    """y = int8((x * b) H) @ int8(((W + LoRA) / b) H).T + bias, with H a Hadamard rotation and b the balance."""
    balance = call.prepare_once("balance", lambda: find_balance(_column_norms(call, backend)))
    gain = call.smoothing if balance is None else smooth(balance, call.smoothing)
    return _multiply(call, backend.to_int8(call, balance), call.weight.scheme.shape, gain)


@cache
def hadamard(size: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Symmetric and orthogonal. `size` is a power of 4."""
    matrix = torch.ones((1, 1), device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor(_HADAMARD, device="cpu") / 2)
    with devices.lasting_allocations():
        return matrix.to(device, dtype)


def _rotated_down(call: Call[Int8Weight]) -> torch.Tensor:
    down, size = call.unsmoothed_down(), call.weight.rotation
    if not size:
        return down
    return (hadamard(size, down.device, down.dtype) @ down.unflatten(0, (-1, size))).flatten(0, 1)


def _change_peaks(call: Call[Int8Weight]) -> torch.Tensor | None:
    """[N, 1]: no step's change to a row is larger. None if they are not finite."""
    assert call.branch is not None
    down, up = _rotated_down(call).float(), call.branch.up.to(call.x.device).float()
    schedules = [tuple(column) for column in call.branch.gains.cpu().t().tolist()]
    peaks = up.new_zeros((up.shape[1], 1))
    for schedule in dict.fromkeys(schedules):  # One for each LoRA, at most.
        ranks = [rank for rank, each in enumerate(schedules) if each == schedule]
        rows = [(part @ down[:, ranks].t()).abs_().amax(1, keepdim=True) for part in up[ranks].t().split(2048)]
        peaks += torch.cat(rows) * max(map(abs, schedule))
    return peaks if peaks.isfinite().all() else None


def stored_linear(call: Call[Int8Weight], backend: Backend | None) -> torch.Tensor:
    """For a file's own INT8. Given a backend, the branch goes into the codes, which costs a pass over them."""
    weight, branch = call.weight, call.branch
    if backend is not None and branch is not None and _has_strength(call):
        peaks = call.prepare_once("peaks", lambda: _change_peaks(call))
        if peaks is not None:
            gains = at_step(branch.gains, branch.step).to(peaks.device)
            weight = backend.add_to_int8(
                weight, SideBranch(_rotated_down(call), branch.up.to(peaks.device), gains), peaks
            )
            call.lora_way = FOLDED
    return _multiply(call, weight, (weight.codes.shape[0], weight.codes.shape[1]), call.smoothing)


def _has_strength(call: Call[Any]) -> bool:
    """A LoRA at strength 0 must leave the codes as they are."""
    return bool(call.prepare_once("any strength", lambda: call.branch is not None and bool(call.branch.gains.any())))
