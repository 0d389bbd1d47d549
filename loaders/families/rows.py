"""Joins layers by their rows, and cuts rows out of them. Codes stay packed wherever that loses nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...ops.lora.forms import LowRank
from ...ops.rows import concat_rows, fused_scheme, rows_scheme, take_rows
from ...ops.tensor.kitchen import kitchen_rows
from ..checkpoint import KitchenLayerSpec, LayerSpec, LowRankSpec, TensorSpec, float_values
from ..corrections import Corrections

Spec = LayerSpec | KitchenLayerSpec | TensorSpec
Runs = tuple[range, ...]

# In these of kitchen's formats a row has its own scales, and a rotation acts within it.
_GROUPED_FORMATS = ("asym_w4a8_int8", "w6a8_int8")
_JOINED_FORMATS = ("int8_tensorwise", "convrot_w4a4", *_GROUPED_FORMATS)
_CUT_FORMATS = (*_JOINED_FORMATS, "awq_w4a16")


def shape_of(spec: Spec) -> tuple[int, ...]:
    return spec.scheme.shape if isinstance(spec, LayerSpec) else spec.shape


@dataclass(frozen=True)
class Piece:
    """One tensor of a model. For a linear layer, the whole weight is `spec * smoothing + up @ down`."""

    spec: Spec
    smoothing: Spec | None = None
    low_rank: LowRankSpec | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.spec)

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.spec, TensorSpec)

    @property
    def stored_dtype(self) -> torch.dtype | None:
        """None unless the file holds the values as they are."""
        if isinstance(self.spec, TensorSpec) and not (self.spec.decoded or self.smoothing or self.low_rank):
            return self.spec.dtype
        return None

    def load_corrections(self) -> Corrections:
        smoothing = None if self.smoothing is None else float_values(self.smoothing)
        return Corrections(smoothing, None if self.low_rank is None else self.low_rank.load())

    def load_floats(self) -> torch.Tensor:
        if self.smoothing is None and self.low_rank is None:
            return float_values(self.spec)
        return self.load_corrections().whole_weight(float_values(self.spec), torch.float32)


def _float_piece(parts: Sequence[Piece], shape: tuple[int, ...], load: Callable[[], torch.Tensor]) -> Piece:
    """What is made of the values of `parts`. It keeps their dtype if they are plain tensors that share one."""
    dtypes = {part.stored_dtype for part in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if dtype is None:
        return Piece(TensorSpec(shape, torch.float32, 2 * math.prod(shape), lambda: load().float(), decoded=True))
    return Piece(TensorSpec(shape, dtype, dtype.itemsize * math.prod(shape), load))


def _kitchen_spec(
    like: KitchenLayerSpec, rows: int, nbytes: int, load: Callable[[torch.dtype], Any]
) -> KitchenLayerSpec:
    def stored() -> dict[str, torch.Tensor]:
        return dict(load(torch.float32).state_dict("weight"))

    return KitchenLayerSpec(like.format, (rows, like.shape[1]), nbytes, _settings(like), stored, load)


def _settings(layer: KitchenLayerSpec) -> dict[str, Any]:
    return {name: value for name, value in layer.declaration.items() if name != "orig_shape"}


def _are_equal(tensors: Sequence[torch.Tensor | None]) -> bool:
    first = tensors[0]
    if first is None:
        return all(each is None for each in tensors)
    return all(each is not None and torch.equal(each.float(), first.float()) for each in tensors)


def _concat_kitchen(weights: Sequence[Any]) -> torch.Tensor:
    first, scales = weights[0], {}
    for name, axis in (("scale", 0), ("s_channel", 0), ("correction", 1)):
        if getattr(first._params, name, None) is None:
            continue
        parts = [getattr(weight._params, name) for weight in weights]
        if first._layout_cls == "TensorWiseINT8Layout":  # It may have one scale for all rows.
            parts = [part.reshape(-1, 1).expand(len(weight), 1) for part, weight in zip(parts, weights, strict=True)]
        elif name == "scale" and parts[0].dim() < 2:
            parts = [part.reshape(-1).expand(len(weight)) for part, weight in zip(parts, weights, strict=True)]
        scales[name] = torch.cat(parts, axis)
    params = replace(first._params, orig_shape=(sum(map(len, weights)), first.shape[1]), **scales)
    return QuantizedTensor(torch.cat([weight._qdata for weight in weights]), first._layout_cls, params)


def _join_kitchen(layers: list[KitchenLayerSpec]) -> KitchenLayerSpec | None:
    first = layers[0]
    if first.format not in _JOINED_FORMATS or len(first.shape) != 2:
        return None
    if any((each.format, _settings(each)) != (first.format, _settings(first)) for each in layers):
        return None
    if first.format in _GROUPED_FORMATS:
        stored = [layer.stored() for layer in layers]
        if len({frozenset(each) for each in stored}) > 1 or not _are_equal(
            [each.get("weight_codebook") for each in stored]
        ):
            return None
    rows, nbytes = sum(layer.shape[0] for layer in layers), sum(layer.nbytes for layer in layers)
    return _kitchen_spec(first, rows, nbytes, lambda dtype: _concat_kitchen([each.load(dtype) for each in layers]))


def _join_packed(layers: list[LayerSpec]) -> LayerSpec | None:
    scheme = fused_scheme([layer.scheme for layer in layers])
    if scheme is None:
        return None
    more_scales = math.prod(scheme.grid) - sum(math.prod(layer.scheme.grid) for layer in layers)
    nbytes = sum(layer.nbytes for layer in layers) + 4 * more_scales
    return LayerSpec(scheme, nbytes, lambda: concat_rows([layer.load() for layer in layers]))


def _join_codes(parts: Sequence[Piece]) -> Spec | None:
    """None if no one layout holds these parts."""
    if not _are_equal([None if part.smoothing is None else float_values(part.smoothing) for part in parts]):
        return None
    packed = [part.spec for part in parts if isinstance(part.spec, LayerSpec)]
    kitchen = [part.spec for part in parts if isinstance(part.spec, KitchenLayerSpec)]
    if len(packed) == len(parts):
        return _join_packed(packed)
    if len(kitchen) == len(parts):
        return _join_kitchen(kitchen)
    return None


def _join_terms(parts: Sequence[Piece]) -> LowRankSpec | None:
    """Each part's term acts on that part's rows alone: `down` is stacked, and `up` is block-diagonal."""
    terms = [part.low_rank for part in parts if part.low_rank is not None]
    if not terms:
        return None

    def load() -> LowRank:
        downs, ups = [], []
        for part in parts:
            if part.low_rank is None:
                ups.append(torch.zeros(part.shape[0], 0, device="cpu"))
            else:
                factors = part.low_rank.load()
                downs.append(factors.down)
                ups.append(factors.up)
        return LowRank(torch.block_diag(*ups), torch.cat(downs))

    return LowRankSpec(sum(term.rank for term in terms), sum(term.nbytes for term in terms), load)


def join(parts: Sequence[Piece]) -> Piece:
    """The parts' rows, one after the other. Their other axes must agree."""
    if codes := _join_codes(parts):
        return Piece(codes, parts[0].smoothing, _join_terms(parts))
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return _float_piece(parts, shape, lambda: torch.cat([part.load_floats() for part in parts]))


