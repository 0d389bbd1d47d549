"""One record for each format. Decoders, layouts, sizes and padding all follow from it."""

from .codes import CODE_MAX, CODE_TYPES, FP8_DTYPES, CodeType
from .fp8 import FP8
from .mxfp8 import MXFP8
from .nvfp4 import NVFP4
from .record import PER_CHANNEL, PER_TENSOR, WHOLE, Format

__all__ = [
    "CODE_MAX",
    "CODE_TYPES",
    "FORMATS",
    "FP8",
    "FP8_DTYPES",
    "MXFP8",
    "NVFP4",
    "PER_CHANNEL",
    "PER_TENSOR",
    "VARIANTS",
    "WHOLE",
    "CodeType",
    "Format",
]

FORMATS = {format.name: format for format in (FP8, MXFP8, NVFP4)}
VARIANTS = {name: format for format in FORMATS.values() for name in format.variants}  # By the names that users see.
