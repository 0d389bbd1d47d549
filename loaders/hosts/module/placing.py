"""Finds each of a module's tensors in a file, and gives it the shape, dtype and device that the module needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ....ops.layouts import is_packed, unwrap, wrap
from ...errors import CheckpointError
from ...spec import Reading
from ..lazy_weights import Delivery
from .corrections import Corrections

WRONG_MODEL = "Check that the file was made for this model."


@dataclass(frozen=True)
class Placed:
    value: torch.Tensor
    corrections: Corrections = field(default_factory=Corrections)


@dataclass
class Placement:
    """What a load would do. Nothing in the module has changed yet."""

    tensors: dict[str, Placed]  # By the module's keys.
    missing: list[str]  # The module's keys.
    unused: list[str]  # The file's keys.
    expanded: list[str]  # Quantized layers that the module needs as floats.


def _file_prefix(keys: Collection[str], wanted: Collection[str]) -> str:
    """What the file puts before the module's own names, such as "model.diffusion_model."."""
    votes: Counter[str] = Counter({"": 0})
    for key in keys:
        starts = [0, *(index + 1 for index, letter in enumerate(key) if letter == ".")]
        votes.update(key[:start] for start in starts if key[start:] in wanted)
    return max(votes, key=lambda prefix: (votes[prefix], -len(prefix)))


def _can_stay_packed(owner: nn.Module, corrections: Corrections) -> bool:
    if isinstance(owner, nn.Embedding):
        return owner.max_norm is None and not corrections
    # `nn.MultiheadAttention` uses this class's weight without calling it, so a hook on it would never run.
    return isinstance(owner, nn.Linear) and not isinstance(owner, nn.modules.linear.NonDynamicallyQuantizableLinear)


class Placer:
    def __init__(
        self,
        module: nn.Module,
        reading: Reading,
        tensors: dict[str, torch.Tensor],
        dtype: torch.dtype | None,
        device: torch.device | None,
    ) -> None:
        self._module, self._reading, self._dtype, self._device = module, reading, dtype, device
        self._left = dict(tensors)
        state = module.state_dict(keep_vars=True)
        self._current = {key: value for key, value in state.items() if torch.is_tensor(value)}
        self._prefix = _file_prefix(tensors, self._current)
        self._expanded: list[str] = []

    def place_all(self) -> Placement:
        placed = {key: self._place(key) for key in self._current if self._prefix + key in self._left}
        by_identity = {id(self._current[key]): entry for key, entry in placed.items()}
        for key, old in self._current.items():
            if key not in placed and id(old) in by_identity:  # A file holds tied weights once.
                placed[key] = by_identity[id(old)]
        missing = [key for key in self._current if key not in placed]
        return Placement(placed, missing, list(self._left), self._expanded)

    def _place(self, key: str) -> Placed:
        old, layer = self._current[key], (self._prefix + key).removesuffix(".weight")
        dtype = self._dtype if self._dtype is not None and old.is_floating_point() else old.dtype
        device = self._device or (torch.device("cpu") if old.is_meta else old.device)
        value = self._fitted(layer, self._left.pop(self._prefix + key), old.shape)
        corrections = self._take_corrections(key, layer, old.shape)
        if not isinstance(value, QuantizedTensor):
            # A copy, so that the module can be trained or saved over its file without touching the mapping.
            value = value.to(device, dtype, copy=True)
        if not _can_stay_packed(self._module.get_submodule(key.rpartition(".")[0]), corrections):
            if isinstance(value, QuantizedTensor):
                self._expanded.append(layer)
            return Placed(corrections.applied_to(value, dtype).to(device))
        # Two calls, since kitchen's own layouts dequantize when given a device and a dtype at once.
        return Placed(value.to(dtype).to(device), corrections.to(device, dtype))

    def _fitted(self, layer: str, value: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        if is_packed(value):
            delivery = Delivery(str(self._reading.path), layer, unwrap(value), None)
            delivery.fit(tuple(shape))
            return wrap(delivery.weight, value.dtype)
        if value.shape != shape:
            cause = f"Its shape is {list(value.shape)}, but the model needs {list(shape)}."
            raise CheckpointError(self._reading.path, cause, WRONG_MODEL, layer)
        return value

    def _take_corrections(self, key: str, layer: str, shape: torch.Size) -> Corrections:
        if key.rpartition(".")[2] != "weight":
            return Corrections()
        smoothing, smoothing_key = None, key.removesuffix("weight") + "pre_quant_scale"
        if smoothing_key not in self._current:  # Otherwise the module applies it itself.
            smoothing = self._left.pop(self._prefix + smoothing_key, None)
        if smoothing is not None and len(shape) == 2:
            smoothing = smoothing[: shape[1]]
        term = self._reading.low_rank.get(layer)
        return Corrections(smoothing, None if term is None else term.load())
