"""Times our quantizers against kitchen's NVFP4 on one CPU thread, at Wan 14B's layer shapes."""

import statistics
import time
from functools import partial

import checkout  # noqa: F401
import comfy_kitchen as ck
import torch

from quantloader.ops.quantize import quantize

ROUNDS = 5


def kitchen(weight):
    return ck.quantize_nvfp4(weight, weight.abs().max().float() / (448 * 6))


def main():
    torch.set_num_threads(1)
    runs = {"kitchen nvfp4": kitchen}
    for format in ("nvfp4", "fp8-block", "fp8-tensor"):
        runs[f"{format}, absmax"] = partial(quantize, format=format, search=False)
        runs[f"{format}, search"] = partial(quantize, format=format)
    for shape in ((5120, 5120), (13824, 5120)):
        weight = (torch.randn(shape) * 0.02).bfloat16()
        seconds = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name, run in runs.items():
                start = time.process_time()
                run(weight)
                seconds[name].append(time.process_time() - start)
        medians = {name: statistics.median(each) for name, each in seconds.items()}
        for name, median in medians.items():
            print(f"{shape}  {name:20} {median * 1e3:6.0f} ms  {medians['kitchen nvfp4'] / median:5.1f}x")


if __name__ == "__main__":
    main()
