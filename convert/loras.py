"""LoRA files as patches to a checkpoint's tensors, without ComfyUI. Every tensor is applied, or it is an error."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from ..loaders.errors import CheckpointError, shortened
from ..loaders.families.tables import FAMILIES, Family
from ..loaders.files.checkpoint import Checkpoint
from ..loaders.quantize.rules import PREFIXES, Shapes, fused_parts
from ..loaders.quantize.values import RowPatch, layer_values
from ..loaders.spec import Reading

Load = Callable[[], torch.Tensor]

_ROLES = {
    "down": r"lora_down\.weight|lora_A(?:\.default)?(?:\.weight)?|lora\.down\.weight|lora_linear_layer\.down\.weight",
    "up": r"lora_up\.weight|lora_B(?:\.default)?(?:\.weight)?|lora\.up\.weight|lora_linear_layer\.up\.weight",
    "alpha": "alpha",
    "diff": "diff",
    "diff_b": r"diff_b|lora_B(?:\.default)?\.bias",
    "diff_m": "diff_m",
}
_KEY = re.compile(r"(?P<module>.+)\.(?:" + "|".join(f"(?P<{role}>{ending})" for role, ending in _ROLES.items()) + ")")
_LORA_PREFIXES = (*PREFIXES, "base_model.model.", "unet.", "lora_unet_", "lora_transformer_", "lycoris_")
_TARGET_SUFFIXES = {"diff_b": (".bias",), "diff_m": (".modulation",)}
_WEIGHT_SUFFIXES = (".weight", ".scale", "")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass(frozen=True)
class Lora:
    path: Path
    strength: float = 1.0


@dataclass(frozen=True)
class _Place:
    """Where a LoRA's module lands in the model."""

    module: str
    rows: range | None = None  # Of a fused layer.
    swapped: bool = False  # Diffusers has this layer's halves the other way round.


