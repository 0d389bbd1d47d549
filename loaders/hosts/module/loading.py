"""Loading into any `nn.Module`, with no ComfyUI."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ....ops.layouts import as_parameter, is_packed, unwrap, wrap
from ...errors import CheckpointError
from ...opening import open_checkpoint
from ...options import Options
from ...report import Report, describe
from ...spec import Notice
from ...state_dict import materialize
from ..layer import float_weight
from ..lazy_weights import Delivery
from ..model_reports import model_report

_WRONG_MODEL = "Check that the file was made for this model."


def _smooth_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (args[0] * module.pre_quant_scale.to(args[0].dtype), *args[1:]), kwargs
    return args, kwargs | {"input": kwargs["input"] * module.pre_quant_scale.to(kwargs["input"].dtype)}


def _set_smoothing(module: nn.Module, scale: torch.Tensor | None) -> None:
    hook = module.__dict__.pop("_smoothing_hook", None)  # From an earlier load.
    if hook is not None:
        hook.remove()
        del module.pre_quant_scale
    if scale is not None:
        module.register_buffer("pre_quant_scale", scale, persistent=False)
        module.__dict__["_smoothing_hook"] = module.register_forward_pre_hook(_smooth_input, with_kwargs=True)


def _file_prefix(keys: Collection[str], wanted: Collection[str]) -> str:
    """What the file puts before the module's own names, such as "model.diffusion_model."."""
    votes: Counter[str] = Counter({"": 0})
    for key in keys:
        starts = [0, *(index + 1 for index, letter in enumerate(key) if letter == ".")]
        votes.update(key[:start] for start in starts if key[start:] in wanted)
    return max(votes, key=lambda prefix: (votes[prefix], -len(prefix)))


def _can_stay_packed(owner: nn.Module, smoothed: bool) -> bool:
    if isinstance(owner, nn.Embedding):
        return owner.max_norm is None and not smoothed
    # `nn.MultiheadAttention` uses this class's weight without calling it, so a hook on it would never run.
    return isinstance(owner, nn.Linear) and not isinstance(owner, nn.modules.linear.NonDynamicallyQuantizableLinear)


