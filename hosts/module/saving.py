"""A loaded module as the plain tensors of a checkpoint, and a `save_pretrained` that writes those."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...loaders.corrections import LOW_RANK_KEYS, SMOOTHING
from ...loaders.files.config import CONFIG_KEY
from ...loaders.kitchen_formats import INTEGER_FORMATS
from ...loaders.report import kitchen_label
from ...loaders.save import OWN_FORMAT, declaration_tensor, declare, layer_tensors
from ...ops.tensor.kitchen import is_exact
from ...ops.tensor.layout import is_packed, unwrap
from .sharding import is_sharded

Mark = dict[str, str]  # A saved folder's `quantization_config`. Without one, `from_pretrained` takes codes for weights.

_DIFFUSERS_MARK = {"quant_method": OWN_FORMAT}  # It finds our quantizer by this, or else refuses the folder.
# Transformers skips a method that it does not know, but refuses a config that names none.
_TRANSFORMERS_MARK = {"format": OWN_FORMAT, "load_with": "quantloader.load_model"}
_SHARD = r"(?:-\d+-of-\d+)?"
_WEIGHTS_FILE = re.compile(rf"(?:\w+_)?model{_SHARD}(?:\.(?P<variant>[^.]+?))?{_SHARD}\.(?:safetensors|bin)")


def _integer_tensors(prefix: str, weight: QuantizedTensor) -> dict[str, torch.Tensor]:
    label = kitchen_label(weight)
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


def _check_variants(folder: Path, variant: str | None, mark: Mark | None) -> None:
    """A folder's variants share one config.json, which says for all of them whether they are quantized."""
    config = folder / "config.json"
    if not config.is_file():
        return
    weights = [found for file in sorted(folder.iterdir()) if (found := _WEIGHTS_FILE.fullmatch(file.name))]
    others = [found[0] for found in weights if found["variant"] != variant]
    if others and json.loads(config.read_bytes()).get(CONFIG_KEY) != mark:
        raise ValueError(
            f"{folder} also holds {others[0]}, which would no longer load right: a folder's variants share one "
            "config.json, and only one of these two models is quantized this way. Save to a folder of its own."
        )


@contextmanager
def _attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an object an attribute of its own for a while, or with None takes it away."""
    own = vars(owner)
    before = {name: own.pop(name)} if name in own else {}
    if value is not None:
        own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


class _SavePretrained:
    """Stands in for one model's method. `state_dict` itself has to keep whole weights, which offloading puts back."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def __signature__(self) -> inspect.Signature:
        """A pipeline passes on only the options that it finds here."""
        return inspect.signature(type(self.model).save_pretrained.__get__(self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, arguments = self.model, self.__signature__.bind(*args, **kwargs).arguments
        tensors = checkpoint_tensors(model)
        is_diffusers = hasattr(model, "save_config")
        mark = None
        if any(isinstance(parameter, QuantizedTensor) for parameter in model.parameters()):
            mark = _DIFFUSERS_MARK if is_diffusers else _TRANSFORMERS_MARK
        _check_variants(Path(next(iter(arguments.values()))), arguments.get("variant"), mark)
        with ExitStack() as stack:
            stack.enter_context(_attribute(model, "state_dict", lambda *_, **__: dict(tensors)))
            if is_diffusers:
                stack.enter_context(_attribute(model, "save_config", partial(self._save_config, mark)))
            elif hasattr(model, "config"):
                stack.enter_context(_attribute(model.config, CONFIG_KEY, mark))
            return type(model).save_pretrained(model, *args, **kwargs)

    def _save_config(self, mark: Mark | None, folder: str | Path, **options: Any) -> None:
        type(self.model).save_config(self.model, folder, **options)
        path = Path(folder, self.model.config_name)
        config = json.loads(path.read_text("utf-8"))
        config.pop(CONFIG_KEY, None)  # It is of the folder that the model was built from.
        if mark is not None:
            config[CONFIG_KEY] = mark
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", "utf-8")


def make_savable(module: nn.Module) -> None:
    for part in module.modules():
        if hasattr(type(part), "save_pretrained"):
            vars(part)["save_pretrained"] = _SavePretrained(part)
