"""How to write a checkpoint. Imports nothing heavy, since ComfyUI reads the formats as it starts."""

from __future__ import annotations

from dataclasses import dataclass

from ..loaders.options import QUANTIZE_FORMATS
from ..loaders.quantize.names import full_name

EXPANDED = "bf16"
AS_IS = "same"  # Each layer keeps its format, to change only a file's dialect or to merge LoRAs.
FORMATS = (*(name for name in QUANTIZE_FORMATS if name != "none"), EXPANDED, AS_IS)
_NOT_FOR_STOCK = ("fp8-channel", "fp8-block")


@dataclass(frozen=True)
class Recipe:
    format: str
    search: bool = True
    block_width: int = 64  # For fp8-block.
    keep: tuple[str, ...] = ()  # Patterns of layers to leave in high precision. They outrank `include`.
    include: tuple[str, ...] = ()  # Patterns of layers to quantize against the built-in rules.
    target_bytes: int | None = None  # For mixed.
    stock: bool = False  # The result must be one that stock ComfyUI reads.

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(f"The format must be one of {', '.join(FORMATS)}, not {self.format!r}.")
        object.__setattr__(self, "format", full_name(self.format))
        if self.block_width < 2:
            raise ValueError(f"The block size must be at least 2, not {self.block_width}.")
        if self.target_bytes is not None and self.format != "mixed":
            raise ValueError(f"A target size needs the format mixed, since {self.format} has only one size.")
        if self.stock and self.format in _NOT_FOR_STOCK:
            raise ValueError(f"Stock ComfyUI cannot read {self.format}. Use fp8-tensor, mxfp8, nvfp4 or mixed.")
