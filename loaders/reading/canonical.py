"""Builds the specs of the canonical layouts, once a dialect has said which tensor is what."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

from ...ops.decode import decode
from ...ops.formats import FORMATS, PER_CHANNEL, PER_TENSOR, WHOLE
from ...ops.packed import PackedWeight
from ...ops.scheme import Scheme
from ...ops.swizzle import round_up, swizzle, swizzled_shape, unswizzle
from ..files.header import Entry
from ..spec import ForeignLayer, LayerSpec, TensorSpec
from .stored import CODES, Lazy, StoredLayer, suffix

_BYTES_AT_ONCE = 1 << 20
_E4M3_NAN = 0x7F  # Higher bytes are negative, which Blackwell would read as positive.
_E8M0_NAN = 0xFF
_ROW_COL_PADDING = 16  # ModelOpt's `row_col` option pads the scale columns to this, whatever the codes' width.


def _one() -> torch.Tensor:
    return torch.ones((), dtype=torch.float32, device="cpu")


def _usable(input_scale: Lazy | None) -> torch.Tensor | None:
    """Calibration leaves zero on a layer that it never reached, and some exporters write 1 in place of none."""
    value = None if input_scale is None else input_scale()
    return value if value is not None and value > 0 and value != 1 else None


def _whole_axes(block: tuple[int, int], shape: tuple[int, int]) -> tuple[int, int]:
    return WHOLE if block[0] >= shape[0] else block[0], WHOLE if block[1] >= shape[1] else block[1]


def matrix_shape(layer: StoredLayer, codes: Entry) -> tuple[int, int]:
    if len(codes.shape) != 2 or not codes.numel:
        raise layer.error(f"Its {suffix(codes)} has shape {list(codes.shape)}, where this format needs a matrix.")
    return codes.shape[0], codes.shape[1]


def fp8_codes(layer: StoredLayer, codes: Entry) -> str:
    """The weight's dtype outranks any label. Only bytes need one."""
    if codes.dtype in CODES:
        return CODES[codes.dtype]
    if codes.dtype != torch.uint8:
        raise layer.error(f"Its {suffix(codes)} has type {codes.type_name}, where its scales call for FP8.")
    marked = layer.marker is not None and layer.marker.dtype == torch.float8_e5m2
    return "e5m2" if "e5m2" in layer.format or (marked and not layer.format) else "e4m3"


def fp8_spec(
    layer: StoredLayer,
    codes: Entry,
    scale: Lazy = _one,
    block: tuple[int, int] = PER_TENSOR,
    input_scale: Lazy | None = None,
) -> LayerSpec:
    """`scale` gives as many values as `block` needs, in row order."""
    shape = matrix_shape(layer, codes)
    if layer.sizes("orig_shape") not in (None, shape):
        raise layer.error(f"Its declared shape {layer.declaration['orig_shape']} does not fit codes of {list(shape)}.")
    block = _whole_axes(block, shape)
    scheme = Scheme("fp8", fp8_codes(layer, codes), shape, block, layer.full_precision, activations=layer.activations)

    def load() -> PackedWeight:
        qdata, grid = layer.tensor(codes).view(torch.uint8), scale().reshape(scheme.grid)
        if not grid.all():
            # A producer that divides an all-zero block by its zero scale leaves NaN codes there.
            rows, columns = scheme.block_shape
            zero = (grid == 0).repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]
            if qdata[zero].any():
                qdata = qdata.masked_fill(zero, 0)
        return PackedWeight(scheme, qdata, grid, None, _usable(input_scale))

    return LayerSpec(scheme, codes.nbytes + 4 * (scheme.grid[0] * scheme.grid[1] + bool(input_scale)), load)


def decoded_spec(entry: Entry, load: Lazy) -> TensorSpec:
    return TensorSpec(entry.shape, torch.float32, entry.nbytes, load, decoded=True)


def float_values(spec: LayerSpec | ForeignLayer | TensorSpec) -> torch.Tensor:
    if isinstance(spec, LayerSpec):
        return decode(spec.load(), torch.float32)
    return spec.load() if isinstance(spec, TensorSpec) else spec.load(torch.float32).dequantize()


def _swap_nibbles(codes: torch.Tensor) -> torch.Tensor:
    swapped = torch.empty_like(codes)
    for source, target in zip(*(each.view(-1).split(_BYTES_AT_ONCE) for each in (codes, swapped)), strict=True):
        torch.bitwise_or(source << 4, source >> 4, out=target)
    return swapped


