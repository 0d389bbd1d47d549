"""Gives a diffusers-named Wan or Flux the original names, which ComfyUI and the wrapper load."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

import torch

from ...ops.fuse import concat_rows, fused_scheme, swap_halves, swapped_scheme
from ..errors import CheckpointError, list_briefly
from ..files.header import ASK_AUTHOR
from ..reading.canonical import float_values
from ..spec import ForeignLayer, LayerSpec, Notice, Reading, TensorSpec
from .tables import FAMILIES, MOTION_BLOCKS, MOTION_CONVS, Family

Spec = LayerSpec | ForeignLayer | TensorSpec

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_SMOOTHING = "pre_quant_scale"
_BLUR_TAPS = (0.125, 0.375, 0.375, 0.125)


def _find_family(specs: dict[str, Spec]) -> tuple[Family, str] | None:
    """The family and its prefix."""
    for family in FAMILIES:
        for prefix in (key.removesuffix(family.signature[0]) for key in specs if key.endswith(family.signature[0])):
            if prefix[-1:] in ("", ".") and all(prefix + key in specs for key in family.signature):
                return family, prefix
    return None


def _look_up(family: Family, name: str) -> tuple[str, str] | None:
    """The table's row for this name, and the original name."""
    if name in family.names:
        return name, family.names[name]
    if (number := _NUMBER.search(name)) and (row := _NUMBER.sub("#", name, count=1)) in family.names:
        return row, family.names[row].replace("#", number[0])
    return None


def _shape(spec: Spec) -> tuple[int, ...]:
    return spec.scheme.shape if isinstance(spec, LayerSpec) else spec.shape


def _values(spec: Spec, smoothing: Spec | None = None) -> torch.Tensor:
    values = float_values(spec)
    return values if smoothing is None else values.float() * _values(smoothing).float()


