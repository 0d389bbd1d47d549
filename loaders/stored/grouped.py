"""Layers with a byte of scale for each group of columns. All that differs between such formats is in their records."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from comfy_kitchen.float_utils import roundup

from ...ops.formats import CODE_TYPES, FORMATS, PER_CHANNEL, PER_TENSOR, Format
from ...ops.packed import PackedWeight
from ...ops.scheme import Scheme
from ...ops.swizzle import TILE_ROWS, swizzle, swizzled_shape, unswizzle
from ..checkpoint import LayerSpec
from ..files.header import E8M0, Entry
from .layer import Lazy, StoredLayer, suffix
from .specs import code_type, matrix_shape, one, usable_input_scale, whole_axes

_BYTES_AT_ONCE = 1 << 20
_ROW_COL_PADDING = 16  # ModelOpt's `row_col` option pads the scale columns to this, whatever the codes' width.


def codes_per_byte(format: Format) -> int:
    return CODE_TYPES[format.codes].per_byte


def _has_scale_type(format: Format, scales: Entry) -> bool:
    """Any scale may be stored as plain bytes."""
    if scales.type_name == E8M0:
        return format.scale_codes == "e8m0"
    return scales.dtype in (torch.uint8, CODE_TYPES[format.scale_codes].dtype)


def _groups(format: Format, codes: Entry) -> int:
    return -(-codes.shape[-1] * codes_per_byte(format) // format.group)


def _grids(format: Format, codes: Entry, swizzled: bool) -> list[tuple[int, int]]:
    """The shapes that the scales of these codes may have."""
    (rows, width), groups = codes.shape[-2:], _groups(format, codes)
    widths = [groups]
    if codes_per_byte(format) > 1 and rows % _ROW_COL_PADDING == 0 == width % _ROW_COL_PADDING:
        widths.append(roundup(groups, _ROW_COL_PADDING))
    return [swizzled_shape(rows, each) if swizzled else (rows, each) for each in widths]


def tiled_shapes(format: Format, codes: Entry) -> list[tuple[int, ...]]:
    """Swizzled scales may also have the shape of their 32 by 16 byte tiles, or be flat."""
    rows, columns = _grids(format, codes, swizzled=True)[0]
    return [(rows // 4, columns * 4), (rows * columns,)]


def formats_held(codes: Entry, scales: Entry, has_float_scale: bool) -> list[Format]:
    """The grouped formats that these tensors' types allow, the likeliest first."""
    if len(codes.shape) < 2:
        return []

    def doubts(format: Format) -> tuple[bool, bool, bool]:
        in_rows, in_tiles = (scales.shape[-2:] in _grids(format, codes, swizzled) for swizzled in (False, True))
        lacks_float_scale = format.stores_float_scale and not has_float_scale
        return lacks_float_scale, not (in_rows or in_tiles), not in_rows

    allowed = [
        format
        for format in FORMATS.values()
        if format.is_grouped
        and _has_scale_type(format, scales)
        and (format.stores_float_scale or not has_float_scale)
        and (codes.dtype == torch.uint8 or codes_per_byte(format) == 1)
    ]
    return sorted(allowed, key=doubts)


def usual_format(layer: StoredLayer) -> Format | None:
    """The grouped format that a layer holds under the key names that ComfyUI, ModelOpt and this pack share."""
    codes, scales = layer.parts.get("weight"), layer.parts.get("weight_scale")
    has_float_scale = "weight_scale_2" in layer.parts
    held = formats_held(codes, scales, has_float_scale) if codes and scales else []
    if has_float_scale:  # If the rest is damaged, a format with such a scale still gives the clearest error.
        return next(iter(held or [each for each in FORMATS.values() if each.is_grouped and each.stores_float_scale]))
    if not held or codes is None or scales is None:
        return None
    if scales.is_fp8:
        return held[0]
    # Fewer exponents than this are the scales of FP8 tiles.
    enough = len(scales.shape) == len(codes.shape) == 2 and scales.shape[0] >= codes.shape[0]
    return held[0] if enough and scales.shape[1] >= _groups(held[0], codes) else None


def _swap_nibbles(codes: torch.Tensor) -> torch.Tensor:
    swapped = torch.empty_like(codes)
    for source, target in zip(*(each.view(-1).split(_BYTES_AT_ONCE) for each in (codes, swapped)), strict=True):
        torch.bitwise_or(source << 4, source >> 4, out=target)
    return swapped


