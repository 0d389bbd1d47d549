"""What there is to know about a format."""

from __future__ import annotations

from dataclasses import dataclass

from ..swizzle import round_up, swizzled_shape
from .codes import CODE_TYPES

Shape = tuple[int, int]

WHOLE = 0  # In a block shape: the whole axis, whatever its length.
PER_TENSOR = (WHOLE, WHOLE)
PER_CHANNEL = (1, WHOLE)


@dataclass(frozen=True, eq=False)
class Format:
    """A weight's value is its code, times its group's scale if the format has groups, times a float32 scale."""

    name: str
    codes: str  # What the quantizer writes. A file may hold any key of `comfy_labels`.
    quantizer: str  # "module.function" in `ops/quantizers`, imported on first use.
    variants: dict[str, Shape]  # The names that users see, each with the block that shares one float32 scale.
    comfy_labels: dict[str, str]  # ComfyUI's name for the per-tensor variant, by type of code.
    kitchen_layout: str  # The comfy-kitchen layout that holds the same bytes.
    group: int = 1  # Columns that share one byte of `block_scale`. Both axes of the codes are padded to this.
    scale_codes: str = ""  # The type of that byte. Nothing if the format has no groups.
    stores_float_scale: bool = True  # If not, files have no place for the float32 scale, and it is 1.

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
        return round_up(shape[0], self.group), round_up(shape[1], self.group)

    def code_shape(self, shape: Shape) -> Shape:
        """Of `qdata`, in bytes."""
        rows, columns = self.padded_shape(shape)
        return rows, columns // CODE_TYPES[self.codes].per_byte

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
