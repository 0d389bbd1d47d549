"""`quantloader bench`: our kernels against the alternatives, in one interleaved run."""

from __future__ import annotations

import argparse
import json
import sys
from itertools import product
from pathlib import Path

from ...ops import devices
from ...ops.formats import VARIANTS
from ..flags import DTYPES, add_layer_flags, default_dtype, find_device, whole_number
from .contenders import CONTENDERS, installed
from .contest import (
    LORA_RANK,
    TEXT_TOKENS,
    VIDEO_TOKENS,
    WAN_BLOCKS,
    Result,
    Settings,
    Workload,
    compare,
    single_layer,
    wan_block,
)
from .measure import CLOCKS
from .report import as_json, check_can_plot, heading, plot, table

FORMATS = tuple(VARIANTS)
CPU_FORMATS = ("fp8-tensor", "fp8-block", "nvfp4")
STDOUT = Path("-")


def _shape(text: str) -> tuple[int, int]:
    first, cross, second = text.lower().partition("x")
    if not cross:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5120x13824")
    return whole_number(first), whole_number(second)


def _block(text: str) -> tuple[int, int]:
    if text.lower() not in WAN_BLOCKS and "x" not in text.lower():
        raise argparse.ArgumentTypeError(f"{text!r} is not {', '.join(WAN_BLOCKS)} or a size such as 3072x14336")
    return WAN_BLOCKS.get(text.lower()) or _shape(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With neither --shapes nor --block, both kinds run: Wan 14B's at video size on a GPU, Wan 1.3B's on a CPU."
    )
    add = parser.add_argument
    add("--formats", nargs="+", choices=FORMATS, help="default: all on a GPU, three on a CPU")
    add("--shapes", nargs="+", type=_shape, metavar="OUTxIN", help="single layers to time, such as 13824x5120")
    add("--block", type=_block, help=f"a whole Wan block to time: {', '.join(WAN_BLOCKS)} or WIDTHxFEEDFORWARD")
    add("--tokens", nargs="+", type=whole_number, help="rows of the input")
    lora_help = f"give each layer a LoRA, which the other contenders merge; default rank: {LORA_RANK}"
    add("--lora", nargs="?", const=LORA_RANK, default=0, type=whole_number, metavar="RANK", help=lora_help)
    add_layer_flags(parser, "bf16 on a GPU that has it, fp32 on a CPU")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: all that are installed")
    add("--repeats", type=whole_number, help="timed rounds; default: 5 on a GPU, 3 on a CPU")
    add("--clock", choices=CLOCKS, default="wall", help="cpu sums all threads' time, and is steadier on a busy machine")
    add("--json", nargs="?", const=STDOUT, type=Path, metavar="FILE", help="write JSON to FILE, or else to stdout")
    add("--plot", type=Path, metavar="FILE", help="draw the times into a .png, .svg or .pdf; needs matplotlib")


def _settings(args: argparse.Namespace) -> Settings:
    device = find_device(args.device)
    if args.clock == "cpu" and device.type != "cpu":
        raise ValueError("--clock cpu cannot time a GPU. Leave it out, or add --device cpu.")
    contenders = tuple(dict.fromkeys(args.contenders or installed()))
    if missing := set(contenders) - set(installed()):
        raise ValueError(f"{missing.pop()} is not installed. Install it, or leave it out of --contenders.")
    dtype = DTYPES[args.dtype] if args.dtype else default_dtype(device)
    repeats = args.repeats or (3 if device.type == "cpu" else 5)
    return Settings(device, dtype, contenders, args.matmul, args.activations, repeats, args.clock, args.lora)


def workloads(args: argparse.Namespace, on_cpu: bool) -> list[Workload]:
    shapes, block = args.shapes or [], args.block
    if not shapes and not block:
        width, hidden = block = WAN_BLOCKS["wan-1.3b" if on_cpu else "wan-14b"]
        shapes = [(width, width)] if on_cpu else [(width, width), (hidden, width), (width, hidden)]
    layer_tokens = args.tokens or ([1, TEXT_TOKENS] if on_cpu else [TEXT_TOKENS, VIDEO_TOKENS])
    chosen = [single_layer(shape, layer_tokens) for shape in shapes]
    if block:
        chosen.append(wan_block(block[0], block[1], args.tokens or [128 if on_cpu else VIDEO_TOKENS]))
    return chosen


def _check_outputs(args: argparse.Namespace) -> None:
    """Before any timing, so that a typing mistake costs no run."""
    if args.plot:
        check_can_plot(args.plot)
    for path in (args.plot, args.json):
        if path not in (None, STDOUT) and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{path} cannot be written. Name a file in a folder that exists.")


def run(args: argparse.Namespace) -> int:
    _check_outputs(args)
    settings = _settings(args)
    on_cpu = settings.device.type == "cpu"
    formats = dict.fromkeys(args.formats or (CPU_FORMATS if on_cpu else FORMATS))
    cases = list(product(workloads(args, on_cpu), formats))

    rows: list[Result] = []
    with devices.activate(settings.device):
        for number, (workload, format) in enumerate(cases, 1):
            print(f"[{number}/{len(cases)}] {workload.name}, {format}", file=sys.stderr, flush=True)
            rows += compare(workload, format, settings)
    if not rows:
        raise ValueError("kitchen has no layout for these formats. Add another contender or format.")

    document = json.dumps(as_json(rows, settings), indent=2)
    print(document if args.json == STDOUT else f"{heading(settings)}\n\n{table(rows)}")
    if args.json not in (None, STDOUT):
        args.json.write_text(document + "\n", encoding="utf-8")
    if args.plot:
        plot(rows, heading(settings), args.plot)
    return int(any(row.failure for row in rows if row.contender == "ours"))
