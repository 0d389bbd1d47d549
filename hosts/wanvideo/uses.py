"""Notices when a sampler of the wrapper runs a model, and which of its layers are patched then."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ..model_reports import NoteUse, layer_names
from .internals import model as internals
from .internals.sampler import patcher_being_sampled
from .passes import Pass, surround_passes
from .weights import CloneWeights


def _patched_layers(transformer: torch.nn.Module) -> set[str]:
    patcher = patcher_being_sampled(transformer)
    weights = None if patcher is None else internals.state_dict_of(patcher)
    if isinstance(weights, CloneWeights):
        return layer_names(weights.shared.loras.folded_keys)
    return layer_names(internals.keys_patched_by_wrapper(transformer))


def after_first_pass(transformer: torch.nn.Module, is_new: Callable[[], bool], note: NoteUse) -> None:
    """The wrapper has no hook for the end of a run, and by then it may have let go of the weights."""

    @contextmanager
    def around(current: Pass) -> Iterator[None]:
        try:
            yield
        finally:
            if is_new():
                note(current.transformer, _patched_layers(current.transformer))

    surround_passes(transformer, around)
