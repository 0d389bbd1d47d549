"""The first-use check of a kernel: is it right, and is it faster than the exact route?

The check's weight is made up, since a real one may be all zeros and prove nothing. Its input is one that every
activation format holds exactly, which leaves rounding no room to hide a fault.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F

from .. import devices
from ..decode import decode
from ..formats import FP8_DTYPES
from ..kernels.operands import Backend
from ..packed import PackedWeight
from ..scheme import Scheme
from ..swizzle import round_up, swizzle

Linear = Callable[[torch.Tensor, PackedWeight, torch.Tensor | None], torch.Tensor]

SIZE_LIMITS = (128, 2048)  # Token counts at which the next size class begins.
# The longest is a video's, since in a shorter call a narrow layer's GEMM ends before Python has launched the next.
_TIMED_TOKENS = (32, 512, 16384)

_CHECKED_TOKENS = 131  # More than a tile, and aligned to nothing.
_CHECKED_ROWS = 256
_TIMED_ELEMENTS = 1 << 26  # Bounds a timing's input and output.
_ROUNDS, _REPEATS = 5, 3

# Of the worst element's error, as a share of a typical element. Three roundings to bfloat16 can reach 0.06.
_TOLERANCE = 0.1
_REQUANTIZED_TOLERANCE = 0.3


def _integers(low: int, high: int, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(low, high, shape, generator=generator, dtype=torch.int16, device="cpu")


def sample_weight(scheme: Scheme, generator: torch.Generator) -> PackedWeight:
    """A weight of random codes and scales, on the CPU."""
    (outputs, inputs), group = scheme.shape, scheme.traits.group
    padding = (0, round_up(inputs, group) - inputs, 0, round_up(outputs, group) - outputs)
    if scheme.code_type.per_byte == 2:
        nibbles = F.pad(_integers(0, 16, scheme.shape, generator).to(torch.uint8), padding)
        qdata = nibbles[:, ::2] << 4 | nibbles[:, 1::2]
    else:
        values = _integers(-448, 449, scheme.shape, generator).float()
        qdata = F.pad(values.to(FP8_DTYPES[scheme.codes]).view(torch.uint8), padding)
    block_scale = None
    if group > 1:
        low, high = (0x60, 0x70) if scheme.traits.scale_codes == "e4m3" else (126, 129)  # 32 to 120, or 0.5 to 2.
        groups = len(qdata), round_up(inputs, group) // group
        block_scale = swizzle(_integers(low, high, groups, generator).to(torch.uint8))
    scale = 2.0 ** _integers(-14, -11, scheme.grid, generator).float()
    return PackedWeight(scheme, qdata, scale, block_scale, scale.new_tensor(0.125))


def sample_input(tokens: int, inputs: int, generator: torch.Generator) -> torch.Tensor:
    """Three times a power of two, with rows of different sizes."""
    exponents = _integers(-1, 2, (tokens, inputs), generator) + _integers(-2, 2, (tokens, 1), generator)
    return (_integers(0, 2, (tokens, inputs), generator) * 6 - 3) * 2.0 ** exponents.float()


def _generator() -> torch.Generator:
    return torch.Generator("cpu").manual_seed(0)  # Our own, so that the user's seed gives the same noise either way.


def _shortened(scheme: Scheme) -> Scheme:
    """Fewer rows but the same alignment, so that a check runs the same compiled kernels as the layer."""
    outputs, inputs = scheme.shape
    return replace(scheme, shape=(min(outputs, _CHECKED_ROWS + outputs % 128), inputs))


def dequantizer_fault(backend: Backend, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str:
    """What is wrong with a dequantizer, or nothing."""
    weight = sample_weight(_shortened(scheme), _generator())
    actual, expected = backend.dequantize(weight.to(device), dtype).cpu(), decode(weight, dtype)
    return "" if actual.dtype == dtype and torch.equal(actual, expected) else "it gave other values than the file holds"


def linear_fault(linear: Linear, scheme: Scheme, device: torch.device, dtype: torch.dtype, requantizes: bool) -> str:
    """What is wrong with a route, or nothing. The truth is the exact route's, computed on the CPU."""
    generator = _generator()
    weight = sample_weight(_shortened(scheme), generator)
    outputs, inputs = weight.scheme.shape
    x, values = sample_input(_CHECKED_TOKENS, inputs, generator), decode(weight, torch.float32)
    typical = x.norm(dim=1, keepdim=True) * values.norm(dim=1).clamp_min(1e-6) / inputs**0.5
    bias = (typical.amin(0) * (_integers(0, 2, (outputs,), generator) * 2 - 1)).to(dtype)
    x[1] = 0  # As padded conditioning is. A careless quantizer divides by it.
    product = (x.double() @ values.double().t()).float()  # Autocast leaves float64 alone.

    x, weight = x.to(device, dtype), weight.to(device)
    for expected, given in ((product, None), (product + bias.float(), bias.to(device))):
        actual = linear(x, weight, given).cpu()
        if actual.shape != expected.shape or actual.dtype != dtype:
            return f"it gave {actual.dtype} of shape {tuple(actual.shape)}"
        error = ((actual.float() - expected).abs() / typical).max().item()
        if not error <= (_REQUANTIZED_TOLERANCE if requantizes else _TOLERANCE):
            return f"its result was off by {error:.0%}"
    return ""


def _seconds(linear: Linear, x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor) -> float:
    """By the wall clock, since launching kernels is most of what a short input costs."""
    devices.synchronize(x.device)
    start = time.perf_counter()
    for _ in range(_REPEATS):
        linear(x, weight, bias)
    devices.synchronize(x.device)
    return time.perf_counter() - start


def timed_tokens(shape: tuple[int, int]) -> list[int]:
    """The token count that stands for each size class."""
    fewest = _TIMED_TOKENS[0]
    most = max(1, _TIMED_ELEMENTS // max(shape) // fewest) * fewest
    return [min(tokens, most) for tokens in _TIMED_TOKENS]


def speedups(linear: Linear, exact: Linear, weight: PackedWeight, dtype: torch.dtype) -> tuple[float, ...]:
    """For every size class at once, so that no later token count has to wait for a timing."""
    (outputs, inputs), device = weight.scheme.shape, weight.qdata.device
    rows = sample_input(_TIMED_TOKENS[0], inputs, _generator()).to(device, dtype)
    bias = rows.new_zeros(outputs)
    found = []
    for tokens in timed_tokens(weight.scheme.shape):
        x = rows.repeat(tokens // len(rows), 1)
        # In turns, so that both see the same clock rate. The best round is the one that nothing disturbed.
        rounds = [[_seconds(each, x, weight, bias) for each in (exact, linear)] for _ in range(_ROUNDS)]
        slow, fast = map(min, zip(*rounds, strict=True))
        found.append(round(slow / max(fast, 1e-9), 2))
    return tuple(found)