def _rebuilt_buffer(module: nn.Module, key: str) -> torch.Tensor | None:
    """The value of a buffer that no file holds, such as RoPE's frequencies, if the model can work it out.

    transformers' models do that in `_init_weights`. It runs on a copy, over two different fills to prove that it wrote.
    """
    *path, attribute = key.split(".")
    lineage = [module.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
    initialize = next(filter(None, (getattr(each, "_init_weights", None) for each in lineage)), None)
    if initialize is None or not all(parameter.is_meta for parameter in lineage[0].parameters()):
        return None
    results = []
    for fill in (0, 1):
        owner = copy.deepcopy(lineage[0])
        setattr(owner, attribute, torch.full_like(getattr(owner, attribute), fill, device="cpu"))
        initialize(owner)
        results.append(getattr(owner, attribute))
    return results[0] if not results[0].is_meta and torch.equal(*results) else None


def load_model(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    matmul: str = "auto",
    activations: str = "auto",
    dialect: str = "auto",
    quantize: str | None = None,
    strict: bool = True,
) -> Report:
    """Loads a checkpoint into `module`, keeping linear layers and embeddings packed, and returns the report.

    Each tensor keeps the dtype and device that the module has for it, unless `dtype` or `device` is given; one on
    the meta device goes to the CPU. With `strict=False`, missing and extra tensors are warnings in the report. If
    this raises, the module is unchanged.
    """
    options = Options(matmul, activations, dialect=dialect, quantize=quantize or "none")
    reading = open_checkpoint(path, options)
    tensors = materialize(reading, torch.float32, options)
    current = {key: value for key, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    prefix = _file_prefix(tensors, current)

    loaded: dict[str, tuple[torch.Tensor, torch.Tensor | None]] = {}
    unpacked = []
    for key, old in current.items():
        if (value := tensors.pop(prefix + key, None)) is None:
            continue
        owner_name, _, attribute = key.rpartition(".")
        name = (prefix + key).removesuffix(".weight")
        new_dtype = dtype if dtype is not None and old.is_floating_point() else old.dtype
        new_device = torch.device(device if device is not None else "cpu" if old.is_meta else old.device)
        smoothing = None
        if attribute == "weight" and f"{owner_name}.pre_quant_scale".lstrip(".") not in current:
            smoothing = tensors.pop(f"{prefix}{key.removesuffix('weight')}pre_quant_scale", None)
        if is_packed(value):
            delivery = Delivery(os.fspath(path), name, unwrap(value), smoothing)
            delivery.fit(tuple(old.shape))
            value, smoothing = wrap(delivery.weight, new_dtype), delivery.pre_quant_scale
        elif value.shape != old.shape:
            cause = f"Its shape is {list(value.shape)}, but the model needs {list(old.shape)}."
            raise CheckpointError(path, cause, _WRONG_MODEL, name)
        if not isinstance(value, QuantizedTensor):
            # A copy, so that the module can be trained or saved over its file without touching the mapping.
            value = value.to(new_device, new_dtype, copy=True)
        if not _can_stay_packed(module.get_submodule(owner_name), smoothing is not None):
            unpacked += [name] * isinstance(value, QuantizedTensor)
            value, smoothing = float_weight(value, smoothing, new_dtype), None
        value = value.to(new_dtype).to(new_device)
        loaded[key] = value, None if smoothing is None else smoothing.to(new_device)

    # A file holds tied weights once.
    by_identity = {id(current[key]): entry for key, entry in loaded.items()}
    loaded |= {
        key: by_identity[id(old)] for key, old in current.items() if key not in loaded and id(old) in by_identity
    }

    warnings = []
    for keys, cause in (
        ([key for key in current if key not in loaded], "The file lacks {} of the model's tensors, such as {}."),
        (list(tensors), "The model has no place for {} of the file's tensors, such as {}."),
    ):
        if keys and (strict or not loaded):
            remedy = f"{_WRONG_MODEL} To load what matches, pass strict=False."
            raise CheckpointError(path, cause.format(len(keys), keys[0]), remedy, keys[0].removesuffix(".weight"))
        warnings += [Notice(cause.format(len(keys), keys[0]), _WRONG_MODEL)] if keys else []
    unsaved = [key for key, buffer in module.named_buffers(remove_duplicate=False) if buffer.is_meta]
    for key in [key for key in unsaved if key not in current]:
        if (value := _rebuilt_buffer(module, key)) is not None:
            loaded[key] = value.to(device or "cpu"), None
            continue
        cause = f"The model's buffer {key} is on the meta device, and checkpoints do not hold it."
        remedy = "Build the model's buffers on a real device, as accelerate.init_empty_weights does."
        if strict:
            raise CheckpointError(path, cause, remedy, key)
        warnings.append(Notice(cause, remedy))
    if unpacked:
        message = f"{len(unpacked)} quantized layers, such as {unpacked[0]}, are not plain linear layers in this model"
        warnings.append(Notice(f"{message}, and were expanded to floats."))

    _install(module, current, loaded)
    devices = Counter(value.device for value, _ in loaded.values())
    report = describe(reading, options, devices.most_common(1)[0][0] if devices else torch.device("cpu"))
    report.warnings += warnings
    return model_report(module, report)


def _install(
    module: nn.Module, current: dict[str, torch.Tensor], loaded: dict[str, tuple[torch.Tensor, torch.Tensor | None]]
) -> None:
    parameters: dict[int, torch.Tensor] = {}  # By value, so that tied weights stay tied.
    for key, (value, smoothing) in loaded.items():
        owner_name, _, attribute = key.rpartition(".")
        owner = module.get_submodule(owner_name)
        if attribute in owner._parameters and id(value) not in parameters:
            quantized = isinstance(value, QuantizedTensor)
            parameters[id(value)] = (
                as_parameter(value) if quantized else nn.Parameter(value, current[key].requires_grad)
            )
        setattr(owner, attribute, parameters.get(id(value), value))
        if attribute == "weight":
            _set_smoothing(owner, smoothing)