def reshape(piece: Piece, shape: tuple[int, ...]) -> Piece | None:
    """One length may be -1. None if the tensor does not fit."""
    length, rest = divmod(math.prod(piece.shape), -math.prod(shape))
    if rest:
        return None
    shape = tuple(length if each == -1 else each for each in shape)
    return _float_piece([piece], shape, lambda: piece.load_floats().reshape(shape))


class RowCutter:
    """Cuts the layers of one model. It remembers the last that it loaded, since loading one may mean quantizing it."""

    def __init__(self) -> None:
        self._load: Callable[..., Any] = lru_cache(maxsize=2)(lambda load, *args: load(*args))

    def cut(self, piece: Piece, runs: Runs) -> Piece:
        """These runs of rows, one after the other."""
        spec, count = piece.spec, sum(map(len, runs))
        nbytes = spec.nbytes * count // piece.shape[0]
        codes: Spec
        if isinstance(spec, LayerSpec):
            codes = LayerSpec(rows_scheme(spec.scheme, runs), nbytes, lambda: take_rows(self._load(spec.load), runs))
        elif isinstance(spec, KitchenLayerSpec) and spec.format in _CUT_FORMATS and len(spec.shape) == 2:
            codes = _kitchen_spec(
                spec, count, nbytes, lambda dtype: kitchen_rows(self._load(spec.load, dtype), _indices(runs))
            )
        else:
            return _float_piece([piece], (count, *piece.shape[1:]), lambda: piece.load_floats()[_indices(runs)])
        return replace(piece, spec=codes, low_rank=piece.low_rank and _cut_term(piece.low_rank, runs))


def _indices(runs: Runs) -> torch.Tensor:
    return torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in runs])


def _cut_term(term: LowRankSpec, runs: Runs) -> LowRankSpec:
    def load() -> LowRank:
        factors = term.load()
        return LowRank(factors.up[_indices(runs)], factors.down)

    return LowRankSpec(term.rank, term.nbytes, load)
