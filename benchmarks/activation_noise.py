"""Rounds a layer's inputs as a GPU's 4-bit and 8-bit routes do, on any device."""

import checkout  # noqa: F401
import torch
import torch.nn.functional as F

from quantloader.ops.formats import CODE_MAX, NVFP4
from quantloader.ops.kernels.int8 import ROTATION
from quantloader.ops.quantize.rounding import block_peaks, peak_of, round_, row_chunks

FP8_MAX, FP4_MAX = CODE_MAX["e4m3"], CODE_MAX["e2m1"]


def in_fp8(x):
    """One scale for each token."""
    tokens = x.reshape(-1, x.shape[-1]).clone()
    for rows in row_chunks(tokens):
        scale = block_peaks(tokens[rows].abs()).clamp(min=1e-20)[:, None] / FP8_MAX
        round_(tokens[rows].div_(scale), "e4m3").mul_(scale)
    return tokens.view(x.shape)


def in_rotated_int8(x):
    """Each row through comfy-kitchen's quantizer and back. Its GEMM treats an input and a weight alike."""
    width, kitchen = x.shape[-1], torch.ops.comfy_kitchen
    rows = F.pad(x.reshape(-1, width), (0, -width % ROTATION))
    codes, scale = kitchen.quantize_int8_convrot_weight(rows, ROTATION)
    return kitchen.dequantize_int8_convrot_weight(codes, scale, ROTATION)[:, :width].reshape(x.shape)


def in_4_bits(x):
    """NVFP4, under one scale for the whole input."""
    groups, scale = x.reshape(-1, NVFP4.group).clone(), peak_of(x) / NVFP4.largest_value
    for rows in row_chunks(groups):
        peaks = block_peaks(groups[rows].abs())[:, None]
        steps = round_(peaks / (FP4_MAX * scale), "e4m3").clamp_(min=2.0**-9).mul_(scale)
        round_(groups[rows].div_(steps), "e2m1").mul_(steps)
    return groups.view(x.shape)
