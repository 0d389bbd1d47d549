"""One layer in a new format: repacked where that loses nothing, and else quantized from its values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch

from ...ops.decode import decode_rows
from ...ops.devices import on_cpu_if_full
from ...ops.formats import PER_TENSOR, WHOLE
from ...ops.packed import PackedWeight
from ...ops.quantize import NotFiniteError, quantize
from ...ops.scheme import Scheme
from ...ops.tensor.layout import merge_into
from ..checkpoint import LayerSpec, TensorSpec
from .values import LayerValues, not_finite

_HEADROOM = 2.0  # Over the largest calibrated input. Other prompts may exceed it, and float codes lose nothing by it.
_SAME_GRID = 1e-3  # A relative error far below that of any real re-quantization.
_ROWS_COMPARED = 64


@dataclass(frozen=True)
class LayerStatistics:
    """What calibration saw of a layer's inputs."""

    mean_square: torch.Tensor  # Of each channel.
    peak: float
    sensitivity: float = 0.0  # The relative squared error that NVFP4 here adds to the model's output, if measured.
    directions: torch.Tensor | None = None  # [rank, channels]: its transpose times it is most of their correlation.
    tokens: int = 0  # How many all of this was taken over.
    rankings: int = 0  # How many measurements `sensitivity` is the mean of.


def _spread_scales(weight: PackedWeight, scheme: Scheme) -> torch.Tensor:
    """The weight's scales, on the finer grid of `scheme`."""
    rows, columns = (
        torch.arange(count) * size // old_size
        for count, size, old_size in zip(scheme.grid, scheme.block_shape, weight.scheme.block_shape, strict=True)
    )
    return weight.scale[rows][:, columns].contiguous()


@dataclass(frozen=True)
class Conversion:
    source: LayerValues
    scheme: Scheme
    search: bool
    device: torch.device
    statistics: LayerStatistics | None = None
    parts: tuple[int, ...] = ()  # The heights of fused parts that get a scalar scale each.
    may_smooth: bool = True  # Whether the result can keep a `pre_quant_scale`.

    @property
    def repacks(self) -> bool:
        """Whether the source's codes serve as they are."""
        spec, new = self.source.spec, self.scheme
        if not isinstance(spec, LayerSpec) or (self.source.smoothing is not None and not self.may_smooth):
            return False
        old = spec.scheme
        if (old.format_name, old.codes) != (new.format_name, new.codes):
            return False
        if self.parts:
            return old.block == PER_TENSOR or old.block == new.block
        axes = zip(old.block, new.block, strict=True)
        return all(coarse == WHOLE or (fine != WHOLE and coarse % fine == 0) for coarse, fine in axes)

    @property
    def is_tuned(self) -> bool:
        """Whether the calibration steers the rounding: by error feedback, or by weighting the search for scales."""
        if self.statistics is None or self.repacks or not self.statistics.mean_square.any():
            return False
        return self.statistics.directions is not None or (self.search and self.scheme.variant != "mxfp8")

    @property
    def _takes_input_scale(self) -> bool:
        static = self.scheme.variant in ("fp8-tensor", "nvfp4") and self.scheme.activations == "auto"
        # Calibration sees a layer's input before its smoothing.
        return static and self.statistics is not None and not (self.repacks and self.source.smoothing is not None)

    def spec(self) -> LayerSpec:
        nbytes = self.scheme.nbytes + 4 * self._takes_input_scale
        unchanged = isinstance(self.source.spec, LayerSpec) and self.source.spec.scheme == self.scheme
        return LayerSpec(self.scheme, max(nbytes, self.source.spec.nbytes * unchanged), self.load)

    def tensors(self) -> dict[str, TensorSpec]:
        """What goes beside the weight, by suffix. The source's smoothing is dropped unless it is among them.

        A writer loads these right after the weight.
        """
        if self.repacks and self.source.smoothing is not None:
            return {"pre_quant_scale": self.source.smoothing}
        return {}

    def load(self) -> PackedWeight:
        try:
            weight = on_cpu_if_full(lambda device: self._convert(device).to("cpu"), self.device, "quantizing")
        except NotFiniteError:
            raise not_finite(self.source.path, self.source.name) from None
        if self._takes_input_scale:
            assert self.statistics is not None
            top = self.scheme.format.largest_value
            weight.input_scale = torch.tensor(_HEADROOM * (self.statistics.peak or 1.0) / top, dtype=torch.float32)
        return weight

    def _convert(self, device: torch.device) -> PackedWeight:
        source = self.source
        if self.repacks:
            old = source.packed()
            weight = replace(old, scheme=self.scheme, scale=_spread_scales(old, self.scheme))
            if source.patch is None:
                return weight
            return merge_into(
                source.values(device), weight, None if source.smoothing is None else source.smoothing.load()
            )
        if source.patch is not None and source.is_quantized:
            unpatched = self._unpatched_if_lossless(device)
            if unpatched is not None:
                return merge_into(source.values(device), unpatched)
        return self._quantize(source.values(device))

    def _unpatched_if_lossless(self, device: torch.device) -> PackedWeight | None:
        """If the source's values sit on the new grid, rounding to nearest would erase a small patch."""
        values = replace(self.source, patch=None).values(device)
        weight = replace(self, statistics=None)._quantize(values)  # No calibration improves on no error.
        rows = torch.arange(0, len(values), max(1, len(values) // _ROWS_COMPARED), device=device)
        sample = values[rows].float()
        error = decode_rows(weight, rows, torch.float32) - sample
        return weight if error.norm() <= _SAME_GRID * sample.norm() else None

    def _quantize(self, values: torch.Tensor) -> PackedWeight:
        rounded = partial(quantize, search=self.search)
        if self.statistics is not None:
            rounded = partial(rounded, importance=self.statistics.mean_square, directions=self.statistics.directions)
        if self.parts:
            parts = [rounded(part, "fp8-tensor") for part in values.split(self.parts)]
            scale = torch.cat([part.scale.expand(len(part.qdata), 1) for part in parts])
            return PackedWeight(self.scheme, torch.cat([part.qdata for part in parts]), scale)
        format, width = self.scheme.variant, self.scheme.block_shape[1]
        weight = rounded(values, format, block_width=width)
        return replace(weight, scheme=self.scheme, input_scale=self._inherited_input_scale())

    def _inherited_input_scale(self) -> torch.Tensor | None:
        """Without one, stock ComfyUI clips an FP8 layer's inputs at 448. NVFP4 measures its own."""
        spec = self.source.spec
        if not isinstance(spec, LayerSpec) or self.source.smoothing is not None or self.scheme.variant != "fp8-tensor":
            return None
        scale = spec.load().input_scale
        return None if scale is None else scale * (spec.scheme.format.largest_value / self.scheme.format.largest_value)
