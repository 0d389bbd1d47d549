"""One layer as INT8 with ConvRot. The layout and the quantizer are comfy-kitchen's, and the keys ComfyUI's."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

from ...ops.devices import on_cpu_if_full
from ..checkpoint import KitchenLayerSpec, TensorSpec
from ..errors import CheckpointError
from ..options import INT8
from .values import LayerValues, not_finite, row_slices

_LABEL, _LAYOUT = "int8_tensorwise", "TensorWiseINT8Layout"
_GROUP_SIZES = (256, 64, 16)  # A rotation's size is a power of four. Only the first has kitchen's fused kernels.
_LIFT = 2.0**64  # Kitchen has a floor for scales, which would erase a row of tiny weights.
_LARGEST_WEIGHT = 2.0**123  # A rotation makes a value up to 16 times larger, and it must stay finite.


@dataclass(frozen=True)
class ComputedLayer(KitchenLayerSpec):
    """A layer whose tensors are made on demand, so a writer must not ask for them just to learn their shapes."""

    stored_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


def format_name(layer: KitchenLayerSpec) -> str:
    """The converter's name for a layer's format."""
    nested = layer.declaration.get("params")
    settings = (nested if isinstance(nested, dict) else {}) | layer.declaration
    if layer.format == _LABEL and settings.get("convrot"):
        return INT8
    return "fp8-tensor" if layer.format.startswith("float8") else layer.format


def can_rotate(shape: tuple[int, ...]) -> bool:
    return shape[1] % _GROUP_SIZES[-1] == 0


def is_rotated_int8(source: LayerValues) -> bool:
    return isinstance(source.spec, KitchenLayerSpec) and format_name(source.spec) == INT8


@dataclass(frozen=True)
class IntegerConversion:
    source: LayerValues
    device: torch.device
    exact_inputs: bool = False

    @property
    def repacks(self) -> bool:
        """Whether the source's codes serve as they are."""
        return is_rotated_int8(self.source) and self.source.patch is None and self.source.smoothing is None

    @property
    def _group_size(self) -> int:
        return next(size for size in _GROUP_SIZES if self.source.shape[1] % size == 0)

    def spec(self) -> KitchenLayerSpec:
        old = self.source.spec
        if self.repacks and isinstance(old, KitchenLayerSpec):
            return old
        declaration: dict[str, Any] = {"format": _LABEL, "convrot": True, "convrot_groupsize": self._group_size}
        if self.exact_inputs or self.source.asks_exact_inputs:
            declaration["full_precision_matrix_mult"] = True
        rows, columns = shape = self.source.matrix_shape
        layer = ComputedLayer(_LABEL, shape, rows * columns + 4 * rows, declaration, self._stored, self._load)
        return replace(layer, stored_shapes={"weight": shape, "weight_scale": (rows, 1)})

    def tensors(self) -> dict[str, TensorSpec]:
        """Nothing goes beside the weight: any smoothing is folded into it."""
        return {}

    def _stored(self) -> dict[str, torch.Tensor]:
        return on_cpu_if_full(self._quantized, self.device, "quantizing")

    def _check_range(self, peak: torch.Tensor) -> None:
        path, name = self.source.path, self.source.name
        if not peak.isfinite():
            raise not_finite(path, name)
        if peak > _LARGEST_WEIGHT:
            cause = f"It holds a weight of {peak.item():.3g}, which is too large for INT8's rotation."
            raise CheckpointError(path, cause, "Pick an FP8 format, or keep this layer in 16 bits.", name)

    def _quantized(self, device: torch.device) -> dict[str, torch.Tensor]:
        """Each row has its own scale, so a few at a time give the same codes as all at once."""
        source, layout = self.source, get_layout_class(_LAYOUT)
        codes = torch.empty(source.shape, dtype=torch.int8, device="cpu")
        scale = torch.empty(source.shape[0], 1, dtype=torch.float32, device="cpu")
        # Such a source's values sit on the new grid, where rounding to nearest would erase a small LoRA.
        is_stochastic = is_rotated_int8(source) and source.patch is not None
        read = source.open(device)
        for rows in row_slices(source.shape):
            values = read(rows)
            peaks = values.abs().amax(1, keepdim=True)
            self._check_range(peaks.max())
            lift = torch.where((peaks > 0) & (peaks < 1 / _LIFT), _LIFT, 1.0)
            codes[rows], params = layout.quantize(
                values.mul_(lift),
                per_channel=True,
                convrot=True,
                convrot_groupsize=self._group_size,
                stochastic_rounding=rows.stop if is_stochastic else 0,
            )
            scale[rows] = params.scale.reshape(-1, 1) / lift
        return {"weight": codes, "weight_scale": scale}

    def _load(self, dtype: torch.dtype) -> torch.Tensor:
        stored = self._stored()
        params = get_layout_class(_LAYOUT).Params(
            scale=stored["weight_scale"],
            orig_dtype=dtype,
            orig_shape=self.source.shape,
            convrot=True,
            convrot_groupsize=self._group_size,
        )
        return QuantizedTensor(stored["weight"], _LAYOUT, params)
