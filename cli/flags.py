"""The flags that `doctor` and `bench` share: the device, the dtype and the loader's options."""

from __future__ import annotations

import argparse
from contextlib import suppress

import torch

from ..ops import devices
from ..ops.scheme import ACTIVATION_MODES, MATMUL_MODES

SHORT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def long_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {name: dtype for dtype, short_name in SHORT_NAMES.items() for name in (short_name, long_name(dtype))}


def add_layer_flags(parser: argparse.ArgumentParser, default_dtype_help: str) -> None:
    parser.add_argument("--device", help="such as cpu, cuda or cuda:1; default: a GPU if there is one")
    parser.add_argument("--dtype", choices=DTYPES, help=f"of the activations; default: {default_dtype_help}")
    parser.add_argument("--matmul", choices=MATMUL_MODES, default="auto", help="as on the loader node")
    parser.add_argument("--activations", choices=ACTIVATION_MODES, default="auto", help="as on the loader node")


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def find_device(name: str | None) -> torch.device:
    kinds = [kind for kind in ("cuda", "xpu", "mps") if hasattr(torch, kind) and getattr(torch, kind).device_count()]
    present = [*(f"{kind}:{index}" for kind in kinds for index in range(getattr(torch, kind).device_count())), "cpu"]
    for candidate in present:
        if name in (None, candidate, candidate.partition(":")[0]):
            return torch.device(candidate)
    with suppress(RuntimeError, AssertionError, ImportError):  # A plug-in's device, or another spelling.
        device = devices.indexed(torch.device(str(name)))
        torch.zeros(1, device=device).item()
        return device
    raise ValueError(f"There is no device {name!r} here. Choose from: {', '.join(present)}.")


def default_dtype(device: torch.device) -> torch.dtype:
    """The one that the device multiplies at full speed."""
    info = devices.identify(device)
    if info.kind == "cpu":
        return torch.float32
    only_emulates_bf16 = info.kind == "nvidia" and info.capability < (8, 0)
    return torch.float16 if only_emulates_bf16 else torch.bfloat16
