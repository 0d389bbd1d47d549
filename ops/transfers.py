"""Copies weights to a card on a stream of their own, so that they arrive while earlier layers compute.

`Tensor.to` will not do: comfy-kitchen drops `non_blocking`, and a copy from pageable memory holds up the host.
"""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import cuda

_ALIGNMENT = 256
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every card.


class PinningFailed(RuntimeError):
    """The system would not lock any more memory. Nothing is left half-done, and the card still works."""


def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda"


def parts_of(weight: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors in a weight: itself, or its codes and then its scales."""
    if not isinstance(weight, QuantizedTensor):
        return [weight]
    return [weight._qdata, *(getattr(weight._params, name) for name in weight._params._tensor_fields())]


def _rebuilt(like: torch.Tensor, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    if not isinstance(like, QuantizedTensor):
        return parts[0]
    scales = dict(zip(like._params._tensor_fields(), parts[1:], strict=True))
    return QuantizedTensor(parts[0], like._layout_cls, replace(like._params, **scales))


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class CopyStream:
    """Make one and keep it: some of torch's bookkeeping grows with each stream that is used."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copying = cuda.Stream(device)
        self.runtime = cuda.cudart()

    @property
    def computing(self) -> cuda.Stream:
        return cuda.current_stream(self.device)


class PinnedWeight:
    """A copy of a weight in page-locked memory, which stays locked for as long as this object lives.

    It registers memory of its own, because torch's pinned allocator rounds each size up to a power of two and never
    gives it back.
    """

    _alive: ClassVar[weakref.WeakSet[PinnedWeight]] = weakref.WeakSet()

    def __init__(self, weight: torch.Tensor, stream: CopyStream) -> None:
        self.nbytes = self.size_for(weight)
        memory = _locked_memory(self.nbytes, stream)
        weakref.finalize(self, _unlock, memory, stream).atexit = False
        self._alive.add(self)
        copies, start = [], 0
        for part in parts_of(weight):
            copies.append(memory[start : start + part.nbytes].view(part.dtype).view(part.shape).copy_(part))
            start += _rounded_up(part.nbytes, _ALIGNMENT)
        self.weight = _rebuilt(weight, copies)

    @staticmethod
    def size_for(weight: torch.Tensor) -> int:
        return _rounded_up(sum(_rounded_up(part.nbytes, _ALIGNMENT) for part in parts_of(weight)), mmap.PAGESIZE)

    @classmethod
    def total_bytes(cls) -> int:
        """Of all that are alive in this process."""
        return sum(pinned.nbytes for pinned in cls._alive)


def _locked_memory(size: int, stream: CopyStream) -> torch.Tensor:
    try:
        spare = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8, device="cpu")
    except (RuntimeError, MemoryError) as error:
        raise PinningFailed("there is not enough RAM") from error
    start = -spare.data_ptr() % mmap.PAGESIZE  # Whole pages, so that no other buffer shares one.
    memory = spare[start : start + size]
    status = int(stream.runtime.cudaHostRegister(memory.data_ptr(), size, _PORTABLE))
    if status:
        _clear_last_error(stream.device)
        raise PinningFailed(f"the driver refused, with CUDA error {status}")
    return memory


def _clear_last_error(device: torch.device) -> None:
    """CUDA keeps a failed call's error until it is read, and torch would raise it from the next kernel's launch."""
    with suppress(RuntimeError):
        torch.ones(1, device=device).add_(1)


def _unlock(memory: torch.Tensor, stream: CopyStream) -> None:
    stream.copying.synchronize()  # A copy may still be reading it.
    if int(stream.runtime.cudaHostUnregister(memory.data_ptr())):
        _clear_last_error(stream.device)


class Transfer:
    """Room on the card for some weights, and the copies into it. Always end one with `take`, even to drop it.

    The room belongs to the computing stream, so it shares a pool with the activations and may be freed as soon as
    its last kernel is queued. In return the copies wait for the kernels that were queued when the room was made,
    which may still be using that memory. So make the transfer before queueing the work that it should overlap.
    """

    def __init__(self, weights: Sequence[torch.Tensor], stream: CopyStream) -> None:
        self._stream = stream
        self._copies = [_rebuilt(weight, [self._room_for(part) for part in parts_of(weight)]) for weight in weights]
        self._room_is_free = stream.computing.record_event()
        self._arrived: cuda.Event | None = None
        self.unsent = list(range(len(weights)))

    def _room_for(self, part: torch.Tensor) -> torch.Tensor:
        return torch.empty(part.shape, dtype=part.dtype, device=self._stream.device)

    def send(self, index: int, weight: torch.Tensor) -> None:
        """Starts one weight's copy. Unless the weight is pinned, this returns only when that is nearly done."""
        copying = self._stream.copying
        copying.wait_event(self._room_is_free)
        try:
            with cuda.stream(copying):
                for target, part in zip(parts_of(self._copies[index]), parts_of(weight), strict=True):
                    target.copy_(part, non_blocking=True)
        finally:
            self._arrived = copying.record_event()
        self.unsent.remove(index)

    def take(self) -> list[torch.Tensor]:
        """The weights on the card. Kernels queued from now on wait for those that were sent; the host does not."""
        if self._arrived is not None:
            self._stream.computing.wait_event(self._arrived)
        return self._copies
