"""Launches our Triton kernels. Each step is one launch, or two where a scale needs a peak first."""

from typing import Any, NamedTuple

import torch
from comfy_kitchen.float_utils import roundup
from triton import cdiv, next_power_of_2

from ..lora.side_branch import SideBranch, at_step
from ..packed import PackedWeight
from ..swizzle import swizzled_shape
from . import triton_activations, triton_weights
from .backend import LEAST_REGRID, ROTATION, TRITON, Activations, Backend, InputSpec, Int8Weight, Scaling
from .call import FOLDED, Call
from .lora_folding import fold_gains
from .operands import ALIGNMENT, aligned, constant


class Tile(NamedTuple):
    rows: int  # Divides 128, the height of a tile of block scales.
    columns: int
    warps: int
    stages: int = 1


# A kernel that reads a row twice takes few rows a program, so that the rows in flight fit in the L2 cache. A LoRA's
# product needs 16 at least, and reads its factor once for each program. tests/ops/test_compilation.py holds each to
# no spills and to its GPU's shared memory.
TILES = {
    "dequantize": Tile(4, 512, 4),
    "expand": Tile(1, 2048, 4),
    "quantize_tokens": Tile(1, 2048, 8),
    "quantize": Tile(8, 256, 4, 3),
    "quantize_with_lora": Tile(32, 64, 8, 2),
    "rescale": Tile(8, 256, 4),
    "to_int8": Tile(8, ROTATION, 4),
    "to_int8_with_lora": Tile(32, ROTATION, 8, 2),
    "add_to_int8": Tile(64, 128, 8, 2),
}

# For each scaling, the launches that it takes.
_SOURCES = {
    Scaling.TOKEN: (triton_activations.TOKEN,),
    Scaling.MEASURED: (triton_activations.MEASURE, triton_activations.FINISH),
    Scaling.EXPECTED: (triton_activations.GUESS, triton_activations.CORRECT),
    Scaling.FIXED: (triton_activations.GIVEN,),
}
_NARROWEST_TAIL = 32  # A whole group in any format, and wide enough for `tl.dot`.


def _options(tile: Tile) -> dict[str, int]:
    return {"ROWS": tile.rows, "COLUMNS": tile.columns, "num_warps": tile.warps}


def _weight_arguments(weight: PackedWeight) -> dict[str, Any]:
    scheme, qdata = weight.scheme, aligned(weight.qdata)
    block_scale = qdata if weight.block_scale is None else aligned(weight.block_scale)
    return {
        "qdata": qdata,
        "block_scale": block_scale,
        "scale": aligned(weight.scale),
        "outputs": scheme.shape[0],
        "inputs": scheme.shape[1],
        "row_bytes": qdata.shape[1],
        "width": block_scale.shape[1],
        "block_rows": scheme.block_shape[0],
        "blocks": scheme.grid[1],
        "CODES": scheme.format.gguf.name if scheme.format.gguf else scheme.codes,
        "GROUP": scheme.format.group if scheme.format.is_grouped else 0,
        "BLOCK": scheme.block[1],
    }


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    (outputs, inputs), tile = weight.scheme.shape, TILES["dequantize"]
    result = weight.qdata.new_empty((outputs, inputs), dtype=dtype)
    grid = (cdiv(outputs, tile.rows) * cdiv(inputs, tile.columns),)
    triton_weights.dequantize[grid](result, **_weight_arguments(weight), **_options(tile))
    return result


def expand(weight: PackedWeight) -> tuple[torch.Tensor, torch.Tensor]:
    outputs, tile = weight.scheme.shape[0], TILES["expand"]
    codes, scale = weight.qdata.new_empty(weight.scheme.shape), weight.scale.new_empty((outputs, 1))
    triton_weights.expand[(cdiv(outputs, tile.rows),)](codes, scale, **_weight_arguments(weight), **_options(tile))
    return codes, scale


def _quantize_tile(spec: InputSpec) -> Tile:
    if spec.tail is not None:
        return TILES["quantize_with_lora"]
    return TILES["quantize_tokens" if spec.scaling is Scaling.TOKEN else "quantize"]


