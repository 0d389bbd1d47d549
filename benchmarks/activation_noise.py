"""The ways in which a whole model's linear layers are run for a figure of quality, all on a CPU."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import checkout  # noqa: F401
import torch

from quantloader.ops.formats import CODE_MAX, NVFP4
from quantloader.ops.quantize.rounding import block_peaks, peak_of, round_, row_chunks
from quantloader.ops.select import selector
from support.emulator import RTX_30, emulate

FP8_MAX, FP4_MAX = CODE_MAX["e4m3"], CODE_MAX["e2m1"]


def in_stock_fp8(x):
    """As stock ComfyUI on an RTX 40, for a file with no input_scale: a scale of 1, and larger values are clamped."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).to(x.dtype)


def in_4_bits(x):
    """NVFP4, under one scale for the whole input."""
    groups, scale = x.reshape(-1, NVFP4.group).clone(), peak_of(x) / NVFP4.largest_value
    for rows in row_chunks(groups):
        peaks = block_peaks(groups[rows].abs())[:, None]
        steps = round_(peaks / (FP4_MAX * scale), "e4m3").clamp_(min=2.0**-9).mul_(scale)
        round_(groups[rows].div_(steps), "e2m1").mul_(steps)
    return groups.view(x.shape)


class Inputs(NamedTuple):
    """What becomes of a layer's input."""

    rounding: Callable[[torch.Tensor], torch.Tensor] | None = None  # In software, before a float matmul.
    on_int8: bool = False  # Our own default kernel, on an emulated RTX 30. Every input counts as long, like a video's.


UNQUANTIZED, INT8, STOCK_FP8, FOUR_BITS = Inputs(), Inputs(on_int8=True), Inputs(in_stock_fp8), Inputs(in_4_bits)


@contextmanager
def on_int8():
    before = selector.call_totals()
    with emulate(RTX_30, triton=False, length_limits=(1, 1)):
        yield
    if set(selector.call_totals() - before) != {"int8"}:
        raise RuntimeError(f"Not every layer ran on int8: {selector.call_totals() - before}")
