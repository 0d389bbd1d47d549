"""Gives a checkpoint that has diffusers' names the original names, which ComfyUI and the wrapper load."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import torch

from ...ops.rows import concat_rows, fused_scheme, swap_halves, swapped_scheme
from ..checkpoint import Checkpoint, KitchenLayerSpec, LayerSpec, LowRankSpec, Notice, TensorSpec
from ..errors import CheckpointError, list_briefly
from ..files.header import ASK_AUTHOR
from ..reading.canonical import float_values
from . import FAMILIES
from .family import Family, Naming, Spec, look_up


def _find_family(specs: dict[str, Spec]) -> tuple[Family, Naming, str] | None:
    """The family, diffusers' names for it, and the file's prefix."""
    for family in FAMILIES:
        if family.renaming is None or family.diffusers is None:
            continue
        signature = family.renaming.signature
        for prefix in (key.removesuffix(signature[0]) for key in specs if key.endswith(signature[0])):
            if prefix[-1:] in ("", ".") and all(prefix + key in specs for key in signature):
                return family, family.diffusers, prefix
    return None


def _renamed_terms(
    checkpoint: Checkpoint, specs: dict[str, Spec], stored_names: dict[str, tuple[str, ...]], swapped: set[str]
) -> dict[str, LowRankSpec]:
    """SVDQuant's low-rank terms, under their layers' new names."""
    left, renamed = dict(checkpoint.low_rank), {}
    for name, parts in stored_names.items():
        terms = [left.pop(part, None) for part in parts]
        if len(terms) == 1 and terms[0] and name not in swapped:
            renamed[name] = terms[0]
        elif any(terms):
            shapes = [shape_of(specs[f"{part}.weight"]) for part in parts]
            renamed[name] = joined_term(terms, shapes, name in swapped)
    return left | renamed


def native_names(checkpoint: Checkpoint) -> Checkpoint:
    """Any other reading is returned as it is."""
    specs: dict[str, Spec] = {f"{name}.weight": spec for name, spec in (checkpoint.layers | checkpoint.foreign).items()}
    specs |= checkpoint.tensors
    found = _find_family(specs)
    if found is None:
        return checkpoint
    family, naming, prefix = found
    # A pipeline's name for the model means nothing to the hosts.
    new_prefix = "" if prefix == "transformer." and all(key.startswith(prefix) for key in specs) else prefix

    renamed: dict[str, Spec] = {}
    modules: dict[str, dict[str, dict[str, Spec]]] = {}  # By original name, then table row, then suffix.
    stored_names: dict[str, tuple[str, ...]] = {}
    module_names = {}  # The file's own, by original name and table row.
    for key, spec in specs.items():
        name = key.removeprefix(prefix)
        module, _, suffix = name.rpartition(".")
        if not key.startswith(prefix):
            renamed[key] = spec
        elif whole := look_up(naming.names, name):
            renamed[new_prefix + whole[1]] = spec
        elif part := look_up(naming.names, module):
            modules.setdefault(part[1], {}).setdefault(part[0], {})[suffix] = spec
            module_names[part[1], part[0]] = prefix + module
        else:
            renamed[new_prefix + name] = spec
            if suffix == "weight":
                stored_names[new_prefix + module] = (prefix + module,)

    position, part_count = {row: index for index, row in enumerate(naming.names)}, Counter(naming.names.values())
    decoded = []
    for name, rows in modules.items():
        in_order = sorted(rows, key=position.__getitem__)
        parts = [rows[row] for row in in_order]
        stored_names[new_prefix + name] = tuple(module_names[name, row] for row in in_order)
        if len(parts) < part_count[naming.names[next(iter(rows))]]:
            raise CheckpointError(checkpoint.path, "One of the layers that make it up is missing.", ASK_AUTHOR, name)
        tensors = parts[0]
        if len(parts) > 1 or name in naming.swapped:
            packed = any(isinstance(part.get("weight"), (LayerSpec, KitchenLayerSpec)) for part in parts)
            tensors = join(checkpoint, name, parts, name in naming.swapped)
            if packed and isinstance(tensors["weight"], TensorSpec):
                decoded.append(name)
        renamed.update({f"{new_prefix}{name}.{suffix}": spec for suffix, spec in tensors.items()})
    if family.renaming and family.renaming.finish:
        family.renaming.finish(renamed, new_prefix)

    terms = _renamed_terms(checkpoint, specs, stored_names, {new_prefix + name for name in naming.swapped})
    for name in list(terms):
        weight = renamed.get(f"{name}.weight")
        if isinstance(weight, TensorSpec) and f"{name}.{SMOOTHING}" not in renamed:
            renamed[f"{name}.weight"] = with_term(weight, terms.pop(name))

    warnings = list(checkpoint.warnings)
    if decoded:
        names = list_briefly(decoded)
        message = f"{names}: loaded unquantized, since the parts that ComfyUI fuses differ in format or smoothing."
        warnings.append(Notice(message, "The result is right, but takes more memory and time."))
    return replace(
        checkpoint,
        layers={key.removesuffix(".weight"): spec for key, spec in renamed.items() if isinstance(spec, LayerSpec)},
        foreign={
            key.removesuffix(".weight"): spec for key, spec in renamed.items() if isinstance(spec, KitchenLayerSpec)
        },
        tensors={key: spec for key, spec in renamed.items() if isinstance(spec, TensorSpec)},
        evidence=[
            *checkpoint.evidence,
            f"Its keys are diffusers' names for {family.name}, and load under the original ones.",
        ],
        warnings=warnings,
        stored_names=stored_names,
        low_rank=terms,
    )


SMOOTHING = "pre_quant_scale"


def shape_of(spec: Spec) -> tuple[int, ...]:
    return spec.scheme.shape if isinstance(spec, LayerSpec) else spec.shape


def _values(spec: Spec, smoothing: Spec | None = None) -> torch.Tensor:
    values = float_values(spec)
    return values if smoothing is None else values.float() * _values(smoothing).float()


def _join_floats(parts: list[Spec], smoothings: list[Spec | None], swap: bool) -> TensorSpec:
    shape = (sum(shape_of(part)[0] for part in parts), *shape_of(parts[0])[1:])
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


def join(checkpoint: Checkpoint, name: str, parts: list[dict[str, Spec]], swap: bool) -> dict[str, Spec]:
    """One module's tensors by suffix, from those of its parts."""
    smoothings = [part.pop(SMOOTHING, None) for part in parts]
    joined: dict[str, Spec] = {}
    for suffix in dict.fromkeys(suffix for part in parts for suffix in part):
        specs = [part[suffix] for part in parts if suffix in part]
        shapes = [shape_of(spec) for spec in specs]
        if len(specs) < len(parts) or not all(shapes) or len({shape[1:] for shape in shapes}) > 1:
            cause = f"The {suffix} of one of its parts is missing, or differs in shape from the others."
            raise CheckpointError(checkpoint.path, cause, ASK_AUTHOR, name)
        folded: list[Spec | None] = [None] * len(parts)
        if suffix == "weight" and not _alike(smoothings):
            folded = smoothings
        elif suffix == "weight" and smoothings[0] is not None:
            joined[SMOOTHING] = smoothings[0]
        joined[suffix] = (None if any(folded) else _join_packed(specs, swap)) or _join_floats(specs, folded, swap)
    return joined


def joined_term(terms: list[LowRankSpec | None], shapes: list[tuple[int, ...]], swap: bool) -> LowRankSpec:
    """Each part's term acts on that part's rows alone."""

    def load() -> tuple[torch.Tensor, torch.Tensor]:
        downs, ups = [], []
        for term, shape in zip(terms, shapes, strict=True):
            if term is None:
                ups.append(torch.zeros(shape[0], 0))
            else:
                down, up = term.load()
                downs.append(down)
                ups.append(up)
        up = torch.block_diag(*ups)
        return torch.cat(downs), up.roll(-(len(up) // 2), 0) if swap else up

    given = [term for term in terms if term is not None]
    return LowRankSpec(sum(term.rank for term in given), sum(term.nbytes for term in given), load)


def with_term(weight: TensorSpec, term: LowRankSpec) -> TensorSpec:
    """For a layer that had to be decoded, and so has no codes for its low-rank term to go beside."""

    def load() -> torch.Tensor:
        down, up = term.load()
        values = weight.load().to(torch.float32, copy=True)
        values[: len(up), : down.shape[1]] += up @ down
        return values

    return replace(weight, dtype=torch.float32, load=load, decoded=True)
