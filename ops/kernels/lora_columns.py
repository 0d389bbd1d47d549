"""A LoRA as further columns of a quantized GEMM: `x @ down` joins the input, and `up` joins the weight.

Both are quantized, and share the float32 scales of what they join. So each rank's size is split between its two
factors: `up` must stay within the weight's range, and `x @ down` near the input's.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from comfy_kitchen.float_utils import roundup

from ..decode import decode
from ..formats import FP8_DTYPES, MXFP8, WHOLE
from ..lora.side_branch import SideBranch, at_step
from ..packed import PackedWeight
from ..scheme import Scheme
from ..swizzle import TILE_COLUMNS, joined_columns
from . import eager_backend
from .backend import TRITON, Activations, Backend, InputSpec, LoraColumns
from .call import APPENDED, Call
from .operands import padded

MOST_RANK = 256  # The widest tail that the Triton quantizer holds in its registers.

# The norm of a column of `down` with its gain: how large `x @ down` is beside a typical input.
_USUAL_NORM = 1 / 16
_LARGEST_NORM = 32.0  # Beyond this, the shared scale would cost the input its small values.
_LARGEST_SHARE = 0.25  # Of the weight's norm. Rounding a larger branch would cost the layer more than 0.3 dB.
_MOST_NOISE = 0.1  # The share of the branch's energy that rounding `up` may turn into noise.
_MOST_LOST = 0.004  # And the share in ranks that it leaves no trace of.
_LEAST_COSINE = 0.3  # Between a column of `up` and its quantized self, for that to count as a trace.
_MOST_BOOST = 8.0
_SHORTEST_STEP = 32  # Along K, for every GEMM.


class _WeightColumns(NamedTuple):
    weight: PackedWeight  # `up`, quantized.
    gains: torch.Tensor  # [steps, rank], for `x @ down`.


def _column_step(scheme: Scheme) -> int:
    return math.lcm(_SHORTEST_STEP, scheme.format.group, scheme.block[1] or 1)


def _tail_start(scheme: Scheme) -> int:
    """On the edge of a tile of block scales. A weight that has none may still meet the MXFP8 GEMM."""
    group = (scheme.format if scheme.format.is_grouped else MXFP8).group
    return roundup(scheme.shape[1], math.lcm(_column_step(scheme), TILE_COLUMNS * group))


def _quantize_up(units: torch.Tensor, scheme: Scheme, scale: torch.Tensor) -> PackedWeight:
    """`units` are the values over their float32 scale."""
    shape = scheme.format.padded_shape(scheme.shape)
    units = padded(units, shape)
    if not scheme.format.is_grouped:
        return PackedWeight(scheme, units.to(FP8_DTYPES[scheme.codes]).view(torch.uint8), scale)
    if scheme.format is MXFP8:
        codes, block_scale = eager_backend.encode_mxfp8(units.bfloat16())
    else:
        codes, block_scale = eager_backend.encode_nvfp4(units, scale.new_ones((1, 1)), shape[1])
    return PackedWeight(scheme, codes, scale, block_scale)


def _is_small_beside(weight: PackedWeight, down: torch.Tensor, up: torch.Tensor) -> bool:
    """False too if the factors are not finite. SVDQuant's term is large: its point is to stay unrounded."""
    energy = ((down.t() @ down) * (up.t() @ up)).sum()
    weight_norm = torch.linalg.vector_norm(eager_backend.dequantize(weight, torch.bfloat16), dtype=torch.float32)
    return bool(energy <= (_LARGEST_SHARE * weight_norm) ** 2)


