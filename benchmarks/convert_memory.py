"""Peak private memory of a conversion at Wan 14B's shapes, on Linux. The source is a sparse BF16 file of zeros."""

import argparse
import tempfile
import time
from pathlib import Path

import checkout  # noqa: F401
import torch
import wan14b
from safetensors.torch import save_file

from quantloader.convert import convert


def write_lora(path, blocks, rank=32):
    tensors = {}
    for key, shape in wan14b.shapes(blocks=blocks).items():
        if key.startswith("blocks.") and len(shape) == 2:
            name = key.removesuffix(".weight")
            tensors[f"{name}.lora_up.weight"] = torch.randn(shape[0], rank).bfloat16()
            tensors[f"{name}.lora_down.weight"] = torch.randn(rank, shape[1]).bfloat16()
    save_file(tensors, path)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--blocks", type=int, default=wan14b.BLOCKS)
    parser.add_argument("--quantized", action="store_true", help="start from a mix of NVFP4 and FP8 layers")
    parser.add_argument("--lora", action="store_true", help="merge a rank-32 LoRA into every block layer")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        formats = {} if args.quantized else {"formats": ()}
        source = wan14b.write(folder / "source.safetensors", blocks=args.blocks, **formats)
        loras = [write_lora(folder / "lora.safetensors", args.blocks)] if args.lora else []
        start = time.process_time()
        with wan14b.PeakMemory() as memory:
            result = convert(source, folder / "converted.safetensors", args.format, loras=loras, device="cpu")
        print(result)
        print(f"Peak {memory.peak / 1e9:.2f} GB, {memory.start / 1e9:.2f} GB of it before converting")
        print(f"{time.process_time() - start:.0f} s of CPU time")


if __name__ == "__main__":
    main()