def _fitted(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Cropped or zero-padded; the same memory if it has this shape already."""
    if matrix.shape == (rows, columns):
        return matrix
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])).contiguous()


@dataclass
class Grouped:
    """An MXFP8 or NVFP4 layer, whose block scales may be in either order."""

    layer: StoredLayer
    layout: Literal["mxfp8", "nvfp4"]
    codes: Entry
    scales: Entry
    scale: Lazy = _one
    input_scale: Lazy | None = None
    per_row: bool = False  # `scale` has a value for each row.
    grid: tuple[int, ...] = ()  # The shape to read `scales` in, if not their own.

    def __post_init__(self) -> None:
        nvfp4 = self.layout == "nvfp4"
        rows, width = matrix_shape(self.layer, self.codes)
        self.stored_shape = rows, width * 2 if nvfp4 else width
        self.groups = -(-self.stored_shape[1] // FORMATS[self.layout].group)
        self.grid = self.grid or self.scales.shape
        self.shape = self.layer.sizes("orig_shape") or self.stored_shape
        if not all(
            0 <= stored - size < 128 and size for stored, size in zip(self.stored_shape, self.shape, strict=True)
        ):
            cause = f"Its declared shape {list(self.shape)} does not fit codes of {list(self.stored_shape)}."
            raise self.layer.error(cause)
        if nvfp4 and self.codes.dtype != torch.uint8:
            raise self.layer.error(
                f"Its {suffix(self.codes)} has type {self.codes.type_name}, where NVFP4 needs bytes."
            )
        if self.scales.type_name not in ("U8", "F8_E4M3" if nvfp4 else "F8_E8M0"):
            cause = f"Its {suffix(self.scales)} has type {self.scales.type_name}, which {self.layout} does not use."
            raise self.layer.error(cause)
        if not self.fits(swizzled=True) and not self.fits(swizzled=False):
            raise self.layer.wrong_shape(self.scales, self.stored_shape)

    def fits(self, swizzled: bool) -> bool:
        rows = self.stored_shape[0]
        widths = [self.groups]
        if self.layout == "nvfp4" and rows % _ROW_COL_PADDING == 0 == self.codes.shape[1] % _ROW_COL_PADDING:
            widths.append(round_up(self.groups, _ROW_COL_PADDING))
        return any(self.grid == (swizzled_shape(rows, width) if swizzled else (rows, width)) for width in widths)

    def _block_scale(self, swizzled: bool, rows: int, groups: int) -> torch.Tensor:
        stored = self.layer.tensor(self.scales).view(torch.uint8).reshape(self.grid)
        first_bad = _E4M3_NAN if self.layout == "nvfp4" else _E8M0_NAN
        if swizzled and stored.shape == swizzled_shape(rows, groups) and stored.max() < first_bad:
            return stored
        grid = (unswizzle(stored) if swizzled else stored)[: self.shape[0], :groups]
        if grid.max() >= first_bad:
            raise self.layer.error(f"Its {suffix(self.scales)} holds NaN or negative values.")
        return swizzle(grid).contiguous()

    def spec(self, *, swizzled: bool, low_first: bool = False) -> LayerSpec:
        if not self.fits(swizzled):
            remedy = 'Set dialect to "auto"; if it is already, download the file again.'
            raise self.layer.wrong_shape(self.scales, self.stored_shape, remedy)
        nvfp4, size = self.layout == "nvfp4", FORMATS[self.layout].group
        block = _whole_axes(PER_CHANNEL, self.shape) if self.per_row else PER_TENSOR
        codes = "e2m1" if nvfp4 else fp8_codes(self.layer, self.codes)
        layer = self.layer
        scheme = Scheme(self.layout, codes, self.shape, block, layer.full_precision, activations=layer.activations)
        rows, columns = (round_up(length, size) for length in self.shape)
        width, groups = columns // 2 if nvfp4 else columns, columns // size

        def load() -> PackedWeight:
            qdata = self.layer.tensor(self.codes).view(torch.uint8)
            qdata = _fitted(_swap_nibbles(qdata) if nvfp4 and low_first else qdata, rows, width)
            scale = self.scale().reshape(scheme.grid)
            if scale.any():
                block_scale = self._block_scale(swizzled, rows, groups)
            else:  # An all-zero weight, whose block scales may be 0 / 0.
                block_scale = qdata.new_zeros(swizzled_shape(rows, groups))
            return PackedWeight(scheme, qdata, scale, block_scale, _usable(self.input_scale))

        scale_rows, scale_columns = swizzled_shape(rows, groups)
        floats = scheme.grid[0] + bool(self.input_scale)
        return LayerSpec(scheme, rows * width + scale_rows * scale_columns + 4 * floats, load)


def usual_mxfp8(layer: StoredLayer) -> Grouped:
    return Grouped(layer, "mxfp8", layer.need("weight"), layer.need("weight_scale"), input_scale=layer.input_scale())


def usual_nvfp4(layer: StoredLayer) -> Grouped:
    """The key names that ComfyUI, ModelOpt and this pack share."""
    codes, scales, outer = layer.need("weight"), layer.need("weight_scale"), layer.need("weight_scale_2")
    grouped = Grouped(layer, "nvfp4", codes, scales, layer.floats(outer), layer.input_scale(), outer.numel != 1)
    if grouped.per_row and outer.shape not in (grouped.shape[:1], (grouped.shape[0], 1)):
        raise layer.wrong_shape(outer, grouped.shape)
    return grouped
