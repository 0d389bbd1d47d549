"""`quantloader doctor`: which kernel each format gets on this machine, and whether every kernel works."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from ...loaders.errors import printable
from ...ops import devices
from ...ops.kernels.backend import EAGER, TRITON
from ...ops.select import selector, settings, table
from ..flags import DTYPES, add_layer_flags, find_device, whole_number
from . import full, overview, report, worker

JSON_VERSION = 1
MINUTES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_layer_flags(parser, "bf16; with --full, bf16 and fp16 on a GPU and fp32 on a CPU")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--full", action="store_true", help="check and time every kernel, demote those that fail, and print a report")
    add("--disable", nargs="+", metavar="KERNEL", help="switch a kernel off, and exit")
    add("--enable", nargs="+", metavar="KERNEL", help="switch it on again, and exit")
    add("--reset", action="store_true", help="forget what --full has demoted, and exit")
    add("--worker", type=Path, help=argparse.SUPPRESS)  # How --full starts its processes.
    parser.add_argument("--minutes", type=whole_number, help=f"the most that --full may take; default: {MINUTES}")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _reset() -> tuple[dict[str, Any], str]:
    folder, removed = settings.folder(), settings.reset()
    text = f"Forgot the demotions and timings in {folder}. Restart ComfyUI for that to take effect."
    return {"store": str(folder), "removed": removed}, text if removed else f"There was nothing to forget in {folder}."


def _switch(kernel_ids: list[str], on: bool) -> tuple[dict[str, Any], str]:
    known, off = [*sorted(table.KERNELS), TRITON, EAGER], settings.switched_off()
    for kernel_id in kernel_ids:
        if kernel_id not in known and kernel_id not in off:  # One that an update has removed can still be cleared.
            raise ValueError(f"No kernel called {kernel_id!r} can be switched. Choose from: {', '.join(known)}.")
    off = off.difference(kernel_ids) if on else off.union(kernel_ids)
    settings.store_switched_off(off)
    text = f"Switched {'on' if on else 'off'}: {', '.join(kernel_ids)}. Restart ComfyUI for that to take effect."
    return {"switched_off": sorted(off)}, text


def run(args: argparse.Namespace) -> int:
    if args.worker:
        worker.serve(args.worker)
    if args.minutes and not args.full:
        raise ValueError("--minutes limits --full. Add --full, or leave --minutes out.")

    status, dtype = 0, DTYPES.get(args.dtype)
    selector.forget()
    if args.reset:
        document, text = _reset()
    elif args.disable or args.enable:
        document, text = _switch(args.disable or args.enable, on=bool(args.enable))
    elif args.full:
        findings = full.examine(find_device(args.device), dtype, args.activations, args.minutes or MINUTES)
        document, text, status = report.as_json(findings), report.as_text(findings), findings.exit_status
    else:
        device = find_device(args.device)
        document = overview.examine(device, dtype or torch.bfloat16, args.matmul, args.activations)
        text = overview.as_text(document, devices.identify(device))
    if args.json:
        print(json.dumps({"version": JSON_VERSION, **document}, indent=2))
    else:
        print("\n".join(map(printable, text.split("\n"))))
    return status
