"""Plain `quantloader doctor`: the kernel that each format gets on this machine, why, and what would improve it."""

import subprocess
from dataclasses import asdict
from functools import cache
from typing import Any

import torch

from ... import __version__
from ...ops import devices
from ...ops.devices import DeviceInfo
from ...ops.dispatch import packed_linear
from ...ops.scheme import Scheme
from ...ops.select import case, selector, settings
from ...ops.select.reasons import triton_remedy
from ..flags import SHORT_NAMES
from ..stock import comfyui_backends
from .worker import FORMATS, layer_scheme, sample_layer

SHAPE = (5120, 5120)  # Wan 14B's attention layers.


@cache
def nvidia_driver() -> str:
    """Its version, or nothing. Torch cannot tell, least of all a build that does not suit the driver."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.split("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return ""


def machine_json(device: torch.device) -> dict[str, Any]:
    """The fields that both of `doctor`'s reports have."""
    gpu = devices.identify(device)
    demoted = sorted(settings.demotions(gpu))
    return {
        "device": str(device),
        "card": asdict(gpu) | {"driver": nvidia_driver() if gpu.kind == "nvidia" else ""},
        "switched_off": sorted(settings.switched_off()),
        "demoted": [{"kernel": kernel_id, "length": length.name.lower()} for kernel_id, length in demoted],
    }


def machine_lines(gpu: DeviceInfo) -> list[str]:
    hardware = [gpu.name, gpu.architecture]
    software = [f"quantloader {__version__}", f"PyTorch {gpu.torch}"]
    software += [f"Triton {gpu.triton}" if gpu.triton else "no Triton", f"comfy-kitchen {gpu.kitchen}"]
    if gpu.kind == "nvidia":
        hardware.append(nvidia_driver() and f"driver {nvidia_driver()}")
        software[-1] += f" (CUDA kernels {'on' if gpu.kitchen_cuda else 'off'})"
    lines = [f"Device: {', '.join(filter(None, hardware))}", f"Software: {', '.join(software)}"]
    if off := sorted(settings.switched_off()):
        lines.append(f"Switched off by you: {', '.join(off)}. `quantloader doctor --enable KERNEL` switches one on.")
    demoted = settings.demotions(gpu)
    for kernel_id in sorted({kernel_id for kernel_id, _ in demoted}):
        labels = [length.label for length in case.Length if (kernel_id, length) in demoted]
        inputs = "all inputs" if len(labels) == len(case.Length) else f"inputs of {' and of '.join(labels)}"
        lines.append(f"Demoted on this GPU: {kernel_id}, for {inputs}.")
    return lines


def machine_advice(gpu: DeviceInfo) -> list[str]:
    advice = []
    if gpu.suits_triton and not gpu.triton:
        advice.append(f"Triton would make the work around each GEMM faster. {triton_remedy(gpu)}")
    if not torch.cuda.is_available() and not gpu.is_gpu and (driver := nvidia_driver()):
        advice.append(f"PyTorch cannot use the NVIDIA GPU here. Install a CUDA build that suits driver {driver}.")
    return advice


def _examine_format(scheme: Scheme, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Runs an input of each length through such a layer, which has each kernel checked as in a model."""
    if devices.identify(device).is_gpu:
        try:
            weight = sample_layer(scheme, device)
            for tokens in (1, *case.LENGTH_LIMITS):
                packed_linear(torch.ones((tokens, scheme.shape[1]), dtype=dtype, device=device), weight, None)
        except RuntimeError as error:
            if devices.is_out_of_memory(error):
                raise ValueError(f"{device} ran out of memory. Close other programs, and try again.") from None
            raise ValueError(f"{device} stopped working on {scheme.variant}. {str(error).splitlines()[0]}") from error
    choice = asdict(selector.describe(scheme, device))
    return {"format": scheme.variant, "route": choice.pop("id"), **choice, "timings": []}


def _advice(gpu: DeviceInfo, formats: list[dict[str, Any]]) -> list[str]:
    advice = [entry["remedy"] for entry in formats if entry["remedy"]]
    if not any(triton_remedy(gpu) in line for line in advice):
        advice += machine_advice(gpu)
    unique = list(dict.fromkeys(advice))
    return [line for line in unique if not any(line != other and line in other for other in unique)]


@torch.inference_mode()
@comfyui_backends()
def examine(device: torch.device, dtype: torch.dtype, matmul: str, activations: str) -> dict[str, Any]:
    schemes = [layer_scheme(format, SHAPE).with_policy(matmul, activations) for format in FORMATS]
    formats = [_examine_format(scheme, device, dtype) for scheme in schemes]
    return machine_json(device) | {
        "shape": SHAPE,
        "dtype": SHORT_NAMES[dtype],
        "matmul": matmul,
        "activations": activations,
        "formats": formats,
        "faults": [{"kernel": name, "state": "failed", "detail": text} for name, text in selector.faults()],
        "advice": _advice(devices.identify(device), formats),
        "store": str(settings.folder()),
    }


def as_text(report: dict[str, Any], gpu: DeviceInfo) -> str:
    layer = "A {}x{} layer with {} inputs and matmul={}:".format(*SHAPE, report["dtype"], report["matmul"])
    lines = [*machine_lines(gpu), "", layer]
    for entry in report["formats"]:
        mark = " [fallback]" if entry["fallback"] else ""
        lines.append(f"  {entry['format']:<12} {entry['route']}: {entry['title']}{mark} ({entry['reason']})")
    if report["faults"]:
        lines += ["", "Checks that failed on this GPU:"]
        lines += [f"  {fault['kernel']}: {fault['detail']}" for fault in report["faults"]]
    if report["advice"]:
        lines += ["", "What would improve it:", *(f"  {line}" for line in report["advice"])]
    lines += ["", f"`quantloader doctor --full` times every kernel. Settings are kept in {report['store']}."]
    return "\n".join(lines)
