"""Block swap in which the next block travels to the GPU, from pinned RAM, while this one computes."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy_kitchen.float_utils import roundup
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.checkpoint import Notice
from ...ops import transfers
from ...ops.tensor.kitchen import map_parts, parts_of
from ...ops.tensor.layout import as_parameter
from .. import model_reports
from ..comfyui import pinning
from .internals.passes import Pass, SwapPlan, diverting_moves, plan_swap

Weights = dict[torch.nn.Module, Any]  # By layer.

_ALIGNMENT = 256


def _unpin(memory: torch.Tensor, stream: transfers.CopyStream) -> None:
    stream.copying.synchronize()  # A copy may still be reading it.
    pinning.unpin(memory)


def _identify(weight: torch.Tensor) -> tuple[object, ...]:
    return parts_of(weight)[0].data_ptr(), weight.shape, weight.dtype


class PinnedCopy:
    """A copy of a weight, which stays pinned for as long as this object lives."""

    def __init__(self, original: torch.Tensor, stream: transfers.CopyStream) -> None:
        free = pinning.allocate_pinned(sum(roundup(part.nbytes, _ALIGNMENT) for part in parts_of(original)))
        weakref.finalize(self, _unpin, free, stream).atexit = False

        def place(part: torch.Tensor) -> torch.Tensor:
            nonlocal free
            room, free = free[: part.nbytes], free[roundup(part.nbytes, _ALIGNMENT) :]
            return room.view(part.dtype).view(part.shape).copy_(part)

        self.weight = map_parts(original, place)
        self._identity = _identify(original)
        # Once this is gone, another weight may get the same address.
        self._storage = weakref.ref(parts_of(original)[0].untyped_storage())

    def is_copy_of(self, weight: torch.Tensor) -> bool:
        return self._storage() is not None and self._identity == _identify(weight)


class Pins:
    """Each swapped layer's pinned copy. They outlive `force_offload`: pinning again costs a short run too much."""

    def __init__(self, stream: transfers.CopyStream) -> None:
        self._stream = stream
        self._by_layer: dict[torch.nn.Module, PinnedCopy] = {}
        self.refusal = ""  # Why no more is being pinned. Clear it to try again.

    def keep_only(self, layers: Collection[torch.nn.Module]) -> None:
        self._by_layer = {layer: self._by_layer[layer] for layer in layers if layer in self._by_layer}

    def find(self, layer: torch.nn.Module, weight: torch.Tensor) -> torch.Tensor | None:
        pinned = self._by_layer.get(layer)
        return pinned.weight if pinned is not None and pinned.is_copy_of(weight) else None

    def add(self, layer: torch.nn.Module, weight: torch.Tensor) -> torch.Tensor:
        """The pinned copy, or `weight` itself if there can be none."""
        self._by_layer.pop(layer, None)
        if self.refusal or not pinning.may_pin():
            return weight
        try:
            self._by_layer[layer] = PinnedCopy(weight, self._stream)
        except pinning.PinningFailed as failure:
            self.refusal = str(failure)
            return weight
        return self._by_layer[layer].weight


def _bring_home(block: torch.nn.Module, home: torch.device) -> Weights:
    weights: Weights = {}
    for layer in block.modules():
        weight = layer._parameters.get("weight")
        if weight is not None and weight.dim() >= 2:
            if weight.device != home:
                layer._apply(lambda tensor: tensor.to(home), recurse=False)
            weights[layer] = layer._parameters["weight"]
    return weights


def _move_the_rest(block: torch.nn.Module, weights: Weights, gpu: torch.device) -> None:
    """Biases and norms, a thousandth of a block, stay on the GPU. Each move would make the host wait for it."""
    travelling = set(map(id, weights.values()))
    for tensor in (*block.parameters(), *block.buffers()):
        if id(tensor) not in travelling and tensor.device != gpu:
            tensor.data = tensor.data.to(gpu)


