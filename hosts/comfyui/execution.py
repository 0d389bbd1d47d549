"""What a running node gets from ComfyUI: its id, its progress bar and the devices to use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.model_management
import comfy.utils
import torch
from comfy_execution.progress import ProgressHandler, add_progress_handler
from comfy_execution.utils import get_executing_context


class RunningNode(NamedTuple):
    prompt_id: str
    node_id: str
    list_index: int | None  # A node that is given a list runs once for each item.


def running_node() -> RunningNode | None:
    """None in a script, or on a thread other than the prompt's."""
    context = get_executing_context()
    return None if context is None else RunningNode(context.prompt_id, context.node_id, context.list_index)


class _WhenTheNodeEnds(ProgressHandler):
    def __init__(self, node_id: str, callback: Callable[[], None]) -> None:
        super().__init__(f"quantloader.{id(self)}")
        self._node_id, self._callback = node_id, callback

    def finish_handler(self, node_id: str, *_: Any) -> None:
        if node_id == self._node_id:
            self.disable()
            self._callback()


def when_finished(node: RunningNode, callback: Callable[[], None]) -> None:
    """Calls back once, unless the node fails. An exception from `callback` would stop ComfyUI's queue for good."""
    add_progress_handler(_WhenTheNodeEnds(node.node_id, callback))


def progress_bar() -> Callable[[int, int], None]:
    """Moves the running node's bar, and raises once the user cancels."""
    bar = comfy.utils.ProgressBar(1)

    def progress(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)

    return progress


def model_device() -> torch.device:
    return comfy.model_management.get_torch_device()


def text_encoder_device() -> torch.device:
    return comfy.model_management.text_encoder_device()


def quantizing_device() -> torch.device:
    """No GPU under --cpu. Other kinds of GPU than CUDA's lack the FP8 types."""
    device = model_device()
    return device if device.type == "cuda" else torch.device("cpu")
