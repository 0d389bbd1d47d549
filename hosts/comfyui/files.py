"""Reading a checkpoint inside ComfyUI, for native graphs and the wrapper alike."""

from __future__ import annotations

from pathlib import Path

import comfy.utils
import torch

from ...loaders.checkpoint import Checkpoint
from ...loaders.open import open_checkpoint
from ...loaders.options import Options
from ...loaders.state_dict import materialize
from ...ops.packed import crop_padding
from ...ops.tensor.layout import unwrap, wrap
from .devices import quantizing_device
from .internals import host_formats
from .progress import progress_bar


def _open_with_host(path: Path) -> dict[str, torch.Tensor]:
    """Dynamic VRAM streams weights straight from the disk, but only from storages that ComfyUI mapped itself."""
    return comfy.utils.load_torch_file(str(path), safe_load=True)


def read_file(path: str, options: Options) -> Checkpoint:
    return open_checkpoint(
        path, options, rename=True, open_file=_open_with_host, host_formats=host_formats(), device=quantizing_device()
    )


def load_tensors(
    checkpoint: Checkpoint, options: Options, dtype: torch.dtype, *, foreign: bool = True
) -> dict[str, torch.Tensor]:
    """Under the names that the hosts know, with a progress bar that can be cancelled."""
    tensors = materialize(checkpoint, dtype, options, progress_bar(), foreign=foreign)
    for name in checkpoint.layers:
        # The hosts size a model from its weights' shapes, so padding has to go first. A bias gives the true height.
        bias, weight = tensors.get(f"{name}.bias"), unwrap(tensors[f"{name}.weight"])
        if bias is not None and bias.dim() == 1:
            cropped = crop_padding(weight, (len(bias), weight.scheme.shape[1]))
            tensors[f"{name}.weight"] = wrap(cropped or weight, dtype)
    return tensors


def load_file(
    path: str, options: Options, dtype: torch.dtype = torch.bfloat16
) -> tuple[Checkpoint, dict[str, torch.Tensor]]:
    checkpoint = read_file(path, options)
    return checkpoint, load_tensors(checkpoint, options, dtype)
