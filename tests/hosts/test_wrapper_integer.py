"""Layers in ComfyUI's integer formats, in WanVideoWrapper graphs: comfy-kitchen's kernels, with our side branch."""

import json

import pytest
from comfy_kitchen import tensor as kitchen

from support import models, wan_variants
from support.integer_layers import HOST_WRITERS, W6A8
from support.reference import relative_error
from support.server import node
from support.wrapper import (
    add_pair,
    block_swap,
    compile_settings,
    lora_select,
    our_loader,
    sample_and_look,
    short_graph,
    stand_in_gpu,
    stock_loader,
)

WRITERS = HOST_WRITERS | {"w6a8": W6A8}
STATE = wan_variants.t2v(dim=768, ffn=256)  # The wrapper's heads and ConvRot's groups both have to fit.
LAYERS = [f"blocks.{block}.{layer}" for block in (0, 1) for layer in ("self_attn.k", "ffn.0", "ffn.2")]
CALLS = 2 * len(LAYERS)
SET_LORAS = node("WanVideoSetLoRAs", lora=["lora", 0])
SWAPPED = node("WanVideoSetBlockSwap", block_swap_args=["swap", 0]), stand_in_gpu(watch_ops=False)


class Integers:
    def __init__(self, server, format):
        self.server, self.format = server, format
        self.name, self.twin = add_pair(server, f"integer-{format}", STATE, [WRITERS[format]], LAYERS)
        self.lora = server.add_model(f"{format}.safetensors", models.lora(STATE, 0.01, layers=LAYERS), "loras")
        self.twin_base, self.twin_patched = self.of_twin(), self.of_twin(SET_LORAS)

    def graph(self, loader, *between, strength=1.0):
        nodes = {"lora": lora_select(self.lora, strength, merge=False), "swap": block_swap(1)}
        return short_graph(loader, *between, nodes=nodes | {"compile": compile_settings("cudagraphs")})

    def of_twin(self, *between, strength=1.0):
        return self.server.sample(self.graph(stock_loader(self.twin), *between, strength=strength))[0]

    def run(self, *between, strength=1.0, **options):
        graph = self.graph(our_loader(self.name, **options), node("ProbeWanKitchenCalls"), *between, strength=strength)
        latent, _, state = sample_and_look(self.server, graph)
        return latent, state

    def effect_error(self, latent, base):
        return relative_error(latent - base, self.twin_patched - self.twin_base)


@pytest.fixture(scope="module", params=WRITERS)
def model(wrapper_server, request):
    if request.param == "w6a8" and not hasattr(kitchen.AsymW4A8Int8Layout, "bits"):
        pytest.skip("this comfy-kitchen cannot write w6a8_int8")
    return Integers(wrapper_server, request.param)


def test_exact_is_exact_and_a_lora_has_its_whole_effect(model):
    base, _ = model.run(matmul="exact")
    assert relative_error(base, model.twin_base) < 1e-5
    for between, options in (((), {}), (SWAPPED, {}), (SWAPPED, {"compile_args": ["compile", 0]})):
        latent, state = model.run(SET_LORAS, *between, matmul="exact", **options)
        assert model.effect_error(latent, base) < 1e-3 and state["kitchen_calls"] == 0
        assert bool(state["passes"]) == bool(between)


def test_a_lora_keeps_the_kernel_and_the_report_says_so(model):
    base, _ = model.run()
    expected, noise = model.of_twin(SET_LORAS, strength=50.0), relative_error(base, model.twin_base)
    assert 1e-5 < noise < relative_error(model.twin_base, expected) / 3
    for between, options in (((), {}), (SWAPPED, {}), (SWAPPED, {"compile_args": ["compile", 0]})):
        latent, state = model.run(SET_LORAS, *between, strength=50.0, **options)
        assert relative_error(latent, expected) < 2 * noise and state["kitchen_calls"] == CALLS

    layers = {layer["name"]: layer for layer in state["report"]["layers"] if layer["lora"] == "side branch"}
    assert set(layers) == set(LAYERS)
    stored, _ = WRITERS[model.format](STATE["blocks.0.ffn.0.weight"])
    size = sum(tensor.nbytes for suffix, tensor in stored.items() if suffix != "comfy_quant")
    assert layers["blocks.0.ffn.0"]["nbytes"] == size
    assert layers["blocks.0.ffn.0"]["format"] == json.loads(bytes(stored["comfy_quant"].tolist()))["format"]


def test_merging_stays_near(model):
    expected = model.of_twin(SET_LORAS, strength=100.0)
    latent, state = model.run(SET_LORAS, strength=100.0, matmul="exact", lora_mode="merge")
    assert relative_error(latent, expected) < relative_error(model.twin_base, expected) / 2
    assert state["lora_bytes"] == state["kitchen_calls"] == 0
