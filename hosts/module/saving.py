"""A loaded module as the plain tensors of a checkpoint, and a `save_pretrained` that writes those."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...loaders.evidence.config import CONFIG_KEY
from ...loaders.kitchen_formats import INTEGER_FORMATS
from ...loaders.report import foreign_format
from ...loaders.save import LOW_RANK_KEYS, OWN_FORMAT, declaration_tensor, declare, layer_tensors
from ...ops.tensor.kitchen import is_exact
from ...ops.tensor.layout import is_packed, unwrap
from .corrections import SMOOTHING
from .sharding import is_sharded


def _integer_tensors(prefix: str, weight: QuantizedTensor) -> dict[str, torch.Tensor]:
    label = foreign_format(weight)
    if label not in INTEGER_FORMATS:
        raise ValueError(f"{prefix}weight is in the layout {label}, which quantloader cannot write.")
    declaration = {"format": label} | {name: getattr(weight._params, name) for name in INTEGER_FORMATS[label].settings}
    if is_exact(weight):
        declaration["full_precision_matrix_mult"] = True
    return weight.state_dict(f"{prefix}weight") | {f"{prefix}comfy_quant": declaration_tensor(declaration)}


def _layer_tensors(prefix: str, state: dict[str, Any]) -> dict[str, torch.Tensor]:
    weight = state[f"{prefix}weight"]
    if not is_packed(weight):
        return _integer_tensors(prefix, weight)
    declaration = declare(unwrap(weight), prefix + SMOOTHING in state, prefix + LOW_RANK_KEYS[0] in state)
    return layer_tensors(prefix, unwrap(weight)) | {f"{prefix}comfy_quant": declaration_tensor(declaration)}


def checkpoint_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's state as plain tensors on the CPU, for safetensors' `save_file`. `load_model` reads it back exactly.

    Tied weights are there once.
    """
    state, tensors, seen = module.state_dict(keep_vars=True), {}, set()
    for key, value in state.items():
        if not torch.is_tensor(value):
            tensors[key] = value
        elif value.is_meta or is_sharded(value):
            raise ValueError(f"{key} is offloaded or sharded. Save the model before you offload or shard it.")
        elif id(value) in seen:
            continue
        elif isinstance(value, QuantizedTensor):
            tensors |= _layer_tensors(key.removesuffix("weight"), state)
        else:
            tensors[key] = value.detach()
        if isinstance(value, nn.Parameter):
            seen.add(id(value))
    return {key: value.cpu().contiguous() if torch.is_tensor(value) else value for key, value in tensors.items()}


class _SavePretrained:
    """Stands in for one model's method. `state_dict` itself has to keep whole weights, which offloading puts back."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def __signature__(self) -> inspect.Signature:
        """A pipeline passes on only the options that it finds here."""
        return inspect.signature(type(self.model).save_pretrained.__get__(self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = checkpoint_tensors(self.model)
        stand_ins: dict[str, Any] = {"state_dict": lambda *_, **__: dict(tensors)}
        if hasattr(self.model, "save_config"):
            stand_ins["save_config"] = self._save_marked_config
        vars(self.model).update(stand_ins)
        try:
            return type(self.model).save_pretrained(self.model, *args, **kwargs)
        finally:
            for name in stand_ins:
                del vars(self.model)[name]

    def _save_marked_config(self, folder: str | Path, **options: Any) -> None:
        """Diffusers' `from_pretrained` would take the codes for weights. It refuses a method that it does not know."""
        type(self.model).save_config(self.model, folder, **options)
        path = Path(folder, self.model.config_name)
        config = json.loads(path.read_text("utf-8"))
        config.pop(CONFIG_KEY, None)  # It is of the folder that the model was built from.
        if any(isinstance(parameter, QuantizedTensor) for parameter in self.model.parameters()):
            config[CONFIG_KEY] = {"quant_method": OWN_FORMAT}
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", "utf-8")


def make_savable(module: nn.Module) -> None:
    for part in module.modules():
        if hasattr(type(part), "save_pretrained"):
            vars(part)["save_pretrained"] = _SavePretrained(part)
