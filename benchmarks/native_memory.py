"""A real server's private memory as it loads and samples a file of Wan 14B's shapes. Needs Linux and ComfyUI."""

import tempfile

import checkout  # noqa: F401
import wan14b

from support.server import Server, native_graph, node


def main():
    # A GPU keeps the unquantized layers in 16 bits. On a CPU, ComfyUI would double them.
    with tempfile.TemporaryDirectory() as base, Server(base, arguments=["--bf16-unet"]) as server:
        folder = server.base / "models" / "diffusion_models"
        folder.mkdir(parents=True, exist_ok=True)
        size = wan14b.write(folder / "wan14b.safetensors").stat().st_size
        graph = native_graph(node("QuantLoaderModel", unet_name="wan14b.safetensors"), latent="1,16,1,4,4")
        with wan14b.PeakMemory(server.process.pid) as memory:
            _, calls = server.sample(graph)
    print(f"file {size / 1e9:.2f} GB; limit {1.1 * size / 1e9 + 1:.2f} GB; kernel calls {calls}")
    print(f"private memory: {memory.start / 1e9:.2f} GB idle, {memory.peak / 1e9:.2f} GB at the peak")
    print(f"with every page of the file counted too: {(memory.peak - memory.start + size) / 1e9:.2f} GB above idle")


if __name__ == "__main__":
    main()
