"""A calibration on disk: a safetensors file, by the model's own layer names.

Version 1 holds each layer's `mean_square`, `peak` and `sensitivity`. Version 2 adds its `directions`, the counts by
which statistics can be merged, the number of runs, and the model's fingerprint. Version 3 adds a checksum, samples
of weights to the fingerprint, and the digests by which a repeated sampling is known.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from ...loaders.checkpoint import Checkpoint, Notice
from ...loaders.errors import CheckpointError, shortened
from ...loaders.families.aliases import aliases
from ...loaders.files.model_files import ModelFiles
from ...loaders.quantize.layer import LayerStatistics
from ...loaders.quantize.rules import Shapes, main_family, model_prefix
from ...loaders.quantize.values import layer_values, shapes_of
from ..write import Writer, atomic_file, header_room
from .fingerprint import are_different_models, are_unrelated, sample_like, sampled_keys
from .statistics import Calibration, clamp_directions

_VERSION_KEY, _VERSION = "quantloader_calibration", 3
_RUNS, _SAMPLINGS, _CHECKSUM = "runs", "samplings", "sha256"
_COUNT = "layers"  # So that even a file with no statistics yet has a tensor.
_FINGERPRINT = ".fingerprint"
_FIELDS = {"mean_square": 1, "peak": 0, "sensitivity": 0, "tokens": 0, "rankings": 0, "directions": 2}  # Their axes.
_FIELDS_OF_EVERY_VERSION = {"mean_square", "peak", "sensitivity"}
# A channel's squared norm in the directions is at most 1 but for rounding. In version 2 it drifted up over many runs.
_ROUNDED_NORM, _DRIFTED_NORM = 1.01, 4.0
_AGAIN = "Record it again with the Calibrate FP8/NVFP4 node, on the model that you are converting."
_DAMAGED = "It is damaged, as by a copy or download that stopped half way.", "Copy it again, or record it again."


def _checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    """Of the counts in the metadata, and each tensor's key and bytes in the order of their keys."""
    digest = hashlib.sha256(json.dumps([metadata.get(_RUNS), metadata.get(_SAMPLINGS)]).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(key.encode())
        if tensor.numel():
            digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _refuse_other_file(path: Path) -> None:
    if not path.is_file() or not path.stat().st_size:
        return
    with suppress(CheckpointError), closing(ModelFiles(path)) as file:
        if _VERSION_KEY in file.metadata:
            return
    raise FileExistsError(f"{path} already exists and is no calibration, so it was left alone. Choose another name.")


def save_calibration(statistics: Mapping[str, LayerStatistics], path: str | os.PathLike[str]) -> None:
    """Replaces a calibration at `path`, and refuses to replace any other file."""
    path = Path(path)
    _refuse_other_file(path)
    calibration = statistics if isinstance(statistics, Calibration) else Calibration(statistics)
    tensors = {key + _FINGERPRINT: values for key, values in calibration.fingerprint.items()}
    tensors[_COUNT] = torch.tensor(len(calibration))
    for name, layer in calibration.items():
        for field in _FIELDS:
            if (value := getattr(layer, field)) is not None:
                tensor = torch.as_tensor(value).cpu()
                tensors[f"{name}.{field}"] = tensor.half() if field == "directions" else tensor
    metadata = {_VERSION_KEY: str(_VERSION), _RUNS: str(calibration.runs)}
    metadata[_SAMPLINGS] = " ".join(f"{inputs}:{prompt}" for inputs, prompt in calibration.samplings.items())
    metadata[_CHECKSUM] = _checksum(tensors, metadata)
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    room = header_room({key: tensor.shape for key, tensor in tensors.items()}, metadata, nbytes)
    with atomic_file(path, room + nbytes, overwrite=True) as file, closing(Writer(file, room, path.parent)) as writer:
        for key, tensor in sorted(tensors.items()):
            writer.add(key, tensor)
        writer.finish(metadata)


def _version(file: ModelFiles) -> int:
    version = file.metadata.get(_VERSION_KEY)
    if version is None:
        raise CheckpointError(file.path, "It is not a calibration file.", _AGAIN)
    if version not in map(str, range(1, _VERSION + 1)):
        cause = f"Its format version, {shortened(version)}, is unknown."
        raise CheckpointError(file.path, cause, "Please update the pack.")
    return int(version)


def _runs(file: ModelFiles) -> int:
    if _version(file) == 1:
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
    return {key: file.tensor(entry).flatten().to(torch.float32, copy=True) for key, entry in marks.items()}


def recorded_fingerprint(path: Path) -> dict[str, torch.Tensor] | None:
    """None for a file of version 1, which has none."""
    with closing(ModelFiles(path, streams=True)) as file:
        return None if _version(file) == 1 else _fingerprint(file)


def _layer(path: Path, tensors: Mapping[str, torch.Tensor], name: str) -> LayerStatistics:
    fields = {field: tensors[key] for field in _FIELDS if (key := f"{name}.{field}") in tensors}
    right_axes = all(tensor.dim() == _FIELDS[field] and tensor.numel() for field, tensor in fields.items())
    if not (right_axes and fields.keys() >= _FIELDS_OF_EVERY_VERSION):
        raise CheckpointError(path, "Its statistics are incomplete.", _AGAIN, name)
    directions = fields.pop("directions").half() if "directions" in fields else None
    values = {field: tensor.double() for field, tensor in fields.items()}
    if not all((value.float().isfinite() & (value >= 0)).all() for value in values.values()):
        remedy = "Check that the model gives good pictures, then record it again."
        raise CheckpointError(path, "The layer's inputs were NaN or infinite while it was recorded.", remedy, name)
    mean_square, sensitivity = values["mean_square"].float(), values["sensitivity"].item()
    if directions is not None:
        longest = directions.float().square().sum(0).max()
        if not (directions.shape[1] == len(mean_square) >= len(directions) and longest <= _DRIFTED_NORM):
            raise CheckpointError(path, "Its statistics are damaged.", _AGAIN, name)
        if longest > _ROUNDED_NORM:
            directions = clamp_directions(directions).half()
    tokens, rankings = int(values.get("tokens", 0)), int(values.get("rankings", sensitivity > 0))
    return LayerStatistics(mean_square, values["peak"].item(), sensitivity, directions, tokens, rankings)


def _check_whole(file: ModelFiles, tensors: Mapping[str, torch.Tensor], names: list[str]) -> None:
    if _version(file) >= 3:
        is_whole = _checksum(tensors, file.metadata) == file.metadata.get(_CHECKSUM)
    else:  # The count lies near the end of the file, so a copy that stopped has zeros there.
        is_whole = _COUNT in tensors and tensors[_COUNT].tolist() == len(names)
        for name in names:  # Lost directions only gain less, but lost energies mislead the rounding.
            energy, directions = tensors.get(f"{name}.mean_square"), tensors.get(f"{name}.directions")
            if directions is not None and energy is not None and directions.any() and not energy.any():
                is_whole = False
    if not is_whole:
        raise CheckpointError(file.path, *_DAMAGED)


def _read(file: ModelFiles, may_be_empty: bool = False) -> Calibration:
    runs = _runs(file)
    tensors = {key: file.tensor(entry) for key, entry in file.entries.items()}
    names = sorted({key.rpartition(".")[0] for key in tensors if key != _COUNT and not key.endswith(_FINGERPRINT)})
    _check_whole(file, tensors, names)
    if not names and not may_be_empty:
        remedy = (
            "Sample with the Calibrate node's model first, and link that sampler's latent to the input named after."
        )
        raise CheckpointError(file.path, "Nothing has been recorded in it yet.", remedy)
    calibration = Calibration({name: _layer(file.path, tensors, name) for name in names}, runs, _fingerprint(file))
    calibration.samplings = dict(pair.partition(":")[::2] for pair in file.metadata.get(_SAMPLINGS, "").split())
    return calibration


def load_calibration(path: str | os.PathLike[str], *, may_be_empty: bool = False) -> Calibration:
    """Holds on to nothing of the file, which Windows could otherwise not replace."""
    with closing(ModelFiles(Path(path))) as file:
        return _read(file, may_be_empty)


def _statistics_for(path: Path, shapes: Shapes) -> Calibration:
    """A calibration file's statistics, under the names that a checkpoint has for those layers."""
    recorded = _read(ModelFiles(path, load_file))  # Mapped, so the directions stay on the disk until they are used.
    prefix = model_prefix(shapes, recorded)
    statistics = {prefix + name: layer for name, layer in recorded.items() if prefix + name in shapes}
    if not statistics:
        raise CheckpointError(path, "It was recorded on a model with other layers.", _AGAIN)
    for name, layer in statistics.items():
        if len(layer.mean_square) != shapes[name][1]:
            cause = f"It was recorded on a layer with {len(layer.mean_square)} inputs, not {shapes[name][1]}."
            raise CheckpointError(path, cause, _AGAIN, name)
    return Calibration(statistics, recorded.runs, recorded.fingerprint)


def calibration_for(path: Path, checkpoint: Checkpoint) -> Calibration:
    """A calibration by layer name, under whichever names it was recorded."""
    shapes = shapes_of(layer_values(checkpoint, {}))
    layers = {name: name for name in shapes}
    for name in shapes:
        for stored in checkpoint.stored_names.get(name, ()):
            layers.setdefault(stored, name)
    for alias, place in aliases(main_family(shapes), shapes, shapes):
        layers.setdefault(alias, place.module)
    recorded = _statistics_for(path, {alias: shapes[name] for alias, name in layers.items()})
    parts = defaultdict(list)
    for alias, statistics in recorded.items():
        parts[layers[alias]].append(statistics)
    # The parts of a fused layer saw the same input, and their errors add up.
    joined = {
        name: replace(seen[0], sensitivity=sum(each.sensitivity for each in seen)) for name, seen in parts.items()
    }
    prefix = model_prefix(checkpoint.tensors, sampled_keys(recorded.fingerprint))
    return Calibration(joined, recorded.runs, {prefix + key: values for key, values in recorded.fingerprint.items()})


def check_model(path: Path, calibration: Calibration, source: Checkpoint) -> list[Notice]:
    """Refuses a calibration of an unrelated model with the same shapes, and warns of one of a relative."""
    own: dict[str, torch.Tensor] = {}
    for key in sampled_keys(calibration.fingerprint):
        if spec := source.tensors.get(key):
            own |= sample_like(calibration.fingerprint, {key: spec.load()})
    if are_unrelated(calibration.fingerprint, own):
        raise CheckpointError(path, f"It was recorded on another model than {source.path.name}.", _AGAIN)
    if not are_different_models(calibration.fingerprint, own):
        return []
    message = (
        "The calibration was recorded on another model, such as a base or a finetune of this one, and may gain less."
    )
    return [Notice(message, _AGAIN)]
