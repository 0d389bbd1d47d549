"""Makes one module of several, or swaps its halves, keeping it packed where that loses nothing."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...ops.rows import concat_rows, fused_scheme, swap_halves, swapped_scheme
from ..checkpoint import Checkpoint, LayerSpec, LowRankSpec, TensorSpec
from ..errors import CheckpointError
from ..files.header import ASK_AUTHOR
from ..reading.canonical import float_values
from .family import Spec

SMOOTHING = "pre_quant_scale"


def shape_of(spec: Spec) -> tuple[int, ...]:
    return spec.scheme.shape if isinstance(spec, LayerSpec) else spec.shape


def _values(spec: Spec, smoothing: Spec | None = None) -> torch.Tensor:
    values = float_values(spec)
    return values if smoothing is None else values.float() * _values(smoothing).float()


def _join_floats(parts: list[Spec], smoothings: list[Spec | None], swap: bool) -> TensorSpec:
    shape = (sum(shape_of(part)[0] for part in parts), *shape_of(parts[0])[1:])
    kinds = {part.dtype if isinstance(part, TensorSpec) and not part.decoded else None for part in parts}
    dtype = None if len(kinds) > 1 or any(smoothings) else kinds.pop()

    def load() -> torch.Tensor:
        joined = torch.cat([_values(*pair).to(dtype or torch.float32) for pair in zip(parts, smoothings, strict=True)])
        return joined.roll(-(shape[0] // 2), 0) if swap else joined

    nbytes = torch.Size(shape).numel() * (dtype or torch.bfloat16).itemsize
    return TensorSpec(shape, dtype or torch.float32, nbytes, load, decoded=dtype is None)


def _join_packed(parts: list[Spec], swap: bool) -> LayerSpec | None:
    layers = [part for part in parts if isinstance(part, LayerSpec)]
    scheme = fused_scheme([layer.scheme for layer in layers]) if len(layers) == len(parts) else None
    if scheme is None:
        return None
    if swap:
        scheme = swapped_scheme(scheme)
    scales = scheme.grid[0] * scheme.grid[1] - sum(layer.scheme.grid[0] * layer.scheme.grid[1] for layer in layers)
    nbytes = sum(layer.nbytes for layer in layers) + 4 * scales
    if swap:
        return LayerSpec(scheme, nbytes, lambda: swap_halves(layers[0].load()))
    return LayerSpec(scheme, nbytes, lambda: concat_rows([layer.load() for layer in layers]))


def _alike(smoothings: list[Spec | None]) -> bool:
    given = [_values(each).float() for each in smoothings if each is not None]
    return not given or (len(given) == len(smoothings) and all(torch.equal(each, given[0]) for each in given))


def join(checkpoint: Checkpoint, name: str, parts: list[dict[str, Spec]], swap: bool) -> dict[str, Spec]:
    """One module's tensors by suffix, from those of its parts."""
    smoothings = [part.pop(SMOOTHING, None) for part in parts]
    joined: dict[str, Spec] = {}
    for suffix in dict.fromkeys(suffix for part in parts for suffix in part):
        specs = [part[suffix] for part in parts if suffix in part]
        shapes = [shape_of(spec) for spec in specs]
        if len(specs) < len(parts) or not all(shapes) or len({shape[1:] for shape in shapes}) > 1:
            cause = f"The {suffix} of one of its parts is missing, or differs in shape from the others."
            raise CheckpointError(checkpoint.path, cause, ASK_AUTHOR, name)
        folded: list[Spec | None] = [None] * len(parts)
        if suffix == "weight" and not _alike(smoothings):
            folded = smoothings
        elif suffix == "weight" and smoothings[0] is not None:
            joined[SMOOTHING] = smoothings[0]
        joined[suffix] = (None if any(folded) else _join_packed(specs, swap)) or _join_floats(specs, folded, swap)
    return joined


def joined_term(terms: list[LowRankSpec | None], shapes: list[tuple[int, ...]], swap: bool) -> LowRankSpec:
    """Each part's term acts on that part's rows alone."""

    def load() -> tuple[torch.Tensor, torch.Tensor]:
        downs, ups = [], []
        for term, shape in zip(terms, shapes, strict=True):
            if term is None:
                ups.append(torch.zeros(shape[0], 0))
            else:
                down, up = term.load()
                downs.append(down)
                ups.append(up)
        up = torch.block_diag(*ups)
        return torch.cat(downs), up.roll(-(len(up) // 2), 0) if swap else up

    given = [term for term in terms if term is not None]
    return LowRankSpec(sum(term.rank for term in given), sum(term.nbytes for term in given), load)


def with_term(weight: TensorSpec, term: LowRankSpec) -> TensorSpec:
    """For a layer that had to be decoded, and so has no codes for its low-rank term to go beside."""

    def load() -> torch.Tensor:
        down, up = term.load()
        values = weight.load().to(torch.float32, copy=True)
        values[: len(up), : down.shape[1]] += up @ down
        return values

    return replace(weight, dtype=torch.float32, load=load, decoded=True)
