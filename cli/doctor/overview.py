"""Plain `quantloader doctor`: the kernel that each format gets on this machine, why, and what would improve it."""

from dataclasses import asdict
from typing import Any

import torch

from ... import __version__
from ...loaders.errors import printable
from ...ops import devices
from ...ops.devices import DeviceInfo
from ...ops.formats import VARIANTS
from ...ops.quantize import scheme_for
from ...ops.scheme import Scheme
from ...ops.select import selector, settings, verdicts
from ...ops.select.samples import sample_weight
from ...ops.select.timing import timed_tokens
from ...ops.select.wording import error_text, triton_remedy
from ..flags import SHORT_NAMES
from ..stock import comfyui_backends

SHAPE = (5120, 5120)  # Wan 14B's attention layers.


def _examine_format(scheme: Scheme, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    timings = []
    if devices.identify(device).is_gpu:
        try:
            plan = selector.prepare(sample_weight(scheme, torch.Generator()).to(device), dtype)
        except RuntimeError as error:  # Out of memory, or a kernel took the device down with it.
            raise ValueError(
                f"{device} stopped working while {scheme.variant} was checked ({error_text(error)}). "
                "Close other programs that use it, and run doctor again: a kernel that crashed is now switched off."
            ) from error
        if plan.has_kernel:
            steps = zip(timed_tokens(SHAPE) or (), plan.steps, strict=True)
            timings = [{"tokens": tokens, "route": step.route, "speedup": step.speedup} for tokens, step in steps]
    return {"format": scheme.variant, **asdict(selector.describe(scheme, device)), "timings": timings}


def machine_advice(card: DeviceInfo) -> list[str]:
    advice = []
    if card.suits_triton and not card.triton:
        advice.append(f"Triton would make the work around each GEMM faster. {triton_remedy(card)}")
    if not torch.cuda.is_available() and not card.is_gpu and (driver := devices.nvidia_driver()):
        advice.append(f"PyTorch cannot use the NVIDIA card here. Install a CUDA build that suits driver {driver}.")
    return advice


def _advice(card: DeviceInfo, formats: list[dict[str, Any]]) -> list[str]:
    advice = [entry["remedy"] for entry in formats if entry["remedy"]]
    if not any(triton_remedy(card) in line for line in advice):
        advice += machine_advice(card)
    unique = list(dict.fromkeys(advice))
    return [line for line in unique if not any(line != other and line in other for other in unique)]


@comfyui_backends()  # The timings are stored for ComfyUI's use.
def examine(device: torch.device, dtype: torch.dtype, matmul: str, activations: str) -> dict[str, Any]:
    card = devices.identify(device)
    schemes = [scheme_for(format, SHAPE).with_policy(matmul, activations) for format in VARIANTS]
    formats = [_examine_format(scheme, device, dtype) for scheme in schemes]
    faults = verdicts.Store(card).faults()
    return {
        "device": str(device),
        "card": asdict(card),
        "shape": SHAPE,
        "dtype": SHORT_NAMES[dtype],
        "matmul": matmul,
        "activations": activations,
        "formats": formats,
        "faults": [{"kernel": key, "state": fault.state, "detail": fault.detail} for key, fault in faults.items()],
        "switched_off": sorted(settings.switched_off()),
        "advice": _advice(card, formats),
        "store": str(verdicts.folder()),
    }


def machine_lines(card: DeviceInfo) -> list[str]:
    hardware = [card.name, card.architecture, card.driver and f"driver {card.driver}"]
    software = [f"PyTorch {card.torch}", f"Triton {card.triton}" if card.triton else "no Triton"]
    software.append(f"comfy-kitchen {card.kitchen}")
    if card.kind == "nvidia":
        software[-1] += f" (CUDA kernels {'on' if card.kitchen_cuda else 'off'})"
    return [
        f"Device: {', '.join(filter(None, hardware))}",
        f"Software: quantloader {__version__}, {', '.join(software)}",
    ]


def as_text(report: dict[str, Any], card: DeviceInfo) -> str:
    lines = [
        *machine_lines(card),
        "",
        "A {}x{} layer with {} inputs and matmul={}:".format(*SHAPE, report["dtype"], report["matmul"]),
    ]
    for entry in report["formats"]:
        mark = " [fallback]" if entry["fallback"] else ""
        lines.append(f"  {entry['format']:<12} {entry['route']}: {entry['title']}{mark} ({entry['reason']})")
        if entry["timings"]:
            speeds = (f"{each['speedup']:.2f}x at {each['tokens']} tokens" for each in entry["timings"])
            lines.append(f"  {'':<12} against matmul=exact: {', '.join(speeds)}")
    if report["faults"]:
        lines += ["", "Checks that failed on this card:"]
        lines += [f"  {fault['kernel']}: {fault['state']}, {fault['detail']}" for fault in report["faults"]]
    if off := report["switched_off"]:
        lines += ["", f"Switched off by you: {', '.join(off)}. `quantloader doctor --enable ROUTE` switches one on."]
    if report["advice"]:
        lines += ["", "What would improve it:", *(f"  {line}" for line in report["advice"])]
    lines += ["", f"Checks and timings are kept in {report['store']}. `quantloader doctor --reset` forgets them."]
    return "\n".join(map(printable, lines))
