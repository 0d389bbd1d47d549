"""Graphs for WanVideoWrapper, to hand to `Server.sample`."""

import json

import pytest
import torch
from safetensors.torch import load_file

from .reference import MIXED, quantize_state
from .server import node


def sweep(cases, *quick):
    """Parameters of which only the `quick` ones run outside `.ci/release`."""
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.release) for case in cases]


def stock_loader(name, **inputs):
    defaults = {"base_precision": "fp32", "quantization": "disabled", "load_device": "offload_device"}
    return node("WanVideoModelLoader", model=name, **defaults | inputs)


def our_loader(name, **inputs):
    defaults = {"base_precision": "fp32", "load_device": "offload_device"}
    return node("QuantLoaderWanVideoModel", model=name, **defaults | inputs)


def sampler(model, **inputs):
    """Two steps at cfg 1, so that each layer runs twice."""
    links = {"model": [model, 0], "image_embeds": ["embeds", 0], "text_embeds": ["text", 0]}
    settings = {"steps": 2, "cfg": 1.0, "shift": 5.0, "seed": 1, "scheduler": "euler", "force_offload": True}
    return node("WanVideoSampler", **links | settings | {"riflex_freq_index": 0, "rope_function": "comfy"} | inputs)


def wrapper_graph(loader, text=64, model="loader", **sampler_inputs):
    """`model` names the node to sample. Replace the "text" or "embeds" node for other conditioning."""
    return {
        "loader": loader,
        "inputs": node("ProbeInputs", text=text, pooled=0, latent="1"),
        "text": node("WanVideoTextEmbedBridge", positive=["inputs", 0]),
        "embeds": node("WanVideoEmptyEmbeds", width=64, height=64, num_frames=5),
        "sampler": sampler(model, **sampler_inputs),
    }


def lora_select(name, strength=1.0, merge=True, **inputs):
    return node("WanVideoLoraSelect", lora=name, strength=strength, merge_loras=merge, **inputs)


def block_swap(blocks, **inputs):
    return node(
        "WanVideoBlockSwap", blocks_to_swap=blocks, offload_img_emb=False, **{"offload_txt_emb": False} | inputs
    )


def compile_settings(backend, blocks_only=True):
    limits = {"dynamo_cache_size_limit": 64, "compile_transformer_blocks_only": blocks_only}
    settings = {"backend": backend, "fullgraph": blocks_only, "mode": "default", "dynamic": False}
    return node("WanVideoTorchCompileSettings", **settings | limits)


def stand_in_gpu(**settings):
    return node("ProbeWanStreams", settings=json.dumps(settings))


def emulated(capability, by_layer=False, **settings):
    settings = {"capability": capability, "triton": False, "length_limits": (4, 16)} | settings  # All inputs are long.
    return node("ProbeWanEmulate", settings=json.dumps(settings), by_layer=by_layer)


def value(content, fresh=False):
    """A node that gives any JSON value, with `randn(...)` for tensors. A fresh one is never cached."""
    return node("ProbeWanFreshValue" if fresh else "ProbeWanValue", value=json.dumps(content))


def randn(*shape):
    return {"randn": shape}


T2V_EMBEDS = {"target_shape": [16, 2, 8, 8], "num_frames": 5}
I2V_EMBEDS = {
    **{"image_embeds": randn(16, 2, 8, 8), "mask": randn(4, 2, 8, 8), "clip_context": randn(1, 257, 1280)},
    **{"num_frames": 5, "lat_h": 8, "lat_w": 8},
}
VACE_EMBEDS = T2V_EMBEDS | {"vace_context": [randn(96, 2, 8, 8)], "vace_scale": 1.0, "vace_seq_len": 32}


def short_graph(loader, *between, blocks=2, embeds=T2V_EMBEDS, nodes=None, **sampler_inputs):
    """For a file with only its first blocks. The sampler runs every time. The model passes through `between`."""
    graph = wrapper_graph(loader, model="model", **sampler_inputs) | {"embeds": value(embeds, fresh=True)}
    chain = [node("ProbeWanFirstBlocks", blocks=blocks), *between]
    names = [*(f"link{index}" for index in range(len(between))), "model"]
    for name, source, link in zip(names, ["loader", *names], chain, strict=False):
        graph[name] = node(link["class_type"], **link["inputs"], model=[source, 0])
    return graph | (nodes or {})


def add_twin(server, name, twin):
    """To merge a LoRA, the wrapper's loader wants all 30 blocks. It takes any shape for those that are cut later."""
    parts = [key.removeprefix("blocks.0.") for key in twin if key.startswith("blocks.0.")]
    twin = {f"blocks.{index}.{part}": torch.ones(1, 1) for index in range(30) for part in parts} | twin
    return server.add_model(f"{name}-twin.safetensors", twin)


def add_pair(server, name, state, writers=MIXED, layers=None):
    """Stores a quantized model and its float twin, and returns their file names."""
    quantized, twin = quantize_state(state, writers, layers)
    return server.add_model(f"{name}.safetensors", quantized), add_twin(server, name, twin)


def sample_and_look(server, graph):
    """The latent, the number of quantized matmuls, and `ProbeWanState`'s view of the model afterwards."""
    looks = {
        "state": node("ProbeWanState", model=["model", 0], after=["sampler", 0]),
        "result": node("ProbeResult", latent=["sampler", 0]),
    }
    outputs = server.run(graph | looks)
    result = outputs["result"]
    return load_file(result["path"][0])["samples"], sum(result["calls"][0].values()), outputs["state"]["state"][0]
