"""Estimates our speed over ComfyUI-GGUF's on a Q4_K block, by tracing both. Run it with ComfyUI's Python.

It needs no GPU and measures none, but needs a clone of city96/ComfyUI-GGUF. The method is `speed_estimate.py`'s.
"""

import argparse
import importlib
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType

import checkout  # noqa: F401
import gguf
import torch

import support.comfy_host  # noqa: F401

# isort: split
from comfy.weight_adapter import LoRAAdapter
from estimate import ours
from estimate.blocks import BLOCKS, linear_layers
from estimate.counting import count
from estimate.files import File
from estimate.rates import GPUS, Machine

from quantloader.ops.formats import GGUF_FORMATS
from quantloader.ops.scheme import Scheme
from support import paths
from support.fake_cuda import fake_gpu
from support.fake_layers import empty

DTYPES = {"wan": torch.float16, "flux": torch.bfloat16}  # As ComfyUI runs each.
LORA_COUNTS = (0, 3)


class GgufFile(File):
    def scheme(self, shape):
        format = GGUF_FORMATS[self.format]
        return Scheme(format.name, format.codes, shape)


def their_operations(folder):
    """Imports that pack's layers without its nodes."""
    sys.modules["comfyui_gguf"] = package = ModuleType("comfyui_gguf")
    package.__path__ = [str(folder)]
    return importlib.import_module("comfyui_gguf.ops").GGMLOps


def their_block(operations, name, file, loras):
    dtype = DTYPES[name]
    block = BLOCKS[name].build(operations, dtype)
    for key, layer in linear_layers(block).items():
        shape = layer.out_features, layer.in_features
        factors = empty(shape[0], ours.RANK, dtype=dtype), empty(ours.RANK, shape[1], dtype=dtype)
        patches = [(1.0, LoRAAdapter(set(), (*factors, None, None, None, None)), 1.0, None, None)] * loras
        layer.weight, layer.bias = file.weight(shape).qdata, empty(shape[0], dtype=dtype)
        layer.weight.tensor_type, layer.weight.tensor_shape = gguf.GGMLQuantizationType[file.format], shape
        layer.weight.patches = [(patches, key)]
    return block


def launches(block, name, calls):
    """Of the second call, since the first fills caches."""
    inputs = BLOCKS[name].inputs(DTYPES[name])
    for _ in range(2):
        calls.clear()
        block(*inputs)
    return count(calls)


def print_breakdown(title, gpu, found):
    times = Counter()
    for launch in found:
        times[launch.name] += gpu.seconds([launch]) * 1e3
    parts = ", ".join(f"{name} {time:.2f}" for name, time in times.most_common(12))
    print(f"  {title}: {len(found)} launches, {times.total():.2f} ms: {parts}")


def speedup(operations, gpu, triton, name, loras, arguments):
    file = GgufFile(arguments.type)
    with fake_gpu(gpu.capability, True) as calls:
        theirs = launches(their_block(operations, name, file, loras), name, calls)
    with ours.running_on(Machine.usual(gpu, triton)) as calls, ours.assuming(balanced=arguments.balanced):
        own = launches(ours.our_block(BLOCKS[name], file, DTYPES[name], loras), name, calls)
    if not any(launch.unit == "int8" for launch in own):
        raise RuntimeError("Our block ran no INT8 GEMM, so this would not be an estimate of the default kernel.")
    if arguments.breakdown:
        print_breakdown(f"{name}, {loras} LoRAs, theirs", gpu, theirs)
        print_breakdown(f"{name}, {loras} LoRAs, ours, triton={triton}", gpu, own)
    return gpu.seconds(theirs) / gpu.seconds(own)


def main():
    geforces = [name for name, gpu in GPUS.items() if gpu.is_geforce]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pack", type=Path, default=paths.DEFAULT_HOSTS / "ComfyUI-GGUF", help="the clone's folder")
    parser.add_argument("--gpus", nargs="+", choices=geforces, default=geforces)
    parser.add_argument("--type", choices=GGUF_FORMATS.keys() - {"MXFP4", "NVFP4"}, default="Q4_K")
    parser.add_argument("--balanced", action="store_true", help="as if every layer's columns needed balancing")
    parser.add_argument("--breakdown", action="store_true", help="where each side's time goes")
    arguments = parser.parse_args()
    if not (arguments.pack / "ops.py").is_file():
        parser.error(f"{arguments.pack} is no clone of ComfyUI-GGUF: give one with --pack")
    operations = their_operations(arguments.pack)

    columns = [(name, triton) for name in DTYPES for triton in (True, False)]
    print("An ESTIMATE from traced calls and published rates. Nothing here ran on a GPU.")
    print(f"Our speed over ComfyUI-GGUF's on {arguments.type}, with no LoRA and with three of rank {ours.RANK}:\n")
    print("| GPU |", " | ".join(f"{name}, {'with' if triton else 'without'} Triton" for name, triton in columns), "|")
    print("|---" * (1 + len(columns)) + "|")
    for gpu in map(GPUS.get, arguments.gpus):
        cells = [
            ", ".join(f"{speedup(operations, gpu, triton, name, loras, arguments):.2f}" for loras in LORA_COUNTS)
            for name, triton in columns
        ]
        print(f"| {gpu.name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
