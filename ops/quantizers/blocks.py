"""A weight, a few rows at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

# A CPU is fastest while the temporaries fit its cache, and a GPU when there are few launches.
_ELEMENTS_AT_ONCE = {"cpu": 1 << 17}
_ELEMENTS_AT_ONCE_ON_A_GPU = 1 << 22

PEAK_OF_ZEROS = 1e-25  # Stands in for the peak of an all-zero block, so that no scale is zero.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # GPUs may take a subnormal one for zero.


class NotFiniteError(ValueError):
    def __init__(self) -> None:
        super().__init__("The weight holds NaN or infinite values, so it cannot be quantized.")


def row_chunks(weight: torch.Tensor, elements: int | None = None) -> Iterator[slice]:
    elements = elements or _ELEMENTS_AT_ONCE.get(weight.device.type, _ELEMENTS_AT_ONCE_ON_A_GPU)
    step = max(1, elements // weight.shape[1])
    return (slice(start, min(start + step, len(weight))) for start in range(0, len(weight), step))


def as_blocks(rows: torch.Tensor, width: int) -> torch.Tensor:
    """A float32 copy of shape [rows, blocks, width], the last block filled up with zeros."""
    values = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if short := -rows.shape[1] % width:
        values = F.pad(values, (0, short))
    return values.view(len(rows), -1, width)


def block_peaks(magnitudes: torch.Tensor) -> torch.Tensor:
    """The maximum along the last axis. Magnitudes sort as their bits do, and integers reduce faster."""
    return magnitudes.view(torch.int32).amax(-1).view(torch.float32)


def peak_of(weight: torch.Tensor) -> torch.Tensor:
    """The largest magnitude, as a float32 scalar. Refuses a weight that is not finite."""
    low, high = torch.aminmax(weight)
    peak = torch.maximum(-low, high).float()
    if not peak.isfinite():
        raise NotFiniteError
    return torch.where(peak > 0, peak, PEAK_OF_ZEROS)


def scale_for(peaks: torch.Tensor, largest: float) -> torch.Tensor:
    """The scales that bring these peaks to `largest`, or as near as a normal float can."""
    return (torch.where(peaks > 0, peaks, PEAK_OF_ZEROS) / largest).clamp_(min=SMALLEST_SCALE)


def least(errors: torch.Tensor) -> torch.Tensor:
    """`argmin` over a last axis of 2^n non-negative floats, which it overwrites, and several times as fast on a CPU."""
    count = errors.shape[-1]
    places = torch.arange(count, dtype=torch.int32, device=errors.device)
    return errors.view(torch.int32).bitwise_and_(-count).bitwise_or_(places).amin(-1).bitwise_and_(count - 1)
