"""Quantizing a changed weight again, on the grid that it had."""

import torch
import torch.nn.functional as F

from ..decode import code_table, decode_rows
from ..formats import CODE_MAX
from ..gguf_encode import encode_blocks
from ..packed import PackedWeight
from ..scheme import Scheme
from ..swizzle import swizzle, unswizzle
from .fp8 import encode_e8m0, fitting_scales
from .rounding import (
    PEAK_OF_ZEROS,
    SMALLEST_SCALE,
    as_blocks,
    block_peaks,
    clamp_overflow,
    encode_,
    grid_step,
    peak_of,
    power_of_two_above,
    round_,
    row_chunks,
    scale_for,
)

# Up to here, clipping one value costs less than moving its whole block to a new scale.
_CLIP_UP_TO = {"e4m3": 464.0, "e5m2": 61440.0, "e2m1": 6.5, "int8": 128.5}


def _values(codes: str, data: torch.Tensor) -> torch.Tensor:
    return code_table(codes, data.device).index_select(0, data.reshape(-1).int()).view(len(data), -1)


def _peaks(weight: torch.Tensor, like: PackedWeight, width: int) -> torch.Tensor:
    """[2, rows, blocks]: the largest magnitude in each block, now and before."""
    index = torch.arange(len(weight), device=weight.device)
    # Larger chunks than usual, since each call of `decode_rows` unswizzles all the block scales.
    pairs = ((weight[rows], decode_rows(like, index[rows], torch.float32)) for rows in row_chunks(weight, 1 << 21))
    return torch.cat([torch.stack([block_peaks(as_blocks(part, width).abs_()) for part in pair]) for pair in pairs], 1)


def _needs_new_scale(peaks: torch.Tensor, limit: torch.Tensor) -> torch.Tensor:
    """The blocks that need a new scale: they overflow, or have shrunk, as after subtracting one model from another."""
    now, before = peaks
    return (now > limit) | ((now > 0) & (now < before / 2))


def _refit_scale(scale: torch.Tensor, peaks: torch.Tensor, height: int, top: float, limit: float) -> torch.Tensor:
    """Scales change by a power of two, which keeps every old value on the grid."""
    peaks = F.pad(peaks, (0, 0, 0, -peaks.shape[1] % height)).view(2, len(scale), height, -1).amax(2)
    base = torch.where(scale == 0, PEAK_OF_ZEROS, scale)
    fitting = base * power_of_two_above(scale_for(peaks[0], top) / base.abs())
    return torch.where(_needs_new_scale(peaks, scale.abs() * limit), fitting, scale)


def _new_scales(weight: torch.Tensor, like: PackedWeight, groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`scale`, and the values of `block_scale`, for a layout that has both."""
    scheme, scale = like.scheme, like.scale
    top, limit, height = CODE_MAX[scheme.codes], _CLIP_UP_TO[scheme.codes], scheme.block_shape[0]
    peaks = _peaks(weight, like, scheme.format.group)

    def by_row(values: torch.Tensor) -> torch.Tensor:
        return values.abs().clamp(min=SMALLEST_SCALE).repeat_interleave(height, 0)[: len(weight)]

    if scheme.format.scale_codes == "e8m0":
        peaks /= by_row(scale)
        return scale, torch.where(
            _needs_new_scale(peaks, groups * limit), fitting_scales(peaks[0], scheme.codes), groups
        )
    most = CODE_MAX["e4m3"]
    scale = _refit_scale(scale, peaks.amax(2, keepdim=True), height, top * most, limit * most)
    groups = round_(groups * (by_row(like.scale) / by_row(scale)), "e4m3")
    peaks /= by_row(scale)
    step = grid_step(peaks[0] / top, "e4m3")
    fitting = ((peaks[0] / top / step).ceil() * step).clamp(max=most)
    return scale, torch.where(_needs_new_scale(peaks, groups * limit), fitting, groups)


def _steps(scheme: Scheme, scale: torch.Tensor, groups: torch.Tensor | None, rows: slice) -> torch.Tensor:
    """What a code of 1 is worth, for each value of these rows."""
    height, width = scheme.block_shape
    steps = scale[torch.arange(rows.start, rows.stop, device=scale.device) // height]
    if groups is not None:
        steps, width = steps * groups[rows], scheme.format.group
    return steps.repeat_interleave(width, 1)[:, : scheme.shape[1]] if steps.shape[1] > 1 else steps


@torch.no_grad()
def requantize(weight: torch.Tensor, like: PackedWeight, seed: int = 0) -> PackedWeight:
    """`weight` in the scheme and on the scales of `like`, except in blocks that overflow or have halved.

    Seed 0 rounds to nearest. Any other rounds stochastically, so that a small change survives on average.
    """
    scheme = like.scheme
    if tuple(weight.shape) != scheme.shape:
        raise ValueError(f"A weight of shape {tuple(weight.shape)} cannot replace one of shape {scheme.shape}.")
    peak = peak_of(weight)
    like = like.to(weight.device)
    generator = None
    if seed:
        generator = torch.Generator(weight.device if weight.is_cuda else "cpu").manual_seed(seed % (1 << 63))
    if scheme.format.gguf:
        return PackedWeight(scheme, encode_blocks(weight, scheme.format.gguf, like.qdata, generator), like.scale)

    outputs, inputs = scheme.shape
    old_groups = groups = block_scale = None
    if like.block_scale is None:
        height, width = scheme.block_shape
        peaks = _peaks(weight, like, width)
        scale = _refit_scale(like.scale, peaks, height, CODE_MAX[scheme.codes], _CLIP_UP_TO[scheme.codes])
    else:
        grid = unswizzle(like.block_scale).clone()
        used = grid[:outputs, : -(-inputs // scheme.format.group)]
        old_groups = _values(scheme.format.scale_codes, used)
        scale, groups = _new_scales(weight, like, old_groups)
        used.copy_(encode_e8m0(groups) if scheme.format.scale_codes == "e8m0" else encode_(groups.clone(), "e4m3"))
        block_scale = swizzle(grid)

    qdata = like.qdata.clone()
    for rows in row_chunks(weight):
        codes = _values(scheme.codes, like.qdata[rows])
        old_codes, new = codes[:, :inputs], weight[rows]
        old_steps, steps = _steps(scheme, like.scale, old_groups, rows), _steps(scheme, scale, groups, rows)
        old = old_codes * old_steps
        # The caller saw the old value through its own dtype, or through a bfloat16 model's. That is not a change.
        unchanged = (new == old.to(new.dtype)) | (new == old.bfloat16().to(new.dtype))
        target = torch.where(unchanged, old_codes * (old_steps / steps), new.float() / steps)
        rounded = round_(target.nan_to_num_(0.0), scheme.codes, generator)
        old_codes.copy_(torch.where(rounded == old_codes, old_codes, rounded))  # Keeps the sign of a zero.
        qdata[rows] = encode_(codes, scheme.codes)
    return clamp_overflow(PackedWeight(scheme, qdata, scale, block_scale, like.input_scale), peak, weight.dtype)
