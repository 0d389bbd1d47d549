"""Made-up weights, inputs and LoRAs for checking and timing kernels.

The inputs are ones that every activation format holds exactly, which leaves rounding no room to hide a fault.
"""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F

from ..adapters.branch_call import BranchCall
from ..formats import FP8_DTYPES
from ..packed import PackedWeight
from ..scheme import Scheme
from ..swizzle import round_up, swizzle
from .plans import Linear

DISTINCT_TOKENS = 32
INPUT_SCALE = 0.125  # It suits these inputs.
_RANK = 64


def integers(low: int, high: int, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(low, high, shape, generator=generator, dtype=torch.int16, device="cpu")


def sample_weight(scheme: Scheme, generator: torch.Generator) -> PackedWeight:
    """A weight of random codes and scales, on the CPU."""
    (outputs, inputs), group = scheme.shape, scheme.traits.group
    padding = (0, round_up(inputs, group) - inputs, 0, round_up(outputs, group) - outputs)
    if scheme.code_type.per_byte == 2:
        nibbles = F.pad(integers(0, 16, scheme.shape, generator).to(torch.uint8), padding)
        qdata = nibbles[:, ::2] << 4 | nibbles[:, 1::2]
    else:
        values = integers(-448, 449, scheme.shape, generator).float()
        qdata = F.pad(values.to(FP8_DTYPES[scheme.codes]).view(torch.uint8), padding)
    block_scale = None
    if group > 1:
        low, high = (0x60, 0x70) if scheme.traits.scale_codes == "e4m3" else (113, 118)  # 32 to 120, or about 2^-12.
        groups = len(qdata), round_up(inputs, group) // group
        block_scale = swizzle(integers(low, high, groups, generator).to(torch.uint8))
    scale = 2.0 ** integers(-14, -11, scheme.grid, generator).float()
    if not scheme.traits.stores_float_scale:
        scale.fill_(1)
    return PackedWeight(scheme, qdata, scale, block_scale, scale.new_tensor(INPUT_SCALE))


def sample_input(tokens: int, inputs: int, generator: torch.Generator) -> torch.Tensor:
    """Three times a power of two, with rows of different sizes."""
    exponents = integers(-1, 2, (tokens, inputs), generator) + integers(-2, 2, (tokens, 1), generator)
    return (integers(0, 2, (tokens, inputs), generator) * 6 - 3) * 2.0 ** exponents.float()


def own_generator() -> torch.Generator:
    return torch.Generator("cpu").manual_seed(0)  # Our own, so that the user's seed gives the same noise either way.


def repeated_input(tokens: int, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    """`DISTINCT_TOKENS` rows over and over, on the weight's device."""
    rows = sample_input(DISTINCT_TOKENS, weight.scheme.shape[1], own_generator()).to(weight.qdata.device, dtype)
    return rows.repeat(-(-tokens // DISTINCT_TOKENS), 1)[:tokens]


def sample_branch(shape: tuple[int, int], size: float, device: torch.device, dtype: torch.dtype) -> BranchCall:
    """A rank-64 LoRA that changes each weight by about `size`."""
    generator = own_generator()
    down, up = ((integers(0, 2, each, generator) * 2 - 1) / 16 for each in ((shape[1], _RANK), (_RANK, shape[0])))
    gains = torch.full((1, _RANK), size * 256 / _RANK**0.5, dtype=torch.float32, device=device)
    return BranchCall(down.to(device, dtype), up.to(device, dtype), gains)


def applied(
    linear: Linear, x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, branch: BranchCall | None
) -> torch.Tensor:
    """The route's result with the branch in it, whichever way that arrives."""
    call = None if branch is None else replace(branch, way="")
    y = linear(x, weight, bias, call)
    if call is not None and not call.way:
        call.add_to(y, x)
    return y
