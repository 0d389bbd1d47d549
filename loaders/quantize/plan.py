"""A `Reading` whose layers quantize as they load. Schemes and sizes are known at once; no weight is held."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from ...ops.formats import PER_CHANNEL
from ...ops.quantizers import BLOCK_WIDTH, scheme_for
from ...ops.scheme import Scheme
from ..errors import list_briefly
from ..spec import LayerSpec, Notice, Reading
from . import mixed
from .layer import Conversion
from .names import MIXED, PER_PART, full_name
from .rules import Shapes, chosen_layers, fused_parts
from .values import LayerValues, layer_values, shapes_of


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
    format: str,
    source: LayerValues,
    device: torch.device,
    parts: tuple[int, ...] = (),
    block_width: int = BLOCK_WIDTH,
) -> Conversion:
    """`parts` are the heights of a fused layer's parts, which only fp8w8a8-pt tells apart."""
    parts = parts if format == PER_PART and len(parts) > 1 else ()
    scheme = _scheme(format, source.matrix_shape, parts, block_width)
    conversion = Conversion(source, scheme, search=True, device=device, parts=parts)
    if not isinstance(source.spec, LayerSpec):
        return conversion
    old = source.spec.scheme
    conversion = replace(conversion, scheme=replace(scheme, full_precision=old.full_precision))
    with_old_codes = replace(conversion, scheme=replace(conversion.scheme, codes=old.codes))
    return with_old_codes if with_old_codes.repacks else conversion


def with_conversions(reading: Reading, conversions: Mapping[str, Conversion]) -> Reading:
    """The reading with these layers in place of its own."""
    layers, foreign, tensors = dict(reading.layers), dict(reading.foreign), dict(reading.tensors)
    for name, conversion in conversions.items():
        foreign.pop(name, None)
        for suffix in ("weight", "pre_quant_scale"):
            tensors.pop(f"{name}.{suffix}", None)
        layers[name] = conversion.spec()
        tensors |= {f"{name}.{suffix}": spec for suffix, spec in conversion.tensors().items()}
    warnings = list(reading.warnings)
    if again := [name for name, each in conversions.items() if each.source.is_quantized and not each.repacks]:
        message = f"{list_briefly(again)}: quantized before, so two rounding errors add up."
        warnings.append(Notice(message, "Start from a 16-bit file if there is one."))
    return replace(reading, layers=layers, foreign=foreign, tensors=tensors, warnings=warnings)


def _formats(format: str, sources: Mapping[str, LayerValues], shapes: Shapes) -> dict[str, str]:
    if format != MIXED:
        return dict.fromkeys(sources, format)
    costs = mixed.fp8_costs(sources)
    gains = mixed.guessed_gains({name: shapes[name] for name in costs})
    in_fp8 = mixed.best_within(gains, costs, mixed.default_budget(costs))
    return {name: "fp8-tensor" if name in in_fp8 else "nvfp4" for name in sources}


def quantized(reading: Reading, format: str, *, device: torch.device | None = None) -> Reading:
    """The checkpoint in another format. The work is done on `device`, a GPU by default; results are on the CPU."""
    format, device = full_name(format), device or quantizing_device()
    sources = layer_values(reading, {})
    shapes = shapes_of(sources)
    chosen = {name: sources[name] for name in sorted(chosen_layers(shapes, reading.tensors))}
    conversions = {
        name: conversion_to(layer_format, sources[name], device, fused_parts(name, shapes))
        for name, layer_format in _formats(format, chosen, shapes).items()
    }
    planned = with_conversions(reading, conversions)
    if not chosen:
        planned.warnings.append(Notice("None of its layers is one that can safely be quantized."))
    return replace(planned, evidence=[*reading.evidence, f"{len(chosen)} of its layers become {format} as they load."])
