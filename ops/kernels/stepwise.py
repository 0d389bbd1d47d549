"""Quantizes an input in separate steps, for the backends that have no one kernel for it all: scale, encode, join."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ..swizzle import joined_columns, swizzled_shape
from .backend import SMALLEST_INPUT_PEAK, Activations, Quantizing, Scaling

# Gives the codes and block scales for a request with no tail, whose scale is known.
Encode = Callable[[torch.Tensor, Quantizing], tuple[torch.Tensor, torch.Tensor | None]]

_EXPONENT = 0x7F800000
_SAMPLED_TOKENS = 256
_OUTLIERS = 4
_FEWEST_TO_SAMPLE = 2048  # Shorter inputs, such as a prompt's, are measured whole.


def token_peaks(x: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True, dtype=torch.float32)


def _finite_peak(peaks: torch.Tensor) -> torch.Tensor:
    return peaks.nan_to_num_(0, 0).amax((0, 1), keepdim=True)


def _power_of_two_below_(values: torch.Tensor) -> torch.Tensor:
    return values.view(torch.int32).bitwise_and_(_EXPONENT).view(torch.float32)


def _measured_scale(peaks: torch.Tensor, top: float) -> torch.Tensor:
    # Each launch here costs an image model about 1%. `rsub` scales the peak and keeps it from zero in one.
    return _power_of_two_below_(torch.rsub(_finite_peak(peaks), SMALLEST_INPUT_PEAK, alpha=-2 / top))


def _expected_scale(x: torch.Tensor, hidden: torch.Tensor | None, given: torch.Tensor, top: float) -> torch.Tensor:
    """At least the file's scale, and twice what nearly all tokens of a sample need. Reading them all takes a pass.

    The sample's few largest are left out. Whether a lone outlier is clamped then does not depend on the batch.
    """
    stride = len(x) // _SAMPLED_TOKENS | 1  # Odd, so that it does not follow one column of a picture.
    peak = token_peaks(x[::stride]).topk(_OUTLIERS + 1, dim=0).values[-1:].nan_to_num_(0, 0)
    if hidden is not None:
        peak = torch.maximum(peak, _finite_peak(token_peaks(hidden)))
    return _power_of_two_below_(torch.add(given, peak, alpha=2 / top)).mul_(2)


def _scale(x: torch.Tensor, hidden: torch.Tensor | None, wanted: Quantizing) -> torch.Tensor | None:
    """It stays on the device: nothing waits for it."""
    top = wanted.format.largest_value
    if wanted.scaling in (Scaling.FIXED, Scaling.GAIN):
        return wanted.given
    if wanted.scaling is Scaling.EXPECTED and len(x) >= _FEWEST_TO_SAMPLE:
        assert wanted.given is not None
        return _expected_scale(x, hidden, wanted.given, top)
    peaks = token_peaks(x) if hidden is None else torch.maximum(token_peaks(x), token_peaks(hidden))
    if wanted.scaling is not Scaling.TOKEN:
        return _measured_scale(peaks, top)
    return torch.rsub(peaks, SMALLEST_INPUT_PEAK, alpha=-1 / top)


def quantize(encode: Encode, x: torch.Tensor, wanted: Quantizing) -> Activations:
    tail = wanted.tail
    hidden = None if tail is None else (x @ tail.down) * tail.gains
    scale = _scale(x, hidden, wanted)
    scaled = wanted._replace(given=scale, tail=None)
    kept_scale = None if wanted.scaling is Scaling.GAIN else scale
    if tail is None or hidden is None:
        codes, groups = encode(x, scaled)
        return Activations(codes, kept_scale, groups)

    rows, columns = wanted.shape
    codes, groups = encode(x, scaled._replace(shape=(rows, tail.start)))
    # Kitchen's group quantizers take 16-bit inputs alone.
    hidden = F.pad(hidden.bfloat16(), (0, columns - tail.start - hidden.shape[1]))
    more_codes, more_groups = encode(hidden, scaled._replace(shape=(rows, columns - tail.start)))
    if groups is not None and more_groups is not None:
        groups = joined_columns(groups, more_groups)
        assert groups.shape == swizzled_shape(rows, columns // wanted.format.group)
    return Activations(torch.cat([codes, more_codes], dim=1), kept_scale, groups)
