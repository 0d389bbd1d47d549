"""The quantized formats. Decoders, layouts, sizes and padding all follow from their records here."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from comfy_kitchen.float_utils import roundup

from .gguf_types import GGUF_TYPES, GgufType
from .swizzle import swizzled_shape


@dataclass(frozen=True)
class CodeType:
    name: str
    bits: int
    mantissa_bits: int
    min_exponent: int  # Of the smallest normal value.
    largest: float
    lowest_nan: int | None = None  # The first code, without its sign, that is not finite.
    dtype: torch.dtype | None = None  # Torch's, if every version that we support has one.

    @property
    def per_byte(self) -> int:
        """Where a byte holds several codes, the first column has its highest bits."""
        return 8 // self.bits

    @property
    def magnitude_mask(self) -> int:
        """The bits of a byte that are no code's sign."""
        one_code = (1 << self.bits - 1) - 1
        return sum(one_code << self.bits * place for place in range(self.per_byte))

    @property
    def half_gain(self) -> float:
        """A code whose fields are moved into a float16 is too small by this factor: the exponent biases differ."""
        return 2.0 ** (self.min_exponent + 14)


CODE_TYPES = {
    codes.name: codes
    for codes in (
        CodeType("e4m3", 8, 3, -6, largest=448.0, lowest_nan=0x7F, dtype=torch.float8_e4m3fn),
        CodeType("e5m2", 8, 2, -14, largest=57344.0, lowest_nan=0x7C, dtype=torch.float8_e5m2),
        CodeType("e2m1", 4, 1, 0, largest=6.0),
        CodeType("int8", 8, 7, 7, largest=127.0, dtype=torch.int8),  # Spaced as a minifloat's subnormals are.
        CodeType("e8m0", 8, 0, -127, largest=2.0**127, lowest_nan=0xFF),  # A bare exponent, for scales only.
        CodeType("blocks", 8, 0, 0, largest=math.inf),  # GGUF's bytes, which mix codes and scales.
    )
}
FP8_DTYPES = {name: codes.dtype for name, codes in CODE_TYPES.items() if codes.dtype and codes.dtype.is_floating_point}
CODE_MAX = {name: codes.largest for name, codes in CODE_TYPES.items()}


Shape = tuple[int, int]

WHOLE = 0  # In a block shape: the whole axis, whatever its length.
PER_TENSOR = (WHOLE, WHOLE)
PER_CHANNEL = (1, WHOLE)


@dataclass(frozen=True, eq=False)
class Format:
    """A weight's value is its code, times its group's scale if the format has groups, times a float32 scale."""

    name: str
    codes: str  # What the quantizer writes. A file may hold any key of `comfy_labels`.
    quantizer: str  # "module.function" in `ops/quantize`, imported on first use.
    variants: dict[str, Shape]  # The names that users see, each with the block that shares one float32 scale.
    comfy_labels: dict[str, str]  # ComfyUI's name for the per-tensor variant, by type of code.
    kitchen_layout: str  # The comfy-kitchen layout that holds the same bytes.
    group: int = 1  # Columns that share one byte of `block_scale`. Both axes of the codes are padded to this.
    scale_codes: str = ""  # The type of that byte. Nothing if the format has no groups.
    stores_float_scale: bool = True  # If not, files have no place for the float32 scale, and it is 1.
    gguf: GgufType | None = None  # If set, each row of `qdata` is whole blocks of this type.

    @property
    def is_grouped(self) -> bool:
        return bool(self.scale_codes)

    @property
    def largest_value(self) -> float:
        """What a tensor's peak is scaled to. Groups with exponents for scales reach any size by themselves."""
        largest = CODE_TYPES[self.codes].largest
        if self.is_grouped and self.stores_float_scale:
            return largest * CODE_TYPES[self.scale_codes].largest
        return largest

    def padded_shape(self, shape: Shape) -> Shape:
        return roundup(shape[0], self.group), roundup(shape[1], self.group)

    def code_shape(self, shape: Shape) -> Shape:
        """Of `qdata`, in bytes."""
        rows, columns = self.padded_shape(shape)
        if self.gguf:
            return rows, columns // self.gguf.values * self.gguf.nbytes
        return rows, columns // CODE_TYPES[self.codes].per_byte

    def value_shape(self, code_shape: tuple[int, ...]) -> Shape:
        """The padded shape that `qdata` of this shape holds."""
        rows, width = code_shape
        if self.gguf:
            return rows, width // self.gguf.nbytes * self.gguf.values
        return rows, width * CODE_TYPES[self.codes].per_byte

    def block_scale_shape(self, shape: Shape) -> Shape:
        if not self.is_grouped:
            return 0, 0
        rows, columns = self.padded_shape(shape)
        return swizzled_shape(rows, columns // self.group)

    def variant(self, block: Shape) -> str:
        """The name for a weight with this block. Sizes other than the usual ones keep the name of their kind."""
        for name, usual in self.variants.items():
            if _kind_of(usual) == _kind_of(block):
                return name
        return self.name


def _kind_of(block: Shape) -> str:
    rows, columns = block
    if columns == WHOLE:
        return "tensor" if rows == WHOLE else "rows"
    return "part of a row" if rows == 1 else "tile"


# One block shape covers per-tensor, per-channel, 1xB and tile scales.
FP8 = Format(
    "fp8",
    codes="e4m3",
    quantizer="fp8.quantize_fp8",
    variants={"fp8-tensor": PER_TENSOR, "fp8-channel": PER_CHANNEL, "fp8-block": (1, 64), "fp8-tile": (128, 128)},
    comfy_labels={"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"},
    kitchen_layout="TensorCoreFP8Layout",
)


# FP8 codes with a power-of-two scale for each 32.
MXFP8 = Format(
    "mxfp8",
    codes="e4m3",
    quantizer="fp8.quantize_mxfp8",
    variants={"mxfp8": PER_TENSOR},
    comfy_labels={"e4m3": "mxfp8"},
    kitchen_layout="TensorCoreMXFP8Layout",
    group=32,
    scale_codes="e8m0",
    stores_float_scale=False,
)


# Four-bit codes, an e4m3 scale for each 16, and a float32 scale over those.
NVFP4 = Format(
    "nvfp4",
    codes="e2m1",
    quantizer="nvfp4.quantize_nvfp4",
    variants={"nvfp4": PER_TENSOR},
    comfy_labels={"e2m1": "nvfp4"},
    kitchen_layout="TensorCoreNVFP4Layout",
    group=16,
    scale_codes="e4m3",
)


# Signed bytes under any of FP8's blocks, for the INT8 that kitchen's layout cannot hold. It is read, and no target.
INT8 = Format(
    "int8",
    codes="int8",
    quantizer="",
    variants={"int8-tensor": PER_TENSOR, "int8-channel": PER_CHANNEL, "int8-block": (1, 64), "int8-tile": (128, 128)},
    comfy_labels={},
    kitchen_layout="",
)


# By GGUF's name for the type. They are read, and never offered as a target, so they have no variants.
GGUF_FORMATS = {
    kind.name: Format(
        f"gguf-{kind.name}",
        codes="blocks",
        quantizer="",
        variants={},
        comfy_labels={},
        kitchen_layout="",
        stores_float_scale=False,
        gguf=kind,
    )
    for kind in GGUF_TYPES
}


FORMATS = {format.name: format for format in (FP8, MXFP8, NVFP4, INT8, *GGUF_FORMATS.values())}
# What can be quantized to, by the names that users see.
VARIANTS = {name: format for format in FORMATS.values() if format.quantizer for name in format.variants}
