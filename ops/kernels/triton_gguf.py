"""GGUF's blocks in Triton. `ops/gguf_types.py` describes them.

A tile is [rows, runs, 16]. No type changes its scale within 16 columns, so scales are read once for each run. Blocks
lie at any address, so all is read as bytes.
"""

import triton
import triton.language as tl

from .triton_codes import decode, float_of, half_of


@triton.jit
def _blocks(
    row: tl.tensor, firsts: tl.tensor, row_bytes: tl.tensor, VALUES: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """The address of each run's block. Runs past the end of a row read its last block."""
    return row + tl.minimum(firsts // VALUES * BYTES, row_bytes - BYTES)


@triton.jit
def _bits(field: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The numbers at `index` in a `Bits` field."""
    PER_BYTE: tl.constexpr = 8 // WIDTH
    data = tl.load(field + (index // (RUN * PER_BYTE) * RUN + index % RUN)).to(tl.int32)
    return (data >> (index // RUN % PER_BYTE * WIDTH)) & ((1 << WIDTH) - 1)


@triton.jit
def _signed(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int8, bitcast=True).to(tl.int32)


@triton.jit
def _half(address: tl.tensor) -> tl.tensor:
    return half_of(tl.load(address).to(tl.int32) | tl.load(address + 1).to(tl.int32) << 8)


@triton.jit
def _six_bits(block: tl.tensor, group: tl.tensor, SET: tl.constexpr) -> tl.tensor:
    first = tl.load(block + (4 + 4 * SET + group % 4)).to(tl.int32)
    nibble = _bits(block + 12, 4 * SET + group % 4, 4, 4)
    return tl.where(group < 4, first & 63, nibble | (first >> 6) << 4)


@triton.jit
def _on_six_bit_grid(block: tl.tensor, group: tl.tensor, codes: tl.tensor) -> tl.tensor:
    return _half(block) * _six_bits(block, group, 0) * codes - _half(block + 2) * _six_bits(block, group, 1)


@triton.jit
def _iq4_levels(codes: tl.tensor) -> tl.tensor:
    """The table's sixteen signed bytes, as four words."""
    low = tl.where(codes < 4, -0x4052677F, -0x09152231)
    high = tl.where(codes < 12, 0x26190D01, 0x71594535)
    return (tl.where(codes < 8, low, high) << (24 - codes % 4 * 8)) >> 24


@triton.jit
def _decode_small_blocks(
    row: tl.tensor, firsts: tl.tensor, columns: tl.tensor, row_bytes: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    index = columns % 32
    if TYPE == "Q8_0":
        block = _blocks(row, firsts, row_bytes, 32, 34)
        values = _half(block) * _signed(block + 2 + index)
    elif TYPE == "Q5_0":
        block = _blocks(row, firsts, row_bytes, 32, 22)
        values = _half(block) * ((_bits(block + 6, index, 4, 16) | _bits(block + 2, index, 1, 1) << 4) - 16)
    elif TYPE == "Q4_0":
        block = _blocks(row, firsts, row_bytes, 32, 18)
        values = _half(block) * (_bits(block + 2, index, 4, 16) - 8)
    elif TYPE == "Q5_1":
        block = _blocks(row, firsts, row_bytes, 32, 24)
        values = _half(block) * (_bits(block + 8, index, 4, 16) | _bits(block + 4, index, 1, 1) << 4) + _half(block + 2)
    elif TYPE == "Q4_1":
        block = _blocks(row, firsts, row_bytes, 32, 20)
        values = _half(block) * _bits(block + 4, index, 4, 16) + _half(block + 2)
    elif TYPE == "IQ4_NL":
        block = _blocks(row, firsts, row_bytes, 32, 18)
        values = _half(block) * _iq4_levels(_bits(block + 2, index, 4, 16))
    elif TYPE == "MXFP4":
        block = _blocks(row, firsts, row_bytes, 32, 17)
        exponent = tl.load(block).to(tl.int32)
        scale = float_of(tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23))
        values = scale * (2 * decode(_bits(block + 1, index, 4, 16), "e2m1"))
    else:
        tl.static_assert(TYPE == "NVFP4")
        block = _blocks(row, firsts, row_bytes, 64, 36)
        code = tl.load(block + firsts % 64 // 16).to(tl.int32)
        scale = tl.where(code == 127, 0.0, half_of((code & 127) << 7) * 256.0)
        values = scale * decode(_bits(block + 4, columns % 64, 4, 8), "e2m1")
    return values


@triton.jit
def decode_gguf(
    qdata: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    row_bytes: tl.tensor,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Float32 [ROWS, COLUMNS] from column `start` on. `rows` [ROWS, 1] are int64 and within the weight."""
    row = (qdata + rows * row_bytes)[:, :, None]
    firsts = start + tl.arange(0, COLUMNS // 16)[None, :, None] * 16
    columns = firsts + tl.arange(0, 16)[None, None, :]
    index, run = columns % 256, firsts % 256 // 16
    if TYPE == "Q6_K":
        block = _blocks(row, firsts, row_bytes, 256, 210)
        codes = _bits(block, index, 4, 64) | _bits(block + 128, index, 2, 32) << 4
        values = _half(block + 208) * _signed(block + 192 + run) * (codes - 32)
    elif TYPE == "Q5_K":
        block = _blocks(row, firsts, row_bytes, 256, 176)
        codes = _bits(block + 48, index, 4, 32) | _bits(block + 16, index, 1, 32) << 4
        values = _on_six_bit_grid(block, run // 2, codes)
    elif TYPE == "Q4_K":
        block = _blocks(row, firsts, row_bytes, 256, 144)
        values = _on_six_bit_grid(block, run // 2, _bits(block + 16, index, 4, 32))
    elif TYPE == "Q3_K":
        block = _blocks(row, firsts, row_bytes, 256, 110)
        codes = _bits(block + 32, index, 2, 32) | _bits(block, index, 1, 32) << 2
        multiplier = _bits(block + 96, run, 4, 8) | _bits(block + 104, run, 2, 4) << 4
        values = _half(block + 108) * (multiplier - 32) * (codes - 4)
    elif TYPE == "Q2_K":
        block = _blocks(row, firsts, row_bytes, 256, 84)
        pair = tl.load(block + run).to(tl.int32)
        values = _half(block + 80) * (pair & 15) * _bits(block + 16, index, 2, 32) - _half(block + 82) * (pair >> 4)
    elif TYPE == "IQ4_XS":
        block = _blocks(row, firsts, row_bytes, 256, 136)
        multiplier = _bits(block + 4, run // 2, 4, 1) | _bits(block + 2, run // 2, 2, 1) << 4
        values = _half(block) * (multiplier - 32) * _iq4_levels(_bits(block + 8, index, 4, 16))
    else:
        values = _decode_small_blocks(row, firsts, columns, row_bytes, TYPE)
    return tl.reshape(values, (ROWS, COLUMNS))
