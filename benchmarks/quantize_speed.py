"""Weights quantized in a second on one CPU thread, ours beside comfy-kitchen's, on a layer of Wan 14B's shape."""

import argparse
import statistics
import time
from functools import partial

import checkout  # noqa: F401
import comfy_kitchen as ck
import torch
from comfy_kitchen.tensor import QuantizedTensor

from quantloader.convert.calibration.statistics import RANK
from quantloader.ops.quantize import quantize
from quantloader.ops.quantize.rotated import quantize_rotated

WIDTH = 5120
WAN_14B_WEIGHTS = 40 * (8 * WIDTH * WIDTH + 2 * WIDTH * 13824)  # In its blocks.


def kitchen_nvfp4(weight):
    return ck.quantize_nvfp4(weight, weight.abs().max().float() / (448 * 6))


def quantizers():
    calibration = {"importance": torch.randn(WIDTH).exp(), "directions": torch.randn(RANK, WIDTH) / (2 * RANK) ** 0.5}
    ours = {format: partial(quantize, format=format) for format in ("nvfp4", "fp8-block", "fp8-tensor")}
    for format, bits in (("w4a8", 4), ("w6a8", 6), ("int8-convrot", 8)):
        ours[format] = partial(quantize_rotated, bits=bits, rotation=256)
    yield "nvfp4, comfy-kitchen", kitchen_nvfp4
    yield "w4a8, comfy-kitchen", partial(QuantizedTensor.from_float, layout_cls="AsymW4A8Int8Layout")
    for format, run in ours.items():
        yield format, run
        yield f"{format}, calibrated", partial(run, **calibration)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], metavar="FORMAT")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    weight = (torch.randn(WIDTH, WIDTH) * 0.02).bfloat16()
    print("| Quantizer | Million weights a second | Minutes for Wan 14B at that rate |\n|---|---|---|")
    for name, run in quantizers():
        if not name.startswith(tuple(options.only)):
            continue
        seconds = []
        for _ in range(options.rounds):
            start = time.process_time()
            run(weight)
            seconds.append(time.process_time() - start)
        rate = weight.numel() / statistics.median(seconds)
        print(f"| {name} | {rate / 1e6:.1f} | {WAN_14B_WEIGHTS / rate / 60:.0f} |", flush=True)


if __name__ == "__main__":
    main()
