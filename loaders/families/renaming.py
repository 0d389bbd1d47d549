"""Gives a checkpoint the original names, which ComfyUI and the wrapper load, or diffusers' names. No code changes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from ..checkpoint import Checkpoint, KitchenLayerSpec, LayerSpec, Notice, TensorSpec
from ..corrections import SMOOTHING
from ..errors import CheckpointError, list_briefly
from ..files.header import ASK_AUTHOR
from ..files.shards import owns_folder
from . import FAMILIES
from .family import Family, part_heights
from .naming import Config, DiffusersModel, Link, Naming, Translator, modules_of
from .rows import Piece, RowCutter, Spec, join, reshape

_CONFIG_FILE, _PIPELINE_FILE = "config.json", "model_index.json"


@dataclass(frozen=True)
class Match:
    """The model that some keys are of."""

    family: Family
    model: DiffusersModel
    prefix: str  # What the keys have before the model's names.


def specs_of(checkpoint: Checkpoint) -> dict[str, Spec]:
    """Every tensor by its key."""
    weights: dict[str, Spec] = {
        f"{name}.weight": spec for name, spec in (checkpoint.layers | checkpoint.kitchen_layers).items()
    }
    return weights | checkpoint.tensors


def find_diffusers_model(keys: Iterable[str]) -> Match | None:
    """For keys that are diffusers' names."""
    modules = modules_of(keys)
    for family in FAMILIES:
        for model in family.diffusers:
            if (prefix := model.find_prefix(modules, original=False)) is not None:
                return Match(family, model, prefix)
    return None


def find_original_model(checkpoint: Checkpoint) -> Match | None:
    """For a checkpoint that has the original names."""
    modules = modules_of(specs_of(checkpoint))
    for family in FAMILIES:
        for model in family.diffusers:
            is_marked = model.header_mark in checkpoint.metadata.get("config", "")
            if is_marked and (prefix := model.find_prefix(modules, original=True)) is not None:
                return Match(family, model, prefix)
    return None


def original_names(keys: Collection[str]) -> dict[str, str]:
    """The original name for each of these keys or layers. That is its own, unless they are diffusers' names."""
    names = {key: key for key in keys}
    if match := find_diffusers_model([*keys, *(f"{key}.weight" for key in keys)]):
        bare = [key.removeprefix(match.prefix) for key in keys if key.startswith(match.prefix)]
        translator = Translator(match.model.naming_for(modules_of(bare)), to_original=True)
        names |= {match.prefix + name: match.prefix + translator.find(name).targets[0] for name in bare}
    return names


def pieces_of(checkpoint: Checkpoint) -> dict[str, Piece]:
    """Every tensor by its key, and with each weight its smoothing and its low-rank term."""
    specs, pieces = specs_of(checkpoint), {}
    for layer in [key.removesuffix(".weight") for key in specs if key.endswith(".weight")]:
        smoothing = specs.pop(f"{layer}.{SMOOTHING}", None)
        pieces[f"{layer}.weight"] = Piece(specs.pop(f"{layer}.weight"), smoothing, checkpoint.low_rank.get(layer))
    return pieces | {key: Piece(spec) for key, spec in specs.items()}


def _with_pieces(checkpoint: Checkpoint, pieces: Mapping[str, Piece]) -> Checkpoint:
    result = replace(checkpoint, layers={}, kitchen_layers={}, tensors={}, low_rank={})
    for key, piece in pieces.items():
        layer = key.removesuffix(".weight")
        if isinstance(piece.spec, LayerSpec):
            result.layers[layer] = piece.spec
        elif isinstance(piece.spec, KitchenLayerSpec):
            result.kitchen_layers[layer] = piece.spec
        else:
            result.tensors[key] = piece.spec
        if isinstance(piece.smoothing, TensorSpec):
            result.tensors[f"{layer}.{SMOOTHING}"] = piece.smoothing
        if piece.low_rank is not None:
            result.low_rank[layer] = piece.low_rank
    return result


