"""One rank of `test_fsdp.py`. Its arguments are the folder of checkpoints, and a script to end with."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from quantloader import CheckpointError, checkpoint_tensors, load_model
from quantloader.hosts.model_reports import model_bytes
from quantloader.ops.select import selector
from quantloader.ops.tensor.shards import WeightShard
from support.every_format import MIXES, Stack, inputs
from support.integer_layers import kitchen_kernel_calls


def shard(model, **options):
    for part in (*model.blocks, model):
        fully_shard(part, mesh=MESH, **options)


def outcome(model, mode=torch.no_grad):
    before = selector.call_totals().total()
    with mode(), kitchen_kernel_calls(pytest.MonkeyPatch()) as calls:
        output = model(inputs())
    return output.tolist(), selector.call_totals().total() - before + calls.total()


def gradient(model):
    x = inputs().requires_grad_()
    model(x).sum().backward()
    return x.grad


def held_bytes(model):
    model.reshard()
    shares = [parameter.to_local() for parameter in model.parameters()]
    return sum(share.untyped_storage().nbytes() for share in shares) + sum(each.nbytes for each in model.buffers())


def check(path, count):
    whole, loaded_first = Stack(count), Stack(count)
    with torch.device("meta"):
        sharded_first, offloaded = Stack(count), Stack(count)
    formats = load_model(whole, path).formats
    load_model(loaded_first, path)
    weight = loaded_first.blocks[0][1].weight
    assert torch.equal(torch.cat(weight.chunk(2)), weight.dequantize())  # Others than FSDP get floats.
    assert type(weight.new_zeros((len(weight) // 2, weight.shape[1]))) is torch.Tensor
    shard(loaded_first)
    shard(sharded_first)
    shard(offloaded, offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert load_model(sharded_first, path).formats == formats
    load_model(offloaded, path, device="cpu")
    expected = outcome(whole)
    assert outcome(offloaded, torch.inference_mode) == outcome(offloaded, torch.inference_mode) == expected
    for model in (loaded_first, sharded_first):
        assert outcome(model) == outcome(model, torch.inference_mode) == outcome(model) == expected
        assert all(isinstance(block[1].weight.to_local(), WeightShard) for block in model.blocks)
        assert torch.equal(gradient(model), gradient(whole))
        with pytest.raises(ValueError, match="sharded"):
            checkpoint_tensors(model)
    for model in (whole, sharded_first):
        load_model(model, path.with_suffix(".other"))
    assert outcome(sharded_first) == outcome(whole) != expected
    with pytest.raises(CheckpointError, match="another format"):
        load_model(sharded_first, path, matmul="exact")
    shares = [held_bytes(model) / model_bytes(whole) for model in (loaded_first, sharded_first)]
    return {"output": expected[0], "kernel_calls": expected[1], "share": max(shares)}


folder = Path(sys.argv[1])
place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), **place)
MESH, rank = init_device_mesh("cpu", (dist.get_world_size(),)), dist.get_rank()
results = {name: check(folder / f"{name}.safetensors", len(kinds)) for name, kinds in MIXES.items()}
if len(sys.argv) > 2:
    sys.argv = sys.argv[2:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "init_process_group", lambda *_: None)  # This launch has done it.
        results["example"] = runpy.run_path(sys.argv[0])["prediction"].float().tolist()
else:
    dist.destroy_process_group()
(folder / f"{rank}.json").write_text(json.dumps(results))