def _corrections(up: torch.Tensor, rounded: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor | None:
    """A gain for each rank that makes up for how rounding shrank or grew it, or None if too much was lost."""
    norms, overlaps = up.norm(dim=0), (rounded * up).sum(0)
    cosines = (overlaps / rounded.norm(dim=0) / norms).nan_to_num(0)
    has_trace, energies = cosines >= _LEAST_COSINE, (sizes * norms).square()
    corrections = torch.where(has_trace, norms.square() / overlaps, 0)
    noise, lost = (energies * (1 - cosines.square())).sum(), (energies * ~has_trace).sum()
    if not (noise <= _MOST_NOISE * energies.sum() and lost <= _MOST_LOST * energies.sum()):
        return None
    if not ((sizes * corrections <= _LARGEST_NORM).all() and rounded.isfinite().all()):
        return None
    return corrections


def _find_appendix(call: Call[PackedWeight], branch: SideBranch) -> _WeightColumns | None:
    """None if the branch is too wide or too large, or no split suits both factors, as on rows that are zero."""
    weight = call.weight
    scheme, device = weight.scheme, weight.qdata.device
    rank, outputs = branch.up.shape
    if rank > MOST_RANK or (scheme.format.is_grouped and scheme.codes != scheme.format.codes):
        return None
    up, gains = branch.up.to(device).t().float(), branch.gains.to(device)
    down = call.unsmoothed_down().float() * gains.abs().amax(0)
    if not _is_small_beside(weight, down, up):
        return None

    tail = replace(scheme, shape=(outputs, roundup(rank, _column_step(scheme))))
    scale = weight.scale if scheme.block[1] == WHOLE else weight.scale.abs().amax(1, keepdim=True)
    units = torch.where(up == 0, 0, up / scale.repeat_interleave(scheme.block_shape[0], 0)[:outputs])
    sizes = down.norm(dim=0)
    # Ranks share block scales with their neighbours, so a weak one splits its weakness between the two factors.
    strengths = sizes * up.norm(dim=0)
    boosts = (strengths.max() / strengths).nan_to_num(1).sqrt().clamp(max=_MOST_BOOST)
    top = scheme.format.largest_value if scheme.format.is_grouped else scheme.code_type.largest
    up_shares = torch.minimum(sizes * boosts / _USUAL_NORM, top / units.abs().amax(0))
    # A copy of the scale: a host's may be a view that would keep its whole transfer buffer alive.
    appended = _quantize_up(
        units * up_shares, tail, scale.expand(tail.grid).clone(memory_format=torch.contiguous_format)
    )
    corrections = _corrections(up, decode(appended, torch.float32)[:, :rank], sizes)
    return None if corrections is None else _WeightColumns(appended, gains * corrections)


def _join_columns(weight: PackedWeight, tail: PackedWeight) -> PackedWeight:
    scheme, start = weight.scheme, _tail_start(weight.scheme)
    body = padded(weight.qdata, (len(weight.qdata), start // scheme.code_type.per_byte))
    scale, block_scale = weight.scale, None
    if scheme.block[1] != WHOLE:
        scale = torch.cat([padded(scale, (len(scale), start // scheme.block[1])), tail.scale], dim=1)
    if weight.block_scale is not None and tail.block_scale is not None:
        block_scale = joined_columns(weight.block_scale, tail.block_scale)
    wider = replace(scheme, shape=(scheme.shape[0], start + tail.scheme.shape[1]))
    return PackedWeight(wider, torch.cat([body, tail.qdata], dim=1), scale, block_scale, weight.input_scale)


def append_branch(call: Call[PackedWeight], backend: Backend) -> tuple[PackedWeight, Backend]:
    """The weight with `up`'s columns, and a backend whose quantizer adds `x @ down`. Both as they are, if it cannot."""
    weight, branch = call.weight, call.branch
    clamps_tail = weight.scheme.activations == "static"
    if branch is None or not call.is_long or backend.name != TRITON or clamps_tail:
        return weight, backend
    appendix = call.prepare_once((APPENDED, weight.scheme), lambda: _find_appendix(call, branch))
    if appendix is None:
        return weight, backend
    tail = LoraColumns(
        call.unsmoothed_down().to(call.x.dtype), at_step(appendix.gains, branch.step), _tail_start(weight.scheme)
    )

    def quantize(x: torch.Tensor, spec: InputSpec) -> Activations:
        return backend.quantize(x, spec._replace(tail=tail))

    call.lora_way = APPENDED
    return _join_columns(weight, appendix.weight), replace(backend, quantize=quantize)
