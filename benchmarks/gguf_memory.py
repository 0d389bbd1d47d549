"""A real server's private memory as it loads and samples a Q4_K_M file of Wan 14B's shapes.

Needs Linux, ComfyUI and 10 GB of disk.
"""

import tempfile

import checkout  # noqa: F401
import gguf
import numpy
import torch
import wan14b

from support.gguf_files import GgmlType, quantized
from support.server import Server, native_graph, node

ROWS = 64  # Each matrix repeats this many. A file with holes would be refused as an unfinished download.


def stored_rows(key, shape):
    """Some rows of a tensor, and their type. The mix is that of a Q4_K_M file."""
    values = torch.randn(min(shape[0], ROWS), *shape[1:]) / 70
    if len(shape) != 2:
        return values.numpy(), GgmlType.F32
    if not key.startswith("blocks."):
        return values.half().numpy(), GgmlType.F16
    name = "Q6_K" if key.endswith((".v.weight", "ffn.2.weight")) else "Q4_K"
    return quantized(values, name)[0].qdata.numpy(), GgmlType[name]


def write(path):
    writer, parts = gguf.GGUFWriter(path, "wan"), []
    for key, shape in wan14b.shapes().items():
        rows, kind = stored_rows(key, shape)
        parts.append((rows, shape[0] // len(rows)))
        nbytes = rows.nbytes * shape[0] // len(rows)
        writer.add_tensor_info(key, (shape[0], *rows.shape[1:]), rows.dtype, nbytes, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for rows, repeats in parts:
        writer.write_tensor_data(numpy.concatenate([rows] * repeats))
    writer.close()
    return path


def main():
    # A GPU keeps the unquantized layers in 16 bits. On a CPU, ComfyUI would double them.
    with tempfile.TemporaryDirectory() as base, Server(base, arguments=["--bf16-unet"]) as server:
        folder = server.base / "models" / "diffusion_models"
        folder.mkdir(parents=True, exist_ok=True)
        size = write(folder / "wan14b.gguf").stat().st_size
        graph = native_graph(node("QuantLoaderModel", unet_name="wan14b.gguf"), latent="1,16,1,4,4")
        with wan14b.PeakMemory(server.process.pid) as memory:
            _, calls = server.sample(graph)
    print(f"file {size / 1e9:.2f} GB; kernel calls {calls}")
    print(f"private memory: {memory.start / 1e9:.2f} GB idle, {memory.peak / 1e9:.2f} GB at the peak")


if __name__ == "__main__":
    main()
