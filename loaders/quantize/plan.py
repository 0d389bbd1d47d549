"""The format that each layer gets, and a `Checkpoint` whose layers are quantized as they load.

Its schemes and sizes are known at once, and it holds no weight.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from ...ops.formats import PER_CHANNEL
from ...ops.quantize import BLOCK_WIDTH, scheme_for
from ...ops.scheme import Scheme
from ..checkpoint import Checkpoint, LayerSpec, Notice
from ..errors import CheckpointError, list_briefly
from ..families.family import fused_parts
from ..quantize_formats import DEFAULT_MIX, MIXED, MIXES, PER_PART, full_name
from . import mixed
from .integer import LABELS, IntegerConversion, format_for_width, kitchen_runs, stored_format
from .layer import Conversion
from .rules import Role, is_large, layer_roles, main_family
from .values import LayerValues, layer_values, shapes_of

# A sensitive layer can have these, which are as fine as fp8-tensor. Any other gives way to it.
_FINE_ENOUGH = ("fp8-channel", "fp8-block", "mxfp8")


@dataclass(frozen=True)
class Target:
    format: str
    exact_inputs: bool = False  # Its activations are to stay unquantized.
    only_if_lossless: bool = False  # Unless its codes can be kept, it is not to be quantized at all.


def default_target(format: str, role: Role | None, source: LayerValues) -> Target | None:
    """None leaves the layer out."""
    if role is Role.BULK:
        return Target(format)
    if role is not Role.SENSITIVE or not is_large(source.shape):
        return None
    if format == stored_format(source) and source.is_narrow:  # More bits would bring nothing back.
        return Target(format)
    return Target(format if format in _FINE_ENOUGH else "fp8-tensor", exact_inputs=True)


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
    format = format_for_width(target.format, source.shape[1])
    if format in LABELS:
        return IntegerConversion(source, format, device, target.exact_inputs)
    parts = parts if format == PER_PART and len(parts) > 1 else ()
    scheme = _scheme(format, source.matrix_shape, parts, block_width)
    scheme = replace(scheme, full_precision=target.exact_inputs or source.asks_exact_inputs)
    conversion = Conversion(source, scheme, search=True, device=device, parts=parts)
    if not isinstance(source.spec, LayerSpec):
        return conversion
    with_old_codes = replace(conversion, scheme=replace(scheme, codes=source.spec.scheme.codes))
    return with_old_codes if with_old_codes.repacks else conversion


def without_layers(checkpoint: Checkpoint, names: Iterable[str]) -> Checkpoint:
    """A copy that lacks these layers' weights, in whatever form, and has tables of its own."""
    layers, kitchen, tensors = dict(checkpoint.layers), dict(checkpoint.kitchen_layers), dict(checkpoint.tensors)
    low_rank = dict(checkpoint.low_rank)
    for name in names:
        for table in (layers, kitchen, low_rank):
            table.pop(name, None)
        for suffix in ("weight", "pre_quant_scale"):
            tensors.pop(f"{name}.{suffix}", None)
    return replace(checkpoint, layers=layers, kitchen_layers=kitchen, tensors=tensors, low_rank=low_rank)


def with_conversions(checkpoint: Checkpoint, conversions: Mapping[str, AnyConversion]) -> Checkpoint:
    """The checkpoint with these layers in place of its own."""
    planned = without_layers(checkpoint, conversions)
    for name, conversion in conversions.items():
        spec = conversion.spec()
        if isinstance(spec, LayerSpec):
            planned.layers[name] = spec
        else:
            planned.kitchen_layers[name] = spec
        planned.tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in conversion.tensors().items()}
    warnings = list(checkpoint.warnings)
    if again := [name for name, each in conversions.items() if each.source.is_quantized and not each.repacks]:
        message = f"{list_briefly(again)}: quantized before, so two rounding errors add up."
        warnings.append(Notice(message, "Start from a 16-bit file if there is one."))
    return replace(planned, warnings=warnings)


def _targets(format: str, sources: Mapping[str, LayerValues], roles: Mapping[str, Role]) -> dict[str, Target]:
    most, wider = MIXES[DEFAULT_MIX] if format == MIXED else (format, format)
    targets = {name: target for name in sources if (target := default_target(most, roles.get(name), sources[name]))}
    if format == MIXED:
        bulk = {name: sources[name] for name in targets if roles[name] is Role.BULK}
        gains = mixed.guessed_gains(shapes_of(bulk))
        targets |= dict.fromkeys(mixed.default_choice(bulk, gains), Target(wider))
    return targets


def quantized(checkpoint: Checkpoint, format: str, *, device: torch.device | None = None) -> Checkpoint:
    """The checkpoint in another format. The work is done on `device`, a GPU by default; results are on the CPU."""
    format, device = full_name(format), device or quantizing_device()
    if not kitchen_runs(format):
        cause = f"It cannot be quantized to {format}, which needs a newer comfy-kitchen: 0.2.36 or later."
        raise CheckpointError(checkpoint.path, cause, "Update ComfyUI, or pick w4a8 or int8-convrot.")
    sources = layer_values(checkpoint, {})
    shapes = shapes_of(sources)
    family, targets = main_family(shapes), _targets(format, sources, layer_roles(shapes, checkpoint.tensors))
    conversions = {
        name: conversion_to(target, sources[name], device, fused_parts(name, shapes, family))
        for name, target in targets.items()
        if not (name in checkpoint.low_rank and format in ("nvfp4", MIXED))  # SVDQuant's layers are NVFP4 already.
    }
    planned = with_conversions(checkpoint, conversions)
    if not targets:
        planned.warnings.append(Notice("None of its layers is one that can safely be quantized."))
    evidence = [*checkpoint.evidence, f"{len(targets)} of its layers become {format} as they load."]
    return replace(planned, evidence=evidence, quantized_on_load=not all(each.repacks for each in conversions.values()))
