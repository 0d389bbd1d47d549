"""A `Reading` whose layers quantize as they load. Schemes and sizes are known at once; no weight is held."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from ...ops.formats import PER_CHANNEL
from ...ops.quantizers import scheme_for
from ..errors import CheckpointError, list_briefly
from ..spec import ForeignLayer, LayerSpec, Notice, Reading, TensorSpec
from . import mixed
from .layer import Conversion, LayerStatistics
from .recipe import PER_PART, Recipe
from .rules import chosen_layers, fused_parts, matches, padding_may_mislead, width_is_measured
from .values import LayerValues, RowPatch, layer_values

_AS_IS, _EXPANDED = "same", "bf16"


def stored_bytes(reading: Reading) -> int:
    return sum(spec.nbytes for specs in (reading.layers, reading.foreign, reading.tensors) for spec in specs.values())


@dataclass(frozen=True)
class Export:
    """What only a conversion to a file has."""

    patches: Mapping[str, RowPatch] = field(default_factory=dict)  # By key.
    statistics: Mapping[str, LayerStatistics] = field(default_factory=dict)  # By layer name.
    file_bytes: Callable[[Reading], int] = stored_bytes


def quantizing_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _scheme_format(source: LayerValues) -> str | None:
    return source.spec.scheme.format if isinstance(source.spec, LayerSpec) else None


def _needs_expanding(source: LayerValues) -> bool:
    """Stock ComfyUI would ignore such a layer's smoothing, and we cannot patch another library's format."""
    if isinstance(source.spec, LayerSpec):
        return False
    return source.smoothing is not None or (isinstance(source.spec, ForeignLayer) and source.patch is not None)


class _Plan:
    def __init__(self, reading: Reading, recipe: Recipe, export: Export | None, device: torch.device) -> None:
        self.reading, self.recipe, self.device = reading, recipe, device
        self.for_file, self.export = export is not None, export or Export()
        self.sources = layer_values(reading, self.export.patches)
        self.shapes = {name: (source.shape[0], source.shape[1]) for name, source in self.sources.items()}
        by_rule = chosen_layers(self.shapes, reading.tensors)
        self.chosen = [
            name
            for name in self.sources
            if (name in by_rule or matches(name, recipe.include)) and not matches(name, recipe.keep)
        ]

    def _format_if_left_out(self, source: LayerValues) -> str:
        """A file gets such a layer in high precision, unless it is in the asked format already."""
        if not self.for_file or not source.is_quantized:
            return _AS_IS
        format, asked = _scheme_format(source), self.recipe.format
        if matches(source.name, self.recipe.keep) or (format == "nvfp4" and width_is_measured(source.name)):
            return _EXPANDED
        if asked == _AS_IS:
            return _AS_IS
        family = {"mixed": ("fp8-tensor", "nvfp4"), PER_PART: ("fp8-tensor",)}.get(asked, (asked,))
        return format if format in family and self._conversion(source, format).repacks else _EXPANDED

    def _format_if_chosen(self, source: LayerValues, format: str) -> str:
        if format == "fp8-block" and source.shape[1] % self.recipe.block_width:
            return "fp8-channel"  # As Musubi does, whose scale shape cannot describe a short block.
        stored = (_scheme_format(source) or format) if format == _AS_IS else format
        if self.for_file and stored == "nvfp4" and width_is_measured(source.name):
            return "fp8-tensor"
        if self.recipe.stock and padding_may_mislead(source.name, source.shape[0], stored):
            return "fp8-tensor"
        return format

    def _conversion(self, source: LayerValues, format: str) -> Conversion:
        name, recipe = source.name, self.recipe
        old = source.spec.scheme if isinstance(source.spec, LayerSpec) else None
        parts: tuple[int, ...] = ()
        if format == _AS_IS:
            assert old is not None
            scheme = replace(old, shape=self.shapes[name])
        elif format == PER_PART:
            scheme = replace(scheme_for("fp8-tensor", self.shapes[name]), activations="per-tensor")
            if len(heights := fused_parts(name, self.shapes)) > 1 and not recipe.stock:
                scheme, parts = replace(scheme, block=PER_CHANNEL), heights
        else:
            scheme = scheme_for(format, self.shapes[name], recipe.block_width)
        if old is not None:
            scheme = replace(scheme, full_precision=old.full_precision)
            if scheme.layout == old.layout == "fp8":
                e5m2 = replace(scheme, codes=old.codes)
                scheme = e5m2 if Conversion(source, e5m2, False, self.device, parts=parts).repacks else scheme
        # Stock ComfyUI applies a pre_quant_scale to NVFP4 layers only.
        may_smooth = not self.for_file or format == _AS_IS or scheme.layout == "nvfp4"
        if not may_smooth and source.smoothing is not None:
            scheme = replace(scheme, codes="e4m3")
        statistics = self.export.statistics.get(name)
        return Conversion(source, scheme, recipe.search, self.device, statistics, parts, may_smooth)

    def formats(self) -> dict[str, str]:
        formats = {name: self._format_if_left_out(source) for name, source in self.sources.items()}
        asked = "nvfp4" if self.recipe.format == "mixed" else self.recipe.format
        formats |= {name: self._format_if_chosen(self.sources[name], asked) for name in self.chosen}
        if self.recipe.format == "mixed":
            formats |= dict.fromkeys(self._worth_fp8(formats), "fp8-tensor")
        return formats

    def _worth_fp8(self, smallest: dict[str, str]) -> set[str]:
        # A layer that the source holds in NVFP4 has nothing to gain.
        costs = {
            name: scheme_for("fp8-tensor", self.shapes[name]).nbytes - scheme_for("nvfp4", self.shapes[name]).nbytes
            for name in self.chosen
            if smallest[name] == "nvfp4" and _scheme_format(self.sources[name]) != "nvfp4"
        }
        budget = sum(costs.values()) * mixed.DEFAULT_FP8_SHARE
        if (target := self.recipe.target_bytes) is not None:
            least = self.export.file_bytes(self.applied(smallest))
            if least > target:
                cause = f"With every layer in NVFP4 it still takes {least:,} bytes, over the target of {target:,}."
                raise CheckpointError(self.reading.path, cause, "Ask for at least that size.")
            budget = target - least
        statistics = self.export.statistics
        if any(layer.sensitivity for layer in statistics.values()):
            gains = {name: statistics[name].sensitivity if name in statistics else 0.0 for name in costs}
        else:
            gains = mixed.guessed_gains({name: self.shapes[name] for name in costs})
        chosen = mixed.best_within(gains, costs, budget)
        while target is not None and chosen:
            # A larger file can have a larger header too, since its offsets have more digits.
            excess = self.export.file_bytes(self.applied(smallest | dict.fromkeys(chosen, "fp8-tensor"))) - target
            if excess <= 0:
                break
            chosen = mixed.best_within(gains, costs, sum(costs[name] for name in chosen) - excess)
        return chosen

    def applied(self, formats: dict[str, str]) -> Reading:
        old = self.reading
        layers, foreign, tensors = dict(old.layers), dict(old.foreign), dict(old.tensors)
        requantized, dithered = [], []
        for name, format in formats.items():
            source = self.sources[name]
            if format == _AS_IS and self.for_file and _needs_expanding(source):
                format = _EXPANDED
            if format == _AS_IS and not (self.for_file and isinstance(source.spec, LayerSpec)):
                continue
            for entries, key in ((layers, name), (foreign, name), (tensors, f"{name}.weight")):
                entries.pop(key, None)
            if format == _EXPANDED:
                tensors[f"{name}.weight"] = source.as_tensor(torch.bfloat16)
                tensors.pop(f"{name}.pre_quant_scale", None)
                continue
            conversion = self._conversion(source, format)
            layers[name] = conversion.spec()
            if not conversion.repacks:
                tensors.pop(f"{name}.pre_quant_scale", None)
            if source.is_quantized and not conversion.repacks:
                requantized.append(name)
            if source.is_quantized and source.patch is not None:
                dithered.append(name)
        if self.for_file:
            tensors = {key: self._exported(key, spec) for key, spec in tensors.items()}
        warnings = [*old.warnings, *self._notices(requantized, dithered)]
        evidence = [*old.evidence, f"{len(self.chosen)} of its layers become {self.recipe.format} as they load."]
        return replace(old, layers=layers, foreign=foreign, tensors=tensors, evidence=evidence, warnings=warnings)

    def _exported(self, key: str, spec: TensorSpec) -> TensorSpec:
        """An unquantized tensor with its patch, and in 16 bits if the source had it in 8."""
        patch = self.export.patches.get(key) if spec is self.reading.tensors.get(key) else None
        dtype = torch.bfloat16 if spec.decoded else spec.dtype
        if patch is not None:
            return LayerValues(self.reading.path, key.removesuffix(".weight"), spec.shape, spec, patch=patch).as_tensor(
                dtype
            )
        if spec.decoded:
            return TensorSpec(spec.shape, dtype, torch.Size(spec.shape).numel() * 2, lambda: spec.load().to(dtype))
        return spec

    def _notices(self, requantized: list[str], dithered: list[str]) -> list[Notice]:
        notices = []
        if not self.chosen and self.recipe.format not in (_AS_IS, _EXPANDED):
            notices.append(Notice("None of its layers is one that can safely be quantized."))
        if requantized:
            message = f"{list_briefly(requantized)}: quantized before, so two rounding errors add up."
            notices.append(Notice(message, "Start from a 16-bit file if there is one."))
        if dithered:
            message = f"{list_briefly(dithered)}: quantized before the LoRA was merged, which adds noise."
            notices.append(Notice(message, "Merge into a 16-bit file, or apply the LoRA with a LoRA node."))
        return notices


def quantized(
    reading: Reading, format: str | Recipe, *, export: Export | None = None, device: torch.device | None = None
) -> Reading:
    """The checkpoint in another format. The work is done on `device`, a GPU by default; results are on the CPU."""
    recipe = Recipe(format) if isinstance(format, str) else format
    plan = _Plan(reading, recipe, export, device or quantizing_device())
    return plan.applied(plan.formats())
