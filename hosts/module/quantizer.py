"""A quantizer for diffusers, so that `from_pretrained` opens the folders that `save_pretrained` wrote.

Diffusers builds the model and finds its files. `load_model` then fills it, and leaves diffusers nothing to load.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin


class _Method(str, Enum):  # Diffusers asks for a method's `value`.
    QUANTLOADER = "quantloader"


@dataclass
class QuantLoaderConfig(QuantizationConfigMixin):
    """Each layer declares its own format, so this holds only the method's name."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = _Method.QUANTLOADER


class QuantLoaderQuantizer(DiffusersQuantizer):
    requires_calibration = True  # Diffusers' way to say that it only loads what is quantized already.
    use_keep_in_fp32_modules = True
    is_serializable = True
    is_trainable = False
    is_compileable = True

    _dtype: torch.dtype | None = None
    _file: str | None = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("quantloader's weights cannot be offloaded to disk. Leave them on the CPU instead.")

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype | None:
        self._dtype = torch_dtype
        return torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._file = checkpoint_files[0]
        return []

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return {}

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        return []  # `load_model` has raised for any.

    def _process_model_before_weight_loading(self, model: Any, keep_in_fp32_modules: Any = (), **_: Any) -> None:
        from .loading import load_model  # This file is imported with diffusers, whose users may never need it.

        if self._file is None:
            raise ValueError("This diffusers does not tell a quantizer its files. Use quantloader.load_model.")
        for key, tensor in model.state_dict(keep_vars=True).items():
            if self._dtype is not None and tensor.is_floating_point():
                stays_wide = any(name in key.split(".") for name in keep_in_fp32_modules)
                tensor.data = tensor.data.to(torch.float32 if stays_wide else self._dtype)
        load_model(model, self._file, device="cpu")

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        return model


def register(auto: Any) -> None:
    """`auto` is the module `diffusers.quantizers.auto`."""
    auto.AUTO_QUANTIZER_MAPPING[_Method.QUANTLOADER.value] = QuantLoaderQuantizer
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[_Method.QUANTLOADER.value] = QuantLoaderConfig