def _crop_or_pad(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The same memory if it has this shape already."""
    if matrix.shape == (rows, columns):
        return matrix
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])).contiguous()


@dataclass
class Grouped:
    """A layer whose block scales may be in either order."""

    layer: StoredLayer
    format: Format
    codes: Entry
    scales: Entry
    scale: Lazy = one
    input_scale: Lazy | None = None
    per_row: bool = False  # `scale` has a value for each row.

    def __post_init__(self) -> None:
        layer, format = self.layer, self.format
        rows, width = matrix_shape(layer, self.codes)
        self.has_nibbles = codes_per_byte(format) > 1
        self.stored_shape = rows, width * codes_per_byte(format)
        self.groups = _groups(format, self.codes)
        self.grid = self.scales.shape
        self.shape = layer.sizes("orig_shape") or self.stored_shape
        paddings = [stored - size for stored, size in zip(self.stored_shape, self.shape, strict=True)]
        if not all(self.shape) or not all(0 <= padding < TILE_ROWS for padding in paddings):
            raise layer.error(f"Its declared shape {list(self.shape)} does not fit codes of {list(self.stored_shape)}.")
        if self.has_nibbles and self.codes.dtype != torch.uint8:
            cause = f"Its {suffix(self.codes)} has type {self.codes.type_name}, where {format.name} needs bytes."
            raise layer.error(cause)
        if self.codes.dtype == torch.int8:
            raise layer.error(f"Its {suffix(self.codes)} holds integers, which {format.name} does not use.")
        if not _has_scale_type(format, self.scales):
            cause = f"Its {suffix(self.scales)} has type {self.scales.type_name}, which {format.name} does not use."
            raise layer.error(cause)
        self.is_tiled = self.grid in tiled_shapes(format, self.codes) and not self.fits(swizzled=False)
        if self.is_tiled:
            self.grid = _grids(format, self.codes, swizzled=True)[0]
        if not self.fits(swizzled=True) and not self.fits(swizzled=False):
            raise layer.wrong_shape(self.scales, self.stored_shape)

    @property
    def code_name(self) -> str:
        return self.format.codes if self.has_nibbles else code_type(self.layer, self.codes)

    def fits(self, swizzled: bool) -> bool:
        return self.grid in _grids(self.format, self.codes, swizzled)

    def _block_scale(self, swizzled: bool, rows: int, groups: int) -> torch.Tensor:
        stored = self.layer.tensor(self.scales).view(torch.uint8).reshape(self.grid)
        # Higher bytes of e4m3 are negative, which Blackwell would read as positive.
        first_bad = CODE_TYPES[self.format.scale_codes].lowest_nan or 0xFF
        if swizzled and stored.shape == swizzled_shape(rows, groups) and stored.max() < first_bad:
            return stored
        grid = (unswizzle(stored) if swizzled else stored)[: self.shape[0], :groups]
        if grid.max() >= first_bad:
            raise self.layer.error(f"Its {suffix(self.scales)} holds NaN or negative values.")
        return swizzle(grid).contiguous()

    def spec(self, *, swizzled: bool, low_first: bool = False) -> LayerSpec:
        layer, format = self.layer, self.format
        if not self.fits(swizzled):
            remedy = 'Set dialect to "auto"; if it is already, use another version of the model.'
            raise layer.wrong_shape(self.scales, self.stored_shape, remedy)
        block = whole_axes(PER_CHANNEL, self.shape) if self.per_row else PER_TENSOR
        scheme = Scheme(
            format.name, self.code_name, self.shape, block, layer.full_precision, activations=layer.activations
        )
        rows, columns = format.padded_shape(self.shape)

        def load() -> PackedWeight:
            qdata = layer.tensor(self.codes).view(torch.uint8)
            if self.has_nibbles and low_first:
                qdata = _swap_nibbles(qdata)
            qdata = _crop_or_pad(qdata, *format.code_shape(self.shape))
            scale = self.scale().reshape(scheme.grid)
            if scale.any():
                block_scale = self._block_scale(swizzled, rows, columns // format.group)
            else:  # An all-zero weight, whose block scales may be 0 / 0.
                block_scale = qdata.new_zeros(format.block_scale_shape(self.shape))
            return PackedWeight(scheme, qdata, scale, block_scale, usable_input_scale(self.input_scale))

        return LayerSpec(scheme, scheme.nbytes + (4 if self.input_scale else 0), load)


def usual_grouped(layer: StoredLayer, format: Format) -> Grouped:
    """Takes the tensors under the key names that ComfyUI, ModelOpt and this pack share."""
    codes, scales = layer.need("weight"), layer.need("weight_scale")
    if not format.stores_float_scale:
        return Grouped(layer, format, codes, scales, input_scale=layer.input_scale())
    outer = layer.need("weight_scale_2")
    grouped = Grouped(layer, format, codes, scales, layer.floats(outer), layer.input_scale(), outer.numel != 1)
    if grouped.per_row and outer.shape not in (grouped.shape[:1], (grouped.shape[0], 1)):
        raise layer.wrong_shape(outer, grouped.shape)
    return grouped
