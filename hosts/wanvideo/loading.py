"""From a file name and the wrapper's loader inputs to a `WANVIDEOMODEL`.

The wrapper's loader builds the model from the tensors' names and shapes, and renames some. It is shown an empty
stand-in for each quantized weight. Wherever a stand-in ends up, the weight and all that belongs to it are loaded.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch.utils.weak import WeakTensorKeyDictionary

from ...loaders.checkpoint import Checkpoint, LayerSpec, Notice
from ...loaders.corrections import SMOOTHING
from ...loaders.errors import CheckpointError, list_briefly, shortened
from ...loaders.evidence.blocks import pruned_blocks
from ...loaders.files.gguf_header import GGUF_SUFFIX
from ...loaders.files.shards import MODEL_SUFFIXES
from ...loaders.files.stamps import check_unchanged
from ...loaders.options import Options
from ...loaders.report import Report, describe
from ...ops.lora.forms import LowRank
from ...ops.packed import PackedWeight, crop_padding
from ...ops.tensor.kitchen import make_exact
from ...ops.tensor.layout import wrap
from ..comfyui.execution import progress_bar
from ..comfyui.file_kinds import check_diffusion_model
from ..comfyui.files import read_file
from ..model_reports import model_report, remember
from ..spare_layers import Leftover, check_leftovers
from .internals import model as internals
from .internals.loader import StockLoader
from .internals.model import StateDict
from .linear import WanLinear
from .loras import Loras
from .sampling import SharedModel, serve_weights

logger = logging.getLogger(__name__)


def load_wan_model(path: str, options: Options, **inputs: Any) -> Any:
    """`inputs` are those of the wrapper's loader, apart from `quantization`."""
    stock = StockLoader(inputs)
    checkpoints = {path: read_file(path, options)}
    check_wan_model(checkpoints[path])
    for extra in stock.extra_paths:
        if extra.lower().endswith((*MODEL_SUFFIXES, GGUF_SUFFIX)):
            checkpoints[extra] = _read_extra(extra, options)
    files = _Files(checkpoints, options, stock.dtype)

    if any(checkpoint.layers or checkpoint.kitchen_layers for checkpoint in checkpoints.values()):
        patcher = stock.load_without_merging(path, files.shown)
        report = _take_over(patcher, files, stock.resting_device)
    else:
        patcher = stock.load_unchanged(path, files.shown)
        report = files.describe(patcher.load_device)
    check_unchanged(files.stamps)
    remember(internals.transformer_of(patcher), report, options)
    logger.info("quantloader: %s", report)
    return patcher


def check_wan_model(checkpoint: Checkpoint) -> None:
    """Refuses, from its header, a file that the wrapper cannot build a model from."""
    keys = [*checkpoint.tensors, *(f"{name}.weight" for name in (*checkpoint.layers, *checkpoint.kitchen_layers))]
    if internals.is_whole_model(keys):
        prefix = internals.file_prefix(keys)
        if pruned := pruned_blocks(key.removeprefix(prefix) for key in keys):
            cause = f"It lacks {list_briefly(pruned)}, and WanVideoWrapper runs only models that have all their blocks."
            remedy = "If it was pruned on purpose, use Load FP8/NVFP4 Model. If not, get a whole copy."
            raise CheckpointError(checkpoint.path, cause, remedy)
        return
    if internals.is_add_on(keys):
        remedy = "Pick the Wan model that it is for here, and connect this file to extra_model or multitalk_model."
        raise CheckpointError(checkpoint.path, "It is an add-on such as VACE or MultiTalk, not a whole model.", remedy)
    check_diffusion_model(checkpoint)
    remedy = "Pick a Wan diffusion model here. For other models, use Load FP8/NVFP4 Model and ComfyUI's nodes."
    raise CheckpointError(checkpoint.path, "It is not a Wan model, the only kind that WanVideoWrapper runs.", remedy)


def _read_extra(path: str, options: Options) -> Checkpoint:
    """The `dialect` widget describes the main file, so an extra one gets it only if it cannot be read without."""
    try:
        return read_file(path, replace(options, dialect="auto"))
    except CheckpointError:
        if options.dialect == "auto":
            raise
        return read_file(path, options)


def _crop(weight: PackedWeight, *shapes: tuple[int, ...]) -> PackedWeight:
    """At the first shape that cuts off only padding. With none it stays: the wrapper too trusts a weight's shape."""
    cropped = (crop_padding(weight, (shape[0], shape[1])) for shape in shapes if len(shape) == 2)
    return next(filter(None, cropped), weight)


