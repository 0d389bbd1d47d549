"""Finds each of a module's tensors in a file, and gives it the shape, dtype and device that the module needs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...loaders.checkpoint import Checkpoint, KitchenLayerSpec, LayerSpec
from ...loaders.corrections import SMOOTHING, Corrections
from ...loaders.errors import CheckpointError
from ...loaders.families.renaming import pieces_of
from ...loaders.families.rows import Piece, Spec
from ...loaders.files.stamps import check_unchanged
from ...loaders.options import Options
from ...ops.tensor.kitchen import make_exact, with_dtype
from ...ops.tensor.layout import wrap
from ...ops.tensor.weight import Weight
from ..layer import fit_weight
from .corrections import Stored, copy_to, correction_tensors
from .names import file_prefix
from .sharding import is_sharded, rank_device, share_of, why_not_shardable
from .state import is_integer

WRONG_MODEL = "Check that the file was made for this model."


@dataclass(frozen=True)
class LoadedTensor:
    value: torch.Tensor
    corrections: Stored = field(default_factory=dict)
    is_quantized: bool = False  # These two are of the whole weight, where `value` may be a share.
    is_integer: bool = False


@dataclass
class LoadPlan:
    """What a load would do. Nothing in the module has changed yet."""

    tensors: dict[str, LoadedTensor]  # By the module's keys.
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


def _can_stay_packed(owner: nn.Module, corrections: Stored) -> bool:
    if isinstance(owner, nn.Embedding):
        return owner.max_norm is None and not corrections
    # `nn.MultiheadAttention` uses this class's weight without calling it, so its corrections would never apply.
    return isinstance(owner, nn.Linear) and not isinstance(owner, nn.modules.linear.NonDynamicallyQuantizableLinear)


def _load_corrections(piece: Piece, shape: torch.Size) -> Stored:
    stored = piece.load_corrections().stored()
    if SMOOTHING in stored and len(shape) == 2:
        stored[SMOOTHING] = stored[SMOOTHING][: shape[1]]  # It is padded as the codes were.
    if piece.low_rank is not None:  # The file's own factors need no rounding, but a split or joined layer has none.
        stored |= {name: spec.load().float() for name, spec in piece.low_rank.stored.items()}
    return stored


class TensorLoader:
    """Loads one tensor at a time, so that a rank never holds more than its shares and one whole layer."""

    def __init__(
        self,
        module: nn.Module,
        checkpoint: Checkpoint,
        options: Options,
        dtype: torch.dtype | None,
        device: torch.device | None,
    ) -> None:
        self._module, self._checkpoint, self._dtype, self._device = module, checkpoint, dtype, device
        self._options, self._left, self._current = options, pieces_of(checkpoint), module_tensors(module)
        self._prefix = file_prefix(self._left, self._current)
        self._rank_device = rank_device(module)
        self._expanded: list[str] = []
        self._separate_own_smoothing()

    def _separate_own_smoothing(self) -> None:
        """A module that has a `pre_quant_scale` of its own applies it itself, so there it is an ordinary tensor."""
        for key in (self._prefix + key for key in self._current if key.endswith(f".{SMOOTHING}")):
            weight_key = key.removesuffix(SMOOTHING) + "weight"
            piece = self._left.get(weight_key)
            if piece is not None and piece.smoothing is not None:
                self._left[key], self._left[weight_key] = Piece(piece.smoothing), replace(piece, smoothing=None)

    def place_all(self) -> LoadPlan:
        placed = {key: self._place(key) for key in self._current if self._prefix + key in self._left}
        check_unchanged(self._checkpoint.stamps)
        by_identity = {id(self._current[key]): entry for key, entry in placed.items()}
        for key, old in self._current.items():
            if key not in placed and id(old) in by_identity:  # A file holds tied weights once.
                placed[key] = by_identity[id(old)]
        missing = [key for key in self._current if key not in placed]
        return LoadPlan(placed, missing, list(self._left), self._expanded)

    def _place(self, key: str) -> LoadedTensor:
        old, piece = self._current[key], self._left.pop(self._prefix + key)
        layer = (self._prefix + key).removesuffix(".weight")
        dtype = self._dtype if self._dtype is not None and old.is_floating_point() else old.dtype
        device = self._rank_device or self._device or (torch.device("cpu") if old.is_meta else old.device)
        if piece.is_packed and not old.is_floating_point():
            cause = f"It is a quantized weight, but the model holds {old.dtype} there."
            raise CheckpointError(self._checkpoint.path, cause, WRONG_MODEL, layer)
        value, corrections = self._load(piece.spec, layer, old.shape, dtype), _load_corrections(piece, old.shape)
        quantized = isinstance(value, QuantizedTensor)
        if not quantized or not _can_stay_packed(self._module.get_submodule(key.rpartition(".")[0]), corrections):
            if quantized:
                self._expanded.append(layer)
            if quantized or corrections:
                value = Corrections.from_stored(corrections).whole_weight(value, dtype)
            quantized, corrections = False, {}
        integer = is_integer(value)
        if is_sharded(old):
            value = self._share(layer, value.to(dtype), old, self._device or device)
        else:
            # Floats are copied, so that the module can be trained without touching the mapping.
            value = value.to(device, dtype, copy=not quantized)
        return LoadedTensor(value, copy_to(corrections, device, dtype), quantized, integer)

    def _load(self, spec: Spec, layer: str, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        options, path = self._options, str(self._checkpoint.path)
        if isinstance(spec, LayerSpec):
            packed = fit_weight(spec.load().with_policy(options.matmul, options.activations), shape, path, layer)
            return Weight.adopt(wrap(packed, dtype))
        value = spec.load(dtype) if isinstance(spec, KitchenLayerSpec) else spec.load()
        if value.shape != shape:
            cause = f"Its shape is {list(value.shape)}, but the model needs {list(shape)}."
            raise CheckpointError(path, cause, WRONG_MODEL, layer)
        if isinstance(spec, KitchenLayerSpec) and isinstance(value, QuantizedTensor):
            value = with_dtype(value, dtype)
            return Weight(make_exact(value) if spec.is_exact(options.matmul) else value)
        return value

    def _share(self, layer: str, value: torch.Tensor, old: torch.Tensor, device: torch.device) -> torch.Tensor:
        if cause := why_not_shardable(value, old):
            remedy = "Build the model on the meta device, call fully_shard with its default placement, then load."
            raise CheckpointError(self._checkpoint.path, cause, remedy, layer)
        return share_of(value, old, device)
