"""INT8 and other integer layers as their producers write them, made without the pack.

A writer returns the stored tensors by suffix, and their float32 value.
"""

import json

import torch
import torch.nn.functional as F

from . import dialect_writers
from .reading import randn
from .reference import comfy_quant

REGULAR = (1 - 2 * torch.eye(4).flip(0)) / 2
SYLVESTER = torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5


def rotate(weight, size, base=REGULAR):
    """Its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, base)
    return (weight.unflatten(1, (-1, size)) @ matrix).flatten(1)


def like_trained(rows, columns, seed=0):
    """With columns of different sizes, which random weights lack."""
    return randn(rows, columns, seed=seed) * (randn(columns, seed=seed + 100) / 3).exp()


def quantize(weight, tile=(1, 0), rotation=1, dtype=torch.float32):
    """Codes, the grid of scales, and the value. 0 in `tile` is the whole axis."""
    tile = [min(size or length, length) for size, length in zip(tile, weight.shape, strict=True)]
    rotated = rotate(weight, rotation)
    scale = (F.max_pool2d(rotated.abs()[None], tile, ceil_mode=True)[0] / 127).to(dtype)
    spread = scale.float().repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[: len(weight), : weight.shape[1]]
    codes = (rotated / spread).round().clamp(-128, 127).to(torch.int8)
    return codes, scale, rotate(codes * spread, rotation)


def plain(weight, codes_key="weight", scale_key="weight_scale", shape=None, marker=None, **options):
    codes, scale, value = quantize(weight, **options)
    stored = {codes_key: codes, scale_key: scale if shape is None else scale.reshape(shape)}
    return stored | ({} if marker is None else {"comfy_quant": comfy_quant(**marker)}), value


def lightx2v_rotated(weight):
    stored, value = plain(weight, rotation=64)
    return stored | {"convrot_groupsize": torch.tensor(64, dtype=torch.int32)}, value


def ctq_tiles(weight):
    stored, value = plain(weight, tile=(64, 64), marker={"format": "int8_blockwise", "group_size": 64})
    return stored | {"input_scale": torch.ones(())}, value


def ctq_legacy_tiles(weight):
    stored, value = plain(weight, scale_key="scale_weight", tile=(64, 64))
    return stored | {"scale_input": torch.ones_like(stored["scale_weight"])}, value


def turbodiffusion(weight):
    return plain(weight, "int8_weight", "scale", tile=(128, 128))


def quanto(weight):
    stored, value = plain(weight, "weight._data", "weight._scale", dtype=torch.bfloat16)
    return stored | {name: torch.ones((), dtype=torch.bfloat16) for name in ("input_scale", "output_scale")}, value


def ai_toolkit(weight, rotation=64):
    codes, scale, value = quantize(weight, rotation=rotation)
    return {"cr8_qdata": codes, "cr8_scales": scale.flatten().view(torch.uint8)}, value


def ai_toolkit_header(**rotations):
    modules = {name: {"qtype": "convrot8", "attrs": {"cr8_rot_size": size}} for name, size in rotations.items()}
    return {"aitk_quantization": json.dumps({"modules": modules})}


def awq(weight, group=64, zeros_key="weight_zeros"):
    groups = weight.unflatten(1, (-1, group))
    scale = ((groups.amax(2) - groups.amin(2)) / 15).bfloat16()
    zeros = (groups.amin(2) + 8 * scale).bfloat16()
    codes = ((groups - zeros[..., None]) / scale[..., None] + 8).round().clamp(0, 15)
    value = ((codes - 8) * scale[..., None] + zeros[..., None]).flatten(1)
    nibbles = codes.flatten(1).to(torch.uint8)
    stored = {"weight": (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int8)}
    stored |= {"weight_scale": scale.T.contiguous(), zeros_key: zeros.T.contiguous()}
    return stored | {"comfy_quant": comfy_quant(format="awq_w4a16", group_size=group)}, value


VLLM_OMNI_CONFIG = {"quant_method": "svdquant", "rank": 8, "precision": "nvfp4", "act_unsigned": False}


def vllm_omni(weight, rows_differ=True):
    rows, columns = weight.shape
    smoothing = (randn(columns) / 4).exp().bfloat16()
    by_row = (randn(rows, seed=1) / 4 * rows_differ).exp().bfloat16()
    down, up = (randn(columns, 8, seed=2) / 4).bfloat16(), (randn(rows, 8, seed=3) / 4).bfloat16()
    low_rank, outer = up.float() @ down.float().T, torch.tensor(2.0**-8)
    codes, scales, _, rest = dialect_writers.nvfp4((weight - low_rank) * smoothing / by_row[:, None], outer)
    stored = {"qweight": codes.view(torch.int8), "wscales": scales.T.contiguous(), "wtscale": outer[None].bfloat16()}
    stored |= {"wcscales": by_row, "smooth_factor": smoothing, "proj_down": down, "proj_up": up}
    return stored, rest * by_row[:, None] / smoothing + low_rank
