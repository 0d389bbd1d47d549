"""Calibration statistics on disk: a small safetensors file, by the model's own layer names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save

from ..loaders.errors import CheckpointError, shortened
from ..loaders.files.checkpoint import Checkpoint
from ..loaders.quantize.layer import LayerStatistics
from ..loaders.quantize.rules import Shapes, model_prefix
from .atomic import atomic_file

_VERSION_KEY, _VERSION = "quantloader_calibration", "1"
_COUNT = "layers"  # So that even a file with no statistics yet has a tensor.
_FIELDS = ("mean_square", "peak", "sensitivity")
_AGAIN = "Record it again with the Calibrate FP8/NVFP4 node, on the model that you are converting."


def save_calibration(statistics: Mapping[str, LayerStatistics], path: str | os.PathLike[str]) -> None:
    """Replaces any file at `path`."""
    tensors = {
        f"{name}.{field}": torch.as_tensor(getattr(layer, field), dtype=torch.float32).clone()
        for name, layer in statistics.items()
        for field in _FIELDS
    }
    data = save(tensors | {_COUNT: torch.tensor(len(statistics))}, {_VERSION_KEY: _VERSION})
    with atomic_file(Path(path), len(data), overwrite=True) as file:
        file.write(data)


def load_calibration(path: str | os.PathLike[str]) -> dict[str, LayerStatistics]:
    file = Checkpoint(Path(path))
    version = file.metadata.get(_VERSION_KEY)
    if version is None:
        raise CheckpointError(path, "It is not a calibration file.", _AGAIN)
    if version != _VERSION:
        raise CheckpointError(path, f"Its format version, {shortened(version)}, is unknown.", "Please update the pack.")
    names = sorted({key.rpartition(".")[0] for key in file.entries if key != _COUNT})
    if not names:
        remedy = (
            "Sample with the Calibrate node's model first, and link that sampler's latent to the input named after."
        )
        raise CheckpointError(path, "Nothing has been recorded in it yet.", remedy)
    statistics = {}
    for name in names:
        entries = [entry for field in _FIELDS if (entry := file.entries.get(f"{name}.{field}"))]
        if [len(entry.shape) for entry in entries] != [1, 0, 0]:
            raise CheckpointError(path, "Its statistics are incomplete.", _AGAIN, name)
        mean_square, peak, sensitivity = values = [file.tensor(each).to(torch.float32, copy=True) for each in entries]
        if not all((value.isfinite() & (value >= 0)).all() for value in values):
            remedy = "Check that the model gives good pictures, then record it again."
            raise CheckpointError(path, "The layer's inputs were NaN or infinite while it was recorded.", remedy, name)
        statistics[name] = LayerStatistics(mean_square, peak.item(), sensitivity.item())
    return statistics


def statistics_for(path: Path, shapes: Shapes) -> dict[str, LayerStatistics]:
    """A calibration file's statistics, under the names that a checkpoint has for those layers."""
    recorded = load_calibration(path)
    prefix = model_prefix(shapes, recorded)
    statistics = {prefix + name: layer for name, layer in recorded.items() if prefix + name in shapes}
    if not statistics:
        raise CheckpointError(path, "It was recorded on a model with other layers.", _AGAIN)
    for name, layer in statistics.items():
        if len(layer.mean_square) != shapes[name][1]:
            cause = f"It was recorded on a layer with {len(layer.mean_square)} inputs, not {shapes[name][1]}."
            raise CheckpointError(path, cause, _AGAIN, name)
    return statistics
