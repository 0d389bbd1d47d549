"""A calibration on disk: a safetensors file, by the model's own layer names.

Version 1 holds each layer's `mean_square`, `peak` and `sensitivity`. Version 2 adds its `directions`, the counts by
which statistics can be merged, the number of runs, and the model's fingerprint.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from ...loaders.checkpoint import Checkpoint, Notice
from ...loaders.errors import CheckpointError, shortened
from ...loaders.families.aliases import aliases
from ...loaders.files.model_files import ModelFiles
from ...loaders.quantize.layer import LayerStatistics
from ...loaders.quantize.rules import Shapes, main_family, model_prefix
from ...loaders.quantize.values import layer_values, shapes_of
from ..write import Writer, atomic_file, header_room
from .fingerprint import are_different_models, first_values
from .statistics import Calibration

_VERSION_KEY, _VERSION, _OLD_VERSION = "quantloader_calibration", "2", "1"
_RUNS = "runs"
_COUNT = "layers"  # So that even a file with no statistics yet has a tensor.
_FINGERPRINT = ".fingerprint"
_FIELDS = {"mean_square": 1, "peak": 0, "sensitivity": 0, "tokens": 0, "rankings": 0, "directions": 2}  # Their axes.
_FIELDS_OF_EVERY_VERSION = {"mean_square", "peak", "sensitivity"}
_LONGEST_DIRECTIONS = 1.1  # A channel's entries have a norm of at most 1, but for rounding.
_AGAIN = "Record it again with the Calibrate FP8/NVFP4 node, on the model that you are converting."


def save_calibration(statistics: Mapping[str, LayerStatistics], path: str | os.PathLike[str]) -> None:
    """Replaces any file at `path`."""
    calibration = statistics if isinstance(statistics, Calibration) else Calibration(statistics)
    tensors = {
        f"{name}.{field}": torch.as_tensor(value)
        for name, layer in calibration.items()
        for field in _FIELDS
        if (value := getattr(layer, field)) is not None
    }
    tensors |= {key + _FINGERPRINT: values for key, values in calibration.fingerprint.items()}
    tensors[_COUNT] = torch.tensor(len(calibration))
    metadata = {_VERSION_KEY: _VERSION, _RUNS: str(calibration.runs)}
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    room = header_room({key: tensor.shape for key, tensor in tensors.items()}, metadata, nbytes)
    path = Path(path)
    with atomic_file(path, room + nbytes, overwrite=True) as file, closing(Writer(file, room, path.parent)) as writer:
        for key, tensor in sorted(tensors.items()):
            writer.add(key, tensor.cpu())
        writer.finish(metadata)


def _runs(file: ModelFiles) -> int:
    version = file.metadata.get(_VERSION_KEY)
    if version is None:
        raise CheckpointError(file.path, "It is not a calibration file.", _AGAIN)
    if version not in (_VERSION, _OLD_VERSION):
        cause = f"Its format version, {shortened(version)}, is unknown."
        raise CheckpointError(file.path, cause, "Please update the pack.")
    if version == _OLD_VERSION:
        return int(len(file.entries) > 1)  # It kept no count.
    runs = file.metadata.get(_RUNS, "")
    if not (runs.isdecimal() and len(runs) < 10):
        raise CheckpointError(file.path, "Its number of runs is missing or damaged.", _AGAIN)
    return int(runs)


def recorded_runs(path: str | os.PathLike[str]) -> int:
    """From the header alone. A file of version 1 counts as one run."""
    with closing(ModelFiles(Path(path))) as file:
        return _runs(file)


def _fingerprint(file: ModelFiles) -> dict[str, torch.Tensor]:
    marks = {key.removesuffix(_FINGERPRINT): entry for key, entry in file.entries.items() if key.endswith(_FINGERPRINT)}
    return {key: first_values(file.tensor(entry).flatten()) for key, entry in marks.items()}


def recorded_fingerprint(path: Path) -> dict[str, torch.Tensor] | None:
    """None for a file of version 1, which has none."""
    with closing(ModelFiles(path, streams=True)) as file:
        return None if file.metadata.get(_VERSION_KEY) == _OLD_VERSION else _fingerprint(file)


def _layer(file: ModelFiles, name: str) -> LayerStatistics:
    entries = {field: entry for field in _FIELDS if (entry := file.entries.get(f"{name}.{field}"))}
    right_axes = all(len(entry.shape) == _FIELDS[field] and all(entry.shape) for field, entry in entries.items())
    if not (right_axes and entries.keys() >= _FIELDS_OF_EVERY_VERSION):
        raise CheckpointError(file.path, "Its statistics are incomplete.", _AGAIN, name)
    directions = file.tensor(entries.pop("directions")).half() if "directions" in entries else None
    values = {field: file.tensor(entry).double() for field, entry in entries.items()}
    if not all((value.float().isfinite() & (value >= 0)).all() for value in values.values()):
        remedy = "Check that the model gives good pictures, then record it again."
        raise CheckpointError(file.path, "The layer's inputs were NaN or infinite while it was recorded.", remedy, name)
    mean_square, sensitivity = values["mean_square"].float(), values["sensitivity"].item()
    if directions is not None and not (
        directions.shape[1] == len(mean_square) >= len(directions)
        and directions.float().square().sum(0).max() <= _LONGEST_DIRECTIONS
    ):
        raise CheckpointError(file.path, "Its statistics are damaged.", _AGAIN, name)
    tokens, rankings = int(values.get("tokens", 0)), int(values.get("rankings", sensitivity > 0))
    return LayerStatistics(mean_square, values["peak"].item(), sensitivity, directions, tokens, rankings)


def _mapped(path: Path, may_be_empty: bool = False) -> Calibration:
    """The directions, which are nearly all of the file, stay on the disk until they are used."""
    file = ModelFiles(path)
    runs = _runs(file)
    names = sorted({key.rpartition(".")[0] for key in file.entries if key != _COUNT and not key.endswith(_FINGERPRINT)})
    if not names and not may_be_empty:
        remedy = (
            "Sample with the Calibrate node's model first, and link that sampler's latent to the input named after."
        )
        raise CheckpointError(path, "Nothing has been recorded in it yet.", remedy)
    return Calibration({name: _layer(file, name) for name in names}, runs, _fingerprint(file))


def load_calibration(path: str | os.PathLike[str], *, may_be_empty: bool = False) -> Calibration:
    """Holds on to nothing of the file, which Windows could otherwise not replace."""
    calibration = _mapped(Path(path), may_be_empty)
    for name, layer in calibration.items():
        if layer.directions is not None:
            calibration[name] = replace(layer, directions=layer.directions.clone())
    return calibration


def statistics_for(path: Path, shapes: Shapes) -> Calibration:
    """A calibration file's statistics, under the names that a checkpoint has for those layers."""
    recorded = _mapped(path)
    prefix = model_prefix(shapes, recorded)
    statistics = {prefix + name: layer for name, layer in recorded.items() if prefix + name in shapes}
    if not statistics:
        raise CheckpointError(path, "It was recorded on a model with other layers.", _AGAIN)
    for name, layer in statistics.items():
        if len(layer.mean_square) != shapes[name][1]:
            cause = f"It was recorded on a layer with {len(layer.mean_square)} inputs, not {shapes[name][1]}."
            raise CheckpointError(path, cause, _AGAIN, name)
    return Calibration(
        statistics, recorded.runs, {prefix + key: values for key, values in recorded.fingerprint.items()}
    )


