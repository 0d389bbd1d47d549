"""Checks a kernel against float64, on made-up weights, inputs and LoRAs. Each check says what is wrong, or nothing.

A real weight may be all zeros, and prove nothing. The inputs are ones that every activation format holds exactly,
which leaves rounding no room to hide a fault.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from comfy_kitchen.float_utils import roundup

from ..decode import decode
from ..formats import FP8_DTYPES
from ..gguf_encode import encode_blocks
from ..kernels.backend import Backend, Dequantize, Int8Weight
from ..kernels.call import Call
from ..lora.side_branch import SideBranch
from ..packed import PackedWeight
from ..rows import take_rows
from ..scheme import Scheme
from ..swizzle import swizzle
from .case import Case

_DISTINCT_TOKENS = 131  # More than a tile, and aligned to nothing.
_DISTINCT_ROWS = 256
_MOST_TOKENS = 24576  # Kitchen's INT8 GEMM changes its kernel for the last time at 22,700.
_INPUT_SCALE = 0.125  # It suits `sample_input`.
_RANK = 64
_LORA_SHARE = 0.2  # Of a typical weight: a kernel that lost the LoRA would be off by about 0.8 somewhere.

# Of the worst element's error, as a share of a typical element. Three roundings to bfloat16 can reach 0.06.
_TOLERANCE = 0.1
_ROUNDED_WEIGHT_TOLERANCE = 0.3


def own_generator() -> torch.Generator:
    return torch.Generator("cpu").manual_seed(0)  # Our own, so that the user's seed gives the same noise either way.


def _integers(low: int, high: int, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(low, high, shape, generator=generator, dtype=torch.int16, device="cpu")


def _signs(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return _integers(0, 2, shape, generator).float() * 2 - 1


def sample_weight(scheme: Scheme, generator: torch.Generator, is_uneven: bool = False) -> PackedWeight:
    """Random codes and scales, on the CPU. `is_uneven`: every fourth column is small, so that INT8 balances it."""
    (outputs, inputs), group = scheme.shape, scheme.format.group
    padding = (0, roundup(inputs, group) - inputs, 0, roundup(outputs, group) - outputs)
    small = slice(0, inputs if is_uneven else 0, 4)
    if scheme.format.gguf:
        values = _integers(-448, 449, scheme.shape, generator).float() / 2048
        values[:, small] /= 8
        return PackedWeight(scheme, encode_blocks(values, scheme.format.gguf), values.new_ones((1, 1)))
    if scheme.code_type.per_byte == 2:
        nibbles = _integers(0, 16, scheme.shape, generator).to(torch.uint8)
        nibbles[:, small] &= 0b1001
        nibbles = F.pad(nibbles, padding)
        qdata = nibbles[:, ::2] << 4 | nibbles[:, 1::2]
    elif scheme.codes == "int8":
        codes = _integers(-127, 128, scheme.shape, generator).to(torch.int8)
        codes[:, small] //= 8
        qdata = codes.view(torch.uint8)
    else:
        values = _integers(-448, 449, scheme.shape, generator).float()
        values[:, small] /= 8
        qdata = F.pad(values.to(FP8_DTYPES[scheme.codes]).view(torch.uint8), padding)
    block_scale = None
    if group > 1:
        low, high = (0x60, 0x70) if scheme.format.scale_codes == "e4m3" else (113, 118)  # 32 to 120, or about 2^-12.
        groups = len(qdata), roundup(inputs, group) // group
        block_scale = swizzle(_integers(low, high, groups, generator).to(torch.uint8))
    scale = 2.0 ** _integers(-14, -11, scheme.grid, generator).float()
    if not scheme.format.stores_float_scale:
        scale.fill_(1)
    return PackedWeight(scheme, qdata, scale, block_scale, scale.new_tensor(_INPUT_SCALE))


def sample_input(tokens: int, inputs: int, generator: torch.Generator) -> torch.Tensor:
    """Three times a power of two, with rows of different sizes."""
    exponents = _integers(-1, 2, (tokens, inputs), generator) + _integers(-2, 2, (tokens, 1), generator)
    return _signs((tokens, inputs), generator) * 3 * 2.0 ** exponents.float()


def sample_branch(shape: tuple[int, int], size: float, device: torch.device, dtype: torch.dtype) -> SideBranch:
    """A rank-64 LoRA that changes each weight by about `size`."""
    generator = own_generator()
    down, up = (_signs(each, generator) / 16 for each in ((shape[1], _RANK), (_RANK, shape[0])))
    gains = torch.full((1, _RANK), size * 256 / _RANK**0.5, dtype=torch.float32, device=device)
    return SideBranch(down.to(device, dtype), up.to(device, dtype), gains)


def _shorten(scheme: Scheme) -> Scheme:
    """With just enough rows to be repeated."""
    rows = math.lcm(_DISTINCT_ROWS, scheme.block[0] or 1)
    return replace(scheme, shape=(min(scheme.shape[0], rows), scheme.shape[1]))


def repeat_rows(weight: PackedWeight, outputs: int) -> PackedWeight:
    period = weight.scheme.shape[0]
    return take_rows(weight, [range(min(period, outputs - start)) for start in range(0, outputs, period)])


def check_dequantizer(dequantize: Dequantize, case: Case) -> str:
    weight = sample_weight(_shorten(case.scheme), own_generator())
    actual, expected = dequantize(weight.to(case.device), case.dtype).cpu(), decode(weight, case.dtype)
    if actual.dtype != case.dtype or not torch.equal(actual, expected):
        return "it gave other values than the file holds"
    return ""


def _worst_error(
    run: Callable[[Call[PackedWeight]], torch.Tensor], case: Case, sample: PackedWeight, tokens: int, has_bias: bool
) -> float:
    """Repeats the sample's rows to the layer's own shape, since libraries pick their tiles by shape."""
    generator, device, dtype = own_generator(), case.device, case.dtype
    (outputs, inputs), distinct = case.scheme.shape, min(tokens, _DISTINCT_TOKENS)
    x, values = sample_input(distinct, inputs, generator), decode(sample, torch.float32).double()
    row_sizes = values.norm(dim=1).clamp_min(1e-6) / inputs**0.5
    typical = x.norm(dim=1, keepdim=True) * row_sizes
    bias = (typical.amin(0) * _signs((len(values),), generator) * has_bias).to(dtype)
    rows, branch = torch.arange(outputs, device="cpu") % len(values), None
    if case.has_lora:
        branch = sample_branch(sample.scheme.shape, _LORA_SHARE * float(row_sizes.min()), device, dtype)
        values += ((branch.down.cpu().double() * branch.gains.cpu()) @ branch.up.cpu().double()).t()
        branch = branch._replace(up=branch.up[:, rows.to(device)])
    x[1:2] = 0  # As padded conditioning is. A careless quantizer divides by it.
    expected = (x.double() @ values.t() + bias)[:, rows]

    repeats = tokens // distinct
    weight, repeated = repeat_rows(sample.to(device), outputs), x.to(device, dtype).repeat(repeats, 1)
    added = bias[rows].to(device) if has_bias else None
    y = run(Call(repeated, weight, added, weight.qdata, branch=branch, is_long=case.has_lora))
    if (y.shape, y.dtype) != ((len(repeated), outputs), dtype):
        return math.inf
    extremes = torch.stack(torch.aminmax(y.view(repeats, distinct, outputs), dim=0))
    return ((extremes.cpu().double() - expected).abs() / typical[:, rows]).max().item()


def check_kernel(
    run: Callable[[Call[PackedWeight]], torch.Tensor], case: Case, tokens: int, rounds_weight: bool
) -> str:
    """At `tokens`, the length of the input that is about to run."""
    tolerance = _ROUNDED_WEIGHT_TOLERANCE if rounds_weight or case.has_lora else _TOLERANCE
    usual = sample_weight(_shorten(case.scheme), own_generator())
    # Scales come another way where a file gives none, and libraries have kernels of their own for one token.
    uneven = replace(sample_weight(usual.scheme, own_generator(), is_uneven=True), input_scale=None)
    longest = min(max(tokens, _DISTINCT_TOKENS), _MOST_TOKENS)
    for sample, length, has_bias in ((usual, longest, True), (uneven, _DISTINCT_TOKENS, False), (usual, 1, True)):
        error = _worst_error(run, case, sample, length, has_bias)
        if not error <= tolerance:
            return f"its result for {length} token{'s' if length > 1 else ''} was off by {error:.0%}"
    return ""


def check_add_to_int8(backend: Backend, device: torch.device, dtype: torch.dtype) -> str:
    """The sum of INT8 codes and a LoRA must lie within rounding of the true one."""
    generator, shape = own_generator(), (144, 512)
    codes, scale = _integers(-127, 128, shape, generator).to(torch.int8), _integers(1, 9, (144, 1), generator) / 1024
    down, up, gains, _ = sample_branch(shape, 0.05, torch.device("cpu"), dtype)
    change = ((down.double() * gains) @ up.double()).t()
    weight = Int8Weight(codes.to(device), scale.float().to(device), 0)
    peaks = change.abs().amax(1, keepdim=True).float().to(device)
    result = backend.add_to_int8(weight, SideBranch(down.to(device), up.to(device), gains.to(device)), peaks)
    steps = (result.codes.cpu() - (codes * scale.double() + change) / result.scale.cpu()).abs().max().item()
    return "" if steps <= 1 else f"it put a LoRA into INT8 weights {steps:.0f} steps off"
