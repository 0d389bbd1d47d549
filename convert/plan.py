"""What each layer of a written file becomes. Unlike a model in memory, a file must also suit other loaders."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from ..loaders.errors import CheckpointError, list_briefly
from ..loaders.quantize import mixed
from ..loaders.quantize.layer import Conversion, LayerStatistics
from ..loaders.quantize.names import MIXED, PER_PART
from ..loaders.quantize.plan import conversion_to, with_conversions
from ..loaders.quantize.rules import chosen_layers, fused_parts, matches
from ..loaders.quantize.values import LayerValues, RowPatch, layer_values, shapes_of
from ..loaders.spec import ForeignLayer, LayerSpec, Notice, Reading, TensorSpec
from .export import Output
from .recipe import AS_IS, EXPANDED, Recipe
from .stock import padding_may_mislead, width_is_measured


def _needs_expanding(source: LayerValues) -> bool:
    """Stock ComfyUI would ignore such a layer's smoothing, and we cannot patch another library's format."""
    if isinstance(source.spec, LayerSpec):
        return False
    return source.smoothing is not None or (isinstance(source.spec, ForeignLayer) and source.patch is not None)


def _as_written(reading: Reading, patches: Mapping[str, RowPatch]) -> Reading:
    """The unquantized tensors with their patches, and in 16 bits where the source had them in 8."""
    tensors = dict(reading.tensors)
    for key, spec in reading.tensors.items():
        if key in patches or spec.decoded:
            tensors[key] = _written_tensor(reading, key, spec, patches.get(key))
    return replace(reading, tensors=tensors)


def _written_tensor(reading: Reading, key: str, spec: TensorSpec, patch: RowPatch | None) -> TensorSpec:
    dtype = torch.bfloat16 if spec.decoded else spec.dtype
    if patch is None:
        return TensorSpec(spec.shape, dtype, torch.Size(spec.shape).numel() * 2, lambda: spec.load().to(dtype))
    return LayerValues(reading.path, key.removesuffix(".weight"), spec.shape, spec, patch=patch).as_tensor(dtype)


class FilePlan:
    def __init__(
        self,
        reading: Reading,
        recipe: Recipe,
        patches: Mapping[str, RowPatch],
        statistics: Mapping[str, LayerStatistics],
        device: torch.device,
    ) -> None:
        """`patches` go by key, and `statistics` by layer name."""
        self.recipe, self.statistics, self.device = recipe, statistics, device
        self.reading = _as_written(reading, patches)
        self.sources = layer_values(reading, patches)
        self.shapes = shapes_of(self.sources)
        by_rule = chosen_layers(self.shapes, reading.tensors)
        self.chosen = [
            name
            for name in self.sources
            if (name in by_rule or matches(name, recipe.include)) and not matches(name, recipe.keep)
        ]

    def _format_if_left_out(self, source: LayerValues) -> str:
        """Such a layer is written in high precision, unless it is in the asked format already."""
        if not source.is_quantized:
            return AS_IS
        format, asked = source.format, self.recipe.format
        if matches(source.name, self.recipe.keep) or (format == "nvfp4" and width_is_measured(source.name)):
            return EXPANDED
        if asked == AS_IS:
            return AS_IS
        family = {MIXED: ("fp8-tensor", "nvfp4"), PER_PART: ("fp8-tensor",)}.get(asked, (asked,))
        return format if format in family and self._conversion(source, format).repacks else EXPANDED

    def _format_if_chosen(self, source: LayerValues, format: str) -> str:
        stored = (source.format or format) if format == AS_IS else format
        if stored == "nvfp4" and width_is_measured(source.name):
            return "fp8-tensor"
        if self.recipe.stock and padding_may_mislead(source.name, source.shape[0], stored):
            return "fp8-tensor"
        return format

    def _conversion(self, source: LayerValues, format: str) -> Conversion:
        recipe = self.recipe
        if format == AS_IS:
            assert isinstance(source.spec, LayerSpec)
            scheme = replace(source.spec.scheme, shape=source.matrix_shape)
            conversion = Conversion(source, scheme, recipe.search, self.device)
        else:
            parts = () if recipe.stock else fused_parts(source.name, self.shapes)
            conversion = conversion_to(format, source, self.device, parts, recipe.block_width)
        scheme = conversion.scheme
        may_smooth = format == AS_IS or scheme.layout == "nvfp4"  # Stock ComfyUI smooths the input of no other format.
        if not may_smooth and source.smoothing is not None:
            scheme = replace(scheme, codes=scheme.traits.codes)
        return replace(
            conversion,
            scheme=scheme,
            search=recipe.search,
            statistics=self.statistics.get(source.name),
            may_smooth=may_smooth,
            bias=self.reading.tensors.get(f"{source.name}.bias"),
        )

    def _formats(self) -> dict[str, str]:
        formats = {name: self._format_if_left_out(source) for name, source in self.sources.items()}
        asked = "nvfp4" if self.recipe.format == MIXED else self.recipe.format
        formats |= {name: self._format_if_chosen(self.sources[name], asked) for name in self.chosen}
        if self.recipe.format == MIXED:
            formats |= dict.fromkeys(self._worth_fp8(formats), "fp8-tensor")
        return formats

    def _worth_fp8(self, smallest: dict[str, str]) -> set[str]:
        costs = mixed.fp8_costs({name: self.sources[name] for name in self.chosen if smallest[name] == "nvfp4"})
        budget = mixed.default_budget(costs)
        if (target := self.recipe.target_bytes) is not None:
            least = self._output(smallest).most_bytes
            if least > target:
                cause = f"With every layer in NVFP4 it still takes {least:,} bytes, over the target of {target:,}."
                raise CheckpointError(self.reading.path, cause, "Ask for at least that size.")
            budget = target - least
        statistics = self.statistics
        if any(layer.sensitivity for layer in statistics.values()):
            gains = {name: statistics[name].sensitivity if name in statistics else 0.0 for name in costs}
        else:
            gains = mixed.guessed_gains({name: self.shapes[name] for name in costs})
        chosen = mixed.best_within(gains, costs, budget)
        while target is not None and chosen:
            # A larger file can have a larger header too, since its offsets have more digits.
            excess = self._output(smallest | dict.fromkeys(chosen, "fp8-tensor")).most_bytes - target
            if excess <= 0:
                break
            chosen = mixed.best_within(gains, costs, sum(costs[name] for name in chosen) - excess)
        return chosen

    def _output(self, formats: dict[str, str]) -> Output:
        conversions, expanded = {}, []
        for name, format in formats.items():
            source = self.sources[name]
            if format == EXPANDED or (format == AS_IS and _needs_expanding(source)):
                expanded.append(name)
            elif format != AS_IS or isinstance(source.spec, LayerSpec):
                conversions[name] = self._conversion(source, format)
        planned = with_conversions(self.reading, conversions)
        for name in expanded:
            planned.layers.pop(name, None)
            planned.foreign.pop(name, None)
            planned.tensors.pop(f"{name}.pre_quant_scale", None)
            planned.tensors[f"{name}.weight"] = self.sources[name].as_tensor(torch.bfloat16)
        sources = [conversion.source for conversion in conversions.values()]
        if dithered := [source.name for source in sources if source.is_quantized and source.patch is not None]:
            message = f"{list_briefly(dithered)}: quantized before the LoRA was merged, which adds noise."
            planned.warnings.append(Notice(message, "Merge into a 16-bit file, or apply the LoRA with a LoRA node."))
        return Output(planned, musubi=self.recipe.format == "fp8-block")

    def output(self) -> Output:
        return self._output(self._formats())
