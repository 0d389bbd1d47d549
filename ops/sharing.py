"""One quantization for the layers that take the same input, as q, k and v do.

A tensor made under inference_mode cannot tell that it was written to. So nothing is shared unless a host has marked
the layers as a run of siblings, and they get the very same tensor with no other layer's call between them.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any

import torch

from .kernels.backend import Activations, Backend, Quantizing, Scaling

Held = dict[Any, Activations]


class Sharing(Enum):
    """A layer's place among the siblings that may share an input."""

    ALONE, FIRST, MIDDLE, LAST = range(4)


class _Offer(threading.local):
    source: weakref.ref[torch.Tensor] | None = None
    version = 0
    held: Held | None = None
    is_open = False


_offer = _Offer()


def _is_offered(x: torch.Tensor) -> bool:
    return _offer.source is not None and _offer.source() is x and _offer.version == _version(x)


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


@contextmanager
def shared_input(x: torch.Tensor, place: Sharing) -> Iterator[None]:
    """Around one layer's call."""
    if place is Sharing.FIRST or not _is_offered(x):
        _offer.source, _offer.version, _offer.held = weakref.ref(x), _version(x), {}
    _offer.is_open = place is not Sharing.ALONE
    try:
        yield
    finally:
        _offer.is_open = False
        if place in (Sharing.ALONE, Sharing.LAST):
            _offer.source = _offer.held = None


def held_for(x: torch.Tensor) -> Held | None:
    """Where this call may find its input quantized, and leave it for the next."""
    return _offer.held if _offer.is_open and _is_offered(x) else None


def through(held: Held, backend: Backend) -> Backend:
    """The backend, with its quantized inputs kept in `held`."""

    def quantize(x: torch.Tensor, wanted: Quantizing) -> Activations:
        # An expected scale only has to suit the input, so a sibling's will do. These others are the layer's own.
        has_own_scale = wanted.given is not None and wanted.scaling is not Scaling.EXPECTED
        if has_own_scale or wanted.tail is not None:
            return backend.quantize(x, wanted)
        key = wanted.format, wanted.shape, wanted.scaling, x.storage_offset()  # Long inputs come in slices.
        if key not in held:
            held[key] = backend.quantize(x, wanted)
        return held[key]

    return replace(backend, quantize=quantize)