@dataclass(frozen=True)
class _Term:
    rows: range
    swapped: bool
    gain: float
    up: Load  # Or the whole difference, if there is no `down`.
    down: Load | None

    def add_to(self, values: torch.Tensor, rows: slice) -> None:
        first, last = max(rows.start, self.rows.start), min(rows.stop, self.rows.stop)
        if first >= last:
            return
        index = torch.arange(first, last) - self.rows.start
        if self.swapped:
            index = (index + len(self.rows) // 2) % len(self.rows)
        change = self.up().reshape(len(self.rows), -1)[index].to(values.device).float()
        if self.down is not None:
            change = change @ self.down().flatten(1).to(values.device, torch.float32)
        part = values[first - rows.start : last - rows.start]
        part.add_(change.view_as(part), alpha=self.gain)


def _add_terms(terms: Sequence[_Term], values: torch.Tensor, rows: slice) -> None:
    for term in terms:
        term.add_to(values, rows)


def _diffusers_aliases(family: Family, names: list[tuple[str, str]], matrices: Shapes) -> Iterator[tuple[str, _Place]]:
    theirs = defaultdict(list)
    for row, original in family.names.items():
        theirs[original].append(row)
    for name, module in names:
        rows = theirs.get(name) or theirs.get(_NUMBER.sub("#", name, count=1), [])
        heights = fused_parts(module, matrices) if len(rows) > 1 and module in matrices else (0,)
        number = _NUMBER.search(name)
        for index, row in enumerate(rows if len(heights) == len(rows) else []):
            part = range(sum(heights[:index]), sum(heights[: index + 1])) or None
            yield row.replace("#", number[0] if number else ""), _Place(module, part, name in family.swapped)


class _Model:
    def __init__(self, reading: Reading) -> None:
        self.shapes = {key: spec.shape for key, spec in reading.tensors.items() if spec.dtype.is_floating_point}
        self.shapes |= {f"{name}.weight": source.shape for name, source in layer_values(reading, {}).items()}
        matrices = {key.removesuffix(".weight"): (s[0], s[1]) for key, s in self.shapes.items() if len(s) == 2}
        modules = sorted({name for key in self.shapes for name in (key, key.rpartition(".")[0])})
        names = [(m.removeprefix(prefix), m) for prefix in PREFIXES for m in modules if m.startswith(prefix)]
        aliases = [(name, _Place(module)) for name, module in names]
        aliases += [alias for family in FAMILIES for alias in _diffusers_aliases(family, names, matrices)]
        # The first of two aliases wins. Dots count as underscores, since Kohya's keys have only those.
        self._places = {alias.replace(".", "_"): place for alias, place in reversed(aliases)}

    def find(self, module: str, role: str) -> tuple[str, _Place] | None:
        """The key that this tensor of a LoRA changes."""
        for prefix in (prefix for prefix in _LORA_PREFIXES if module.startswith(prefix)):
            if place := self._places.get(module.removeprefix(prefix).replace(".", "_")):
                for suffix in _TARGET_SUFFIXES.get(role, _WEIGHT_SUFFIXES):
                    if self.shapes.get(place.module + suffix):
                        return place.module + suffix, place
        return None


def _terms(lora: Lora, model: _Model) -> list[tuple[str, _Term]]:
    file = Checkpoint(lora.path)
    tensors = {key: (entry.shape, partial(file.tensor, entry)) for key, entry in file.entries.items()}
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(tensors):
        if found := _KEY.fullmatch(key):
            modules[found["module"]][found.lastgroup or ""] = key

    terms, used = [], set()
    for module, keys in modules.items():
        for role in ("up", "diff", "diff_b", "diff_m"):
            target = model.find(module, role) if role in keys and (role != "up" or "down" in keys) else None
            if target is None:
                continue
            key, place = target
            rows, width = place.rows or range(model.shapes[key][0]), math.prod(model.shapes[key][1:])
            (shape, up), down, gain = tensors[keys[role]], None, lora.strength
            fits = math.prod(shape) == len(rows) * width and (len(shape) < 2 or shape[0] == len(rows))
            if role == "up":
                down_shape, down = tensors[keys["down"]]
                rank = math.prod(shape[1:])
                fits = (shape[:1], down_shape[:1], math.prod(down_shape[1:])) == ((len(rows),), (rank,), width)
                fits = fits and rank > 0 and len(down_shape) > 1
                used.add(keys["down"])
                if fits and "alpha" in keys and math.prod(tensors[keys["alpha"]][0]) == 1:
                    gain *= tensors[keys["alpha"]][1]().item() / rank
                    used.add(keys["alpha"])
            if not fits:
                cause = f"Its {shortened(keys[role])} does not fit a tensor of shape {model.shapes[key]}."
                raise CheckpointError(lora.path, cause, "Use a LoRA that was made for this model and size.", key)
            if not math.isfinite(gain) or not all(load().float().isfinite().all() for load in (up, down or up)):
                raise CheckpointError(lora.path, "It holds NaN or infinite values.", "Use another LoRA.", module)
            used.add(keys[role])
            terms.append((key, _Term(rows, place.swapped, gain, up, down)))

    if unused := sorted(set(tensors) - used):
        cause = f"{len(unused)} of its {len(tensors)} tensors, such as {shortened(unused[0])}, cannot be merged."
        remedy = (
            "Use a plain LoRA made for this model. For DoRA, LoKr, LoHa or text encoder keys, merge with ComfyUI's "
            "LoRA and ModelSave nodes, and convert that file."
        )
        raise CheckpointError(lora.path, cause, remedy)
    return terms


def lora_patches(reading: Reading, loras: Sequence[Lora]) -> dict[str, RowPatch]:
    """By the key that each changes."""
    by_key = defaultdict(list)
    model = _Model(reading)
    for lora in loras:
        if not math.isfinite(lora.strength):
            raise ValueError(f"The strength of {lora.path} must be a finite number, not {lora.strength}.")
        for key, term in _terms(lora, model):
            if term.gain:
                by_key[key].append(term)
    return {key: partial(_add_terms, terms) for key, terms in by_key.items()}
