"""A calibration whose only lasting state is its file, so that it grows across workflows and restarts."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from .calibration import Calibrator
from .calibration_file import load_calibration, recorded_fingerprint, save_calibration
from .calibration_fingerprint import are_different_models, fingerprint_of, first_values
from .calibration_hooks import own_name
from .calibration_statistics import Calibration


def _by_own_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {own_name(key): tensor for key, tensor in tensors.items() if not tensor.is_meta}


def is_of_model(path: Path, tensors: Mapping[str, torch.Tensor]) -> bool:
    """False also for a file of version 1, which does not say what it was recorded on."""
    recorded, tensors = recorded_fingerprint(path), _by_own_names(tensors)
    if recorded is None:
        return False
    if not recorded:
        return not fingerprint_of(tensors)
    own = {key: first_values(tensors[key].flatten()) for key in recorded if key in tensors}
    comparable = sum(values.shape == recorded[key].shape for key, values in own.items())
    return 2 * comparable > len(recorded) and not are_different_models(recorded, own)


def start_calibration(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes one with no runs, which holds the name for this model."""
    save_calibration(Calibration(fingerprint=fingerprint_of(_by_own_names(tensors))), path)


class GrowingCalibrator(Calibrator):
    """Each run starts from the file and ends in it. So a cancelled run leaves no trace, and no RAM is held between."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def start_run(self) -> None:
        if not self._path.exists():
            raise ValueError(f"The calibration {self._path.stem} was reset just now. Run again to start it anew.")
        self._resume(load_calibration(self._path, may_be_empty=True))

    def save_run(self) -> None:
        if self._path.exists():
            save_calibration(self.statistics(), self._path)
        else:
            logging.warning("quantloader: %s was reset during this run, which is left out.", self._path.name)
        self._resume(Calibration())
