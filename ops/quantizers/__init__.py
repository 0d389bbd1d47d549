"""From a float weight to a `PackedWeight`, on the weight's own device."""

import math

import torch

from ..packed import PackedWeight
from ..scheme import GROUP_SIZE, PER_CHANNEL, PER_TENSOR, Scheme
from ..swizzle import round_up, swizzled_shape
from .again import requantize
from .blocks import NotFiniteError, peak_of
from .fp8 import quantize_fp8
from .mxfp8 import quantize_mxfp8
from .nvfp4 import quantize_nvfp4

__all__ = ["BLOCK_WIDTH", "NotFiniteError", "packed_bytes", "quantize", "requantize", "scheme_for"]

BLOCK_WIDTH = 64
_TILE = (128, 128)
_BASE_IMPORTANCE = 0.3  # Of the mean, added to every column's: one that calibration found idle may matter next time.


def scheme_for(format: str, shape: tuple[int, int], block_width: int = BLOCK_WIDTH) -> Scheme:
    """The scheme that `quantize` gives."""
    blocks = {"fp8-tensor": PER_TENSOR, "fp8-channel": PER_CHANNEL, "fp8-block": (1, block_width), "fp8-tile": _TILE}
    if format in blocks:
        return Scheme("fp8", "e4m3", shape, blocks[format])
    if format == "mxfp8":
        return Scheme("mxfp8", "e4m3", shape)
    if format == "nvfp4":
        return Scheme("nvfp4", "e2m1", shape)
    raise ValueError(f"format must be one of {', '.join([*blocks, *GROUP_SIZE])}, not {format!r}.")


def packed_bytes(scheme: Scheme) -> int:
    """The `nbytes` of a weight in this scheme that has no `input_scale`."""
    scale_bytes = 4 * math.prod(scheme.grid)
    if scheme.layout == "fp8":
        return math.prod(scheme.shape) + scale_bytes
    group = GROUP_SIZE[scheme.layout]
    rows, columns = (round_up(length, group) for length in scheme.shape)
    code_bytes = rows * columns // (2 if scheme.codes == "e2m1" else 1)
    return code_bytes + math.prod(swizzled_shape(rows, columns // group)) + scale_bytes


def _column_weights(importance: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
    if importance.shape != weight.shape[1:] or not (importance.isfinite() & (importance >= 0)).all():
        raise ValueError(f"importance must hold {weight.shape[1]} finite numbers, none of them negative.")
    if not importance.any():
        return None
    relative = importance.float() / importance.max()
    return (relative / relative.mean() + _BASE_IMPORTANCE).to(weight.device)


@torch.no_grad()
def quantize(
    weight: torch.Tensor,
    format: str,
    *,
    search: bool = True,
    importance: torch.Tensor | None = None,
    block_width: int = BLOCK_WIDTH,
) -> PackedWeight:
    """Quantizes a 2-D float weight.

    With `search`, each scale is the one of least squared error instead of the absmax one. `importance` weights that
    error by column: pass the mean square of each input channel. `block_width` is for fp8-block.
    """
    if weight.dim() != 2 or not weight.numel() or not weight.is_floating_point() or weight.element_size() == 1:
        raise ValueError(f"Only a 2-D float weight can be quantized, not {weight.dtype} {tuple(weight.shape)}.")
    scheme = scheme_for(format, (weight.shape[0], weight.shape[1]), block_width)
    peak = peak_of(weight)
    if importance is not None:
        importance = _column_weights(importance, weight)
    if format == "nvfp4":
        return quantize_nvfp4(weight, scheme, peak, search, importance)
    if format == "mxfp8":
        return quantize_mxfp8(weight, scheme)
    return quantize_fp8(weight, scheme, search, importance)
