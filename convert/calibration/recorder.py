"""Records what a model's linear layers see while it runs, in memory or into a file that grows with each run."""

from __future__ import annotations

import hashlib
import logging
import math
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import nn

from ...ops.devices import lasting_allocations, on_cpu_if_full
from .file import load_calibration, recorded_fingerprint, recorded_runs, save_calibration
from .fingerprint import are_different_models, are_same_model, fingerprint_of, merge_fingerprints, sample_like
from .ranking import measure_sensitivities
from .repeats import is_repeat, signature
from .statistics import Calibration, add_ranking, input_of, linear_layers, measure_inputs, merge_statistics, own_name

_LOCK_NAME = ".quantloader.lock"
_OTHER_MODEL = "This calibration was recorded on another model. Start a new one for this model."


class Calibrator:
    """Hooks are on a model only inside `recording` and `rank`. Between calls of a layer, nothing is kept in VRAM."""

    def __init__(self, resume: Calibration | None = None) -> None:
        """`resume` is an earlier calibration of the same model to add to, as `load_calibration` gives it."""
        earlier = Calibration() if resume is None else resume
        self._start_from(earlier, seed=earlier.runs)
        self._identified = False
        self._hooked: set[nn.Module] = set()
        self._ranking: set[nn.Module] = set()
        self._not_finite: set[str] = set()
        self._lock = threading.Lock()  # Copies of a model on several GPUs run in threads.

    def _start_from(self, earlier: Calibration, seed: int) -> None:
        self._recorded, self._seed = earlier.copy(), seed
        self._generator = torch.Generator().manual_seed(seed)  # The global one makes the pictures.

    def start_run(self) -> None:
        """A host calls this before each sampling run."""

    def note_inputs(self, texts: Iterable[torch.Tensor], latents: Iterable[torch.Tensor]) -> None:
        """And then this, with the run's encoded prompts, and its noise and pictures."""

    def identify(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Notes which model this is. `recording` does so itself, unless a host first gives the unpatched tensors."""
        fingerprint = fingerprint_of({own_name(key): tensor for key, tensor in tensors.items()})
        if are_different_models(self._recorded.fingerprint, fingerprint):
            raise ValueError(_OTHER_MODEL)
        self._recorded.fingerprint = merge_fingerprints(self._recorded.fingerprint, fingerprint)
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
        before, now = self._recorded.get(name), measure_inputs(x.reshape(-1, x.shape[-1]), self._generator)
        if before is not None and before.mean_square.shape != now.mean_square.shape:
            raise ValueError(_OTHER_MODEL)
        if math.isfinite(now.mean_square.max().item()):
            self._recorded[name] = merge_statistics(before, now)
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
            seed = self._seed + max((layer.rankings for layer in self.statistics().values()), default=0)
            measured = measure_sensitivities(layers, set(self._recorded), run, seed, progress)
        finally:
            self._ranking.difference_update(layers.values())
        with self._lock:
            for name, sensitivity in measured.items():
                self._recorded[name] = add_ranking(self._recorded[name], sensitivity)

    def finish_run(self) -> None:
        """Counts one sampling run."""
        self._recorded.runs += 1
        self._not_finite.clear()

    def statistics(self) -> Calibration:
        with self._lock:
            return self._recorded.copy()


def _folder_lock(path: Path) -> FileLock:
    return FileLock(path.with_name(_LOCK_NAME))


def _by_own_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {own_name(key): tensor for key, tensor in tensors.items() if not tensor.is_meta}


def is_of_model(path: Path, tensors: Mapping[str, torch.Tensor]) -> bool:
    """False for a finetune of the recorded model, and for a file of version 1, which does not name its model."""
    recorded, tensors = recorded_fingerprint(path), _by_own_names(tensors)
    if recorded is None:
        return False
    if not recorded:
        return not fingerprint_of(tensors)
    own = sample_like(recorded, tensors)
    return bool(own) and are_same_model(recorded, own)


def start_calibration(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes one with no runs, which holds the name for this model, unless another process just has."""
    empty = Calibration(fingerprint=fingerprint_of(_by_own_names(tensors)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with _folder_lock(path):
        if not path.exists():
            save_calibration(empty, path)
        elif not is_of_model(path, tensors):
            raise ValueError(f"Another model took the name {path.stem} just now. Run again to get the next number.")


class GrowingCalibrator(Calibrator):
    """Records each sampling by itself, and then adds it to the file under a lock.

    So a cancelled one leaves no trace, several processes can share the file, and no RAM is held between runs.

    `prompt_id()` names the prompt that is running. All the samplings of one prompt count as one run.
    """

    def __init__(self, path: Path, prompt_id: Callable[[], str] = lambda: uuid.uuid4().hex) -> None:
        super().__init__()
        self._path, self._prompt_id, self._prompt = path, prompt_id, ""
        self._signature = ""

    def start_run(self) -> None:
        if not self._path.exists():
            raise ValueError(f"The calibration {self._path.stem} was reset just now. Run again to start it anew.")
        self._prompt = hashlib.sha256(self._prompt_id().encode()).hexdigest()[:16]
        fingerprint = merge_fingerprints(recorded_fingerprint(self._path) or {}, self._recorded.fingerprint)
        self._start_from(Calibration(fingerprint=fingerprint), seed=recorded_runs(self._path))

    def note_inputs(self, texts: Iterable[torch.Tensor], latents: Iterable[torch.Tensor]) -> None:
        self._signature = signature(texts, latents)

    def _add_to(self, calibration: Calibration, sampling: Calibration) -> None:
        earlier = (inputs for inputs, prompt in calibration.samplings.items() if prompt != self._prompt)
        if any(is_repeat(inputs, self._signature) for inputs in earlier):
            logging.warning(
                "quantloader: the calibration %s has this prompt and seed already, and gains no run.", self._path.stem
            )
            for name, layer in sampling.items():
                if name in calibration and layer.rankings and not calibration[name].rankings:
                    calibration[name] = add_ranking(calibration[name], layer.sensitivity)
            return
        if self._prompt in calibration.samplings.values():
            sampling.runs = 0
        sampling.samplings = {self._signature: self._prompt}
        calibration.take_from(sampling)

    def save_run(self) -> None:
        sampling = self.statistics()
        self._start_from(Calibration(fingerprint=sampling.fingerprint), seed=0)
        with _folder_lock(self._path):
            if not self._path.exists():
                logging.warning("quantloader: %s was reset during this run, which is left out.", self._path.name)
                return
            calibration = load_calibration(self._path, may_be_empty=True)
            self._add_to(calibration, sampling)
            save_calibration(calibration, self._path)
