"""The flags of `quantloader doctor`, and the two short jobs among them: resetting, and switching routes."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from ...loaders.errors import printable
from ...ops import devices
from ...ops.select import selector, settings, table, verdicts
from ..flags import DTYPES, add_layer_flags, find_device, whole_number
from . import full, full_report, overview, worker

REPORT_VERSION = 1
MINUTES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_layer_flags(parser, "bf16; with --full, bf16 and fp16 on a GPU and fp32 on a CPU")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--full", action="store_true", help="check, tune and time every kernel, and print a table for a bug report")
    add("--disable", nargs="+", metavar="ROUTE", help="switch a route off, and exit")
    add("--enable", nargs="+", metavar="ROUTE", help="switch it on again, and exit")
    add("--reset", action="store_true", help="forget every check, timing and tuned tile, and exit")
    add("--worker", type=Path, help=argparse.SUPPRESS)  # How --full starts its processes.
    parser.add_argument("--minutes", type=whole_number, help=f"the most that --full may take; default: {MINUTES}")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _reset() -> tuple[dict[str, Any], str]:
    folder, removed = str(verdicts.folder()), verdicts.reset()
    selector.forget()
    found = "Forgot the checks and timings" if removed else "There were no checks or timings"
    text = f"{found} in {folder}. Restart ComfyUI to have the kernels checked again."
    return {"store": folder, "removed": removed}, text


def _switch(route_ids: list[str], on: bool) -> tuple[dict[str, Any], str]:
    known, off = [route.id for route in table.ROUTES], settings.switched_off()
    for route_id in route_ids:
        if route_id not in known and route_id not in off:  # One that an update has removed can still be cleared.
            raise ValueError(f"No route called {route_id!r} can be switched. Choose from: {', '.join(known)}.")
    off = off.difference(route_ids) if on else off.union(route_ids)
    settings.store_switched_off(off)
    selector.forget()
    text = f"Switched {'on' if on else 'off'}: {', '.join(route_ids)}. Restart ComfyUI for that to take effect."
    return {"switched_off": sorted(off)}, text


def run(args: argparse.Namespace) -> int:
    if args.worker:
        worker.serve(args.worker)
    if args.minutes and not args.full:
        raise ValueError("--minutes limits --full. Add --full, or leave --minutes out.")

    status, dtype = 0, DTYPES.get(args.dtype)
    if args.reset:
        report, text = _reset()
    elif args.disable or args.enable:
        report, text = _switch(args.disable or args.enable, on=bool(args.enable))
    elif args.full:
        findings = full.examine(find_device(args.device), dtype, args.activations, args.minutes or MINUTES)
        report, text, status = full_report.as_json(findings), full_report.as_text(findings), findings.exit_status
    else:
        device = find_device(args.device)
        report = overview.examine(device, dtype or torch.bfloat16, args.matmul, args.activations)
        text = overview.as_text(report, devices.identify(device))
    if args.json:
        print(json.dumps({"version": REPORT_VERSION, **report}, indent=2))
    else:
        print("\n".join(map(printable, text.split("\n"))))
    return status
