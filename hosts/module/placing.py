"""Finds each of a module's tensors in a file, and gives it the shape, dtype and device that the module needs."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...loaders.checkpoint import Checkpoint, LowRankSpec
from ...loaders.errors import CheckpointError
from ...loaders.options import Options
from ...loaders.save import LOW_RANK_KEYS
from ...loaders.state_dict import materialize
from ...ops.tensor.handlers import with_dtype
from ...ops.tensor.layout import is_packed, unwrap, wrap
from ...ops.tensor.weight import Weight
from ..lazy_weights import Delivery
from .corrections import SMOOTHING, Corrections, correction_tensors, is_integer
from .names import WRONG_MODEL, file_prefix, specs_of, with_specs
from .sharding import is_sharded, rank_device, share_of, why_not_shardable


@dataclass(frozen=True)
class Placed:
    value: torch.Tensor
    corrections: Corrections = field(default_factory=Corrections)
    is_quantized: bool = False  # These two are of the whole weight, where `value` may be a share.
    is_integer: bool = False


@dataclass
class Placement:
    """What a load would do. Nothing in the module has changed yet."""

    tensors: dict[str, Placed]  # By the module's keys.
    missing: list[str]  # The module's keys.
    unused: list[str]  # The file's keys.
    expanded: list[str]  # Quantized layers that the module needs as floats.


def module_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """What a file has to fill, without the corrections that an earlier load added."""
    state = module.state_dict(keep_vars=True)
    for name, layer in module.named_modules(remove_duplicate=False):
        for correction in correction_tensors(layer):
            state.pop(f"{name}.{correction}".lstrip("."), None)
    return {key: value for key, value in state.items() if torch.is_tensor(value)}


def _can_stay_packed(owner: nn.Module, corrections: Corrections) -> bool:
    if isinstance(owner, nn.Embedding):
        return owner.max_norm is None and not corrections
    # `nn.MultiheadAttention` uses this class's weight without calling it, so its corrections would never apply.
    return isinstance(owner, nn.Linear) and not isinstance(owner, nn.modules.linear.NonDynamicallyQuantizableLinear)


def _factors(term: LowRankSpec, smoothing: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """As they act on the smoothed input. The file's own need no rounding, but a split or joined layer has none."""
    if term.stored:
        down, up = (term.stored[key].load().float() for key in LOW_RANK_KEYS)
        return down, up
    down, up = term.load()
    return (down if smoothing is None else torch.where(smoothing == 0, 0, down / smoothing.float())), up


class Placer:
    """Loads one tensor at a time, so that a rank never holds more than its shares and one whole layer."""

    def __init__(
        self,
        module: nn.Module,
        checkpoint: Checkpoint,
        options: Options,
        dtype: torch.dtype | None,
        device: torch.device | None,
    ) -> None:
        self._module, self._reading, self._dtype, self._device = module, checkpoint, dtype, device
        self._options, self._left, self._current = options, specs_of(checkpoint), module_tensors(module)
        self._prefix = file_prefix(self._left, self._current)
        self._rank_device = rank_device(module)
        self._expanded: list[str] = []

    def place_all(self) -> Placement:
        placed = {key: self._place(key) for key in self._current if self._prefix + key in self._left}
        by_identity = {id(self._current[key]): entry for key, entry in placed.items()}
        for key, old in self._current.items():
            if key not in placed and id(old) in by_identity:  # A file holds tied weights once.
                placed[key] = by_identity[id(old)]
        missing = [key for key in self._current if key not in placed]
        return Placement(placed, missing, list(self._left), self._expanded)

    def _take(self, key: str) -> torch.Tensor:
        alone = with_specs(self._reading, {key: self._left.pop(key)})
        return materialize(alone, torch.float32, self._options)[key]

    def _place(self, key: str) -> Placed:
        old, layer = self._current[key], (self._prefix + key).removesuffix(".weight")
        dtype = self._dtype if self._dtype is not None and old.is_floating_point() else old.dtype
        device = self._rank_device or self._device or (torch.device("cpu") if old.is_meta else old.device)
        value = self._fitted(layer, self._take(self._prefix + key), old.shape)
        corrections = self._take_corrections(key, layer, old.shape)
        if not _can_stay_packed(self._module.get_submodule(key.rpartition(".")[0]), corrections):
            if isinstance(value, QuantizedTensor):
                self._expanded.append(layer)
            value, corrections = corrections.applied_to(value, dtype), Corrections()
        quantized, integer = isinstance(value, QuantizedTensor), is_integer(value)
        if quantized:
            value = Weight(with_dtype(value, dtype))
        if is_sharded(old):
            value = self._share(layer, value.to(dtype), old, self._device or device)
        else:
            # Floats are copied, so that the module can be trained without touching the mapping.
            value = value.to(device, dtype, copy=not quantized)
        return Placed(value, corrections.to(device, dtype), quantized, integer)

    def _share(self, layer: str, value: torch.Tensor, old: torch.Tensor, device: torch.device) -> torch.Tensor:
        if cause := why_not_shardable(value, old):
            remedy = "Build the model on the meta device, call fully_shard with its default placement, then load."
            raise CheckpointError(self._reading.path, cause, remedy, layer)
        return share_of(value, old, device)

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
        smoothing, smoothing_key = None, key.removesuffix("weight") + SMOOTHING
        module_applies_it = smoothing_key in self._current
        if self._prefix + smoothing_key in self._left and not module_applies_it:
            smoothing = self._take(self._prefix + smoothing_key)
        if smoothing is not None and len(shape) == 2:
            smoothing = smoothing[: shape[1]]
        term = self._reading.low_rank.get(layer)
        return Corrections(smoothing, None if term is None else _factors(term, smoothing))