def quantize(x: torch.Tensor, spec: InputSpec) -> Activations:
    format, (rows, columns), scaling, given, tail = spec
    codes = x.new_empty((rows, format.code_shape(spec.shape)[1]), dtype=torch.uint8)
    block_scale, launched_rows, width = None, rows, 0
    if format.is_grouped:
        launched_rows, width = swizzled_shape(rows, columns // format.group)
        block_scale = codes.new_empty((launched_rows, width))

    tile, rank = _quantize_tile(spec), 0 if tail is None else tail.down.shape[1]
    programs, sources, program_peaks = cdiv(launched_rows, tile.rows), _SOURCES[scaling], None
    if scaling is Scaling.FIXED and given is not None:
        scale = given
    else:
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
            given=None if given is None else aligned(given),
            down=None if tail is None else aligned(tail.down),
            gains=None if tail is None else aligned(tail.gains),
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
    return Activations(codes, scale, block_scale)


def rescale(
    y: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    (tokens, outputs), tile, result = y.shape, TILES["rescale"], y.view(dtype)
    if columns is None:
        columns = constant(1.0, (outputs,), torch.float32, y.device)
    if bias is None:
        bias = constant(0.0, (outputs,), dtype, y.device)
    launch = triton_activations.rescale[(cdiv(tokens, tile.rows) * cdiv(outputs, tile.columns),)]
    launch(result, y, rows, columns, bias, tokens, outputs, int(rows.numel() > 1), **_options(tile))
    return result


def _change_arguments(change: SideBranch | None) -> dict[str, Any]:
    if change is None:
        return {"down": None, "up": None, "gains": None, "rank": 0}
    down, up, gains = map(aligned, (change.down, change.up, change.gains))
    return {"down": down, "up": up, "gains": gains, "rank": len(up)}


def to_int8(call: Call[PackedWeight], balance: torch.Tensor | None) -> Int8Weight:
    weight, branch, device, change = call.weight, call.branch, call.x.device, None
    if branch is not None and fold_gains(call, dequantize) is not None:
        change = SideBranch(call.unsmoothed_down(), branch.up.to(device), at_step(branch.gains, branch.step).to(device))
        call.lora_way = FOLDED
    (outputs, inputs), tile = weight.scheme.shape, TILES["to_int8" if change is None else "to_int8_with_lora"]
    if balance is None:
        balance = constant(1.0, (inputs,), torch.float32, device)
    rows, tiles = roundup(outputs, ALIGNMENT), cdiv(inputs, ROTATION)
    codes = weight.qdata.new_empty((rows, tiles * ROTATION), dtype=torch.int8)
    scale = codes.new_empty((rows, 1), dtype=torch.float32)
    tile_peaks = codes.new_empty((rows, next_power_of_2(tiles)), dtype=torch.int32)
    arguments = _change_arguments(change) | _weight_arguments(weight)
    for measure in (True, False):
        triton_weights.to_int8[(cdiv(rows, tile.rows) * tiles,)](
            *(codes, scale, tile_peaks, balance),
            **arguments,
            result_rows=rows,
            MEASURE=measure,
            TILES=tile_peaks.shape[1],
            ROWS=tile.rows,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return Int8Weight(codes, scale, ROTATION)


def add_to_int8(weight: Int8Weight, change: SideBranch, peaks: torch.Tensor) -> Int8Weight:
    (outputs, inputs), tile = weight.codes.shape, TILES["add_to_int8"]
    codes, scale = weight.codes.new_empty((outputs, inputs)), torch.empty_like(peaks)
    triton_weights.add_to_int8[(cdiv(outputs, tile.rows) * cdiv(inputs, tile.columns),)](
        *(codes, scale, aligned(weight.codes), aligned(weight.scale), peaks),
        **_change_arguments(change),
        outputs=outputs,
        inputs=inputs,
        scale_stride=int(weight.scale.numel() > 1),
        REGRID=LEAST_REGRID,
        num_stages=tile.stages,
        **_options(tile),
    )
    return Int8Weight(codes, scale, weight.rotation)


BACKEND = Backend(TRITON, dequantize, expand, quantize, rescale, to_int8, add_to_int8)