class _Renamer:
    """Takes one model's tensors through one direction of a table. All names here are without the file's prefix."""

    def __init__(self, path: Path, pieces: dict[str, Piece], family: Family) -> None:
        self._path, self._pieces, self._family, self._cutter = path, pieces, family, RowCutter()
        self._shapes = {
            key.removesuffix(".weight"): (piece.shape[0], piece.shape[1])
            for key, piece in pieces.items()
            if len(piece.shape) == 2
        }
        self.sources: dict[str, tuple[str, ...]] = {}  # The old keys of each new one.
        self.decoded: list[str] = []  # The new names of layers that could not stay packed.

    def rename(self, translator: Translator) -> dict[str, Piece]:
        renamed: dict[str, Piece] = {}
        for link in dict.fromkeys(map(translator.find, self._pieces)):
            was_packed = any(self._pieces[key].is_packed for key in link.sources if key in self._pieces)
            for key, piece in zip(link.targets, self._follow(link), strict=True):
                if key in renamed:
                    raise self._error(key, "The file has it twice, under two libraries' names.")
                renamed[key], self.sources[key] = piece, link.sources
                if was_packed and not piece.is_packed:
                    self.decoded.append(key.removesuffix(".weight"))
        return renamed

    def _error(self, key: str, cause: str) -> CheckpointError:
        return CheckpointError(self._path, cause, ASK_AUTHOR, key.removesuffix(".weight"))

    def _follow(self, link: Link) -> list[Piece]:
        piece = self._pieces[link.sources[0]] if len(link.sources) == 1 else self._join(link)
        if link.shape is not None:
            if (reshaped := reshape(piece, link.shape)) is None:
                raise self._error(link.sources[0], f"Its shape, {list(piece.shape)}, is not this model's.")
            return [reshaped]
        if link.order and len(piece.shape) == 2 and piece.shape[0] == len(link.order) * piece.shape[1]:
            side = piece.shape[1]
            return [self._cutter.cut(piece, tuple(range(place * side, (place + 1) * side) for place in link.order))]
        if len(link.targets) == 1 and not link.swapped:
            return [piece]
        rows = piece.shape[0] if piece.shape else 0
        heights = (rows // 2, rows // 2) if link.swapped else self._heights(link, rows)
        if not all(heights) or sum(heights) != rows:
            cause = f"Its shape is {list(piece.shape)}, which does not divide into its {len(heights)} parts."
            raise self._error(link.sources[0], cause)
        runs = [range(start, stop) for start, stop in pairwise((0, *accumulate(heights)))]
        if link.swapped:
            return [self._cutter.cut(piece, (runs[1], runs[0]))]
        return [self._cutter.cut(piece, (run,)) for run in runs]

    def _join(self, link: Link) -> Piece:
        if not all(key in self._pieces for key in link.sources):
            raise self._error(link.targets[0], "One of the layers that make it up is missing.")
        parts = [self._pieces[key] for key in link.sources]
        if not all(part.shape for part in parts) or len({part.shape[1:] for part in parts}) > 1:
            raise self._error(link.targets[0], "One of the layers that make it up differs in shape from the others.")
        return join(parts)

    def _heights(self, link: Link, rows: int) -> tuple[int, ...]:
        layer, count = link.sources[0].rpartition(".")[0], len(link.targets)
        if layer in self._shapes:
            return part_heights(layer, count, self._shapes, self._family)[:count]
        return (rows // count,) * count


def _translate(
    checkpoint: Checkpoint,
    match: Match,
    naming: Naming,
    new_prefix: str,
    *,
    to_original: bool,
    keep_outside: bool = True,
) -> Checkpoint:
    """`keep_outside`: whether to keep what is outside the model's prefix, such as a VAE."""
    own, outside, stored_keys = {}, {}, {}
    for key, piece in pieces_of(checkpoint).items():
        name = key.removeprefix(match.prefix)
        if not key.startswith(match.prefix):
            outside[key] = piece
        elif not re.search(match.model.dropped, name):
            name = name if to_original else match.model.respell(name)
            own[name], stored_keys[name] = piece, key
    renamer = _Renamer(checkpoint.path, own, match.family)
    renamed = renamer.rename(Translator(naming, to_original=to_original))
    pieces = {new_prefix + key: piece for key, piece in renamed.items()}
    result = _with_pieces(checkpoint, outside | pieces if keep_outside else pieces)
    result.stored_names = {
        new_prefix + key.removesuffix(".weight"): tuple(stored_keys[each].removesuffix(".weight") for each in sources)
        for key, sources in renamer.sources.items()
        if key.endswith(".weight")
    }
    if renamer.decoded:
        names = list_briefly(renamer.decoded)
        message = f"{names}: loaded unquantized, since the parts of a fused layer differ in format or smoothing."
        notice = Notice(message, "The result is right, but takes more memory and time.")
        result.warnings = [*checkpoint.warnings, notice]
    return result


def apply_naming(checkpoint: Checkpoint, naming: Naming, prefix: str) -> Checkpoint:
    """From a table's original names to its others, for a table that is no family's."""
    match = Match(Family("", ()), DiffusersModel("", ()), prefix)
    return _translate(checkpoint, match, naming, prefix, to_original=False)


def diffusers_names(checkpoint: Checkpoint, match: Match, modules: Collection[str] = ()) -> Checkpoint:
    """Only the tensors that diffusers' class has a place for, and with no prefix.

    `modules` are that class's own, if it is at hand: they tell two models apart that have one original name.
    """
    keys = specs_of(checkpoint)
    bare = [match.model.respell(key.removeprefix(match.prefix)) for key in keys if key.startswith(match.prefix)]
    naming = match.model.naming_for(modules_of(bare) | set(modules))
    result = _translate(checkpoint, match, naming, "", to_original=False, keep_outside=False)
    evidence = f"Its keys are {match.model.name}'s original ones, and load under diffusers' names"
    used = {name for names in result.stored_names.values() for name in names}
    if left := [key for key in keys if key.endswith(".weight") and key.removesuffix(".weight") not in used]:
        evidence += f", without {list_briefly(left)}, which diffusers keeps in other models or ignores"
    return replace(result, evidence=[*checkpoint.evidence, f"{evidence}."])


def _read_config(file: Path, *, required: bool = False) -> dict[str, Any]:
    """Diffusers' settings for a model or a pipeline, if this file holds any."""
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError):
        config = None
    if isinstance(config, dict) and "_class_name" in config:
        return config
    if required:
        cause = "It is missing or damaged, and ComfyUI needs the model's settings from it."
        raise CheckpointError(file, cause, "Download it again.")
    return {}


def _with_constants(checkpoint: Checkpoint, match: Match, config: Config) -> Checkpoint:
    if match.model.constants is None:
        return checkpoint
    modules = modules_of(key.removeprefix(match.prefix) for key in specs_of(checkpoint))
    added = {
        match.prefix + key: TensorSpec(tuple(tensor.shape), tensor.dtype, tensor.nbytes, tensor.clone)
        for key, tensor in match.model.constants(modules, config).items()
    }
    return replace(checkpoint, tensors=checkpoint.tensors | added) if added else checkpoint


def _with_folder(checkpoint: Checkpoint, part: Checkpoint, prefix: str) -> Checkpoint:
    pieces = pieces_of(checkpoint) | {prefix + key: piece for key, piece in pieces_of(part).items()}
    return replace(
        _with_pieces(checkpoint, pieces),
        file_bytes=checkpoint.file_bytes + part.file_bytes,
        stamps=(*checkpoint.stamps, *part.stamps),
        warnings=[*checkpoint.warnings, *part.warnings],
    )


def native_names(checkpoint: Checkpoint, read: Callable[[Path], Checkpoint] | None = None) -> Checkpoint:
    """A checkpoint that does not have diffusers' names, or that lacks some of ComfyUI's model, is returned as it is.

    `read` opens the pipeline's other folder, where ComfyUI's model is two of diffusers'.
    """
    match = find_diffusers_model(specs_of(checkpoint))
    if match is None:
        return checkpoint
    model, prefix, whole = match.model, match.prefix, checkpoint
    own_folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    pipeline, config = own_folder.absolute().parent, {}
    # In a folder of many models, such as ComfyUI's, the config may be any one's.
    if (pipeline / _PIPELINE_FILE).is_file() or owns_folder([stamp.path for stamp in checkpoint.stamps]):
        config = _read_config(own_folder / _CONFIG_FILE)
    if model.naming == Naming():
        return _with_constants(checkpoint, match, config)
    if model.folder and read is not None and (pipeline / model.folder / _CONFIG_FILE).is_file():
        whole = _with_folder(checkpoint, read(pipeline / model.folder), f"{prefix}{model.folder}.")
        for folder in (pipeline / model.folder, own_folder):
            config |= _read_config(folder / _CONFIG_FILE, required=True)
    if config:
        config["pipeline"] = _read_config(pipeline / _PIPELINE_FILE).get("_class_name")

    keys = specs_of(whole)
    naming = model.naming_for(modules_of(key.removeprefix(prefix) for key in keys if key.startswith(prefix)))
    # A pipeline's name for the model means nothing to the hosts.
    new_prefix = "" if prefix in ("transformer.", "unet.") and all(key.startswith(prefix) for key in keys) else prefix
    result = _translate(whole, match, naming, new_prefix, to_original=True)
    modules = modules_of(key.removeprefix(new_prefix) for key in specs_of(result))
    if not all(name in modules for name in model.needs):
        return checkpoint

    result = _with_constants(result, replace(match, prefix=new_prefix), config)
    if model.header is not None and (header := model.header(config)):
        result.metadata = {"config": json.dumps({"transformer": header})} | checkpoint.metadata
    evidence = f"Its keys are diffusers' names for {model.name}, and load under the original ones."
    return replace(result, evidence=[*checkpoint.evidence, evidence])
