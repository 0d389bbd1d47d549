"""`quantloader doctor`: the kernel that each format gets on this machine, why, and what would improve it."""

import argparse
import json
from dataclasses import asdict
from typing import Any

import torch

from .. import __version__
from ..loaders.errors import printable
from ..loaders.report import default_device
from ..ops import devices
from ..ops.devices import Card
from ..ops.formats import PER_CHANNEL, PER_TENSOR
from ..ops.routing import routes, verdicts
from ..ops.routing.samples import sample_weight
from ..ops.routing.timing import timed_tokens
from ..ops.routing.wording import error_text, triton_remedy
from ..ops.scheme import ACTIVATION_MODES, MATMUL_MODES, Scheme

REPORT_VERSION = 1
SHAPE = (5120, 5120)  # Wan 14B's attention layers.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cuda:1 or cpu (default: the best one here)")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of the activations (default: bf16)")
    parser.add_argument("--matmul", choices=MATMUL_MODES, default="auto", help="as on the loader node")
    parser.add_argument("--activations", choices=ACTIVATION_MODES, default="auto", help="as on the loader node")
    parser.add_argument("--reset", action="store_true", help="forget every check and timing, and exit")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _device(name: str | None) -> torch.device:
    try:
        device = devices.indexed(default_device() if name is None else torch.device(name))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"There is no device {name!r} here. Leave out --device to use the best one.") from error
    return device


def _schemes() -> list[Scheme]:
    fp8 = [Scheme("fp8", "e4m3", SHAPE, block) for block in (PER_TENSOR, PER_CHANNEL, (1, 64), (128, 128))]
    return [*fp8, Scheme("mxfp8", "e4m3", SHAPE), Scheme("nvfp4", "e2m1", SHAPE)]


def _examine(scheme: Scheme, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    timings = []
    if devices.identify(device).is_gpu:
        try:
            plan = routes.prepare(sample_weight(scheme, torch.Generator()).to(device), dtype)
        except RuntimeError as error:  # Out of memory, or a kernel took the device down with it.
            raise ValueError(
                f"{device} stopped working while {scheme.format} was checked ({error_text(error)}). "
                "Close other programs that use it, and run doctor again: a kernel that crashed is now switched off."
            ) from error
        if plan.has_kernel:
            steps = zip(timed_tokens(SHAPE) or (), plan.steps, strict=True)
            timings = [{"tokens": tokens, "route": step.route, "speedup": step.speedup} for tokens, step in steps]
    return {"format": scheme.format, **asdict(routes.describe(scheme, device)), "timings": timings}


def _advice(card: Card, formats: list[dict[str, Any]]) -> list[str]:
    advice = [entry["remedy"] for entry in formats if entry["remedy"]]
    if card.suits_triton and not card.triton and not any(triton_remedy(card) in line for line in advice):
        advice.append(f"Triton would dequantize faster, which helps images more than videos. {triton_remedy(card)}")
    if not torch.cuda.is_available() and not card.is_gpu and (driver := devices.nvidia_driver()):
        advice.append(f"PyTorch cannot use the NVIDIA card here. Install a CUDA build that suits driver {driver}.")
    unique = list(dict.fromkeys(advice))
    return [line for line in unique if not any(line != other and line in other for other in unique)]


def _text(report: dict[str, Any], card: Card) -> str:
    hardware = [card.name, card.architecture, card.driver and f"driver {card.driver}"]
    software = [f"PyTorch {card.torch}", f"Triton {card.triton}" if card.triton else "no Triton"]
    software.append(f"comfy-kitchen {card.kitchen}")
    if card.kind == "nvidia":
        software[-1] += f" (CUDA kernels {'on' if card.kitchen_cuda else 'off'})"
    lines = [
        f"Device: {', '.join(filter(None, hardware))}",
        f"Software: quantloader {__version__}, {', '.join(software)}",
        "",
        "A {}x{} layer with {} inputs and matmul={}:".format(*SHAPE, report["dtype"], report["matmul"]),
    ]
    for entry in report["formats"]:
        lines.append(f"  {entry['format']:<12} {entry['title']}{' [fallback]' * entry['fallback']} ({entry['reason']})")
        if entry["timings"]:
            speeds = (f"{each['speedup']:.2f}x at {each['tokens']} tokens" for each in entry["timings"])
            lines.append(f"  {'':<12} against matmul=exact: {', '.join(speeds)}")
    if report["faults"]:
        lines += ["", "Checks that failed on this card:"]
        lines += [f"  {fault['kernel']}: {fault['state']}, {fault['detail']}" for fault in report["faults"]]
    if report["advice"]:
        lines += ["", "What would improve it:", *(f"  {line}" for line in report["advice"])]
    lines += ["", f"Checks and timings are kept in {report['store']}. `quantloader doctor --reset` forgets them."]
    return "\n".join(map(printable, lines))


def run(args: argparse.Namespace) -> None:
    folder = str(verdicts.folder())
    if args.reset:
        removed = verdicts.reset()
        routes.forget()
        found = "Forgot the checks and timings" if removed else "There were no checks or timings"
        text = printable(f"{found} in {folder}. Restart ComfyUI to have the kernels checked again.")
        print(json.dumps({"version": REPORT_VERSION, "store": folder, "removed": removed}) if args.json else text)
        return

    device = _device(args.device)
    card, dtype = devices.identify(device), DTYPES[args.dtype]
    formats = [_examine(scheme.with_policy(args.matmul, args.activations), device, dtype) for scheme in _schemes()]
    faults = verdicts.Store(card).faults()
    report = {
        "version": REPORT_VERSION,
        "device": str(device),
        "card": asdict(card),
        "shape": SHAPE,
        **{name: getattr(args, name) for name in ("dtype", "matmul", "activations")},
        "formats": formats,
        "faults": [{"kernel": key, "state": fault.state, "detail": fault.detail} for key, fault in faults.items()],
        "advice": _advice(card, formats),
        "store": folder,
    }
    print(json.dumps(report, indent=2) if args.json else _text(report, card))
