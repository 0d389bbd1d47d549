"""Calibration inside the wrapper's sampling, for a model from any of its loaders.

Clones share the transformer, so each pass looks at the clone being sampled to learn whether it is calibrated.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...loaders.errors import printable
from ..comfyui.calibration import eagerly
from ..comfyui.execution import progress_bar, running_node, when_finished
from .internals import sampler
from .internals.model import UnderFileNames, correct_widths, transformer_of, unpatched_tensors
from .internals.passes import Pass, surround_passes

_KEY = "quantloader.calibration"


class _PassRecorder:
    def __init__(self, calibrator: Any, rank: bool, on_sampled: Callable[[], None]) -> None:
        self._calibrator, self._rank, self._on_sampled = calibrator, rank, on_sampled
        self._run: tuple[str, str] | None = None
        self._ranking_due = False

    @contextmanager
    def during(self, current: Pass) -> Iterator[None]:
        self._notice_new_run(current)
        current.forward = torch.compiler.disable(current.forward)
        arguments = None
        if self._ranking_due and sampler.is_past_halfway(current.kwargs):
            self._ranking_due = False
            arguments = sampler.copied_arguments(current.args, current.kwargs)
        with eagerly():
            with self._calibrator.recording(UnderFileNames(current.transformer)):
                yield
            if arguments is not None:
                self._rank_layers(current, arguments)

    def _notice_new_run(self, current: Pass) -> None:
        node = running_node()
        if node is None:
            raise RuntimeError("A WanVideoWrapper model can be calibrated only by a sampler that ComfyUI is running.")
        if self._run != (node.prompt_id, node.node_id):
            self._run, self._ranking_due = (node.prompt_id, node.node_id), self._rank
            self._calibrator.start_run()
            self._calibrator.note_inputs(*sampler.inputs_of(current.args, current.kwargs))
            # The wrapper does not say when a run ends: it may make many passes at its last step, or start over.
            when_finished(node, self._finish_run)

    def _rank_layers(self, current: Pass, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        def repeat() -> torch.Tensor:
            args, kwargs = sampler.copied_arguments(*arguments)
            return sampler.prediction_in(current.forward(*args, **kwargs))

        logging.info("quantloader: ranking the layers, which runs the model about 20 more times.")
        with sampler.without_step_caches(current.transformer):
            self._calibrator.rank(UnderFileNames(current.transformer), repeat, progress_bar())

    def _finish_run(self) -> None:
        try:
            self._calibrator.finish_run()
            self._on_sampled()
        except Exception as error:
            logging.error("quantloader: this run's calibration was not saved. %s", printable(str(error)))


@contextmanager
def _if_recorded(current: Pass) -> Iterator[None]:
    patcher = sampler.patcher_being_sampled(current.transformer)
    recorder = None if patcher is None else patcher.get_attachment(_KEY)
    if recorder is None:
        yield
        return
    with recorder.during(current):
        yield


def model_tensors(patcher: Any) -> dict[str, torch.Tensor]:
    """Without LoRAs, unless the wrapper's own loader has merged them."""
    return unpatched_tensors(patcher) or dict(UnderFileNames(transformer_of(patcher)).named_parameters())


def calibrating(patcher: Any, calibrator: Any, rank: bool, on_sampled: Callable[[], None]) -> Any:
    """A clone of a WANVIDEOMODEL that feeds a `Calibrator`, and ranks its layers at the middle step of each run."""
    transformer = transformer_of(patcher)
    if _KEY not in vars(transformer):
        sampler.check(transformer)
        correct_widths(transformer)
        surround_passes(transformer, _if_recorded)
        vars(transformer)[_KEY] = True
    calibrator.identify(model_tensors(patcher))
    clone = patcher.clone()
    clone.set_attachments(_KEY, _PassRecorder(calibrator, rank, on_sampled))
    return clone
