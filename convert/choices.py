"""The format that each layer of a written file gets. Unlike a model in memory, a file must also suit other loaders."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..loaders.checkpoint import Checkpoint
from ..loaders.errors import CheckpointError
from ..loaders.options import INT8, MIXED, PER_PART
from ..loaders.quantize.integer import is_rotated_int8
from ..loaders.quantize.plan import Target, default_target
from ..loaders.quantize.rules import Role, layer_roles
from ..loaders.quantize.values import LayerValues, shapes_of
from .banks import bank_names
from .patterns import is_named, pattern_matches
from .recipe import AS_IS, EXPANDED, Recipe
from .stock import padding_may_mislead, width_is_measured


class Choices:
    """The built-in rules, and the user's patterns over them."""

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
        return self.format_by_pattern(name) or self.recipe.format

    def free_layers(self, role: Role) -> list[str]:
        """Those that no pattern has settled, among which `mixed` may choose."""
        return [name for name, its in self.roles.items() if its is role and self.format_by_pattern(name) is None]

    def suited(self, name: str, target: Target) -> Target:
        """The target, or FP8 where stock ComfyUI would misjudge the model by it."""
        source = self.sources[name]
        stored = (source.format or AS_IS) if target.format == AS_IS else target.format
        misleads = self.recipe.stock and padding_may_mislead(name, source.shape[0], stored)
        if misleads or (stored == "nvfp4" and width_is_measured(name)):
            return replace(target, format="fp8-tensor")
        return target

    def _if_left_out(self, source: LayerValues) -> Target:
        """Such a layer is written in high precision, unless it is in the asked format already."""
        asked = self.recipe.format
        if not source.is_quantized:
            return Target(AS_IS)
        if source.name in self.kept or (source.has_four_bits and width_is_measured(source.name)):
            return Target(EXPANDED)
        if asked == AS_IS:
            return Target(AS_IS)
        format = INT8 if is_rotated_int8(source) else source.format
        serving = {MIXED: ("nvfp4", self.recipe.mixed_with), PER_PART: ("fp8-tensor",)}.get(asked, (asked,))
        return Target(format, only_if_lossless=True) if format and format in serving else Target(EXPANDED)

    def target(self, name: str) -> Target:
        source, role, asked = self.sources[name], self.roles.get(name), self.recipe.format
        by_pattern = None if name in self.kept else self.format_by_pattern(name)
        if by_pattern in (AS_IS, EXPANDED):
            return Target(by_pattern if source.is_quantized else AS_IS)
        if by_pattern is not None and role is not None:
            return self.suited(name, Target(by_pattern, exact_inputs=role is not Role.BULK))
        if asked in (AS_IS, EXPANDED):
            target = Target(asked) if role is Role.BULK else None
        else:
            target = default_target(asked, role, source)
        return self._if_left_out(source) if target is None else self.suited(name, target)
