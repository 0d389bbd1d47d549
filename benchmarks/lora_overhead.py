"""What a rank-64 side branch costs a 5120x5120 layer at 4,096 tokens, as a table for docs/performance.md."""

import argparse
from functools import partial

import checkout  # noqa: F401
import torch

from quantloader.cli.bench.command import DTYPES, FORMATS, default_dtype, find_device
from quantloader.cli.bench.contest import Settings, random_layer, random_values
from quantloader.cli.bench.measure import CLOCKS, median_seconds, peak_bytes
from quantloader.cli.bench.report import heading, markdown_table, milliseconds
from quantloader.hosts.layer import PackedLayer
from quantloader.ops.lora.side_branch import LowRank, SideBranch
from quantloader.ops.select import selector
from quantloader.ops.tensor.layout import wrap

WIDTH, TOKENS, RANK = 5120, 4096, 64


class Layer(PackedLayer):
    pre_quant_scale = None

    def attach(self, lora, settings):
        self.side_branch = SideBranch([lora], (WIDTH, WIDTH), settings.device, settings.dtype)
        self.side_branch.set_strengths([[1.0]])


def mebibytes(count):
    return "-" if count is None else f"{count / 2**20:.1f}"


@torch.inference_mode()
def measure(format, settings):
    base, x = random_layer((WIDTH, WIDTH), format, settings), random_values((TOKENS, WIDTH), 0, settings)
    weight = wrap(base.packed, settings.dtype)
    lora = LowRank(random_values((RANK, WIDTH), 4, settings, 0.01), random_values((WIDTH, RANK), 5, settings, 0.01))
    plain, patched = Layer(), Layer()
    attaching = peak_bytes(partial(patched.attach, lora, settings), x.device)
    if patched.side_branch is None:
        patched.attach(lora, settings)

    calls = {
        "plain": partial(plain.run, x, weight, base.bias),
        "patched": partial(patched.run, x, weight, base.bias),
    }
    # The difference of two long timings is mostly noise, so the branch is also timed by itself.
    calls["branch"] = partial(patched.side_branch.add_to, calls["patched"](), x)
    before = selector.call_totals()
    seconds = median_seconds(calls, x.device, settings.repeats, CLOCKS[settings.clock])
    route = " + ".join(sorted(selector.call_totals() - before))
    share = f"{seconds['branch'] / seconds['plain']:.1%}"
    return [format, *map(milliseconds, seconds.values()), share, mebibytes(attaching), route]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["fp8-tensor", "fp8-block", "nvfp4"])
    parser.add_argument("--dtype", choices=DTYPES)
    parser.add_argument("--device")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    device = find_device(args.device)
    torch.set_num_threads(1)
    dtype = DTYPES[args.dtype] if args.dtype else default_dtype(device)
    settings = Settings(device, dtype, ("ours",), repeats=args.repeats, clock="cpu" if device.type == "cpu" else "wall")
    header = ["Format", "Layer, ms", "With LoRA, ms", "Branch alone, ms", "Branch / layer", "Attaching, MiB", "Route"]
    print(f"{heading(settings)}\n\n{markdown_table(header, [measure(format, settings) for format in args.formats])}")


if __name__ == "__main__":
    main()
