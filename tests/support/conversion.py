"""Small helpers for the tests of quantizing and converting."""

import math

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import quantloader
from quantloader.loaders.quantize.integer import kitchen_runs
from quantloader.loaders.quantize_formats import ON_LOAD

from .models import wan
from .reference import relative_error

LOADABLE_FORMATS = [format for format in ON_LOAD if kitchen_runs(format)]  # W6A8 needs a newer comfy-kitchen.


def decibels(actual, expected):
    error = relative_error(actual, expected)
    return -20 * math.log10(error) if error else math.inf


def saved(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path, metadata)
    return path


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def float_state(path, **options):
    """A checkpoint's float32 twin, with any smoothing folded into the weights."""
    state = {
        key: tensor.dequantize() if hasattr(tensor, "_qdata") else tensor.float()
        for key, tensor in quantloader.load_state_dict(path, torch.float32, **options).items()
    }
    for key in [key for key in state if key.endswith(".pre_quant_scale")]:
        state[key.replace("pre_quant_scale", "weight")] *= state.pop(key)
    return state


def small_wan():
    return {key: tensor.bfloat16() for key, tensor in wan(text=64).items()}
