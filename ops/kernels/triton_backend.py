"""Our own Triton kernels. Each step is one launch, or two where an input's scale needs its peak."""

from typing import Any

import torch
from triton import cdiv, next_power_of_2

from ..packed import PackedWeight
from ..swizzle import swizzled_shape
from . import triton_activations, triton_outputs, triton_weights
from .backend import Activations, Backend, Quantizing, Scaling
from .operands import dense
from .tiles import Tile, tile_for

# For each scaling, the launches that it takes.
_SOURCES = {
    Scaling.TOKEN: (triton_activations.TOKEN,),
    Scaling.MEASURED: (triton_activations.MEASURE, triton_activations.FINISH),
    Scaling.EXPECTED: (triton_activations.GUESS, triton_activations.CORRECT),
    Scaling.FIXED: (triton_activations.GIVEN,),
    Scaling.GAIN: (triton_activations.GIVEN,),
}
_NARROWEST_TAIL = 32  # A whole group in any format, and wide enough for `tl.dot`.


def _options(tile: Tile) -> dict[str, int]:
    return {"ROWS": tile.rows, "COLUMNS": tile.columns, "num_warps": tile.warps}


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
    (outputs, inputs), tile = weight.scheme.shape, tile_for("dequantize", weight.qdata.device)
    result = weight.qdata.new_empty((outputs, inputs), dtype=dtype)
    grid = (cdiv(outputs, tile.rows) * cdiv(inputs, tile.columns),)
    triton_weights.dequantize[grid](result, **_weight_arguments(weight), **_options(tile))
    return result


def expand(weight: PackedWeight) -> tuple[torch.Tensor, torch.Tensor]:
    outputs, tile = weight.scheme.shape[0], tile_for("expand", weight.qdata.device)
    codes, scale = weight.qdata.new_empty(weight.scheme.shape), weight.scale.new_empty((outputs, 1))
    triton_weights.expand[(cdiv(outputs, tile.rows),)](codes, scale, **_weight_arguments(weight), **_options(tile))
    return codes, scale


def _quantize_tile(x: torch.Tensor, wanted: Quantizing) -> Tile:
    if wanted.tail is not None:
        return tile_for("quantize_with_lora", x.device)
    return tile_for("quantize_tokens" if wanted.scaling is Scaling.TOKEN else "quantize", x.device)


def quantize(x: torch.Tensor, wanted: Quantizing) -> Activations:
    format, (rows, columns), scaling, given, tail = wanted
    codes = x.new_empty((rows, format.code_shape(wanted.shape)[1]), dtype=torch.uint8)
    block_scale, launched_rows, width = None, rows, 0
    if format.is_grouped:
        launched_rows, width = swizzled_shape(rows, columns // format.group)
        block_scale = codes.new_empty((launched_rows, width))

    tile, rank = _quantize_tile(x, wanted), 0 if tail is None else tail.down.shape[1]
    programs, sources, scale, program_peaks = cdiv(launched_rows, tile.rows), _SOURCES[scaling], None, None
    if scaling is Scaling.GAIN and given is None:
        sources = (triton_activations.UNIT,)
    if scaling not in (Scaling.FIXED, Scaling.GAIN):
        scale = x.new_empty((len(x) if scaling is Scaling.TOKEN else 1, 1), dtype=torch.float32)
    if len(sources) > 1:
        places = triton_activations.PEAK_PLACES.value
        program_peaks = (x.new_empty if programs <= places else x.new_zeros)(places, dtype=torch.int32)

    for source in sources:
        triton_activations.quantize[(programs,)](
            codes=codes,
            block_scale=block_scale,
            scale=scale,
            program_peaks=program_peaks,
            x=x,
            given=None if given is None else dense(given),
            down=None if tail is None else dense(tail.down),
            gains=None if tail is None else dense(tail.gains),
            tokens=len(x),
            inputs=x.shape[1],
            code_rows=rows,
            code_columns=columns,
            width=width,
            tail_start=0 if tail is None else tail.start,
            rank=rank,
            SOURCE=source.value,
            GROUP=format.group,
            TOP=format.largest_value,
            RANK=max(next_power_of_2(rank), _NARROWEST_TAIL) if rank else 0,
            STAGES=tile.stages,
            **_options(tile),
        )
    return Activations(codes, given if scaling is Scaling.FIXED else scale, block_scale)


def rescale(
    y: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    (tokens, outputs), tile, result = y.shape, tile_for("rescale", y.device), y.view(dtype)
    if bias is None:
        bias = result.new_zeros(outputs)
    launch = triton_outputs.rescale[(cdiv(tokens, tile.rows) * cdiv(outputs, tile.columns),)]
    launch(result, y, rows, columns, bias, tokens, outputs, int(rows.numel() > 1), **_options(tile))
    return result


BACKEND = Backend("triton", dequantize, expand, quantize, rescale)