def calibration_for(path: Path, checkpoint: Checkpoint) -> Calibration:
    """A calibration by layer name, under whichever names it was recorded."""
    shapes = shapes_of(layer_values(checkpoint, {}))
    layers = {name: name for name in shapes}
    for name in shapes:
        for stored in checkpoint.stored_names.get(name, ()):
            layers.setdefault(stored, name)
    for alias, place in aliases(main_family(shapes), shapes, shapes):
        layers.setdefault(alias, place.module)
    recorded = statistics_for(path, {alias: shapes[name] for alias, name in layers.items()})
    parts = defaultdict(list)
    for alias, statistics in recorded.items():
        parts[layers[alias]].append(statistics)
    # The parts of a fused layer saw the same input, and their errors add up.
    joined = {
        name: replace(seen[0], sensitivity=sum(each.sensitivity for each in seen)) for name, seen in parts.items()
    }
    prefix = model_prefix(checkpoint.tensors, recorded.fingerprint)
    return Calibration(joined, recorded.runs, {prefix + key: values for key, values in recorded.fingerprint.items()})


def other_model_notices(calibration: Calibration, source: Checkpoint) -> list[Notice]:
    """A warning if what `statistics_for` gave was recorded on another model of the same shapes."""
    vectors = {key: spec for key in calibration.fingerprint if (spec := source.tensors.get(key))}
    own = {key: first_values(spec.load().flatten()) for key, spec in vectors.items()}
    if not are_different_models(calibration.fingerprint, own):
        return []
    return [
        Notice("The calibration was recorded on another model, so the result may be worse than without it.", _AGAIN)
    ]
