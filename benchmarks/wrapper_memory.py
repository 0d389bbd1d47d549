"""Peak memory of a ComfyUI server that loads and samples Wan2.2-Animate 14B's real shapes in WanVideoWrapper.

Run it with ComfyUI's Python, on Linux: python benchmarks/wrapper_memory.py
"""

import sys
import tempfile

import checkout  # noqa: F401
import wan14b

from support.server import Server
from support.wan_variants import animate_shapes
from support.wrapper import I2V_EMBEDS, our_loader, randn, value, wrapper_graph

NVFP4_LAYERS, FP8_LAYERS = 238, 242


def main():
    formats = ["nvfp4", "fp8-tensor"] * NVFP4_LAYERS + ["fp8-tensor"] * (FP8_LAYERS - NVFP4_LAYERS)
    embeds = I2V_EMBEDS | {"pose_latents": randn(1, 16, 1, 8, 8), "face_pixels": randn(1, 3, 1, 512, 512)}
    graph = wrapper_graph(our_loader("animate.safetensors", base_precision="bf16"), text=wan14b.TEXT, steps=1)
    graph["embeds"] = value(embeds, fresh=True)

    with tempfile.TemporaryDirectory() as folder, Server(folder, wrapper=True) as server:
        path = server.base / "models" / "diffusion_models" / "animate.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        wan14b.write(path, animate=True, formats=formats, extra=animate_shapes(wan14b.DIM, fusers=8, heads=40))
        size = path.stat().st_size
        with wan14b.PeakMemory(server.process.pid) as memory:
            calls = [sum(server.sample(graph)[1].values()) for _ in range(2)]

    private, limit = memory.peak - memory.start, 1.1 * size + 1e9
    print(f"file: {size / 1e9:.2f} GB; quantized matmuls in each of two runs: {calls}")
    print(f"peak private memory over the idle server's {memory.start / 1e9:.2f} GB: {private / 1e9:.2f} GB")
    print(f"with the whole file mapped as well: {(size + private) / 1e9:.2f} GB; target: under {limit / 1e9:.2f} GB")
    return size + private >= limit or calls != [len(formats)] * 2


if __name__ == "__main__":
    sys.exit(main())
