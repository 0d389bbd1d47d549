"""The one way from a path to a `Reading`: read, rename, plan."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass

import torch

from .errors import CheckpointError
from .families.renaming import native_names
from .files.checkpoint import OpenFile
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
    whole: bool = True  # It needs all of a model. If not, missing blocks are only a warning.


AS_STORED = Purpose()
FOR_SCRIPTS = Purpose(low_rank=True)  # `load_state_dict` hands the terms over, and `inspect` counts them.
FOR_CONVERTING = Purpose(renames=True, streams=True, low_rank=True)


def _refuse_low_rank(reading: Reading, names: list[str], why: str) -> None:
    if names:
        cause = f"It is a ModelOpt SVDQuant model, and {why}."
        raise CheckpointError(reading.path, cause, "Use a plain FP8 or NVFP4 version of the model.", names[0])


def open_checkpoint(path: str | os.PathLike[str], options: Options, purpose: Purpose = AS_STORED) -> Reading:
    """The checkpoint as it will load, with the `quantize` option's layers in place of the file's. Loads no weight."""
    quantizes = options.quantize != "none"
    streams = purpose.streams or quantizes  # A file that needs quantizing can be larger than the memory too.
    reading = read_checkpoint(
        path,
        options.dialect,
        open_file=purpose.open_file,
        streams=streams,
        host_formats=purpose.host_formats,
        whole=purpose.whole,
    )
    if not purpose.low_rank:
        _refuse_low_rank(reading, list(reading.low_rank), "its low-rank terms cannot be applied here")
    if purpose.renames:
        reading = native_names(reading)
    if quantizes:
        reading = quantized(reading, options.quantize, device=purpose.device)
    orphans = [name for name in reading.low_rank if name not in reading.layers]
    _refuse_low_rank(reading, orphans, "this layer's low-rank term would be lost")
    return reading
