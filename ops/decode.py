"""The plain decoder. It uses table look-ups and integer ops, so it runs on devices that have no FP8 dtype."""

from functools import cache

import torch
from comfy_kitchen.float_utils import roundup

from .formats import CODE_TYPES
from .gguf_blocks import decode_blocks
from .packed import PackedWeight
from .swizzle import TILE_ROWS, unswizzle

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

_ELEMENTS_AT_ONCE = 1 << 22  # Bounds the float32 and index temporaries.


@cache
def code_table(codes: str, device: torch.device) -> torch.Tensor:
    """The float32 value of each byte: [256], or [256, 2] for e2m1, whose bytes hold two."""
    with torch.inference_mode(False):
        every_byte = torch.arange(256, device="cpu")
        if codes == "e2m1":
            values = torch.tensor([*E2M1_MAGNITUDES, *(-m for m in E2M1_MAGNITUDES)], dtype=torch.float32, device="cpu")
            table = torch.stack([values[every_byte >> 4], values[every_byte & 15]], dim=1)
        elif codes == "e8m0":
            table = torch.exp2(every_byte.double() - 127).float().masked_fill_(every_byte == 255, torch.nan)
        else:
            table = every_byte.to(torch.uint8).view(CODE_TYPES[codes].dtype or torch.uint8).float()
        return table.to(device)


def _look_up(codes: str, data: torch.Tensor) -> torch.Tensor:
    return code_table(codes, data.device).index_select(0, data.reshape(-1).int()).view(data.shape[0], -1)


def _scaled(weight: PackedWeight, rows: torch.Tensor, qdata: torch.Tensor, groups: torch.Tensor | None) -> torch.Tensor:
    """Float32 values of the given rows, from their codes and their block scales in row order."""
    scheme = weight.scheme
    if kind := scheme.format.gguf:
        return decode_blocks(qdata, kind, weight.scale, weight.scale.new_empty((len(rows), scheme.shape[1])))
    values = _look_up(scheme.codes, qdata)
    if groups is not None:
        grouped = values.view(len(rows), -1, scheme.format.group)
        grouped *= _look_up(scheme.format.scale_codes, groups[:, : grouped.shape[1]]).unsqueeze(2)
    block_rows, block_columns = scheme.block_shape
    scale = weight.scale.index_select(0, rows // block_rows)
    if scale.shape[1] > 1:
        scale = scale.repeat_interleave(block_columns, dim=1)[:, : scheme.shape[1]]
    return values[:, : scheme.shape[1]].mul_(scale)


def decode_rows(weight: PackedWeight, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The rows that a 1-D index names, as an embedding needs them."""
    if not len(rows):
        return weight.scale.new_empty((0, weight.scheme.shape[1]), dtype=dtype)
    groups = None if weight.block_scale is None else unswizzle(weight.block_scale).index_select(0, rows)
    return _scaled(weight, rows, weight.qdata.index_select(0, rows), groups).to(dtype).contiguous()


def decode(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    """The whole weight at its logical shape, computed in float32 and rounded once."""
    outputs, inputs = weight.scheme.shape
    result = weight.scale.new_empty((outputs, inputs), dtype=dtype)
    step = roundup(max(1, _ELEMENTS_AT_ONCE // inputs), TILE_ROWS)
    for start in range(0, outputs, step):
        stop = min(start + step, outputs)
        groups = None
        if weight.block_scale is not None:
            groups = unswizzle(weight.block_scale[start : start + step])[: stop - start]
        rows = torch.arange(start, stop, device=result.device)
        result[start:stop] = _scaled(weight, rows, weight.qdata[start:stop], groups)
    return result
