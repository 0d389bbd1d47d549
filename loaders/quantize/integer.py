"""One layer as rotated INT8, W6A8 or W4A8, in comfy-kitchen's layouts and under ComfyUI's keys."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

from ...ops.devices import on_cpu_if_full
from ...ops.quantize import NotFiniteError
from ...ops.quantize.rotated import GROUP, quantize_rotated
from ...ops.quantize.rounding import peak_of
from ..checkpoint import KitchenLayerSpec, TensorSpec
from ..errors import CheckpointError
from ..kitchen_formats import INTEGER_FORMATS
from ..quantize_formats import INT8, W4A8, W6A8
from .layer import LayerStatistics
from .values import LayerValues, not_finite

LABELS = {INT8: "int8_tensorwise", W6A8: "w6a8_int8", W4A8: "asym_w4a8_int8"}  # ComfyUI's names.

_ROTATIONS = (256, 64, 16)  # A rotation's size is a power of four. Only the first has kitchen's fused kernels.
_W6_COLUMNS = 32  # Kitchen aligns each plane of a 6-bit row.
_LARGEST_WEIGHT = 2.0**123  # A rotation makes a value up to 16 times larger, and it must stay finite.


@dataclass(frozen=True)
class ComputedLayer(KitchenLayerSpec):
    """A layer whose tensors are made on demand, so a writer must not ask for them just to learn their shapes."""

    stored_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


def format_name(layer: KitchenLayerSpec) -> str:
    """The converter's name for a layer's format."""
    nested = layer.declaration.get("params")
    settings = (nested if isinstance(nested, dict) else {}) | layer.declaration
    if layer.format == LABELS[INT8] and not settings.get("convrot"):
        return layer.format
    names = {label: name for name, label in LABELS.items()}
    return "fp8-tensor" if layer.format.startswith("float8") else names.get(layer.format, layer.format)


def stored_format(source: LayerValues) -> str | None:
    """The converter's name for the format that a layer has in its file, if it is quantized."""
    return format_name(source.spec) if isinstance(source.spec, KitchenLayerSpec) else source.format


def format_for_width(format: str, columns: int) -> str:
    """The asked format, or the next wider one that has room for a row of this length."""
    if format in LABELS and columns % _ROTATIONS[-1]:
        return "fp8-tensor"
    if format == W6A8 and columns % _W6_COLUMNS:
        return INT8
    return format


def kitchen_runs(format: str) -> bool:
    """Before it had `bits`, the layout of grouped integers took every row for 4-bit codes."""
    return format != W6A8 or hasattr(get_layout_class(INTEGER_FORMATS[LABELS[W6A8]].layout), "bits")


def _bits(format: str) -> int:
    return INTEGER_FORMATS[LABELS[format]].bits


@dataclass(frozen=True)
class IntegerConversion:
    source: LayerValues
    format: str
    device: torch.device
    exact_inputs: bool = False
    search: bool = True
    statistics: LayerStatistics | None = None

    @property
    def repacks(self) -> bool:
        """Whether the source's codes serve as they are."""
        return stored_format(self.source) == self.format and self.source.patch is None and self.source.smoothing is None

    @property
    def _is_stochastic(self) -> bool:
        """The source's values may sit on the new grid, where rounding to nearest would erase a small LoRA."""
        old = stored_format(self.source)
        return self.source.patch is not None and old in LABELS and _bits(old) <= _bits(self.format)

    @property
    def is_tuned(self) -> bool:
        """Whether the calibration steers the rounding."""
        if self.statistics is None or self.repacks or self._is_stochastic:
            return False
        return bool(self.statistics.mean_square.any())

    @property
    def _rotation(self) -> int:
        return next(size for size in _ROTATIONS if self.source.shape[1] % size == 0)

    def _settings(self) -> dict[str, Any]:
        own = {"convrot": True} if self.format == INT8 else {"group_size": GROUP}
        return own | {"convrot_groupsize": self._rotation}

    def spec(self) -> KitchenLayerSpec:
        old = self.source.spec
        if self.repacks and isinstance(old, KitchenLayerSpec):
            return old
        declaration = {"format": LABELS[self.format]} | self._settings()
        if self.exact_inputs or self.source.asks_exact_inputs:
            declaration["full_precision_matrix_mult"] = True
        rows, columns = shape = self.source.matrix_shape
        shapes: dict[str, tuple[int, ...]] = {"weight": (rows, columns * _bits(self.format) // 8)}
        nbytes = rows * columns * _bits(self.format) // 8 + 4 * rows
        if self.format == INT8:
            shapes["weight_scale"] = rows, 1
        else:
            shapes |= {"weight_s_rel": (rows, columns // GROUP), "weight_s_channel": (rows,)}
            nbytes += rows * columns // GROUP
        if self.format == W4A8:
            shapes["weight_codebook"] = (16,)
            nbytes += 4 * 16
        layer = ComputedLayer(LABELS[self.format], shape, nbytes, declaration, self._stored, self._load)
        return replace(layer, stored_shapes=shapes)

    def tensors(self) -> dict[str, TensorSpec]:
        """Nothing goes beside the weight: any smoothing is folded into it."""
        return {}

    def _stored(self) -> dict[str, torch.Tensor]:
        return on_cpu_if_full(self._quantize, self.device, "quantizing")

    def _check_range(self, values: torch.Tensor) -> None:
        path, name = self.source.path, self.source.name
        try:
            peak = peak_of(values).item()
        except NotFiniteError:
            raise not_finite(path, name) from None
        if peak > _LARGEST_WEIGHT:
            cause = f"It holds a weight of {peak:.3g}, which is too large for INT8's rotation."
            raise CheckpointError(path, cause, "Pick an FP8 format, or keep this layer in 16 bits.", name)

    def _quantize(self, device: torch.device) -> dict[str, torch.Tensor]:
        values = self.source.values(device)
        self._check_range(values)
        quantize = partial(quantize_rotated, values, _bits(self.format), self._rotation, search=self.search)
        if self._is_stochastic:
            weight = quantize(seed=1 + zlib.crc32(self.source.name.encode(errors="replace")))
        elif self.statistics is not None:
            weight = quantize(importance=self.statistics.mean_square, directions=self.statistics.directions)
        else:
            weight = quantize()
        stored = {"weight": weight.codes.cpu()}
        if weight.group_scale is None:
            return stored | {"weight_scale": weight.row_scale.cpu()[:, None]}
        stored["weight_s_rel"] = weight.group_scale.cpu().view(torch.float8_e4m3fn)
        stored["weight_s_channel"] = weight.row_scale.cpu()
        return stored if weight.codebook is None else stored | {"weight_codebook": weight.codebook.cpu()}

    def _load(self, dtype: torch.dtype) -> torch.Tensor:
        stored, format = self._stored(), INTEGER_FORMATS[LABELS[self.format]]
        scales = {name: stored[key] for name, key in (format.scales | format.optional).items() if key in stored}
        make_params = get_layout_class(format.layout).Params
        params = make_params(**scales, **self._settings(), orig_dtype=dtype, orig_shape=self.source.shape)
        return QuantizedTensor(stored["weight"], format.layout, params)
