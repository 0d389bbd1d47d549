"""Every format with every way of patching, in WanVideoWrapper graphs. The truth is a float twin in its own loader."""

import json

import pytest
import torch
from comfy_kitchen import tensor as kitchen

from support import models, reference, wan_variants
from support.emulator import RTX_40
from support.every_format import MIXES
from support.every_format import WRITERS as EVERY_FORMAT
from support.gguf_files import TYPES, write_gguf
from support.integer_layers import HOST_WRITERS, W6A8
from support.lora_kinds import KINDS, ON_THE_KERNEL, lora_file
from support.reference import relative_error
from support.server import node
from support.wrapper import (
    VACE_EMBEDS,
    add_pair,
    add_twin,
    block_swap,
    compile_settings,
    emulated,
    lora_select,
    our_loader,
    sample_and_look,
    short_graph,
    stand_in_gpu,
    stock_loader,
    sweep,
    value,
)

STATE = wan_variants.t2v(dim=768, ffn=256, text=256)  # The wrapper's heads and the widest blocks both have to fit.
LAYERS = reference.block_layers(STATE)
MATRICES = wan_variants.matrices(STATE)
LORA = {"lora": ["lora", 0]}
SET_LORAS = node("WanVideoSetLoRAs", **LORA)
SWAPPED = node("WanVideoSetBlockSwap", block_swap_args=["swap", 0]), stand_in_gpu(watch_ops=False)
COMPILED = {"compile_args": ["compile", 0]}
WAYS = {"plain": ((), {}), "swapped": (SWAPPED, {}), "swapped and compiled": (SWAPPED, COMPILED)}


def awq(weight):
    groups = weight.unflatten(1, (-1, 64))
    zeros = groups.mean(2, keepdim=True)
    scale = (groups - zeros).abs().amax(2, keepdim=True) / 7
    levels = ((groups - zeros) / scale).round()
    codes = (levels + 8).to(torch.uint8).flatten(1)
    stored = {"weight_scale": scale, "weight_zeros": zeros}
    stored = {key: tensor.squeeze(2).t().contiguous() for key, tensor in stored.items()}
    stored["weight"] = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)
    return stored | {"comfy_quant": reference.comfy_quant(format="awq_w4a16")}, (levels * scale + zeros).flatten(1)


