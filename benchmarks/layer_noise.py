"""The noise that the default kernels add to each layer of four trained models, on the inputs that it really sees.

The limit: a layer's output is at least 35 dB from `exact`'s, or within 1 dB of what FP8 inputs with a scale for each
token give. The GPUs are emulated. Needs diffusers and transformers, which download the models, and scikit-image.
"""

import argparse
import os
from collections import Counter, defaultdict
from statistics import mean

os.environ["TRITON_INTERPRET"] = "1"

import checkout  # noqa: F401
import small_diffusion
import torch
from trained_encoders import encoders, linear_layers

from quantloader.ops.decode import decode
from quantloader.ops.dispatch import packed_linear
from quantloader.ops.formats import GGUF_FORMATS
from quantloader.ops.kernels.int8 import find_balance
from quantloader.ops.quantize import quantize
from quantloader.ops.select import selector
from support.conversion import decibels
from support.emulator import H100, RTX_30, RTX_40, RTX_50, emulate
from support.gguf_files import quantized

GPUS = {"rtx30": RTX_30, "rtx40": RTX_40, "rtx50": RTX_50, "h100": H100}
TOKENS = 256
ENOUGH, SLACK = 35, 1


def record(layers, run):
    """Each layer's weight, and a sample of its inputs."""
    seen, generator = defaultdict(list), torch.Generator().manual_seed(0)

    def some(rows):
        return rows[torch.randperm(len(rows), generator=generator)[:TOKENS]]

    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, args: seen[layer].append(some(args[0].flatten(0, -2))))
    run()
    return [(layer.weight.detach(), some(torch.cat(inputs))) for layer, inputs in seen.items()]


def models():
    unet = small_diffusion.unet(is_watched=True)
    layers = [layer for name, layer in linear_layers(unet).items() if "time_emb" not in name]
    yield small_diffusion.NAME, record(layers, lambda: small_diffusion.sample(unet, [0], steps=5))
    for name, model, _, inputs in encoders():
        yield name, record(linear_layers(model).values(), lambda model=model, inputs=inputs: model(inputs))


def in_fp8(x):
    scale = x.abs().amax(1, keepdim=True).clamp(min=1e-20) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def measure(layers, format):
    """Yields each layer's figure, that of FP8 inputs, and whether INT8 balances it."""
    for weight, x in layers:
        if format not in GGUF_FORMATS:
            packed = quantize(weight, format, search=False)
        elif weight.shape[1] % GGUF_FORMATS[format].gguf.values:
            packed, _ = quantized(weight, "Q5_0")  # As llama.cpp does for rows that are not whole blocks.
        else:
            packed, _ = quantized(weight, format)
        x = x.bfloat16()
        values = decode(packed, torch.float32)
        exact = x.float() @ values.t()
        ours, reference = packed_linear(x, packed, None).float(), (in_fp8(x.float()) @ values.t()).bfloat16().float()
        yield decibels(ours, exact), decibels(reference, exact), find_balance(values.norm(dim=0)) is not None


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["rtx30:fp8-tensor", "rtx30:nvfp4", "h100:fp8-tensor"])
    parser.add_argument("--triton", action="store_true", help="through Triton's interpreter, which is slow")
    options = parser.parse_args()
    print("| Model | Case | Kernel | Layers | Uneven | Mean dB | Lowest | FP8 inputs' mean | Over the limit |")
    for name, layers in models():
        for case in options.cases:
            gpu, format = case.split(":")
            before = selector.call_totals()
            with emulate(GPUS[gpu], triton=options.triton, length_limits=(1, 1)), selector.precise_inputs():
                ours, reference, uneven = zip(*measure(layers, format), strict=True)
            kernels = ", ".join(Counter(selector.call_totals() - before))
            over = sum(each < min(ENOUGH, fp8 - SLACK) for each, fp8 in zip(ours, reference, strict=True))
            figures = f"{mean(ours):.1f} | {min(ours):.1f} | {mean(reference):.1f}"
            print(f"| {name} | {case} | {kernels} | {len(ours)} | {sum(uneven)} | {figures} | {over} |", flush=True)


if __name__ == "__main__":
    main()
