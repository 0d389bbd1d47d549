"""From a file name and the wrapper's loader inputs to a `WANVIDEOMODEL`."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from ...loaders.checkpoint import Checkpoint
from ...loaders.errors import CheckpointError
from ...loaders.files.shards import MODEL_SUFFIXES
from ...loaders.options import Options
from ...loaders.report import Report, describe
from ..comfyui.files import load_file
from ..model_reports import model_report, remember
from .internals import model as internals
from .internals.loader import StockLoader
from .internals.model import StateDict
from .layers import crop_sizing_weights, install_layers, low_rank_tensors
from .loras import Loras
from .sampling import Sampling
from .weights import SharedModel, serve_weights

logger = logging.getLogger(__name__)


def load_wan_model(path: str, options: Options, **inputs: Any) -> Any:
    """`inputs` are those of the wrapper's loader, apart from `quantization`."""
    stock = StockLoader(inputs)
    dtype = stock.dtype
    checkpoints, files = {}, {}
    checkpoints[path], files[path] = _load(path, options, dtype)
    for extra in stock.extra_paths:
        if extra.lower().endswith(MODEL_SUFFIXES):
            checkpoints[extra], files[extra] = _load_extra(extra, options, dtype)
    crop_sizing_weights(files[path])

    if any(checkpoint.layers or checkpoint.foreign for checkpoint in checkpoints.values()):
        patcher = stock.load_without_merging(path, files)
        report = _take_over(patcher, checkpoints, options, dtype)
    else:
        patcher = stock.load_unchanged(path, files)
        report = _describe(checkpoints, options, patcher.load_device)
        remember(internals.transformer_of(patcher), report, options)
    logger.info("quantloader: %s", report)
    return patcher


def _load(path: str, options: Options, dtype: torch.dtype) -> tuple[Checkpoint, StateDict]:
    checkpoint, tensors = load_file(path, options, dtype)
    tensors |= low_rank_tensors(checkpoint)
    prefix = internals.file_prefix(tensors)
    return checkpoint, {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}


def _load_extra(path: str, options: Options, dtype: torch.dtype) -> tuple[Checkpoint, StateDict]:
    """The `dialect` widget describes the main file, so an extra one gets it only if it cannot be read without."""
    try:
        return _load(path, replace(options, dialect="auto"), dtype)
    except CheckpointError:
        if options.dialect == "auto":
            raise
        return _load(path, options, dtype)


def _describe(checkpoints: dict[str, Checkpoint], options: Options, device: torch.device) -> Report:
    return reduce(Report.joined, (describe(checkpoint, options, device) for checkpoint in checkpoints.values()))


def _take_over(patcher: Any, checkpoints: dict[str, Checkpoint], options: Options, dtype: torch.dtype) -> Report:
    """Puts our layers into the wrapper's model, and returns the report of the result."""
    transformer, tensors = internals.transformer_of(patcher), dict(internals.state_dict_of(patcher))
    loras = Loras(patcher.load_device, dtype, merge=options.lora_mode == "merge")
    report = _describe(checkpoints, options, patcher.load_device)
    report.warnings += install_layers(transformer, tensors, loras.step)
    report = model_report(transformer, report)
    remember(transformer, report, options)
    stamps = [stamp for checkpoint in checkpoints.values() for stamp in checkpoint.stamps]
    serve_weights(patcher, tensors, SharedModel(report.path, stamps, transformer, Sampling(loras, options)))
    return report
