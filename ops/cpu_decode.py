"""Decodes weights on a CPU, bit for bit as `ops/decode.py` does, in chunks that stay in cache.

torch converts FP8 one element at a time, and table look-ups are little faster. Vectorised integer ops can instead
move each code's bits into a float16, whose conversion to float32 is one instruction. That instruction takes
subnormals at full speed and never flushes them, which would not hold for bits moved straight into a float32.
"""

from functools import cache

import torch
from comfy_kitchen.float_utils import roundup

from .decode import code_table, decode
from .gguf_blocks import decode_blocks
from .packed import PackedWeight
from .swizzle import TILE_COLUMNS, TILE_ROWS

CHUNK_ELEMENTS = 3 << 18  # Fewer, and Python's time per op shows; more, and the chunk leaves the cache.
LOOK_UP_ELEMENTS = 1 << 14  # Up to here one table look-up is quicker than starting six ops.


@cache
def _constant(value: float, dtype: torch.dtype) -> torch.Tensor:
    """An op that is given a Python number wraps and casts it on every call."""
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu")


@cache
def _table(codes: str, gain: float) -> torch.Tensor:
    with torch.inference_mode(False):
        return (code_table(codes, torch.device("cpu")).double() * gain).float()


def _e4m3_to_half(codes: torch.Tensor, bits: torch.Tensor) -> None:
    # Widening copies the sign into bits 14 and 15; the mask clears the one that lands in the exponent.
    bits.copy_(codes.view(torch.int8)).mul_(_constant(1 << 7, torch.int16))
    bits.bitwise_and_(_constant(~(1 << 14), torch.int16))
    if codes.amax().item() == 0xFF or codes.view(torch.int8).amax().item() == 0x7F:
        bits.view(torch.float16).masked_fill_((codes & 0x7F) == 0x7F, torch.nan)  # These would read as 480.


def _e5m2_to_half(codes: torch.Tensor, bits: torch.Tensor) -> None:
    bits.copy_(codes.view(torch.int8)).mul_(_constant(1 << 8, torch.int16))


def _e2m1_to_half(codes: torch.Tensor, bits: torch.Tensor) -> None:
    # One product puts each nibble at the top of its own 16 bits. The shift then leaves the sign behind in bit 15.
    bits.view(torch.int32).copy_(codes).mul_(_constant(1 << 8 | 1 << 28, torch.int32))
    bits.bitwise_right_shift_(_constant(3, torch.int16)).bitwise_and_(_constant(0x0E00 - 0x8000, torch.int16))


_TO_HALF = {"e4m3": _e4m3_to_half, "e5m2": _e5m2_to_half, "e2m1": _e2m1_to_half}


def _group_codes(block_scale: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Rows of `unswizzle(block_scale)`. A tile's four columns move as one int32, which is several times quicker."""
    first = start - start % TILE_ROWS
    tiles = block_scale[first : roundup(stop, TILE_ROWS)]
    if tiles.storage_offset() % TILE_COLUMNS:
        tiles = tiles.clone()
    words = tiles.view(torch.int32).view(-1, tiles.shape[1] // TILE_COLUMNS, 32, 4).transpose(1, 3)
    return words.reshape(-1).view(torch.uint8).view(tiles.shape)[start - first : stop - first]


def _apply_scales(weight: PackedWeight, values: torch.Tensor, start: int, gain: float) -> torch.Tensor:
    """Scales the padded rows from `start` on in place, times `gain`, and returns their logical columns."""
    scheme, rows = weight.scheme, values.shape[0]
    if weight.block_scale is not None:
        grouped = values.view(rows, -1, scheme.format.group)
        codes = _group_codes(weight.block_scale, start, start + rows)[:, : grouped.shape[1]]
        table = _table(scheme.format.scale_codes, gain)
        grouped.mul_(table.index_select(0, codes.int().view(-1)).view(rows, -1, 1))
        values, gain = values[:, : scheme.shape[1]], 1.0

    scale = weight.scale
    block_rows, block_columns = scheme.block_shape
    if scale.shape[0] > 1:
        if block_rows > 1:
            scale = scale.index_select(0, torch.arange(start, start + rows, device="cpu") // block_rows)
        elif rows < scale.shape[0]:
            scale = scale[start : start + rows]
    if gain != 1:
        scale = scale * _constant(gain, torch.float32)
    if scale.shape[1] == 1:
        return values.mul_(scale)
    whole_blocks, edge = divmod(scheme.shape[1], block_columns)
    if edge:
        values[:, -edge:].mul_(scale[:, -1:])
        values[:, :-edge].view(rows, whole_blocks, block_columns).mul_(scale[:, :-1, None])
    else:
        values.view(rows, whole_blocks, block_columns).mul_(scale.unsqueeze(2))
    return values


def decode_small(weight: PackedWeight) -> torch.Tensor:
    """The whole weight in float32, in as few ops as possible. Padding leaves it non-contiguous."""
    if weight.scheme.format.gguf:
        return decode(weight, torch.float32)
    codes, outputs = weight.qdata, weight.scheme.shape[0]
    if codes.shape[0] > outputs:
        codes = codes[:outputs]
    values = _table(weight.scheme.codes, 1.0).index_select(0, codes.int().view(-1))
    return _apply_scales(weight, values.view(outputs, -1), 0, 1.0)


class RowDecoder:
    """Holds the scratch for one call, so threads share none."""

    def __init__(self, weight: PackedWeight) -> None:
        self.weight = weight
        columns = weight.padded_shape[1]
        # A power of two, so that chunks do not straddle the tiles of swizzled scales.
        self.chunk_rows = min(weight.scheme.shape[0], 1 << max(0, (CHUNK_ELEMENTS // columns).bit_length() - 1))
        self._bits = weight.qdata.new_empty((self.chunk_rows, columns), dtype=torch.int16)
        self._values: torch.Tensor | None = None

    def fill(self, target: torch.Tensor, first_row: int) -> torch.Tensor:
        """Writes the weight's rows from `first_row` on into `target`, which is contiguous and of any float dtype."""
        in_place = target.dtype == torch.float32 and target.shape[1] == self._bits.shape[1]
        for offset in range(0, target.shape[0], self.chunk_rows):
            part = target[offset : offset + self.chunk_rows]
            values = self._decode(part if in_place else self._float_rows(len(part)), first_row + offset)
            if not in_place:
                part.copy_(values)
        return target

    def _decode(self, values: torch.Tensor, start: int) -> torch.Tensor:
        """Fills float32 `values` with the padded rows from `start` on, and returns their logical columns."""
        weight, scheme = self.weight, self.weight.scheme
        qdata, bits = weight.qdata[start : start + len(values)], self._bits[: len(values)]
        if scheme.format.gguf:
            return decode_blocks(qdata, scheme.format.gguf, weight.scale, values)
        if scheme.codes == "int8":
            return _apply_scales(weight, values.copy_(qdata.view(torch.int8)), start, 1.0)
        _TO_HALF[scheme.codes](qdata, bits)
        return _apply_scales(weight, values.copy_(bits.view(torch.float16)), start, scheme.code_type.half_gain)

    def _float_rows(self, rows: int) -> torch.Tensor:
        if self._values is None:
            self._values = torch.empty_like(self._bits, dtype=torch.float32)
        return self._values[:rows]
