"""Copies weights to a GPU on a stream of their own, so that they arrive while earlier layers compute.

`Tensor.to` will not do: comfy-kitchen drops `non_blocking`, and a copy from pageable memory holds up the host.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import cuda

from .tensor.kitchen import map_parts, parts_of


def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda"


class CopyStream:
    """Make one and keep it: some of torch's bookkeeping grows with each stream that is used."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copying = cuda.Stream(device)

    @property
    def computing(self) -> cuda.Stream:
        return cuda.current_stream(self.device)


class Transfer:
    """Room on the GPU for some weights, and the copies into it. Always end one with `take`, even to drop it.

    The room belongs to the computing stream, so it shares a pool with the activations and may be freed as soon as
    its last kernel is queued. In return the copies wait for the kernels that were queued when the room was made,
    which may still be using that memory. So make the transfer before queueing the work that it should overlap.
    """

    def __init__(self, weights: Sequence[torch.Tensor], stream: CopyStream) -> None:
        self._stream = stream
        self._copies = [map_parts(weight, self._allocate) for weight in weights]
        self._room_is_free = stream.computing.record_event()
        self._arrived: cuda.Event | None = None
        self.unsent = list(range(len(weights)))

    def _allocate(self, part: torch.Tensor) -> torch.Tensor:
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
        """The weights on the GPU. Kernels queued from now on wait for those that were sent; the host does not."""
        if self._arrived is not None:
            self._stream.computing.wait_event(self._arrived)
        return self._copies
