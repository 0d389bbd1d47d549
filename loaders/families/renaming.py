"""Gives a checkpoint that has diffusers' names the original names, which ComfyUI and the wrapper load."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ..checkpoint import Checkpoint, KitchenLayerSpec, LayerSpec, LowRankSpec, Notice, TensorSpec
from ..errors import CheckpointError, list_briefly
from ..files.header import ASK_AUTHOR
from . import FAMILIES
from .family import Family, Naming, Spec, look_up
from .joining import SMOOTHING, join, joined_term, shape_of, with_term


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
