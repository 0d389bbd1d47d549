"""Gives a file the names that a module has, where one uses diffusers' and the other a model's original ones."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from ...loaders.checkpoint import Checkpoint, KitchenLayerSpec, LayerSpec, LowRankSpec, TensorSpec
from ...loaders.errors import CheckpointError
from ...loaders.families import FAMILIES
from ...loaders.families.family import Naming, Spec, look_up
from ...loaders.families.renaming import SMOOTHING, native_names, shape_of
from ...ops.rows import rows_scheme, take_rows
from ...ops.tensor.kitchen import kitchen_rows

WRONG_MODEL = "Check that the file was made for this model."

Shapes = Mapping[str, tuple[int, ...]]  # Of the module's tensors, by key.
Runs = tuple[range, ...]


def specs_of(checkpoint: Checkpoint) -> dict[str, Spec]:
    weights: dict[str, Spec] = {
        f"{name}.weight": spec for name, spec in (checkpoint.layers | checkpoint.foreign).items()
    }
    return weights | checkpoint.tensors


def with_specs(checkpoint: Checkpoint, specs: Mapping[str, Spec]) -> Checkpoint:
    return replace(
        checkpoint,
        layers={key.removesuffix(".weight"): spec for key, spec in specs.items() if isinstance(spec, LayerSpec)},
        foreign={
            key.removesuffix(".weight"): spec for key, spec in specs.items() if isinstance(spec, KitchenLayerSpec)
        },
        tensors={key: spec for key, spec in specs.items() if isinstance(spec, TensorSpec)},
    )


def file_prefix(keys: Collection[str], wanted: Collection[str]) -> str:
    """What the file puts before the module's own names, such as "model.diffusion_model."."""
    votes: Counter[str] = Counter({"": 0})
    for key in keys:
        starts = [0, *(index + 1 for index, letter in enumerate(key) if letter == ".")]
        votes.update(key[:start] for start in starts if key[start:] in wanted)
    return max(votes, key=lambda prefix: (votes[prefix], -len(prefix)))


def _matches(checkpoint: Checkpoint, wanted: Collection[str]) -> int:
    specs = specs_of(checkpoint)
    prefix = file_prefix(specs, wanted)
    return sum(prefix + key in specs for key in wanted)


def named_for(checkpoint: Checkpoint, shapes: Shapes) -> Checkpoint:
    """Whichever naming of the file has most of the module's keys. Fused layers are split or joined, codes untouched."""
    matches = _matches(checkpoint, shapes)
    if matches == len(shapes):
        return checkpoint
    for family in FAMILIES:
        if family.renaming and family.diffusers and all(key in shapes for key in family.renaming.signature):
            if any(key.endswith(family.renaming.signature[-1]) for key in specs_of(checkpoint)):
                return checkpoint  # It has diffusers' names already, some of which are also original ones.
            renamed = _Splitter(checkpoint, family.diffusers, shapes).renamed(family.name)
            break
    else:
        renamed = native_names(checkpoint)
    return renamed if _matches(renamed, shapes) > matches else checkpoint


@dataclass(frozen=True)
class _Part:
    """One of the module's tensors, as all or some of the rows of one of the file's."""

    key: str
    position: int  # Among the parts of a fused layer.
    swapped: bool = False


