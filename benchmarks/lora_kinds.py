"""What each kind of adapter costs an FP8 layer, beside its kernel and patched on the fly. Needs ComfyUI's Python."""

import argparse
from functools import partial

import checkout  # noqa: F401
import torch

import support.comfy_host  # noqa: F401
from quantloader.cli.bench.measure import CLOCKS, median_seconds
from quantloader.hosts.comfyui.patches import PatchedOnTheFly, attach, comfy
from quantloader.hosts.layer import PackedLayer
from quantloader.ops.quantize import quantize
from quantloader.ops.tensor.layout import wrap
from support.lora_kinds import lora_file

KINDS = ("LoRA", "LoKr", "LoKr of factors", "LoHa", "LoHa of high rank", "DoRA", "DoRA by columns")


class Layer(PackedLayer):
    pre_quant_scale = None


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    torch.set_num_threads(1)
    values, x = torch.randn(args.width, args.width) / args.width**0.5, torch.randn(args.tokens, args.width)
    weight = wrap(quantize(values, "fp8-tensor"), torch.float32)
    print("| Adapter | Beside the kernel | Patched on the fly |\n|---|---|---|")
    for kind in KINDS:
        adapter = comfy.lora.load_lora(lora_file(kind, {"w.weight": values}, ["w"], prefix=""), {"w": "w"})["w"]
        patches = [(1.0, adapter, 1.0, None, None)]
        layers = {"plain": Layer(), "beside": Layer(), "patched": Layer()}
        attach(layers["beside"], "w", patches, tuple(values.shape), x.device, x.dtype, weight)
        layers["patched"].rewrite = PatchedOnTheFly("w", patches, x.device)
        calls = {name: partial(layer.run, x, weight, None) for name, layer in layers.items()}
        plain, beside, patched = median_seconds(calls, x.device, 5, CLOCKS["cpu"]).values()
        print(f"| {kind} | {beside / plain - 1:+.0%} | {patched / plain - 1:+.0%} |")


if __name__ == "__main__":
    main()
