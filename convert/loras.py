"""Merging plain LoRAs without ComfyUI: W += strength * alpha / rank * up @ down.

Each tensor of a LoRA is applied, listed as unmatched, or an error.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import load_file

from ..loaders.checkpoint import Checkpoint, Notice
from ..loaders.errors import CheckpointError, shortened
from ..loaders.evidence.unfinished import refuse_unfinished_lora
from ..loaders.families import PREFIXES
from ..loaders.families.aliases import AliasTarget, aliases
from ..loaders.files.gguf_header import is_gguf
from ..loaders.files.model_files import ModelFiles
from ..loaders.files.shards import MODEL_SUFFIXES
from ..loaders.quantize.lora_files import KEY, Lora, Merge, declared_alphas
from ..loaders.quantize.rules import main_family, main_model, parts_pattern
from ..loaders.quantize.values import RowPatch, layer_values, shapes_of

# Kinds that are no sum of a weight and a change. Leaving such a key out would change what the others mean.
OTHER_KIND = re.compile(
    r"\.(?:dora_scale|lora_magnitude_vector|lora_mid|lokr_\w+|hada_\w+|oft_blocks|[ab][12]\.weight|set_weight"
    r"|reshape_weight)(?:\.|$)"
)
_LORA_PREFIXES = (
    *PREFIXES,
    *("base_model.model.", "unet.base_model.model.", "unet."),
    *("lora_unet_", "lora_unet__", "lora_prior_unet_", "lora_transformer_", "lycoris_"),
)
_TARGET_SUFFIXES = {"diff_b": (".bias",), "diff_m": (".modulation",)}
_WEIGHT_SUFFIXES = (".weight", ".scale", "")


class LoraTargets:
    def __init__(self, checkpoint: Checkpoint) -> None:
        matrices = shapes_of(layer_values(checkpoint, {}))
        self.shapes = {key: spec.shape for key, spec in checkpoint.tensors.items() if spec.dtype.is_floating_point}
        self.shapes |= {f"{name}.weight": shape for name, shape in matrices.items()}
        self._family = main_family(matrices)
        modules = sorted({name for key in self.shapes for name in (key, key.rpartition(".")[0])})
        self._places: dict[str, AliasTarget] = {}
        for among in (main_model(modules), modules):
            for alias, place in aliases(self._family, among, matrices):
                # Dots count as underscores, since Kohya's keys have only those.
                self._places.setdefault(alias.replace(".", "_"), place)

    def find(self, module: str, role: str) -> tuple[str, AliasTarget] | None:
        """The key that this tensor of a LoRA changes."""
        for prefix in (prefix for prefix in _LORA_PREFIXES if module.startswith(prefix)):
            if place := self._places.get(module.removeprefix(prefix).replace(".", "_")):
                for suffix in _TARGET_SUFFIXES.get(role, _WEIGHT_SUFFIXES):
                    if self.shapes.get(place.module + suffix):
                        return place.module + suffix, place
        return None

    def is_for_a_variant(self, key: str) -> bool:
        """Whether the key is for a part that only some models of this family have, as Wan I2V's image attention."""
        underscored = [word.replace("_", "[._]") for word in self._family.optional]
        return bool(parts_pattern(*underscored).search(key.replace("_", ".")))


Load = Callable[[], torch.Tensor]
Tensors = Mapping[str, tuple[tuple[int, ...], Load]]  # A LoRA's, by key: each one's shape, and its values.
HostMerger = Callable[[Checkpoint, Sequence[Lora]], Merge | None]


@dataclass(frozen=True)
class _RowChange:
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


def _add_terms(first: RowPatch | None, terms: Sequence[_RowChange], values: torch.Tensor, rows: slice) -> None:
    if first is not None:
        first(values, rows)
    for term in terms:
        term.add_to(values, rows)