def _join_floats(parts: list[Spec], smoothings: list[Spec | None], swap: bool) -> TensorSpec:
    shape = (sum(_shape(part)[0] for part in parts), *_shape(parts[0])[1:])
    kinds = {part.dtype if isinstance(part, TensorSpec) and not part.decoded else None for part in parts}
    dtype = None if len(kinds) > 1 or any(smoothings) else kinds.pop()

    def load() -> torch.Tensor:
        joined = torch.cat([_values(*pair).to(dtype or torch.float32) for pair in zip(parts, smoothings, strict=True)])
        return joined.roll(-(shape[0] // 2), 0) if swap else joined

    nbytes = torch.Size(shape).numel() * (dtype or torch.bfloat16).itemsize
    return TensorSpec(shape, dtype or torch.float32, nbytes, load, decoded=dtype is None)


def _join_packed(parts: list[Spec], swap: bool) -> LayerSpec | None:
    layers = [part for part in parts if isinstance(part, LayerSpec)]
    scheme = fused_scheme([layer.scheme for layer in layers]) if len(layers) == len(parts) else None
    if scheme is None:
        return None
    if swap:
        scheme = swapped_scheme(scheme)
    scales = scheme.grid[0] * scheme.grid[1] - sum(layer.scheme.grid[0] * layer.scheme.grid[1] for layer in layers)
    nbytes = sum(layer.nbytes for layer in layers) + 4 * scales
    if swap:
        return LayerSpec(scheme, nbytes, lambda: swap_halves(layers[0].load()))
    return LayerSpec(scheme, nbytes, lambda: concat_rows([layer.load() for layer in layers]))


def _alike(smoothings: list[Spec | None]) -> bool:
    given = [_values(each).float() for each in smoothings if each is not None]
    return not given or (len(given) == len(smoothings) and all(torch.equal(each, given[0]) for each in given))


def _join(reading: Reading, name: str, parts: list[dict[str, Spec]], swap: bool) -> dict[str, Spec]:
    """One module's tensors by suffix, from those of its parts."""
    smoothings = [part.pop(_SMOOTHING, None) for part in parts]
    joined: dict[str, Spec] = {}
    for suffix in dict.fromkeys(suffix for part in parts for suffix in part):
        specs = [part[suffix] for part in parts if suffix in part]
        shapes = [_shape(spec) for spec in specs]
        if len(specs) < len(parts) or not all(shapes) or len({shape[1:] for shape in shapes}) > 1:
            cause = f"The {suffix} of one of its parts is missing, or differs in shape from the others."
            raise CheckpointError(reading.path, cause, ASK_AUTHOR, name)
        folded: list[Spec | None] = [None] * len(parts)
        if suffix == "weight" and not _alike(smoothings):
            folded = smoothings
        elif suffix == "weight" and smoothings[0] is not None:
            joined[_SMOOTHING] = smoothings[0]
        joined[suffix] = (None if any(folded) else _join_packed(specs, swap)) or _join_floats(specs, folded, swap)
    return joined


def _restore_motion_encoder(specs: dict[str, Spec], prefix: str) -> None:
    """Diffusers flattens Animate's activation biases, and does not save its fixed blur kernels."""
    convs = prefix + MOTION_CONVS
    for key, spec in list(specs.items()):
        if key.startswith(convs) and key.endswith(".bias") and isinstance(spec, TensorSpec) and len(spec.shape) == 1:
            specs[key] = _as_channels(spec)
    blur = TensorSpec((4, 4), torch.float32, 64, lambda: torch.outer(*[torch.tensor(_BLUR_TAPS)] * 2))
    for block in MOTION_BLOCKS:
        if f"{convs}.{block}.skip.1.weight" in specs:
            specs[f"{convs}.{block}.conv2.0.kernel"] = specs[f"{convs}.{block}.skip.0.kernel"] = blur


def _as_channels(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=(1, *spec.shape, 1, 1), load=lambda: spec.load().view(1, -1, 1, 1))


def native_names(reading: Reading) -> Reading:
    """Any other reading is returned as it is."""
    specs: dict[str, Spec] = {f"{name}.weight": spec for name, spec in (reading.layers | reading.foreign).items()}
    specs |= reading.tensors
    found = _find_family(specs)
    if found is None:
        return reading
    family, prefix = found
    # A pipeline's name for the model means nothing to the hosts.
    new_prefix = "" if prefix == "transformer." and all(key.startswith(prefix) for key in specs) else prefix

    renamed: dict[str, Spec] = {}
    modules: dict[str, dict[str, dict[str, Spec]]] = {}  # By original name, then table row, then suffix.
    for key, spec in specs.items():
        name = key.removeprefix(prefix)
        module, _, suffix = name.rpartition(".")
        if not key.startswith(prefix):
            renamed[key] = spec
        elif whole := _look_up(family, name):
            renamed[new_prefix + whole[1]] = spec
        elif part := _look_up(family, module):
            modules.setdefault(part[1], {}).setdefault(part[0], {})[suffix] = spec
        else:
            renamed[new_prefix + name] = spec

    position, part_count = {row: index for index, row in enumerate(family.names)}, Counter(family.names.values())
    decoded = []
    for name, rows in modules.items():
        parts = [rows[row] for row in sorted(rows, key=position.__getitem__)]
        if len(parts) < part_count[family.names[next(iter(rows))]]:
            raise CheckpointError(reading.path, "One of the layers that make it up is missing.", ASK_AUTHOR, name)
        tensors = parts[0]
        if len(parts) > 1 or name in family.swapped:
            packed = any(isinstance(part.get("weight"), (LayerSpec, ForeignLayer)) for part in parts)
            tensors = _join(reading, name, parts, name in family.swapped)
            decoded += [name] * (packed and isinstance(tensors["weight"], TensorSpec))
        renamed.update({f"{new_prefix}{name}.{suffix}": spec for suffix, spec in tensors.items()})
    _restore_motion_encoder(renamed, new_prefix)

    warnings = list(reading.warnings)
    if decoded:
        names = list_briefly(decoded)
        message = f"{names}: loaded unquantized, since the parts that ComfyUI fuses differ in format or smoothing."
        warnings.append(Notice(message, "The result is right, but takes more memory and time."))
    return replace(
        reading,
        layers={key.removesuffix(".weight"): spec for key, spec in renamed.items() if isinstance(spec, LayerSpec)},
        foreign={key.removesuffix(".weight"): spec for key, spec in renamed.items() if isinstance(spec, ForeignLayer)},
        tensors={key: spec for key, spec in renamed.items() if isinstance(spec, TensorSpec)},
        evidence=[
            *reading.evidence,
            f"Its keys are diffusers' names for {family.name}, and load under the original ones.",
        ],
        warnings=warnings,
    )
