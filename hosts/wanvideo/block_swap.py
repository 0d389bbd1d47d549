"""Block swap in which the next block travels to the card while this one computes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.checkpoint import Notice
from ...ops import transfers
from ...ops.tensor.layout import as_parameter
from .. import model_reports
from ..comfyui.devices import may_overlap_transfers
from .internals.swapping import Swapping, moves_diverted, swapping_of
from .passes import Pass
from .pinning import Pins

Weights = dict[torch.nn.Module, Any]  # By layer.


def _weights_at_home(block: torch.nn.Module, home: torch.device) -> Weights:
    weights: Weights = {}
    for layer in block.modules():
        weight = layer._parameters.get("weight")
        if weight is not None and weight.dim() >= 2:
            if weight.device != home:
                layer._apply(lambda tensor: tensor.to(home), recurse=False)
            weights[layer] = layer._parameters["weight"]
    return weights


def _move_the_rest(block: torch.nn.Module, weights: Weights, card: torch.device) -> None:
    """Biases and norms, a thousandth of a block, stay on the card. Each move would make the host wait for it."""
    travelling = set(map(id, weights.values()))
    for tensor in (*block.parameters(), *block.buffers()):
        if id(tensor) not in travelling and tensor.device != card:
            tensor.data = tensor.data.to(card)


class _SwappedPass:
    """The transfers of one pass. Nothing is copied back, since a pass changes no weight."""

    def __init__(self, swapping: Swapping, stream: transfers.CopyStream, pins: Pins) -> None:
        self._stream, self._pins, self._ahead = stream, pins, swapping.ahead
        self._order = [*swapping.vace_blocks, *swapping.main_blocks]
        self._first = 0 if swapping.runs_vace else len(swapping.vace_blocks)
        self._weights = {block: _weights_at_home(block, swapping.home) for block in self._order}
        for block, weights in self._weights.items():
            _move_the_rest(block, weights, swapping.card)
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
    """Takes over the wrapper's block swap on a card that has streams. Between passes it holds no weight in VRAM."""

    def __init__(self) -> None:
        self._stream: transfers.CopyStream | None = None
        self._pins: Pins | None = None

    def start_run(self) -> None:
        if self._pins is not None:
            self._pins.refusal = ""

    @contextmanager
    def during(self, current: Pass) -> Iterator[None]:
        swapping = swapping_of(current.transformer, current.kwargs)
        if swapping is None or not transfers.can_overlap(swapping.card) or not may_overlap_transfers():
            self._pins = None
            yield
            return
        if self._stream is None or self._stream.device != swapping.card:
            self._stream, self._pins = transfers.CopyStream(swapping.card), None
        pins = self._pins = self._pins or Pins(self._stream)
        was_refused = bool(pins.refusal)
        swapped = _SwappedPass(swapping, self._stream, pins)
        try:
            swapped.begin()
            with moves_diverted(current.transformer, swapping, swapped.bring, swapped.release):
                yield
        finally:
            swapped.end()
        if pins.refusal and not was_refused:
            model_reports.warn(current.transformer, _unpinned(pins.refusal))


def _unpinned(reason: str) -> Notice:
    return Notice(
        f"Some swapped blocks could not be pinned in RAM: {reason}. They travel to the card more slowly.",
        "The video is the same. For full speed, close other programs, swap fewer blocks or use a smaller format.",
    )
