"""A checkpoint as it will be written, for any choice of its layers' formats. Making one reads no weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from ..loaders.checkpoint import Checkpoint, KitchenLayerSpec, LayerSpec, Notice, TensorSpec
from ..loaders.errors import CheckpointError, list_briefly
from ..loaders.families.family import fused_parts
from ..loaders.quantize.integer import LABELS, IntegerConversion, stored_format
from ..loaders.quantize.layer import Conversion, LayerStatistics
from ..loaders.quantize.plan import (
    AnyConversion,
    Target,
    conversion_to,
    default_target,
    with_conversions,
    without_layers,
)
from ..loaders.quantize.rules import Role, layer_roles, main_family
from ..loaders.quantize.values import LayerValues, RowPatch, layer_values, shapes_of
from ..loaders.quantize_formats import AS_IS, EXPANDED, INT8, PER_PART, W4A8, W6A8
from ..ops.formats import NVFP4
from .banks import bank_names, convert_banks
from .diffusers import DiffusersOutput, with_guard
from .export import Output
from .patterns import is_named, pattern_matches
from .recipe import Recipe
from .stock import padding_may_mislead, width_is_measured


def _can_be_copied(source: LayerValues) -> bool:
    """Stock ComfyUI would ignore such a layer's smoothing, and we cannot patch another library's format."""
    if source.is_recomposed:
        return source.patch is None
    return source.smoothing is None and not (isinstance(source.spec, KitchenLayerSpec) and source.patch is not None)


def _as_written(checkpoint: Checkpoint, patches: Mapping[str, RowPatch]) -> Checkpoint:
    """The unquantized tensors with their patches, and in 16 bits where the source had them in 8."""
    tensors = dict(checkpoint.tensors)
    for key, spec in checkpoint.tensors.items():
        if key in patches or spec.decoded:
            tensors[key] = _written_tensor(checkpoint, key, spec, patches.get(key))
    return replace(checkpoint, tensors=tensors)


def _written_tensor(checkpoint: Checkpoint, key: str, spec: TensorSpec, patch: RowPatch | None) -> TensorSpec:
    dtype = torch.bfloat16 if spec.decoded else spec.dtype
    if patch is None:
        return TensorSpec(spec.shape, dtype, torch.Size(spec.shape).numel() * 2, lambda: spec.load().to(dtype))
    return LayerValues(checkpoint.path, key.removesuffix(".weight"), spec.shape, spec, patch=patch).as_tensor(dtype)


class LayerRules:
    """The format of each layer: the built-in rules, the user's patterns over them, and what other loaders need."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, sources: Mapping[str, LayerValues]) -> None:
        self.checkpoint, self.recipe, self.sources = checkpoint, recipe, sources
        self.kept = {name for name in sources if is_named(checkpoint, name, recipe.keep)}
        roles = layer_roles(shapes_of(sources), checkpoint.tensors)
        roles |= {name: Role.BULK for name in sources if is_named(checkpoint, name, recipe.include)}
        self.roles = {name: role for name, role in roles.items() if name not in self.kept}
        self.matches = pattern_matches(checkpoint, recipe)
        self._check_patterns()

    def _check_patterns(self) -> None:
        banks = bank_names(self.checkpoint)
        with_format = [pattern for pattern, format in self.recipe.layer_formats if format not in (AS_IS, EXPANDED)]
        for match in self.matches:
            if not match.layers:
                cause = f"None of its linear layers matches the pattern {match.pattern!r}."
                remedy = "The Inspect node lists the names (`quantloader inspect --layers`)."
                raise CheckpointError(self.checkpoint.path, cause, remedy)
            if match.pattern in with_format and {*self.roles, *banks}.isdisjoint(match.layers):
                cause = f"The layers that match {match.pattern!r} are all kept in high precision."
                remedy = "To quantize them, give that pattern to include (--include) too, and not to keep."
                raise CheckpointError(self.checkpoint.path, cause, remedy)

    def format_by_pattern(self, name: str) -> str | None:
        formats = (
            format for pattern, format in self.recipe.layer_formats if is_named(self.checkpoint, name, [pattern])
        )
        return next(formats, None)

    def bank_format(self, name: str) -> str:
        if is_named(self.checkpoint, name, self.recipe.keep):
            return EXPANDED
        return self.format_by_pattern(name) or self.recipe.main_formats[0]

    def free_layers(self, role: Role) -> list[str]:
        """Those that no pattern has settled, among which `mixed` may choose."""
        return [name for name, its in self.roles.items() if its is role and self.format_by_pattern(name) is None]

    def safe_for_stock(self, name: str, target: Target) -> Target:
        """The target, or an 8-bit one where stock ComfyUI would misjudge the model by it."""
        source = self.sources[name]
        stored = (stored_format(source) or AS_IS) if target.format == AS_IS else target.format
        is_repacked = stored == source.format and not self.recipe.stock  # FP8 would round such a layer once more.
        misleads = padding_may_mislead(name, source.shape[0], stored) and not is_repacked
        if misleads or (stored == "nvfp4" and width_is_measured(name)):
            return replace(target, format="fp8-tensor")
        if self.recipe.diffusers and stored == "nvfp4" and source.shape[1] % NVFP4.group:  # It has no padding.
            return replace(target, format="fp8-tensor")
        if stored in (W4A8, W6A8) and width_is_measured(name):
            return replace(target, format=INT8)
        return target

    def _if_left_out(self, source: LayerValues) -> Target:
        """Such a layer is written in high precision, unless it is in the asked format already."""
        asked = self.recipe.format
        if not source.is_quantized:
            return Target(AS_IS)
        if source.name in self.kept or (source.is_narrow and width_is_measured(source.name)):
            return Target(EXPANDED)
        if asked == AS_IS:
            return Target(AS_IS)
        format = stored_format(source)
        serving = ("fp8-tensor",) if asked == PER_PART else self.recipe.main_formats
        return Target(format, only_if_lossless=True) if format and format in serving else Target(EXPANDED)

    def target(self, name: str) -> Target:
        source, role, asked = self.sources[name], self.roles.get(name), self.recipe.main_formats[0]
        by_pattern = None if name in self.kept else self.format_by_pattern(name)
        if by_pattern in (AS_IS, EXPANDED):
            return Target(by_pattern if source.is_quantized else AS_IS)
        if by_pattern is not None and role is not None:
            return self.safe_for_stock(name, Target(by_pattern, exact_inputs=role is not Role.BULK))
        if asked in (AS_IS, EXPANDED):
            target = Target(asked) if role is Role.BULK else None
        else:
            target = default_target(asked, role, source)
        return self._if_left_out(source) if target is None else self.safe_for_stock(name, target)


