"""A rank's share of a packed weight, for FSDP2.

FSDP cuts parameters by rows, but swizzled scales, tiles and codebooks do not follow rows. So a weight's tensors are
laid end to end, and those bytes are dealt out evenly over its rows. A share means nothing alone. Gathered, the bytes
are the same tensors again, as views, in every format.

FSDP has no hook for cutting a loaded parameter. It calls `chunk`, asks the parameter for zeros of the first piece's
shape, and copies its rank's piece into those. `note_pieces` and `new_share` make that sequence end in a share.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen.float_utils import roundup
from comfy_kitchen.tensor import QuantizedTensor

from .kitchen import assemble, form_of, parts_of, shape_of
from .writes import FloatView, mode_for_views_of

aten = torch.ops.aten

_ALIGNMENT = 256  # The most that a GEMM asks of an operand's address.
_BY_ROWS = "A quantized weight can be sharded only by rows, with fully_shard's default placement."


@dataclass(frozen=True)
class Packing:
    """How one weight's tensors lie in its bytes."""

    form: str
    parts: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    weight_class: type[QuantizedTensor] = field(compare=False)

    @classmethod
    def of(cls, weight: QuantizedTensor) -> Packing:
        parts = tuple((tuple(part.shape), part.dtype) for part in parts_of(weight))
        return cls(form_of(weight), parts, type(weight))

    def spans(self) -> Iterator[tuple[int, int]]:
        stop = 0
        for shape, dtype in self.parts:
            start = roundup(stop, _ALIGNMENT)
            stop = start + math.prod(shape) * dtype.itemsize
            yield start, stop

    @property
    def row_bytes(self) -> int:
        *_, (_, total) = self.spans()
        return roundup(-(-total // shape_of(self.form)[0]), 4)  # So that the gathered bytes can be viewed as floats.

    def weight_in(self, data: torch.Tensor, dtype: torch.dtype) -> QuantizedTensor:
        pieces = [data.view(-1)[start:stop] for start, stop in self.spans()]
        parts = [piece.view(kind).view(shape) for piece, (shape, kind) in zip(pieces, self.parts, strict=True)]
        weight = assemble(self.form, parts, dtype)
        return self.weight_class(weight._qdata, weight._layout_cls, weight._params)


class WeightShard(torch.Tensor):
    """Has the shape of some rows of the weight, and holds as large a share of its bytes."""

    share: torch.Tensor  # uint8, [rows, row_bytes].
    packing: Packing

    @staticmethod
    def __new__(cls: type[WeightShard], share: torch.Tensor, packing: Packing, dtype: torch.dtype) -> WeightShard:
        shape = len(share), shape_of(packing.form)[1]
        shard = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=share.device)
        shard.share, shard.packing = share, packing
        return shard

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightShard({list(self.shape)}, {self.share.nbytes} bytes)"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["share"], (self.packing, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], context: Any, *_: Any) -> WeightShard:
        return WeightShard(inner["share"], *context)

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.share.untyped_storage()

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[torch.Tensor], None]:
        """Of FSDP's two signatures, only this one lets an uneven share have a shape other than the parameter's."""
        lacking = -(-shape_of(self.packing.form)[0] // mesh.size()) - len(self.share)
        return (F.pad(self.share, (0, 0, 0, lacking)) if lacking else self.share,), None

    def fsdp_post_all_gather(
        self, gathered: tuple[torch.Tensor], _: None, dtype: torch.dtype, *, out: torch.Tensor | None = None
    ) -> tuple[QuantizedTensor, tuple[torch.Tensor]] | None:
        """FSDP frees and refills the same storage on each pass, so the first pass's views stay right."""
        return (self.packing.weight_in(gathered[0], dtype), gathered) if out is None else None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = NotImplemented
        if isinstance(args[0], cls):
            is_view = func.is_view and func.overloadpacket is not aten.to
            with mode_for_views_of(args[0]) if is_view else nullcontext():
                result = _on_shard(func, *args, **(kwargs or {}))
        if result is NotImplemented:
            raise RuntimeError(
                f"{func} cannot run on one rank's share of a quantized weight, which is bytes that only fully_shard "
                "can gather. Use the weight inside the module's forward, or call the module's unshard() first."
            )
        return result


def _on_shard(op: Any, shard: WeightShard, *args: Any, **kwargs: Any) -> Any:
    """What FSDP does to a share as it cuts, pads and moves it."""

    def like(share: torch.Tensor, dtype: torch.dtype | None = None) -> WeightShard:
        return WeightShard(share, shard.packing, dtype or shard.dtype)

    share = shard.share
    if op in (aten.detach.default, aten.alias.default, aten.clone.default, aten._pin_memory.default):
        return like(op(share, *args))
    if op is aten.is_pinned.default:
        return share.is_pinned()
    if op is aten.view.default:  # FSDP keeps a flat view, and never reads it if the class gathers itself.
        return like(share) if tuple(args[0]) in ((-1,), shard.shape) else NotImplemented
    if op is aten._to_copy.default:
        dtype = kwargs.pop("dtype", None)
        return like(op(share, **kwargs), dtype)
    if op in (aten.chunk.default, aten.split.Tensor):
        _check_by_rows(args[1:])
        return [like(piece) for piece in op(share, *args)]
    if op in (aten.slice.Tensor, aten.narrow.default):
        _check_by_rows(args[:1])
        return like(op(share, *args))
    if op in (aten.new_zeros.default, aten.new_empty.default):
        return like(share.new_zeros((args[0][0], share.shape[1])))
    if op is aten.copy_.default and isinstance(args[0], FloatView) and args[0].cut_from is not None:
        return shard.copy_(as_shard(*args[0].cut_from))
    if op is aten.copy_.default and isinstance(args[0], WeightShard) and args[0].packing == shard.packing:
        share.copy_(args[0].share)
        return shard
    if op.is_view and op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # Whole, under inference_mode.
        return op.decompose(shard, *args, **kwargs)
    return NotImplemented


def _check_by_rows(axes: Sequence[int]) -> None:
    if any(axes):
        raise RuntimeError(_BY_ROWS)


def as_shard(weight: QuantizedTensor, rows: range | None = None) -> WeightShard:
    """A copy of those rows' share. The other bytes of a mapped file are not touched."""
    packing = Packing.of(weight)
    rows = range(len(weight)) if rows is None else rows
    first, last = rows.start * packing.row_bytes, rows.stop * packing.row_bytes
    share = torch.zeros(last - first, dtype=torch.uint8, device=weight.device)
    for part, (start, stop) in zip(parts_of(weight), packing.spans(), strict=True):
        low, high = max(start, first), min(stop, last)
        if low < high:
            share[low - first : high - first] = part.reshape(-1).view(torch.uint8)[low - start : high - start]
    return WeightShard(share.view(len(rows), packing.row_bytes), packing, weight.dtype)


def note_pieces(weight: QuantizedTensor, pieces: Sequence[torch.Tensor]) -> None:
    """Remembers which rows `chunk` gave each piece. They are floats, as every caller but FSDP needs."""
    in_process_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not in_process_group or not isinstance(pieces[0], FloatView):
        return
    weight.first_piece = weakref.ref(pieces[0])
    start = 0
    for piece in pieces:
        piece.cut_from = weight, range(start, start + len(piece))  # type: ignore[attr-defined]
        start += len(piece)


def new_share(_: Any, weight: QuantizedTensor, size: Sequence[int], **options: Any) -> Any:
    """`weight.new_zeros`: an empty share if it is to take one of the weight's pieces, else NotImplemented."""
    piece = weight.first_piece() if hasattr(weight, "first_piece") else None
    if piece is None or piece.shape != tuple(size) or options.get("dtype"):
        return NotImplemented
    if size[1] != weight.shape[1]:
        raise RuntimeError(_BY_ROWS)
    packing = Packing.of(weight)
    share = torch.zeros((size[0], packing.row_bytes), dtype=torch.uint8, device=weight.device)
    return WeightShard(share, packing, weight.dtype)
