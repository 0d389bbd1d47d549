"""The one way from a path to a `Reading`: read, rename, plan."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass

import torch

from .families.renaming import native_names
from .files.checkpoint import OpenFile
from .files.mapping import TensorByTensor
from .options import Options
from .quantize.plan import quantized
from .reading.reader import read_checkpoint
from .spec import Reading


@dataclass(frozen=True)
class Purpose:
    """What the caller will do with the file."""

    renames: bool = False  # It needs a model's original names, where the file has diffusers'.
    streams: bool = False  # It takes one tensor at a time, so the file may be larger than the memory.
    open_file: OpenFile | None = None  # A host's own way to map a file.
    host_formats: Collection[str] = ()  # Further `comfy_quant` formats that the host can load.
    device: torch.device | None = None  # Where to quantize. By default a GPU, if there is one.
    low_rank: bool = False  # It applies `Reading.low_rank`. If not, a file that has such terms is refused.


AS_STORED = Purpose()
FOR_CONVERTING = Purpose(renames=True, streams=True)


def open_checkpoint(path: str | os.PathLike[str], options: Options, purpose: Purpose = AS_STORED) -> Reading:
    """The checkpoint as it will load, with the `quantize` option's layers in place of the file's. Loads no weight."""
    quantizes = options.quantize != "none"
    # A file that needs quantizing can be larger than the memory too.
    open_file = TensorByTensor if purpose.streams or quantizes else purpose.open_file
    reading = read_checkpoint(path, options.dialect, open_file=open_file, host_formats=purpose.host_formats)
    if purpose.renames:
        reading = native_names(reading)
    return quantized(reading, options.quantize, device=purpose.device) if quantizes else reading