class FilePlan:
    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        patches: Mapping[str, RowPatch],
        statistics: Mapping[str, LayerStatistics],
        device: torch.device,
    ) -> None:
        self.recipe, self.device = recipe, device
        self.sources = layer_values(checkpoint, patches)
        self.shapes = shapes_of(self.sources)
        self.rules = LayerRules(checkpoint, recipe, self.sources)
        self.statistics = statistics
        self.checkpoint = convert_banks(_as_written(checkpoint, patches), self.rules.bank_format, recipe.search, device)
        self._family = main_family(self.shapes)

    def targets(self) -> dict[str, Target]:
        return {name: self.rules.target(name) for name in self.sources}

    def _for_file(self, conversion: Conversion, may_smooth: bool) -> Conversion:
        name, scheme = conversion.source.name, conversion.scheme
        if not may_smooth and conversion.source.smoothing is not None:
            scheme = replace(scheme, codes=scheme.format.codes)
        return replace(
            conversion,
            scheme=scheme,
            search=self.recipe.search,
            statistics=self.statistics.get(name),
            may_smooth=may_smooth,
        )

    def _with_options(self, conversion: IntegerConversion) -> IntegerConversion:
        return replace(conversion, search=self.recipe.search, statistics=self.statistics.get(conversion.source.name))

    def _in_own_format(self, source: LayerValues) -> AnyConversion | str:
        if isinstance(source.spec, LayerSpec):
            scheme = replace(source.spec.scheme, shape=source.matrix_shape)
            return self._for_file(Conversion(source, scheme, self.recipe.search, self.device), may_smooth=True)
        if _can_be_copied(source):
            return AS_IS
        if (format := stored_format(source)) in LABELS:
            return self._with_options(IntegerConversion(source, format, self.device))
        return EXPANDED

    def _conversion_for(self, name: str, target: Target) -> AnyConversion | str:
        """The layer's conversion, or `AS_IS` or `EXPANDED` if it needs none."""
        source = self.sources[name]
        if target.format == EXPANDED:
            return EXPANDED
        if target.format == AS_IS:
            return self._in_own_format(source)
        parts = () if self.recipe.stock else fused_parts(name, self.shapes, self._family)
        conversion = conversion_to(target, source, self.device, parts, self.recipe.block_width)
        if isinstance(conversion, Conversion) and self.recipe.diffusers:  # It has neither smoothing nor e5m2.
            scheme = replace(conversion.scheme, codes=conversion.scheme.format.codes)
            conversion = self._for_file(replace(conversion, scheme=scheme), may_smooth=False)
        elif isinstance(conversion, Conversion):
            # Stock ComfyUI smooths the input of no other format.
            conversion = self._for_file(conversion, may_smooth=conversion.scheme.variant == "nvfp4")
        else:
            conversion = self._with_options(conversion)
        return EXPANDED if target.only_if_lossless and not conversion.repacks else conversion

    def tuned_layers(self, targets: Mapping[str, Target]) -> list[str]:
        conversions = {name: self._conversion_for(name, targets[name]) for name in self.statistics if name in targets}
        return sorted(name for name, each in conversions.items() if not isinstance(each, str) and each.is_tuned)

    def layer_bytes(self, name: str, target: Target) -> int:
        conversion, source = self._conversion_for(name, target), self.sources[name]
        if not isinstance(conversion, str):
            return conversion.spec().nbytes
        return source.spec.nbytes if conversion == AS_IS else 2 * source.shape[0] * source.shape[1]

    def output(self, targets: Mapping[str, Target]) -> Output:
        planned_as = {name: self._conversion_for(name, target) for name, target in targets.items()}
        conversions = {name: each for name, each in planned_as.items() if not isinstance(each, str)}
        expanded = [name for name, each in planned_as.items() if name not in conversions and each == EXPANDED]
        planned = without_layers(with_conversions(self.checkpoint, conversions), expanded)
        planned.tensors |= {f"{name}.weight": self.sources[name].as_tensor(torch.bfloat16) for name in expanded}
        sources = [conversion.source for conversion in conversions.values()]
        if dithered := [source.name for source in sources if source.is_quantized and source.patch is not None]:
            message = f"{list_briefly(dithered)}: quantized before the LoRA was merged, which adds noise."
            planned.warnings.append(Notice(message, "Merge into a 16-bit file, or apply the LoRA with a LoRA node."))
        if self.recipe.diffusers:
            return DiffusersOutput(planned)
        if "fp8-block" in self.recipe.asked_formats:  # Musubi takes no tensor but its own.
            return Output(planned, musubi=True)
        return Output(with_guard(planned), musubi=False)
