"""Each GPU route's accuracy on google/flan-t5-base's real activations, on an emulated card.

Needs transformers and Triton, and downloads the model. The figures are the signal-to-noise ratio of a layer's output
against the unquantized layer's, in dB: the mean over the sampled layers, and the worst of them.
"""

import math
import os
from statistics import mean

os.environ["TRITON_INTERPRET"] = "1"

import checkout  # noqa: F401
import torch
from trained_model import NAME, PROMPTS
from transformers import AutoTokenizer, T5EncoderModel

from quantloader.ops.packed import PackedWeight
from quantloader.ops.quantize import quantize
from quantloader.ops.scheme import Scheme
from quantloader.ops.select import selector
from support.emulator import emulate
from support.forced_routes import SERVED, only
from support.reference import deepseek_tiles, relative_error

EVERY = 9  # A block has seven linear layers, so the sample takes in each kind.
LOUDEST = 3  # The layers with the largest inputs are added.
ROWS = 256
CASES = {
    "fp8-tensor": ["fp8-scaled", "fp8-scaled per-token", "fp8-scaled static", "fp8-mx", "int8"],
    "fp8-channel": ["fp8-scaled", "fp8-rowwise", "fp8-triton", "fp8-mx", "int8"],
    "fp8-block": ["fp8-triton", "fp8-triton-mx", "expanded", "int8"],
    "fp8-tile": ["fp8-tiles", "fp8-triton"],
    "mxfp8": ["mxfp8", "expanded", "expanded-rowwise", "expanded-triton", "int8"],
    "nvfp4": ["nvfp4", "expanded", "int8"],
}


def sampled_layers():
    """The first rows of each sampled weight, and the input that the layer saw."""
    model = T5EncoderModel.from_pretrained(NAME, dtype=torch.float32).eval()
    batch = AutoTokenizer.from_pretrained(NAME)(PROMPTS, padding=True, return_tensors="pt")
    layers = []

    def record(module, args):
        layers.append((module.weight[:ROWS].clone(), args[0][batch.attention_mask.bool()]))

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(record)
    model(**batch)
    loudest = sorted(range(len(layers)), key=lambda index: layers[index][1].abs().max())[-LOUDEST:]
    return [layer for index, layer in enumerate(layers) if index % EVERY == 0 or index in loudest]


def packed(weight, format):
    """With plain absmax scales, as most published files have."""
    if format != "fp8-tile":
        return quantize(weight, format, search=False)
    stored, _ = deepseek_tiles(weight)
    scheme = Scheme("fp8", "e4m3", tuple(weight.shape), (128, 128))
    return PackedWeight(scheme, stored["weight"].view(torch.uint8), stored["weight_scale_inv"])


def decibels(layers, weights, route, activations="auto"):
    found = []
    for (original, x), weight in zip(layers, weights, strict=True):
        before = selector.call_totals()
        y = selector.linear(
            x.bfloat16(), weight.with_policy("exact" if route == "exact" else "fast", activations), None
        )
        if selector.call_totals() - before != {route: 1}:
            raise RuntimeError(f"{route} did not run")
        found.append(-20 * math.log10(relative_error(y, x.double() @ original.double().t())))
    return f"{mean(found):.1f} | {min(found):.1f}"


@torch.inference_mode()
def main():
    layers = sampled_layers()
    peak = max(x.abs().max() for _, x in layers)
    print(f"{len(layers)} layers, {len(layers[0][1])} tokens, inputs up to {peak:,.0f}\n")
    print("| Format | Route | Mean dB | Worst dB |\n|---|---|---|---|")
    for format, cases in CASES.items():
        weights = [packed(original, format) for original, _ in layers]
        print(f"| {format} | `exact` | {decibels(layers, weights, 'exact')} |")
        for case in cases:
            route, *activations = case.split()
            with emulate(SERVED[route][0], triton="triton" in route), only(route):
                label = ", ".join([f"`{route}`", *activations])
                print(f"| | {label} | {decibels(layers, weights, route, *activations)} |", flush=True)


if __name__ == "__main__":
    main()