class _Files:
    """The files of one model, and which of them each tensor that the wrapper's loader is shown comes from."""

    def __init__(self, checkpoints: Mapping[str, Checkpoint], options: Options, dtype: torch.dtype) -> None:
        self.checkpoints, self.options, self.dtype = list(checkpoints.values()), options, dtype
        self.stamps = [stamp for checkpoint in self.checkpoints for stamp in checkpoint.stamps]
        self.origins = WeakTensorKeyDictionary()  # By a shown tensor: its checkpoint, and its key there.
        self.shown = {path: self._show(checkpoint) for path, checkpoint in checkpoints.items()}

    def _show(self, checkpoint: Checkpoint) -> StateDict:
        tensors = {}
        for key, spec in checkpoint.tensors.items():
            if not key.endswith(f".{SMOOTHING}"):
                tensors[key] = spec.load().to(self.dtype) if spec.decoded else spec.load()
        shapes = {name: spec.scheme.shape for name, spec in checkpoint.layers.items()}
        for name, shape in (shapes | {name: spec.shape for name, spec in checkpoint.kitchen_layers.items()}).items():
            tensors[f"{name}.weight"] = torch.empty(shape, dtype=self.dtype, device="meta")
        prefix = internals.file_prefix(tensors)
        for key, others in internals.SIZING_WEIGHTS.items():
            layer = checkpoint.layers.get(prefix + key.removesuffix(".weight"))
            shape = tuple(len(tensors[prefix + other]) for other in others if prefix + other in tensors)
            if layer is not None and layer.scheme.shape != shape:
                tensors[prefix + key] = tensors[prefix + key].new_empty(_crop(layer.load(), shape).scheme.shape)
        self.origins.update((tensor, (checkpoint, key)) for key, tensor in tensors.items())
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}

    def load_layer(self, shown: torch.Tensor, module: Any, device: torch.device, step: torch.Tensor) -> WanLinear:
        """Our layer for the weight that `shown` stands for, in `module`'s shape. `step` is on the GPU."""
        has_bias = getattr(module, "bias", None) is not None
        if shown not in self.origins:  # Of an add-on that the wrapper has read itself.
            return WanLinear(shown, has_bias, None, step)
        checkpoint, key = self.origins[shown]
        name = key.removesuffix(".weight")
        weight = self._load_weight(checkpoint, name, internals.weight_shape(module)) if shown.is_meta else shown
        rows, columns = weight.shape
        spec = checkpoint.tensors.get(f"{name}.{SMOOTHING}")
        smoothing = None if spec is None else spec.load()[:columns].to(step.device)
        layer = WanLinear(weight.to(device), has_bias, smoothing, step)
        if name in checkpoint.low_rank:
            term = checkpoint.low_rank[name].load()  # It stays in RAM, and each run takes a copy to the GPU.
            layer.keep_low_rank(LowRank(term.up[:rows].cpu(), term.down[:, :columns].cpu()))
        return layer

    def _load_weight(self, checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> QuantizedTensor:
        spec = checkpoint.layers.get(name) or checkpoint.kitchen_layers[name]
        if not isinstance(spec, LayerSpec):
            weight = spec.load(self.dtype)
            return make_exact(weight) if spec.is_exact(self.options.matmul) else weight
        bias = checkpoint.tensors.get(f"{name}.bias")
        packed = _crop(spec.load(), shape, () if bias is None else (*bias.shape, spec.scheme.shape[1]))
        return wrap(packed.with_policy(self.options.matmul, self.options.activations), self.dtype)

    def leftovers(self, shown: StateDict, transformer: torch.nn.Module) -> dict[str, Leftover]:
        """The wrapper asks only for what its model has."""
        known = dict(transformer.named_parameters(remove_duplicate=False))
        floats = {key: tensor for key, tensor in shown.items() if tensor.is_floating_point()}
        unasked = {key: self.origins.get(tensor) for key, tensor in floats.items() if key not in known}
        return {key: Leftover(origin[0].path, origin[1]) for key, origin in unasked.items() if origin is not None}

    def describe(self, device: torch.device) -> Report:
        return reduce(Report.joined, (describe(checkpoint, self.options, device) for checkpoint in self.checkpoints))


def _take_over(patcher: Any, files: _Files, resting_device: torch.device) -> Report:
    """Puts our layers and weights into the wrapper's model, and returns the report of the result."""
    transformer, shown = internals.transformer_of(patcher), internals.state_dict_of(patcher)
    warnings = check_leftovers(files.leftovers(shown, transformer), transformer, "WanVideoWrapper", files.options)
    internals.correct_widths(transformer)
    loras = Loras(patcher.load_device, files.dtype, merge=files.options.lora_mode == "merge")
    keys = [key for key, _ in transformer.named_parameters() if key in shown]
    tensors, unpacked, progress = {}, [], progress_bar()
    for key in keys:
        name, _, attribute = key.rpartition(".")
        module = transformer.get_submodule(name)
        if attribute == "weight" and internals.is_plain_linear(module):
            layer = files.load_layer(shown[key], module, resting_device, loras.step)
            parent, _, child = name.rpartition(".")
            setattr(transformer.get_submodule(parent), child, layer)
            tensors[key] = layer.source
        elif shown[key].is_meta:
            # Such a module multiplies by its weight itself, so all has to be in that, LoRAs included.
            layer = files.load_layer(shown[key], module, resting_device, loras.step)
            tensors[key] = layer.values(layer.source, torch.float32)
            unpacked.append(name)
        else:
            tensors[key] = shown[key].to(resting_device)
        progress(len(tensors), len(keys))

    if internals.has_control_lora(patcher):
        internals.add_control_input(patcher, tensors)
    if unpacked:
        message = (
            f"The wrapper does not run {len(unpacked)} of the quantized weights as linear layers, so they were "
            f"unpacked: {shortened(', '.join(unpacked))}."
        )
        warnings.append(Notice(message, "The result is the same; they only take more memory."))
    report = model_report(transformer, files.describe(patcher.load_device))
    report.warnings += warnings
    serve_weights(patcher, tensors, SharedModel(report.path, files.stamps, transformer, loras, files.options))
    return report
