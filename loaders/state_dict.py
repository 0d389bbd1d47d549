"""From a `Reading` to tensors."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch

from ..ops.layouts import wrap
from .opening import open_checkpoint
from .options import Options
from .spec import Reading

Progress = Callable[[int, int], None]  # (done, total). Raising from it cancels the load.


def materialize(
    reading: Reading, dtype: torch.dtype, options: Options, progress: Progress | None = None, *, foreign: bool = True
) -> dict[str, torch.Tensor]:
    """Unquantized tensors keep the file's dtype. With `foreign=False`, the caller loads those layers its own way."""
    tensors: dict[str, torch.Tensor] = {}
    total = len(reading.layers) + len(reading.tensors)
    for name, layer in reading.layers.items():
        tensors[f"{name}.weight"] = wrap(layer.load().with_policy(options.matmul, options.activations), dtype)
        if progress:
            progress(len(tensors), total)
    for key, spec in reading.tensors.items():
        tensors[key] = spec.load().to(dtype) if spec.decoded else spec.load()
        if progress:
            progress(len(tensors), total)
    if foreign:
        tensors.update({f"{name}.weight": layer.load(dtype) for name, layer in reading.foreign.items()})
    return tensors


def load_state_dict(
    path: str | os.PathLike[str],
    dtype: torch.dtype = torch.bfloat16,
    *,
    matmul: str = "auto",
    activations: str = "auto",
    dialect: str = "auto",
    quantize: str | None = None,
) -> dict[str, torch.Tensor]:
    """Loads a safetensors file, a shard index or a folder, under the file's own keys.

    Each quantized 2-D weight is a comfy-kitchen `QuantizedTensor` of `dtype` that holds its scales, `input_scale`
    included. `pre_quant_scale` stays a key of its own: the caller multiplies the layer's input by it.
    """
    options = Options(matmul, activations, dialect=dialect, quantize=quantize or "none")
    return materialize(open_checkpoint(path, options), dtype, options)
