"""A `Reading` whose layers quantize as they load. Schemes and sizes are known at once; no weight is held."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from ...ops.formats import PER_CHANNEL
from ...ops.quantizers import BLOCK_WIDTH, scheme_for
from ...ops.scheme import Scheme
from ..errors import list_briefly
from ..families.fused import fused_parts
from ..spec import LayerSpec, Notice, Reading
from . import mixed
from .integer import IntegerConversion, can_rotate
from .layer import Conversion
from .names import INT8, MIXED, PER_PART, full_name
from .rules import Role, layer_roles, main_family
from .targets import Target, default_target
from .values import LayerValues, layer_values, shapes_of

AnyConversion = Conversion | IntegerConversion


def quantizing_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _scheme(format: str, shape: tuple[int, int], parts: tuple[int, ...], block_width: int) -> Scheme:
    if format == PER_PART:
        return replace(scheme_for("fp8-channel" if parts else "fp8-tensor", shape), activations="per-tensor")
    scheme = scheme_for(format, shape, block_width)
    if format == "fp8-block" and shape[1] % block_width:
        return replace(scheme, block=PER_CHANNEL)  # As Musubi does, whose scale shape cannot describe a short block.
    return scheme


def conversion_to(
    target: Target,
    source: LayerValues,
    device: torch.device,
    parts: tuple[int, ...] = (),
    block_width: int = BLOCK_WIDTH,
) -> AnyConversion:
    """`parts` are the heights of a fused layer's parts, which only fp8w8a8-pt tells apart."""
    if target.format == INT8 and can_rotate(source.shape):
        return IntegerConversion(source, device, target.exact_inputs)
    format = "fp8-tensor" if target.format == INT8 else target.format
    parts = parts if format == PER_PART and len(parts) > 1 else ()
    scheme = _scheme(format, source.matrix_shape, parts, block_width)
    scheme = replace(scheme, full_precision=target.exact_inputs or source.asks_exact_inputs)
    conversion = Conversion(source, scheme, search=True, device=device, parts=parts)
    if not isinstance(source.spec, LayerSpec):
        return conversion
    with_old_codes = replace(conversion, scheme=replace(scheme, codes=source.spec.scheme.codes))
    return with_old_codes if with_old_codes.repacks else conversion


def without_layers(reading: Reading, names: Iterable[str]) -> Reading:
    """A copy that lacks these layers' weights, in whatever form, and has tables of its own."""
    layers, foreign, tensors = dict(reading.layers), dict(reading.foreign), dict(reading.tensors)
    low_rank = dict(reading.low_rank)
    for name in names:
        for table in (layers, foreign, low_rank):
            table.pop(name, None)
        for suffix in ("weight", "pre_quant_scale"):
            tensors.pop(f"{name}.{suffix}", None)
    return replace(reading, layers=layers, foreign=foreign, tensors=tensors, low_rank=low_rank)


def with_conversions(reading: Reading, conversions: Mapping[str, AnyConversion]) -> Reading:
    """The reading with these layers in place of its own."""
    planned = without_layers(reading, conversions)
    for name, conversion in conversions.items():
        spec = conversion.spec()
        if isinstance(spec, LayerSpec):
            planned.layers[name] = spec
        else:
            planned.foreign[name] = spec
        planned.tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in conversion.tensors().items()}
    warnings = list(reading.warnings)
    if again := [name for name, each in conversions.items() if each.source.is_quantized and not each.repacks]:
        message = f"{list_briefly(again)}: quantized before, so two rounding errors add up."
        warnings.append(Notice(message, "Start from a 16-bit file if there is one."))
    return replace(planned, warnings=warnings)


def _targets(format: str, sources: Mapping[str, LayerValues], roles: Mapping[str, Role]) -> dict[str, Target]:
    targets = {name: target for name in sources if (target := default_target(format, roles.get(name), sources[name]))}
    if format == MIXED:
        bulk = {name: sources[name] for name in targets if roles[name] is Role.BULK}
        gains = mixed.guessed_gains(shapes_of(bulk))
        targets |= dict.fromkeys(mixed.default_choice(bulk, gains), Target("fp8-tensor"))
    return targets


def quantized(reading: Reading, format: str, *, device: torch.device | None = None) -> Reading:
    """The checkpoint in another format. The work is done on `device`, a GPU by default; results are on the CPU."""
    format, device = full_name(format), device or quantizing_device()
    sources = layer_values(reading, {})
    shapes = shapes_of(sources)
    family, targets = main_family(shapes), _targets(format, sources, layer_roles(shapes, reading.tensors))
    conversions = {
        name: conversion_to(target, sources[name], device, fused_parts(name, shapes, family))
        for name, target in targets.items()
        if not (name in reading.low_rank and format in ("nvfp4", MIXED))  # SVDQuant's layers are NVFP4 already.
    }
    planned = with_conversions(reading, conversions)
    if not targets:
        planned.warnings.append(Notice("None of its layers is one that can safely be quantized."))
    return replace(planned, evidence=[*reading.evidence, f"{len(targets)} of its layers become {format} as they load."])
