"""From a file name and the wrapper's loader inputs to a `WANVIDEOMODEL`."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ....ops.layouts import is_packed, unwrap, wrap
from ....ops.padding import fitted
from ...errors import CheckpointError, shortened
from ...files.shards import MODEL_SUFFIXES
from ...files.stamps import FileStamp
from ...options import Options
from ...report import Report, describe
from ...spec import Notice, Reading
from ..comfyui.files import load_file
from ..layer import float_weight
from ..model_reports import model_report, remember
from .internals import model as internals
from .internals.loader import StockLoader
from .internals.model import StateDict
from .linear import WanLinear
from .loras import Loras
from .sampling import Sampling
from .weights import SharedModel, serve_weights

logger = logging.getLogger(__name__)


def load_wan_model(path: str, options: Options, **inputs: Any) -> Any:
    """`inputs` are those of the wrapper's loader, apart from `quantization`."""
    stock = StockLoader(inputs)
    dtype = stock.dtype
    readings, files = {}, {}
    readings[path], files[path] = _load(path, options, dtype)
    for extra in stock.extra_paths:
        if extra.lower().endswith(MODEL_SUFFIXES):
            readings[extra], files[extra] = _load_extra(extra, options, dtype)
    _crop_sizing_weights(files[path])

    if any(reading.layers or reading.foreign for reading in readings.values()):
        patcher = stock.load_without_merging(path, files)
        stamps = [stamp for reading in readings.values() for stamp in reading.stamps]
        report = _take_over(patcher, _describe(readings, options, patcher.load_device), stamps, options, dtype)
        remember(internals.transformer_of(patcher), report, options)
    else:
        patcher = stock.load_unchanged(path, files)
        report = _describe(readings, options, patcher.load_device)
    logger.info("quantloader: %s", report)
    return patcher


def _load(path: str, options: Options, dtype: torch.dtype) -> tuple[Reading, StateDict]:
    reading, tensors = load_file(path, options, dtype)
    prefix = internals.file_prefix(tensors)
    return reading, {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}


def _load_extra(path: str, options: Options, dtype: torch.dtype) -> tuple[Reading, StateDict]:
    """The `dialect` widget describes the main file, so an extra one gets it only if it cannot be read without."""
    try:
        return _load(path, replace(options, dialect="auto"), dtype)
    except CheckpointError:
        if options.dialect == "auto":
            raise
        return _load(path, options, dtype)


def _describe(readings: dict[str, Reading], options: Options, device: torch.device) -> Report:
    return reduce(Report.joined, (describe(reading, options, device) for reading in readings.values()))


def _cropped(weight: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Without its padding. Any other difference stays: the wrapper too takes a weight's shape over the model's."""
    if not is_packed(weight) or len(shape) != 2 or weight.shape == shape:
        return weight
    packed = fitted(unwrap(weight), (shape[0], shape[1]))
    return weight if packed is None else wrap(packed, weight.dtype)


def _crop_sizing_weights(tensors: StateDict) -> None:
    for key, other in internals.SIZING_WEIGHTS.items():
        if key in tensors and other in tensors:
            tensors[key] = _cropped(tensors[key], (tensors[key].shape[0], tensors[other].shape[0]))


def _take_over(patcher: Any, report: Report, stamps: list[FileStamp], options: Options, dtype: torch.dtype) -> Report:
    """Puts our layers into the wrapper's model, and returns the report of the result."""
    transformer = internals.transformer_of(patcher)
    internals.correct_widths(transformer)
    tensors = dict(internals.state_dict_of(patcher))
    loras = Loras(patcher.load_device, dtype, merge=options.lora_mode == "merge")
    unpacked = []
    for name, module in list(transformer.named_modules()):
        key = f"{name}.weight"
        if key not in tensors or getattr(module, "weight", None) is None:
            continue
        weight = tensors[key] = _cropped(tensors[key], internals.weight_shape(module))
        smoothing = tensors.pop(f"{name}.pre_quant_scale", None)
        if internals.is_plain_linear(module):
            smoothing = None if smoothing is None else smoothing.to(patcher.load_device)
            parent, _, child = name.rpartition(".")
            layer = WanLinear(weight, module.bias is not None, smoothing, loras.step)
            setattr(transformer.get_submodule(parent), child, layer)
        elif isinstance(weight, QuantizedTensor):
            tensors[key] = float_weight(weight, smoothing, torch.float32)
            unpacked.append(name)
    if unpacked:
        report.warnings.append(
            Notice(
                f"The wrapper does not run {len(unpacked)} of the quantized weights as linear layers, so they were "
                f"unpacked: {shortened(', '.join(unpacked))}.",
                "The result is the same; they only take more memory.",
            )
        )
    report = model_report(transformer, report)
    serve_weights(patcher, tensors, SharedModel(report.path, stamps, transformer, Sampling(loras)))
    return report
