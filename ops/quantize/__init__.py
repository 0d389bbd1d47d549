"""From a float weight to a `PackedWeight`, on the weight's own device."""

from importlib import import_module

import torch

from ..formats import VARIANTS, WHOLE
from ..packed import PackedWeight
from ..scheme import Scheme
from .feedback import apply_feedback
from .rounding import NotFiniteError, clamp_overflow, peak_of
from .same_grid import requantize

__all__ = ["BLOCK_WIDTH", "NotFiniteError", "quantize", "requantize", "scheme_for"]

BLOCK_WIDTH = 64
_BASE_IMPORTANCE = 0.3  # Of the mean, added to every column's: one that calibration found idle may matter next time.


def scheme_for(format: str, shape: tuple[int, int], block_width: int = BLOCK_WIDTH) -> Scheme:
    """The scheme that `quantize` gives."""
    if format not in VARIANTS:
        raise ValueError(f"format must be one of {', '.join(VARIANTS)}, not {format!r}.")
    family = VARIANTS[format]
    rows, columns = family.variants[format]
    if rows == 1 and columns != WHOLE:
        columns = block_width
    return Scheme(family.name, family.codes, shape, (rows, columns))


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
    directions: torch.Tensor | None = None,
    block_width: int = BLOCK_WIDTH,
) -> PackedWeight:
    """Quantizes a 2-D float weight.

    With `search`, each scale is the one of least squared error instead of the absmax one. `importance` weights that
    error by column: pass the mean square of each input channel. With `directions` too, whose transpose times itself is
    the bulk of the channels' correlation, rounding errors are made to cancel in the output. `block_width` is for
    fp8-block.
    """
    if weight.dim() != 2 or not weight.numel() or not weight.is_floating_point() or weight.element_size() == 1:
        raise ValueError(f"Only a 2-D float weight can be quantized, not {weight.dtype} {tuple(weight.shape)}.")
    scheme = scheme_for(format, (weight.shape[0], weight.shape[1]), block_width)
    peak = peak_of(weight)
    column_weights = None if importance is None else _column_weights(importance, weight)
    module, function = scheme.format.quantizer.split(".")
    packed = getattr(import_module(f".{module}", __name__), function)(weight, scheme, peak, search, column_weights)
    if directions is not None:
        if importance is None or directions.shape[1:] != importance.shape:
            raise ValueError(f"directions must have {weight.shape[1]} columns, and need importance beside them.")
        if importance.any():
            packed = apply_feedback(weight, packed, peak, importance, directions, search)
    return clamp_overflow(packed, peak, weight.dtype)