class _Matching:
    """One LoRA's tensors, matched to the model's."""

    def __init__(self, lora: Lora, tensors: Tensors, targets: LoraTargets) -> None:
        self.lora, self.tensors, self.targets = lora, tensors, targets
        self.terms: list[tuple[str, _RowChange]] = []  # Each with the key that it changes.
        self.unused = set(tensors)
        self._merged_modules: set[str] = set()
        self.misfits: dict[str, str] = {}  # For a key whose shape is wrong, the model's key.
        modules: dict[str, dict[str, str]] = defaultdict(dict)
        for key in sorted(tensors):
            if found := KEY.fullmatch(key):
                modules[found["module"]][found.lastgroup or ""] = key
        for module, keys in modules.items():
            for role in ("up", "diff", "diff_b", "diff_m"):
                if role in keys and (role != "up" or "down" in keys):
                    self._match(module, role, keys)

    def _fits(self, role: str, keys: dict[str, str], height: int, width: int) -> bool:
        shape = self.tensors[keys[role]][0]
        if role != "up":
            return math.prod(shape) == height * width and (len(shape) < 2 or shape[0] == height)
        down, rank = self.tensors[keys["down"]][0], math.prod(shape[1:])
        return rank > 0 and len(down) > 1 and (shape[:1], down[0], math.prod(down[1:])) == ((height,), rank, width)

    def _match(self, module: str, role: str, keys: dict[str, str]) -> None:
        if (target := self.targets.find(module, role)) is None:
            return
        key, place = target
        shape = self.targets.shapes[key]
        rows = place.rows or range(shape[0])
        if not self._fits(role, keys, len(rows), math.prod(shape[1:])):
            self.misfits[keys[role]] = key
            return
        self.unused.remove(keys[role])
        self._merged_modules.add(module)
        (up_shape, up), down, gain = self.tensors[keys[role]], None, self.lora.strength
        if role == "up":
            down = self.tensors[keys["down"]][1]
            self.unused.remove(keys["down"])
            if "alpha" in keys and math.prod(self.tensors[keys["alpha"]][0]) == 1:
                gain *= self.tensors[keys["alpha"]][1]().item() / math.prod(up_shape[1:])
                self.unused.remove(keys["alpha"])
        if not math.isfinite(gain) or not all(load().float().isfinite().all() for load in (up, down or up)):
            raise CheckpointError(self.lora.path, "It holds NaN or infinite values.", "Use another LoRA.", module)
        self.terms.append((key, _RowChange(rows, place.swapped, gain, up, down)))

    def refuse_other_kinds(self, anywhere: bool) -> None:
        """After a host, only those count that belong to a module of which we would merge the rest."""
        others = sorted(filter(OTHER_KIND.search, self.unused))
        if others := [key for key in others if anywhere or OTHER_KIND.split(key)[0] in self._merged_modules]:
            cause = f"It is not a plain LoRA: some of its tensors, such as {shortened(others[0])}, cannot be merged."
            remedy = "The Convert to FP8/NVFP4 node takes DoRA, LoKr and LoHa, under the names that Load LoRA knows."
            raise CheckpointError(self.lora.path, cause, remedy)

    def refuse_unmatched(self) -> None:
        unmatched = sorted(key for key in self.unused if not self.targets.is_for_a_variant(key))
        remedy = "To merge the rest without them, as ComfyUI's Load LoRA does, pass --allow-unmatched."
        for key in (key for key in unmatched if key in self.misfits):
            cause = f"Its {shortened(key)} does not fit a tensor of shape {self.targets.shapes[self.misfits[key]]}."
            raise CheckpointError(self.lora.path, cause, remedy, self.misfits[key])
        if unmatched:
            cause = (
                f"{len(unmatched)} of its {len(self.tensors)} tensors, such as {shortened(unmatched[0])}, "
                "cannot be merged, since they match no layer."
            )
            raise CheckpointError(self.lora.path, cause, remedy)


def _tensors(lora: Lora, merge: Merge) -> Tensors:
    """Those that no host has taken."""
    if lora in merge.leftovers:
        return {key: (tuple(value.shape), value.clone) for key, value in merge.leftovers[lora][0].items()}
    file = ModelFiles(lora.path, load_file)  # Mapped, since a tensor is asked for again with each few rows.
    tensors = {key: (entry.shape, partial(file.tensor, entry)) for key, entry in file.entries.items()}
    alphas = declared_alphas(lora, file.metadata, {key: entry.shape for key, entry in file.entries.items()}, merge)
    return tensors | {key: ((), alpha.clone) for key, alpha in alphas.items()}


def _check_lora(lora: Lora) -> None:
    if not math.isfinite(lora.strength):
        raise ValueError(f"The strength of {lora.path} must be a finite number, not {lora.strength}.")
    if is_gguf(lora.path):
        raise CheckpointError(
            lora.path, "It is a GGUF file, which cannot be merged.", "Use the LoRA's .safetensors file."
        )
    if lora.path.suffix.lower() in MODEL_SUFFIXES:  # A host also takes pickles.
        with closing(ModelFiles(lora.path)) as file:
            downs = [key for key in file.entries if (found := KEY.fullmatch(key)) and found.lastgroup == "down"]
            refuse_unfinished_lora(file, downs)


def _gain_notice(lora: Lora, gains: list[float]) -> Notice:
    times = f"{gains[0]:.3g}" if len(gains) == 1 else f"{gains[0]:.3g} to {gains[-1]:.3g}"
    message = f"{lora.path.name} was merged with the alpha that it was trained with, which scales it by {times}."
    return Notice(message, "ComfyUI's Load LoRA may ignore that alpha, so a strength that you chose there can differ.")


def merge_loras(checkpoint: Checkpoint, loras: Sequence[Lora], allow_unmatched: bool, host: HostMerger | None) -> Merge:
    """A host goes first. We take what it leaves, since we know some names that it does not."""
    for lora in loras:
        _check_lora(lora)
    if not loras:
        return Merge(checkpoint)
    merge = (host(checkpoint, loras) if host else None) or Merge(checkpoint)
    targets, by_key = LoraTargets(merge.checkpoint), defaultdict(list)
    for lora in loras:
        matching = _Matching(lora, _tensors(lora, merge), targets)
        matching.refuse_other_kinds(anywhere=lora not in merge.leftovers)
        if not matching.terms and not (lora in merge.leftovers and merge.leftovers[lora][1]):
            example = shortened(min(matching.unused, default="an empty list"))
            cause = f"Its tensors, such as {example}, cannot be merged: none fits a layer."
            raise CheckpointError(lora.path, cause, f"Check that Load LoRA applies it to {checkpoint.path.name}.")
        if not allow_unmatched:
            matching.refuse_unmatched()
        merge.unmatched[lora.path.name] |= matching.unused - merge.added_keys[lora]
        for key, term in matching.terms:
            if term.gain:
                by_key[key].append(term)
    merge.notices += [_gain_notice(lora, gains) for lora, gains in merge.declared_gains.items()]
    merge.patches |= {key: partial(_add_terms, merge.patches.get(key), terms) for key, terms in by_key.items()}
    return merge
