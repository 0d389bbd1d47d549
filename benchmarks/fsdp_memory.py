"""What each rank holds of two NVFP4 blocks of Wan 14B's shapes, when they are sharded first and loaded then.

On Linux: GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/fsdp_memory.py
"""

import tempfile
from pathlib import Path

import checkout  # noqa: F401
import psutil
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from quantloader import load_model
from quantloader.loaders.save import layer_tensors
from quantloader.ops.quantize import quantize

DIM, FFN, BLOCKS, MOST_SHARE = 5120, 13824, 2, 0.55
SHAPES = [(DIM, DIM)] * 8 + [(FFN, DIM), (DIM, FFN)]  # Two attentions and the feed-forward.


def write(path):
    weights = {shape: quantize(torch.randn(shape, dtype=torch.bfloat16) / 70, "nvfp4") for shape in set(SHAPES)}
    tensors = {}
    for block in range(BLOCKS):
        for index, shape in enumerate(SHAPES):
            tensors |= layer_tensors(f"{block}.{index}.", weights[shape])
            tensors[f"{block}.{index}.bias"] = torch.zeros(shape[0], dtype=torch.bfloat16)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, path)


def build():
    with torch.device("meta"):
        blocks = [nn.Sequential(*(nn.Linear(columns, rows) for rows, columns in SHAPES)) for _ in range(BLOCKS)]
    return nn.Sequential(*blocks)


def watch_gathered(model):
    """Returns a list of the gathered bytes that were allocated as each layer ran."""
    storages, totals = {}, []

    def note(layer, _):
        storages[layer] = layer.weight._qdata.untyped_storage()
        totals.append(sum(storage.nbytes() for storage in storages.values()))

    for block in model:
        for layer in block:
            layer.register_forward_pre_hook(note)
    return totals


@torch.no_grad()
def measure(path):
    mesh, model = init_device_mesh("cpu", (dist.get_world_size(),)), build()
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    before = psutil.Process().memory_info().rss
    whole = load_model(model, path, dtype=torch.bfloat16).loaded_bytes
    grown = psutil.Process().memory_info().rss - before
    held = sum(parameter.to_local().untyped_storage().nbytes() for parameter in model.parameters())
    gathered = watch_gathered(model)
    x = torch.randn(4, DIM, dtype=torch.bfloat16)
    output, alone = model(x), build()
    load_model(alone, path, dtype=torch.bfloat16)
    print(
        f"Rank {dist.get_rank()} holds {held / whole:.2%} of {whole / 1e6:.0f} MB. Its process grew by "
        f"{grown / whole:.1%} of that. At most {max(gathered) / (whole / BLOCKS):.2f} blocks were gathered."
    )
    assert torch.equal(output, alone(x)) and held <= MOST_SHARE * whole


def main():
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / "blocks.safetensors"]
        if dist.get_rank() == 0:
            write(paths[0])
        dist.broadcast_object_list(paths)
        measure(paths[0])
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
