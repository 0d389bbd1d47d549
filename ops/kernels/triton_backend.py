"""The backend as Triton kernels, each a single launch. See `operands.Backend`."""

from typing import Any, NamedTuple

import torch
from triton import cdiv

from ..formats import MXFP8, NVFP4
from ..packed import PackedWeight
from ..swizzle import swizzled_shape
from . import triton_activations, triton_weights
from .operands import E4M3, Pair, Shape, dense


class Tile(NamedTuple):
    rows: int  # Divides 128, the height of a tile of block scales.
    columns: int
    warps: int

    @property
    def options(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps}


# A kernel that reads a row twice takes one row a program, so that the rows in flight fit in the L2 cache.
TILES = {
    "dequantize": Tile(4, 512, 4),
    "expand": Tile(1, 2048, 4),
    "quantize_fp8": Tile(1, 2048, 8),
    "quantize_groups": Tile(8, 256, 4),
    "rescale": Tile(8, 256, 4),
}


def _weight_arguments(weight: PackedWeight) -> dict[str, Any]:
    scheme, qdata = weight.scheme, dense(weight.qdata)
    block_scale = qdata if weight.block_scale is None else dense(weight.block_scale)
    return {
        "qdata": qdata,
        "block_scale": block_scale,
        "scale": dense(weight.scale),
        "outputs": scheme.shape[0],
        "inputs": scheme.shape[1],
        "row_bytes": qdata.shape[1],
        "width": block_scale.shape[1],
        "block_rows": scheme.block_shape[0],
        "blocks": scheme.grid[1],
        "CODES": scheme.codes,
        "GROUP": scheme.traits.group if scheme.traits.is_grouped else 0,
        "BLOCK": scheme.block[1],
    }


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    (outputs, inputs), tile = weight.scheme.shape, TILES["dequantize"]
    result = weight.qdata.new_empty((outputs, inputs), dtype=dtype)
    grid = (cdiv(outputs, tile.rows) * cdiv(inputs, tile.columns),)
    triton_weights.dequantize[grid](result, **_weight_arguments(weight), **tile.options)
    return result


def expand(weight: PackedWeight) -> Pair:
    outputs, tile = weight.scheme.shape[0], TILES["expand"]
    codes, scale = weight.qdata.new_empty(weight.scheme.shape), weight.scale.new_empty((outputs, 1))
    triton_weights.expand[(cdiv(outputs, tile.rows),)](codes, scale, **_weight_arguments(weight), **tile.options)
    return codes, scale


def quantize_fp8(x: torch.Tensor, scale: torch.Tensor | None, shape: Shape, clamp: bool) -> Pair:
    tile, per_token = TILES["quantize_fp8"], scale is None
    codes = x.new_empty(shape, dtype=torch.uint8)
    if scale is None:
        scale = x.new_empty((len(x), 1), dtype=torch.float32)
    launch = triton_activations.quantize_fp8[(cdiv(shape[0], tile.rows),)]
    launch(codes, x, scale, *x.shape, *shape, PER_TOKEN=per_token, **tile.options)  # The encoder always clamps.
    return codes.view(E4M3), scale


def _quantize_groups(x: torch.Tensor, scale: torch.Tensor, shape: Shape, group: int, row_bytes: int) -> Pair:
    tile = TILES["quantize_groups"]
    codes = x.new_empty((shape[0], row_bytes), dtype=torch.uint8)
    rows, width = swizzled_shape(shape[0], shape[1] // group)
    block_scale = codes.new_empty((rows, width))
    launch = triton_activations.quantize_groups[(rows // tile.rows * cdiv(width * group, tile.columns),)]
    sizes = (*x.shape, *codes.shape, width, int(scale.numel() > 1))
    launch(codes, block_scale, x, dense(scale), *sizes, GROUP=group, **tile.options)
    return codes, block_scale


def quantize_mxfp8(x: torch.Tensor, gain: torch.Tensor, shape: Shape) -> Pair:
    codes, block_scale = _quantize_groups(x, gain, shape, MXFP8.group, shape[1])
    return codes.view(E4M3), block_scale


def quantize_nvfp4(x: torch.Tensor, scale: torch.Tensor, shape: Shape) -> Pair:
    return _quantize_groups(x, scale, shape, NVFP4.group, shape[1] // 2)


def rescale(
    y: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    (tokens, outputs), tile, result = y.shape, TILES["rescale"], y.view(dtype)
    if bias is None:
        bias = result.new_zeros(outputs)
    launch = triton_activations.rescale[(cdiv(tokens, tile.rows) * cdiv(outputs, tile.columns),)]
    launch(result, y, rows, columns, bias, tokens, outputs, int(rows.numel() > 1), **tile.options)
    return result
