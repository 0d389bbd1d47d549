"""The CPU route against its targets, as tables for docs/performance.md. torchao is a peer where it is installed."""

import argparse
import sys
from dataclasses import replace
from functools import partial

import checkout  # noqa: F401
import torch
import torch.nn.functional as F

from quantloader.cli.bench.command import FORMATS
from quantloader.cli.bench.contenders import installed
from quantloader.cli.bench.contest import Settings, compare, random_layer, random_values
from quantloader.cli.bench.measure import CLOCKS, median_seconds, peak_bytes
from quantloader.cli.bench.report import heading, markdown_table, milliseconds
from quantloader.cli.bench.workloads import single_layer
from quantloader.ops import cpu
from quantloader.ops.tensor.layout import wrap

SHAPE = (5120, 5120)
PEERS = ("dequantize", "kitchen", "torchao")


def _compare(format, tokens, settings):
    rows = {row.contender: row for row in compare(single_layer(SHAPE, [tokens]), format, settings)}
    for row in rows.values():
        if row.failure:
            sys.exit(f"{row.contender} failed on {format}: {row.failure}")
    return rows


def speed(settings):
    lines = []
    for tokens, formats in ((1, FORMATS), (512, FORMATS), (4096, ("fp8-block", "nvfp4"))):
        for format in formats:
            seconds = {name: row.seconds for name, row in _compare(format, tokens, settings).items()}
            ours, best_peer = seconds["ours"], min(seconds[name] for name in PEERS if name in seconds)
            ratios = (f"{other / ours:.2f}x" for other in (seconds["unquantized"], seconds["dequantize"], best_peer))
            lines.append([tokens, format, milliseconds(ours), *ratios])
    return markdown_table(["Tokens", "Format", "ms", "Over float32", "Over dequantize", "Over fastest peer"], lines)


def dtypes(settings):
    lines = []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        rows = _compare("fp8-block", 512, replace(settings, dtype=dtype, contenders=("ours", "unquantized")))
        lines.append([str(dtype).removeprefix("torch."), *(milliseconds(row.seconds) for row in rows.values())])
    return markdown_table(["Input", "Ours, ms", "Unquantized layer of that dtype, ms"], lines)


def scratch(settings):
    token_counts, lines = (1, 400, 4096), []
    for shape in (SHAPE, (5120, 13824)):
        packed = random_layer(shape, "nvfp4", settings).packed
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            line = [f"{shape[0]}x{shape[1]}", str(dtype).removeprefix("torch.")]
            for tokens in token_counts:
                x = torch.ones((tokens, shape[1]), dtype=dtype)
                peak = peak_bytes(partial(F.linear, x, wrap(packed, dtype)), x.device)
                line.append(f"{(peak - tokens * shape[0] * dtype.itemsize) / 2**20:.1f}")
            lines.append(line)
    return markdown_table(["Layer", "Input", *(f"MiB at {tokens}" for tokens in token_counts)], lines)


def dispatch(settings):
    """What `F.linear` costs beyond the kernel: torch's dispatcher, kitchen's, our handlers and the choice of route."""
    layer = random_layer((64, 64), "fp8-tensor", settings)
    weight, x = wrap(layer.packed, settings.dtype), random_values((1, 64), 0, settings)
    calls = {
        "kernel": partial(cpu.linear, x, layer.packed, layer.bias),
        "2-D": partial(F.linear, x, weight, layer.bias),
        "3-D": partial(F.linear, x[None], weight, layer.bias),
    }
    lines = []
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            for call in calls.values():
                call()
            seconds = median_seconds(calls, x.device, 20 * settings.repeats, CLOCKS[settings.clock])
        kernel = seconds.pop("kernel")
        lines.append([mode.__name__, *(f"{(total - kernel) * 1e6:.1f}" for total in seconds.values())])
    return markdown_table(["Mode", "2-D input, µs", "3-D input, µs"], lines)


TABLES = {table.__name__: table for table in (speed, dtypes, scratch, dispatch)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--threads", type=int, default=1, help="one thread is timed by CPU time, more by the wall clock"
    )
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    clock = "cpu" if args.threads == 1 else "wall"
    settings = Settings(torch.device("cpu"), torch.float32, tuple(installed()), repeats=args.repeats, clock=clock)
    print(f"{heading(settings)}\n\n{TABLES[args.table](settings)}")


if __name__ == "__main__":
    main()
