"""Records what a model's linear layers see while it runs, in memory or into a file that grows with each run."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...ops.devices import lasting_allocations, on_cpu_if_full
from .file import load_calibration, recorded_fingerprint, save_calibration
from .fingerprint import are_different_models, fingerprint_of, first_values
from .ranking import sensitivities
from .statistics import Calibration, combined, input_of, linear_layers, observed, own_name, ranked

_OTHER_MODEL = "This calibration was recorded on another model. Start a new one for this model."


class Calibrator:
    """Hooks are on a model only inside `recording` and `rank`. Between calls of a layer, nothing is kept in VRAM."""

    def __init__(self, resume: Calibration | None = None) -> None:
        """`resume` is an earlier calibration of the same model to add to, as `load_calibration` gives it."""
        self._resume(Calibration() if resume is None else resume)
        self._identified = False
        self._hooked: set[nn.Module] = set()
        self._ranking: set[nn.Module] = set()
        self._not_finite: set[str] = set()
        self._lock = threading.Lock()  # Copies of a model on several GPUs run in threads.

    def _resume(self, earlier: Calibration) -> None:
        self._recorded = Calibration(earlier, earlier.runs, earlier.fingerprint)
        self._generator = torch.Generator().manual_seed(earlier.runs)  # The global one makes the pictures.

    def start_run(self) -> None:
        """A host calls this before each sampling run."""

    def identify(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Notes which model this is. `recording` does so itself, unless a host first gives the unpatched tensors."""
        fingerprint = fingerprint_of({own_name(key): tensor for key, tensor in tensors.items()})
        if are_different_models(self._recorded.fingerprint, fingerprint):
            raise ValueError(_OTHER_MODEL)
        self._recorded.fingerprint = self._recorded.fingerprint or fingerprint
        self._identified = True

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        """Nested use records each call once."""
        if not self._identified:
            self.identify(dict(model.named_parameters()))
        with ExitStack() as stack:
            with self._lock:
                for name, layer in linear_layers(model).items():
                    if layer not in self._hooked:
                        self._hooked.add(layer)
                        stack.callback(self._hooked.remove, layer)
                        # Ahead of any hook that smooths the input: the converter starts from unsmoothed weights.
                        hook = partial(self._record, name)
                        stack.enter_context(layer.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
            yield

    def _record(self, name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer in self._ranking:
            return
        x = input_of(args, kwargs)
        if not x.numel():
            return
        device = x.device.type
        in_float32 = torch.autocast(device, enabled=False) if device in ("cpu", "cuda", "xpu") else nullcontext()
        # These temporaries change size from step to step, so a host must not record them to replay.
        with self._lock, lasting_allocations(), in_float32:
            on_cpu_if_full(lambda device: self._add(name, x.to(device)), x.device, "calibrating")

    def _add(self, name: str, x: torch.Tensor) -> None:
        before, now = self._recorded.get(name), observed(x.reshape(-1, x.shape[-1]), self._generator)
        if before is not None and before.mean_square.shape != now.mean_square.shape:
            raise ValueError(_OTHER_MODEL)
        if math.isfinite(now.mean_square.max().item()):
            self._recorded[name] = combined(before, now)
        else:
            self._leave_out(name)

    def _leave_out(self, name: str) -> None:
        """One broken run must not spoil the runs before it."""
        if not self._not_finite:
            logging.warning("quantloader: %s got NaN or infinite inputs. Calibration leaves such calls out.", name)
        self._not_finite.add(name)

    def rank(
        self, model: nn.Module, run: Callable[[], torch.Tensor], progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Measures how far NVFP4 in each recorded layer would move the output of `run`, which must be repeatable.

        These passes of the model are not recorded.
        """
        layers = linear_layers(model)
        self._ranking.update(layers.values())
        try:
            seed = max((layer.rankings for layer in self.statistics().values()), default=0)
            measured = sensitivities(layers, set(self._recorded), run, seed, progress)
        finally:
            self._ranking.difference_update(layers.values())
        with self._lock:
            for name, sensitivity in measured.items():
                self._recorded[name] = ranked(self._recorded[name], sensitivity)

    def finish_run(self) -> None:
        """Counts one sampling run."""
        self._recorded.runs += 1
        self._not_finite.clear()

    def statistics(self) -> Calibration:
        with self._lock:
            return Calibration(self._recorded, self._recorded.runs, self._recorded.fingerprint)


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