class _SwappedPass:
    """The transfers of one pass. Nothing is copied back, since a pass changes no weight."""

    def __init__(self, plan: SwapPlan, stream: transfers.CopyStream, pins: Pins) -> None:
        self._stream, self._pins, self._ahead = stream, pins, plan.ahead
        self._order = [*plan.vace_blocks, *plan.main_blocks]
        self._first = 0 if plan.runs_vace else len(plan.vace_blocks)
        self._weights = {block: _bring_home(block, plan.home) for block in self._order}
        for block, weights in self._weights.items():
            _move_the_rest(block, weights, plan.gpu)
        pins.keep_only([layer for weights in self._weights.values() for layer in weights])
        self._on_the_way: dict[torch.nn.Module, transfers.Transfer] = {}
        self._running: torch.nn.Module | None = None

    def begin(self) -> None:
        self._fetch(self._order[self._first : self._first + self._ahead])

    def bring(self, block: torch.nn.Module) -> None:
        self.release()
        position = self._order.index(block)
        self._drop_all_but(self._order[position : position + 1 + self._ahead])
        self._fetch([block])
        transfer, weights = self._on_the_way[block], self._weights[block]
        # Pinning and pageable copies hold up the host, so they were left until the block before was queued.
        for index, (layer, weight) in enumerate(weights.items()):
            if index in transfer.unsent:
                transfer.send(index, self._pins.add(layer, weight))
        self._running = block
        for layer, copy in zip(weights, self._on_the_way.pop(block).take(), strict=True):
            is_quantized = isinstance(copy, QuantizedTensor)
            layer._parameters["weight"] = as_parameter(copy) if is_quantized else torch.nn.Parameter(copy, False)
        self._fetch(self._order[position + 1 : position + 1 + self._ahead])

    def release(self, _: object = None) -> None:
        """Frees the block that was brought last."""
        if self._running is not None:
            for layer, weight in self._weights[self._running].items():
                layer._parameters["weight"] = weight
            self._running = None

    def end(self) -> None:
        self.release()
        self._drop_all_but([])

    def _fetch(self, blocks: list[torch.nn.Module]) -> None:
        """Makes room for these blocks, and starts to copy what is pinned of them."""
        for block in blocks:
            if block not in self._on_the_way:
                weights = self._weights[block]
                transfer = self._on_the_way[block] = transfers.Transfer(list(weights.values()), self._stream)
                for index, (layer, weight) in enumerate(weights.items()):
                    if (pinned := self._pins.find(layer, weight)) is not None:
                        transfer.send(index, pinned)

    def _drop_all_but(self, blocks: list[torch.nn.Module]) -> None:
        for block in [block for block in self._on_the_way if block not in blocks]:
            self._on_the_way.pop(block).take()


class BlockSwap:
    """Takes over the wrapper's block swap on a GPU that has streams. Between passes it holds no weight in VRAM."""

    def __init__(self) -> None:
        self._stream: transfers.CopyStream | None = None
        self._pins: Pins | None = None

    def start_run(self) -> None:
        if self._pins is not None:
            self._pins.refusal = ""

    @contextmanager
    def during(self, current: Pass) -> Iterator[None]:
        plan = plan_swap(current.transformer, current.kwargs)
        if plan is None or not transfers.can_overlap(plan.gpu) or not pinning.may_overlap_transfers():
            self._pins = None
            yield
            return
        if self._stream is None or self._stream.device != plan.gpu:
            self._stream, self._pins = transfers.CopyStream(plan.gpu), None
        pins = self._pins = self._pins or Pins(self._stream)
        was_refused = bool(pins.refusal)
        swapped = _SwappedPass(plan, self._stream, pins)
        try:
            swapped.begin()
            with diverting_moves(current.transformer, plan, swapped.bring, swapped.release):
                yield
        finally:
            swapped.end()
        if pins.refusal and not was_refused:
            model_reports.warn(current.transformer, _unpinned_notice(pins.refusal))


def _unpinned_notice(reason: str) -> Notice:
    return Notice(
        f"Some swapped blocks could not be pinned in RAM: {reason}. They travel to the GPU more slowly.",
        "The video is the same. For full speed, close other programs, swap fewer blocks or use a smaller format.",
    )