def int8_tiles(weight):
    tiles = weight.view(-1, 64, weight.shape[1] // 64, 64)
    scale = tiles.abs().amax((1, 3), keepdim=True) / 127
    codes = (tiles / scale).round()
    stored = {"weight": codes.view(weight.shape).to(torch.int8), "weight_scale": scale[:, 0, :, 0].contiguous()}
    declaration = reference.comfy_quant(format="int8_blockwise", group_size=64)
    return stored | {"comfy_quant": declaration}, (codes * scale).view(weight.shape)


def graph(loader, *between, nodes=None, **inputs):
    nodes = {"swap": block_swap(1), "compile": compile_settings("cudagraphs")} | (nodes or {})
    return short_graph(loader, *between, nodes=nodes, text=256, **{"steps": 1} | inputs)


class Model:
    def __init__(self, server, name, twin):
        self.server, self.name, self.twin = server, name, twin
        self.twin_base = self.server.sample(graph(stock_loader(twin)))[0]

    def select(self, name, tensors, strength=1.0, merge=False):
        return {"lora": lora_select(self.server.add_model(f"{name}.safetensors", tensors, "loras"), strength, merge)}

    def of_twin(self, nodes, **inputs):
        return self.server.sample(graph(stock_loader(self.twin, **LORA), nodes=nodes, **inputs))[0]

    def run(self, *between, nodes=None, steps=1, **options):
        """The latent, the calls of our kernels and of kitchen's, and the model's state."""
        loader, counting = our_loader(self.name, **options), node("ProbeWanKitchenCalls")
        latent, calls, state = sample_and_look(self.server, graph(loader, counting, *between, nodes=nodes, steps=steps))
        return latent, calls + state["kitchen_calls"], state


def add_gguf(server, name, state, keys, **options):
    folder = server.base / "models" / "diffusion_models"
    folder.mkdir(parents=True, exist_ok=True)
    return f"{name}.gguf", write_gguf(folder / f"{name}.gguf", state, keys=keys, **options)


@pytest.fixture(scope="module", params=["safetensors", "gguf"])
def mixed(wrapper_server, request):
    """Every 2-D weight is quantized, and every format of the container is in the blocks."""
    if request.param == "gguf":
        name, twin = add_gguf(wrapper_server, "every-type", STATE, [f"{name}.weight" for name in MATRICES])
        model = Model(wrapper_server, name, add_twin(wrapper_server, "every-type", twin))
        model.formats = len(TYPES)
    else:
        writers = [*(EVERY_FORMAT[kind] for kind in MIXES["mixed"]), awq, int8_tiles]
        model = Model(wrapper_server, *add_pair(wrapper_server, "every-format", STATE, writers, MATRICES))
        model.formats = len(writers) - 2  # A report counts smoothed NVFP4 and rotated INT8 with the plain ones.
    return model


def test_every_layer_arrives(mixed):
    latent, _, state = mixed.run(matmul="exact")
    assert relative_error(latent, mixed.twin_base) < 1e-5 and state["packed"] == len(MATRICES)
    assert len({each["format"] for each in state["report"]["layers"] if each["name"] in LAYERS}) >= mixed.formats
    assert not state["report"]["warnings"]
    latent, calls, _ = mixed.run(base_precision="bf16")
    weight_only = state["report"]["formats"].get("awq_w4a16", 0)  # Its kernel has another name, and is not counted.
    assert relative_error(latent, mixed.twin_base) < 0.02 and calls == len(MATRICES) - weight_only


@pytest.mark.parametrize("kind", sweep(KINDS, "LoKr with DoRA", "full-size diff"))
def test_every_kind_of_patch_has_its_effect(mixed, kind):
    tensors = lora_file(kind, STATE, LAYERS)
    expected = mixed.of_twin(mixed.select(f"every {kind}", tensors, 0.8, merge=True))
    latent, _, state = mixed.run(SET_LORAS, nodes=mixed.select(f"every {kind}", tensors, 0.8), matmul="exact")
    assert relative_error(latent, expected) < min(1e-5, relative_error(mixed.twin_base, expected) / 1000)
    patched = [layer for layer in state["report"]["layers"] if layer["lora"]]
    assert len(patched) == len(LAYERS)
    if kind in ON_THE_KERNEL:
        assert all(layer["lora"].startswith("side branch") for layer in patched)


@pytest.mark.parametrize("way", sweep(WAYS, "swapped and compiled"))
def test_a_small_scheduled_lora_has_its_effect(mixed, way):
    nodes = mixed.select(f"every small {way}", models.lora(STATE, 0.01), ["schedule", 0]) | {
        "schedule": value([1.0, 0.5])
    }
    without = mixed.server.sample(graph(stock_loader(mixed.twin), steps=2))[0]
    expected = mixed.server.sample(graph(stock_loader(mixed.twin), SET_LORAS, nodes=nodes, steps=2))[0]
    between, options = WAYS[way]
    latent, _, state = mixed.run(SET_LORAS, *between, nodes=nodes, steps=2, matmul="exact", **options)
    assert relative_error(latent - without, expected - without) < 1e-3 and state["kitchen_calls"] == 0
    assert sum(each["pinned"] > 0 for each in state["passes"]) == (2 if between else 0)


@pytest.mark.parametrize("mixed", ["gguf"], indirect=True)
def test_gguf_runs_on_int8_with_its_lora_inside_on_an_rtx_40(mixed):
    nodes = mixed.select("on-a-gpu", models.lora(STATE, 0.1))
    latent, _, state = mixed.run(SET_LORAS, *SWAPPED, emulated(RTX_40, by_layer=True), nodes=nodes)
    (calls,) = state["emulated_calls"]
    assert all(calls[layer] == {"int8": 1, "folded": 1} for layer in LAYERS)
    expected = mixed.of_twin(nodes)
    assert relative_error(latent, expected) < relative_error(mixed.twin_base, expected) / 3


def test_merging_stays_near(mixed):
    nodes = mixed.select("every large", models.lora(STATE, 1.0))
    expected = mixed.of_twin(nodes)
    latent, _, state = mixed.run(SET_LORAS, nodes=nodes, matmul="exact", lora_mode="merge")
    assert relative_error(latent, expected) < relative_error(mixed.twin_base, expected) / 2
    assert state["lora_bytes"] == state["kitchen_calls"] == 0
    assert state["report"]["loras"] == {"merged and re-quantized": len(LAYERS)}


INTEGERS = HOST_WRITERS | {"w6a8": W6A8}
SOME_LAYERS = [f"blocks.{block}.{layer}" for block in (0, 1) for layer in ("self_attn.k", "ffn.0", "ffn.2")]


@pytest.mark.parametrize(
    "formats", sweep([*([each] for each in INTEGERS), list(HOST_WRITERS)], list(HOST_WRITERS)), ids="+".join
)
def test_a_lora_keeps_kitchens_kernel_and_the_report_says_so(wrapper_server, formats):
    if formats == ["w6a8"] and not hasattr(kitchen.AsymW4A8Int8Layout, "bits"):
        pytest.skip("this comfy-kitchen cannot write w6a8_int8")
    writers = [INTEGERS[each] for each in formats]
    model = Model(wrapper_server, *add_pair(wrapper_server, "+".join(formats), STATE, writers, SOME_LAYERS))
    nodes = model.select("+".join(formats), models.lora(STATE, 0.5, layers=SOME_LAYERS))
    expected, noise = model.of_twin(nodes), relative_error(model.run()[0], model.twin_base)
    assert 1e-5 < noise < relative_error(model.twin_base, expected) / 3

    latent, calls, state = model.run(SET_LORAS, *SWAPPED, nodes=nodes, **COMPILED if len(formats) > 1 else {})

    assert relative_error(latent, expected) < 2 * noise and calls == state["kitchen_calls"] == len(SOME_LAYERS)
    layers = {layer["name"]: layer for layer in state["report"]["layers"] if layer["lora"] == "side branch"}
    assert set(layers) == set(SOME_LAYERS)
    stored, _ = writers[0](STATE[f"{SOME_LAYERS[0]}.weight"])
    size = sum(tensor.nbytes for suffix, tensor in stored.items() if suffix != "comfy_quant")
    assert layers[SOME_LAYERS[0]]["nbytes"] == size
    assert layers[SOME_LAYERS[0]]["format"] == json.loads(bytes(stored["comfy_quant"].tolist()))["format"]


def test_w4a8_on_load_runs_on_kitchens_kernel_with_a_lora(wrapper_server):
    model = Model(wrapper_server, *[wrapper_server.add_model("to-w4a8.safetensors", STATE)] * 2)
    nodes = model.select("on-w4a8", models.lora(STATE, 0.5))
    expected = model.of_twin(nodes)
    latent, _, state = model.run(SET_LORAS, *SWAPPED, nodes=nodes, quantize="w4a8")
    assert 1e-4 < relative_error(latent, expected) < relative_error(model.twin_base, expected) / 4
    assert state["kitchen_calls"] == state["packed"] >= len(LAYERS)
    assert all("w4a8" in layer["format"] for layer in state["report"]["layers"] if layer["name"] in LAYERS)


def test_a_gguf_add_on_on_a_safetensors_model(wrapper_server):
    main = add_pair(wrapper_server, "under-gguf", wan_variants.t2v())
    name, twin = add_gguf(wrapper_server, "vace", wan_variants.vace(), None, types=["Q8_0", "Q4_1"])
    folder = wrapper_server.base / "models" / "diffusion_models"
    extras = name, wrapper_server.add_model("vace-of-gguf.safetensors", twin)
    (ours, calls), (expected, _) = (
        wrapper_server.sample(
            short_graph(
                loader(file, extra_model=["vace", 0]),
                embeds=VACE_EMBEDS,
                nodes={"vace": value([{"path": str(folder / extra)}])},
            )
        )
        for loader, file, extra in zip((our_loader, stock_loader), main, extras, strict=True)
    )
    assert relative_error(ours, expected) < 1e-4 and sum(calls.values()) == 2 * 32
