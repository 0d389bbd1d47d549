"""All that happens when a model that we loaded is sampled: its weights are handed over, and then each pass runs.

The samplers load from a state dict of ours, which is where a clone's LoRAs come in.
"""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn, cast

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.checkpoint import Notice
from ...loaders.errors import CheckpointError
from ...loaders.files.stamps import FileStamp, check_unchanged
from ...loaders.options import Options
from ...ops.select import selector
from .. import model_reports
from ..comfyui.adapters import Patch
from ..comfyui.internals import when_cloned
from ..comfyui.precise_steps import place_in_schedule
from .block_swap import BlockSwap
from .internals import model as internals
from .internals import sampler
from .internals.passes import Pass, surround_passes
from .linear import WanLinear
from .loras import Loras, fits_tensor

logger = logging.getLogger(__name__)

_UNKNOWN_SCHEDULE = Notice(
    "This sampler does not show its schedule, so precise_steps has no effect.",
    "Use WanVideo Sampler, or set precise_steps to 1 or 0.",
)


def _locate(schedule: sampler.Schedule) -> tuple[int, int]:
    """The number of steps before this run, and the number in all."""
    if schedule.sigmas is None:
        return schedule.first_step, schedule.steps

    def sigma_at(progress: float) -> float:
        noise = 1 - progress
        return schedule.shift * noise / (1 + (schedule.shift - 1) * noise)

    before, total = place_in_schedule(schedule.sigmas, sigma_at)
    return before + schedule.first_step, total


def _precise_if_early(current: Pass, options: Options) -> AbstractContextManager[None]:
    """`precise_steps` counts from the start of the whole schedule, and not of one sampler's run."""
    if not options.precise_steps:
        return nullcontext()
    schedule = sampler.schedule_of(current.transformer)
    if schedule is None:
        if options.precise_steps < 1:
            model_reports.warn(current.transformer, _UNKNOWN_SCHEDULE, once=True)
        return selector.precise_inputs(options.precise_steps == 1)
    before, total = _locate(schedule)
    count = options.precise_count(total)
    model_reports.note_precise_steps(current.transformer, count, total)
    return selector.precise_inputs(before + sampler.step_of(current.kwargs) < count)


class SharedModel:
    """What all clones of one loaded model have in common."""

    def __init__(
        self, path: str, stamps: Sequence[FileStamp], transformer: torch.nn.Module, loras: Loras, options: Options
    ) -> None:
        self.path, self.loras = path, loras
        self._transformer = weakref.ref(transformer)  # It holds us, and a cycle would keep its VRAM.
        self.layers = {f"{name}.weight": m for name, m in transformer.named_modules() if isinstance(m, WanLinear)}
        self._stamps, self._options = stamps, options
        self._block_swap = BlockSwap()
        self._summary = ""
        self._first_key, *_, self._last_key = internals.loading_order(transformer)
        surround_passes(transformer, self._during)
        transformer._register_state_dict_hook(internals.offer_names_to_loras)

    def hand_over(self, key: str, source: torch.Tensor, patches: Sequence[Patch]) -> torch.Tensor:
        """The tensor that the wrapper is about to assign to the parameter `key`."""
        if key == self._first_key:
            check_unchanged(self._stamps)
            self._block_swap.start_run()
        layer, patches = self.layers.get(key), self._drop_misfits(key, source, patches)
        if layer is None:
            value = self.loras.for_tensor(key, source, patches)
        else:
            value = self.loras.for_layer(key, layer, source, patches)
        if key == self._last_key:
            self._log_loras()
        return layer.switch_to(value) if layer is not None and isinstance(value, QuantizedTensor) else value

    @contextmanager
    def _during(self, current: Pass) -> Iterator[None]:
        self.loras.go_to_step(current.transformer, sampler.step_of(current.kwargs))
        self._mark_layers(in_pass=True)
        try:
            with _precise_if_early(current, self._options), self._block_swap.during(current):
                yield
            check_unchanged(self._stamps)
        finally:
            self._mark_layers(in_pass=False)

    def _mark_layers(self, in_pass: bool) -> None:
        for layer in self.layers.values():
            vars(layer)["is_in_pass"] = in_pass  # nn.Module's setattr is slow.

    def _drop_misfits(self, key: str, source: torch.Tensor, patches: Sequence[Patch]) -> list[Patch]:
        """Without patches of another shape. People use T2V LoRAs on I2V models, whose input layer is wider."""
        fitting = [patch for patch in patches if fits_tensor(patch, source.shape)]
        if len(fitting) < len(patches):
            message = f"A LoRA's change to {key} has another shape than that tensor, so it is left out."
            notice = Notice(message, "The LoRA was made for another variant of this model.")
            model_reports.warn(cast(torch.nn.Module, self._transformer()), notice)
        return fitting

    def _log_loras(self) -> None:
        notes = Counter(layer.lora_note for layer in self.layers.values() if layer.lora_note)
        parts = [f"{count} layers, {note}" for note, count in notes.items()]
        if self.loras.folded_keys:
            parts.append(f"{len(self.loras.folded_keys)} unquantized tensors, patched directly")
        summary, before = "; ".join(parts), self._summary
        self._summary = summary
        if summary and summary != before:
            logger.info("quantloader: LoRA: %s", summary)
            for note, count in Counter(m.lora_note for m in self.layers.values() if m.left_kernel).items():
                model_reports.log_left_kernel(count, note)


class CloneWeights(dict[str, torch.Tensor]):
    """Indexing gives a tensor as this clone should run it, and readies its layer. Iterating gives the file's tensors.

    The wrapper has no hook for the start of sampling, and this is the one thing that each of its samplers does with
    the clone before it runs.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], shared: SharedModel, patcher: Any) -> None:
        super().__init__(tensors.items())
        self.shared = shared
        self._patcher = weakref.proxy(patcher)

    def __getitem__(self, key: str) -> torch.Tensor:
        return self.shared.hand_over(key, super().__getitem__(key), internals.patches_for(self._patcher, key))

    def __missing__(self, key: str) -> NoReturn:
        cause = f"The wrapper's model needs the tensor {key}, which the file lacks."
        raise CheckpointError(self.shared.path, cause, "Check that it is a whole Wan model that the wrapper runs.")


def _on_clone(original: Any, clone: Any) -> None:
    weights = internals.state_dict_of(original)
    if isinstance(weights, CloneWeights):
        internals.give_state_dict(clone, CloneWeights(weights, weights.shared, clone))


def serve_weights(patcher: Any, tensors: Mapping[str, torch.Tensor], shared: SharedModel) -> None:
    """Gives the patcher, and every clone to come, its own view of the weights."""
    internals.give_state_dict(patcher, CloneWeights(tensors, shared, patcher))
    when_cloned(patcher, _on_clone)


def _patched_layers(transformer: torch.nn.Module) -> set[str]:
    patcher = sampler.patcher_being_sampled(transformer)
    weights = None if patcher is None else internals.state_dict_of(patcher)
    if isinstance(weights, CloneWeights):
        return model_reports.layer_names(weights.shared.loras.folded_keys)
    return model_reports.layer_names(internals.keys_patched_by_wrapper(transformer))


def after_first_pass(transformer: torch.nn.Module, is_new: Callable[[], bool], note: model_reports.NoteUse) -> None:
    """The wrapper has no hook for the end of a run, and by then it may have let go of the weights."""

    @contextmanager
    def around(current: Pass) -> Iterator[None]:
        try:
            yield
        finally:
            if is_new():
                note(current.transformer, _patched_layers(current.transformer))

    surround_passes(transformer, around)
