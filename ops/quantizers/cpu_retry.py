"""Work that a GPU only speeds up, and that must not fail because the GPU is full."""

import logging
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

from ..devices import is_out_of_memory

Result = TypeVar("Result")


@cache
def _warn_once(activity: str) -> None:
    logging.warning("quantloader: %s ran out of VRAM, so some layers go to the CPU, which is slower.", activity)


def on_cpu_if_full(work: Callable[[torch.device], Result], device: torch.device, activity: str) -> Result:
    try:
        return work(device)
    except RuntimeError as error:
        if device.type == "cpu" or not is_out_of_memory(error):
            raise
    # Not in the handler, whose traceback holds on to what the first try allocated.
    _warn_once(activity)
    return work(torch.device("cpu"))
