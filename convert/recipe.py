"""What a user asks of a conversion, parsed and checked. Imports nothing heavy, since ComfyUI reads it as it starts."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from ..loaders.errors import shortened
from ..loaders.quantize_formats import (
    AS_IS,
    DEFAULT_MIX,
    EXPANDED,
    FORMAT_NOTES,
    INT8,
    MIXED,
    MIXES,
    PER_PART,
    full_name,
)

FORMATS = tuple(FORMAT_NOTES)
LAYER_FORMATS = tuple(name for name in FORMATS if name != MIXED)
MIXED_WITH = tuple(MIXES)
MIXED_WITH_NOTE = (
    "For mixed only. fp8-tensor and int8-convrot go to the layers that matter most, and the rest get nvfp4. "
    "w4a8 and w6a8 go to most layers, and those that matter most get int8-convrot."
)

FOR_DIFFUSERS = ("fp8-tensor", "fp8-channel", PER_PART, "nvfp4", MIXED, EXPANDED, AS_IS)
NOT_FOR_STOCK = ("fp8-channel", "fp8-block")
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)
_LARGEST_TARGET = 10**15
_DEVICE = re.compile(r"(?:con|prn|aux|nul|conin\$|conout\$|(?:com|lpt)[\d¹²³]) *(?:\..*)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes, from "12GB", "11.5 GiB" or "800M"."""
    found = _SIZE.fullmatch(text.strip())
    if not found or Decimal(found[1]) > _LARGEST_TARGET:
        raise ValueError(f"{shortened(text, 40)!r} is not a size. Write it like 12GB, 11.5GiB or 800MB.")
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return round(Decimal(found[1]) * (1024 if found[3] else 1000) ** power)


def parse_layer_formats(rules: Iterable[str]) -> dict[str, str]:
    """From texts like "attn=fp8-tensor"."""
    formats: dict[str, str] = {}
    for rule in rules:
        pattern, _, format = (piece.strip() for piece in rule.rpartition("="))
        if not pattern:
            raise ValueError(f"{rule!r} is not a pattern and a format. Write it like attn=fp8-tensor.")
        formats.setdefault(pattern, format)
    return formats


def refuse_windows_name(name: str) -> None:
    """For one file or folder. Windows takes some names for devices, whatever follows their first dot."""
    if _DEVICE.fullmatch(name) or name.endswith((".", " ")):
        raise ValueError(f"Windows allows no file or folder named {name!r}. Choose another name.")


def _checked_format(what: str, format: str, choices: tuple[str, ...]) -> str:
    if full_name(format) not in choices:
        raise ValueError(f"{what} must be one of {', '.join(choices)}, not {format!r}.")
    return full_name(format)


@dataclass(frozen=True)
class Recipe:
    format: str
    search: bool = True
    block_width: int = 64  # For fp8-block.
    keep: tuple[str, ...] = ()  # Patterns of layers to leave in high precision. They outrank all others.
    include: tuple[str, ...] = ()  # Patterns of layers to quantize against the built-in rules.
    target_bytes: int | None = None  # For mixed.
    stock: bool = False  # The result must be one that stock ComfyUI reads.
    layer_formats: tuple[tuple[str, str], ...] = ()  # Patterns, each with its layers' format. The first match wins.
    mixed_with: str = DEFAULT_MIX  # A key of `MIXES`.
    keep_metadata: tuple[str, ...] = ()  # Keys of the source's metadata to keep, beside those for loading and credit.
    diffusers: bool = False  # The result must be one that diffusers reads by itself.

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", _checked_format("The format", self.format, FORMATS))
        by_pattern = tuple(
            (pattern, _checked_format(f"The format for {pattern!r}", format, LAYER_FORMATS))
            for pattern, format in self.layer_formats
        )
        object.__setattr__(self, "layer_formats", by_pattern)
        _checked_format("The format to mix with", self.mixed_with, MIXED_WITH)
        if self.block_width < 2:
            raise ValueError(f"The block size must be at least 2, not {self.block_width}.")
        if self.target_bytes is not None and self.format != MIXED:
            raise ValueError(f"A target size needs the format mixed, since {self.format} has only one size.")
        if self.target_bytes is not None and not 0 <= self.target_bytes <= _LARGEST_TARGET:
            raise ValueError("The target size is no size that a file can have. Write it like 12GB.")
        if self.format != MIXED:  # So that it is neither recorded nor a reason to convert again.
            object.__setattr__(self, "mixed_with", DEFAULT_MIX)
        if self.stock and self.diffusers:
            raise ValueError("Stock ComfyUI and diffusers read different layouts. Convert once for each.")
        for format in (*self.main_formats, *self.asked_formats):
            if self.diffusers and format not in FOR_DIFFUSERS:
                raise ValueError(f"Diffusers cannot read {format}. Use fp8-channel, fp8-tensor or nvfp4.")
        for format in self.asked_formats:
            if self.stock and format in NOT_FOR_STOCK:
                raise ValueError(f"Stock ComfyUI cannot read {format}. Use fp8-tensor, {INT8}, w4a8, mxfp8 or nvfp4.")

    @property
    def main_formats(self) -> tuple[str, str]:
        """Of most layers, and of those that matter most. They differ only for mixed."""
        return MIXES[self.mixed_with] if self.format == MIXED else (self.format, self.format)

    @property
    def asked_formats(self) -> tuple[str, ...]:
        return self.format, *(format for _, format in self.layer_formats)
