"""The one way from a path to a `Checkpoint`: read, rename, plan."""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import partial

import torch

from .checkpoint import Checkpoint
from .errors import CheckpointError
from .families.renaming import native_names
from .files.model_files import OpenFile
from .options import Options
from .quantize.plan import quantized
from .reading.reader import read_checkpoint


def open_checkpoint(
    path: str | os.PathLike[str],
    options: Options,
    *,
    rename: bool = False,
    stream: bool = False,
    allow_partial: bool = False,
    open_file: OpenFile | None = None,
    host_formats: Collection[str] = (),
    device: torch.device | None = None,
) -> Checkpoint:
    """The checkpoint as it will load, with the `quantize` option's layers in place of the file's. Loads no weight.

    rename: give the model its original names, where the file has diffusers'.
    stream: for a caller that keeps no tensor. Large ones are mapped, one at a time, and not read into memory.
    allow_partial: only warn of missing blocks.
    open_file: a host's own way to map a file. Without it or `stream`, no tensor is a view of the file.
    host_formats: further `comfy_quant` formats that the host can load.
    device: where to quantize. By default a GPU, if there is one.
    """
    quantizes = options.quantize != "none"
    read = partial(
        read_checkpoint,
        dialect=options.dialect,
        open_file=open_file,
        streams=stream or (quantizes and open_file is not None),  # A file to quantize may be too large to map whole.
        host_formats=host_formats,
        whole=not allow_partial,
    )
    checkpoint = read(path)
    if rename:
        checkpoint = native_names(checkpoint, read)
    if quantizes:
        checkpoint = quantized(checkpoint, options.quantize, device=device)
    if orphans := [name for name in checkpoint.low_rank if name not in checkpoint.layers]:
        cause = "It is an SVDQuant model, and this layer's low-rank term would be lost."
        raise CheckpointError(checkpoint.path, cause, "Use a plain FP8 or NVFP4 version of the model.", orphans[0])
    return checkpoint
