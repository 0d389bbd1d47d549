"""From a `Checkpoint` to tensors."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ..ops.tensor.kitchen import make_exact
from ..ops.tensor.layout import wrap
from ..ops.tensor.weight import Weight
from .checkpoint import Checkpoint, Notice
from .errors import printable
from .files.stamps import check_unchanged
from .open import open_checkpoint
from .options import Options

Progress = Callable[[int, int], None]  # (done, total). Raising from it cancels the load.

_LOW_RANK = Notice(
    "Its SVDQuant weights are not whole without svdquant_lora_a and svdquant_lora_b.",
    "Add their product to each layer, or use load_model, which does.",
)


def materialize(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    options: Options,
    progress: Progress | None = None,
) -> dict[str, torch.Tensor]:
    """Loads every spec. Quantized weights compute in `dtype`, and the other tensors keep the file's."""
    tensors: dict[str, torch.Tensor] = {}
    total = len(checkpoint.layers) + len(checkpoint.tensors)
    for name, layer in checkpoint.layers.items():
        tensors[f"{name}.weight"] = wrap(layer.load().with_policy(options.matmul, options.activations), dtype)
        if progress:
            progress(len(tensors), total)
    for key, spec in checkpoint.tensors.items():
        tensors[key] = spec.load().to(dtype) if spec.decoded else spec.load()
        if progress:
            progress(len(tensors), total)
    for name, other in checkpoint.kitchen_layers.items():
        weight = other.load(dtype)
        if isinstance(weight, QuantizedTensor) and other.is_exact(options.matmul):
            weight = make_exact(weight)
        tensors[f"{name}.weight"] = weight
    check_unchanged(checkpoint.stamps)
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

    So do SVDQuant's `svdquant_lora_a` and `svdquant_lora_b`: the caller adds `x @ a.T @ b.T` of that multiplied input.
    What the report would warn of is logged, such as blocks that seem to be missing.
    """
    options = Options(matmul, activations, dialect=dialect, quantize=quantize or "none")
    checkpoint = open_checkpoint(path, options, allow_partial=True)
    tensors = materialize(checkpoint, dtype, options)
    notices = [*checkpoint.warnings, *checkpoint.load_warnings]
    for name, term in checkpoint.low_rank.items():
        tensors.update({f"{name}.{suffix}": spec.load() for suffix, spec in term.stored.items()})
    if checkpoint.low_rank:
        notices.append(_LOW_RANK)
    for notice in notices:
        logging.getLogger("quantloader").warning(
            "%s", printable(f"{checkpoint.path}: {notice.message} {notice.remedy}")
        )
    return {key: Weight(value) if isinstance(value, QuantizedTensor) else value for key, value in tensors.items()}
