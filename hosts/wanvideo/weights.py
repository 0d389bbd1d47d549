"""The state dict that the wrapper's samplers load from, which is where a clone's LoRAs come in."""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.checkpoint import Notice
from ...loaders.errors import CheckpointError
from ...loaders.files.stamps import FileStamp, check_unchanged
from .. import model_reports
from ..bypass import watch
from ..comfyui.adapters import Patch
from ..comfyui.internals import when_cloned
from .internals import model as internals
from .linear import WanLinear
from .loras import diff_fits
from .passes import surround_passes
from .sampling import Sampling

logger = logging.getLogger(__name__)


class SharedModel:
    """What all clones of one loaded model have in common."""

    def __init__(
        self, path: str, stamps: Sequence[FileStamp], transformer: torch.nn.Module, sampling: Sampling
    ) -> None:
        self.path, self.transformer, self.loras = path, transformer, sampling.loras
        self.layers = {f"{name}.weight": m for name, m in transformer.named_modules() if isinstance(m, WanLinear)}
        self._stamps, self._sampling = stamps, sampling
        self._summary = ""
        self._first_key, *_, self._last_key = internals.loading_order(transformer)
        surround_passes(transformer, sampling.during)
        watch(transformer)
        transformer._register_state_dict_hook(internals.offer_names_to_loras)

    def hand_over(self, key: str, source: torch.Tensor, patches: Sequence[Patch]) -> torch.Tensor:
        """The tensor that the wrapper is about to assign to the parameter `key`."""
        if key == self._first_key:
            check_unchanged(self._stamps)
            self._sampling.start_run()
        layer, patches = self.layers.get(key), self._fitting(key, source, patches)
        if layer is None:
            value = self.loras.for_tensor(key, source, patches)
        else:
            value = self.loras.for_layer(key, layer, source, patches)
        if key == self._last_key:
            self._log_loras()
        return layer.make_way_for(value) if layer is not None and isinstance(value, QuantizedTensor) else value

    def _fitting(self, key: str, source: torch.Tensor, patches: Sequence[Patch]) -> list[Patch]:
        """Without diffs of another shape. People use T2V LoRAs on I2V models, whose input layer is wider."""
        fitting = [patch for patch in patches if diff_fits(patch, source.shape)]
        if len(fitting) < len(patches):
            message = f"A LoRA's change to {key} has another shape than that tensor, so it is left out."
            model_reports.warn(
                self.transformer, Notice(message, "The LoRA was made for another variant of this model.")
            )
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
