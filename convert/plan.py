"""A checkpoint as it will be written, for any choice of its layers' formats. Making one reads no weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from ..loaders.checkpoint import Checkpoint, KitchenLayerSpec, LayerSpec, Notice, TensorSpec
from ..loaders.errors import list_briefly
from ..loaders.families.family import fused_parts
from ..loaders.quantize.integer import IntegerConversion, is_rotated_int8
from ..loaders.quantize.layer import Conversion, LayerStatistics
from ..loaders.quantize.plan import AnyConversion, Target, conversion_to, with_conversions, without_layers
from ..loaders.quantize.rules import main_family
from ..loaders.quantize.values import LayerValues, RowPatch, layer_values, shapes_of
from .banks import with_banks
from .choices import Choices
from .export import Output
from .recipe import AS_IS, EXPANDED, Recipe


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
        self.choices = Choices(checkpoint, recipe, self.sources)
        self.statistics = statistics
        self.checkpoint = with_banks(_as_written(checkpoint, patches), self.choices.bank_format, recipe.search, device)
        self._family = main_family(self.shapes)

    def targets(self) -> dict[str, Target]:
        return {name: self.choices.target(name) for name in self.sources}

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

    def _in_own_format(self, source: LayerValues) -> AnyConversion | str:
        if isinstance(source.spec, LayerSpec):
            scheme = replace(source.spec.scheme, shape=source.matrix_shape)
            return self._for_file(Conversion(source, scheme, self.recipe.search, self.device), may_smooth=True)
        if _can_be_copied(source):
            return AS_IS
        return IntegerConversion(source, self.device) if is_rotated_int8(source) else EXPANDED

    def _treatment(self, name: str, target: Target) -> AnyConversion | str:
        """The layer's conversion, or `AS_IS` or `EXPANDED` if it needs none."""
        source = self.sources[name]
        if target.format == EXPANDED:
            return EXPANDED
        if target.format == AS_IS:
            return self._in_own_format(source)
        parts = () if self.recipe.stock else fused_parts(name, self.shapes, self._family)
        conversion = conversion_to(target, source, self.device, parts, self.recipe.block_width)
        if isinstance(conversion, Conversion):
            # Stock ComfyUI smooths the input of no other format.
            conversion = self._for_file(conversion, may_smooth=conversion.scheme.variant == "nvfp4")
        return EXPANDED if target.only_if_lossless and not conversion.repacks else conversion

    def layer_bytes(self, name: str, target: Target) -> int:
        treatment, source = self._treatment(name, target), self.sources[name]
        if not isinstance(treatment, str):
            return treatment.spec().nbytes
        return source.spec.nbytes if treatment == AS_IS else 2 * source.shape[0] * source.shape[1]

    def output(self, targets: Mapping[str, Target]) -> Output:
        treatments = {name: self._treatment(name, target) for name, target in targets.items()}
        conversions = {name: each for name, each in treatments.items() if not isinstance(each, str)}
        expanded = [name for name, each in treatments.items() if name not in conversions and each == EXPANDED]
        planned = without_layers(with_conversions(self.checkpoint, conversions), expanded)
        planned.tensors |= {f"{name}.weight": self.sources[name].as_tensor(torch.bfloat16) for name in expanded}
        sources = [conversion.source for conversion in conversions.values()]
        if dithered := [source.name for source in sources if source.is_quantized and source.patch is not None]:
            message = f"{list_briefly(dithered)}: quantized before the LoRA was merged, which adds noise."
            planned.warnings.append(Notice(message, "Merge into a 16-bit file, or apply the LoRA with a LoRA node."))
        return Output(planned, musubi="fp8-block" in self.recipe.asked_formats)