class _Splitter:
    def __init__(self, checkpoint: Checkpoint, naming: Naming, shapes: Shapes) -> None:
        self._reading, self._shapes, self._specs = checkpoint, shapes, specs_of(checkpoint)
        self._parts: dict[str, list[_Part]] = defaultdict(list)  # By original key.
        positions = {row: index for index, row in enumerate(naming.names)}
        for key in shapes:
            module, _, suffix = key.rpartition(".")
            if whole := look_up(naming.names, key):
                self._parts[whole[1]].append(_Part(key, 0))
            elif row := look_up(naming.names, module):
                self._parts[f"{row[1]}.{suffix}"].append(_Part(key, positions[row[0]], row[1] in naming.swapped))
            else:
                self._parts[key].append(_Part(key, 0))
        self._prefix = file_prefix(self._specs, self._parts)
        # The parts of a layer load one after the other, and loading it may mean quantizing it.
        self._load: Callable[..., Any] = lru_cache(maxsize=1)(lambda key, *args: self._specs[key].load(*args))

    def _stored_key(self, original: str) -> str:
        key = self._prefix + original
        if key not in self._specs and key.endswith(".scale"):  # Newer ComfyUI files call a norm's scale its weight.
            return key.removesuffix("scale") + "weight"
        return key

    def renamed(self, family: str) -> Checkpoint:
        specs, terms, used = {}, {}, set()
        for original, parts in self._parts.items():
            stored = self._stored_key(original)
            if stored not in self._specs:
                continue
            layer = stored.removesuffix(".weight")
            smoothing = f"{layer}.{SMOOTHING}"
            used |= {stored, smoothing}
            for key, runs in self._rows(stored, parts).items():
                specs[key] = self._whole(stored, key) if runs is None else self._cut(stored, runs)
                if smoothing in self._specs:
                    specs[key.removesuffix("weight") + SMOOTHING] = self._specs[smoothing]
                if term := self._reading.low_rank.get(layer):
                    terms[key.removesuffix(".weight")] = term if runs is None else _cut_term(term, runs)
        # Diffusers works out Wan Animate's fixed blur kernels itself.
        unused = {key: spec for key, spec in self._specs.items() if key not in used and not key.endswith(".0.kernel")}
        evidence = [*self._reading.evidence, f"Its keys are {family}'s original ones, and load under diffusers' names."]
        return replace(with_specs(self._reading, unused | specs), low_rank=terms, evidence=evidence)

    def _rows(self, stored: str, parts: list[_Part]) -> dict[str, Runs | None]:
        if len(parts) == 1 and not parts[0].swapped:
            return {parts[0].key: None}
        runs: dict[str, Runs | None] = {}
        stop = 0
        for part in sorted(parts, key=lambda part: part.position):
            start, stop = stop, stop + self._shapes[part.key][0]
            middle = (start + stop) // 2
            runs[part.key] = (range(middle, stop), range(start, middle)) if part.swapped else (range(start, stop),)
        if (shape := shape_of(self._specs[stored]))[:1] != (stop,):
            cause = f"Its shape is {list(shape)}, but the model's layers for it have {stop} rows."
            raise CheckpointError(self._reading.path, cause, WRONG_MODEL, stored.removesuffix(".weight"))
        return runs

    def _whole(self, stored: str, key: str) -> Spec:
        spec, shape = self._specs[stored], self._shapes[key]
        if isinstance(spec, TensorSpec) and spec.shape == (1, *shape, 1, 1):  # Diffusers flattens Animate's biases.
            return replace(spec, shape=shape, load=lambda: self._load(stored).reshape(shape))
        return spec

    def _cut(self, stored: str, runs: Runs) -> Spec:
        spec, rows = self._specs[stored], _indices(runs)
        shape = (len(rows), *shape_of(spec)[1:])
        nbytes = spec.nbytes * len(rows) // shape_of(spec)[0]
        if isinstance(spec, LayerSpec):
            return LayerSpec(rows_scheme(spec.scheme, runs), nbytes, lambda: take_rows(self._load(stored), runs))
        if isinstance(spec, KitchenLayerSpec):
            return replace(
                spec, shape=shape, nbytes=nbytes, load=lambda dtype: kitchen_rows(self._load(stored, dtype), rows)
            )
        return TensorSpec(shape, spec.dtype, nbytes, lambda: self._load(stored)[rows], spec.decoded)


def _indices(runs: Runs) -> torch.Tensor:
    return torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in runs])


def _cut_term(term: LowRankSpec, runs: Runs) -> LowRankSpec:
    def load() -> tuple[torch.Tensor, torch.Tensor]:
        down, up = term.load()
        return down, up[_indices(runs)]

    return LowRankSpec(term.rank, term.nbytes, load)
