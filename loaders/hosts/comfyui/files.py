"""Reading a checkpoint inside ComfyUI, for native graphs and the wrapper alike."""

from __future__ import annotations

from pathlib import Path

import comfy.utils
import torch

from ....ops.layouts import unwrap, wrap
from ....ops.padding import fitted
from ...opening import Purpose, open_checkpoint
from ...options import Options
from ...spec import Reading
from ...state_dict import materialize
from .devices import quantizing_device
from .internals import host_formats
from .progress import progress_bar


def _open_with_host(path: Path) -> dict[str, torch.Tensor]:
    """Dynamic VRAM streams weights straight from the disk, but only from storages that ComfyUI mapped itself."""
    return comfy.utils.load_torch_file(str(path), safe_load=True)


def read_file(path: str, options: Options, *, low_rank: bool = False) -> Reading:
    """`low_rank`: the caller applies `Reading.low_rank`."""
    purpose = Purpose(
        renames=True,
        open_file=_open_with_host,
        host_formats=host_formats(),
        device=quantizing_device(),
        low_rank=low_rank,
    )
    return open_checkpoint(path, options, purpose)


def load_tensors(
    reading: Reading, options: Options, dtype: torch.dtype, *, foreign: bool = True
) -> dict[str, torch.Tensor]:
    """Under the names that the hosts know, with a progress bar that can be cancelled."""
    tensors = materialize(reading, dtype, options, progress_bar(), foreign=foreign)
    for name in reading.layers:
        # The hosts size a model from its weights' shapes, so padding has to go first. A bias gives the true height.
        bias, weight = tensors.get(f"{name}.bias"), unwrap(tensors[f"{name}.weight"])
        if bias is not None and bias.dim() == 1:
            cropped = fitted(weight, (len(bias), weight.scheme.shape[1]))
            tensors[f"{name}.weight"] = wrap(cropped or weight, dtype)
    return tensors


def load_file(
    path: str, options: Options, dtype: torch.dtype = torch.bfloat16, *, low_rank: bool = False
) -> tuple[Reading, dict[str, torch.Tensor]]:
    reading = read_file(path, options, low_rank=low_rank)
    return reading, load_tensors(reading, options, dtype)
