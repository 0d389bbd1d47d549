"""The main job on each GPU, and `precise_steps`, in WanVideoWrapper's sampler with the GPU emulated."""

import importlib.util
from itertools import cycle

import pytest

from support import models, reference, wan_variants
from support.emulator import H100, RTX_30, RTX_40, RTX_50
from support.integer_layers import HOST_WRITERS
from support.reference import relative_error
from support.server import node
from support.wrapper import (
    add_pair,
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
)

STATE = wan_variants.t2v(1, ffn=192)  # One shape for all layers, so that each kernel is checked once.
WITH_LORA = {"lora": ["lora", 0]}
FILES = {
    "mixed": {
        "fp8-tensor": reference.comfy_fp8,
        "nvfp4": reference.comfy_nvfp4,
        "fp8-block": reference.musubi_block,
        "mxfp8": reference.comfy_mxfp8,
    },
    "int8": {"int8": HOST_WRITERS["int8"], "int8-convrot": HOST_WRITERS["int8-convrot"]},
}

# By file, GPU and whether it has Triton: for each of the file's formats, its kernel and how the LoRA gets in.
ALL_INT8 = ["int8 folded"] * 4
EXPECTED = {
    ("mixed", RTX_30, True): ALL_INT8,
    ("mixed", RTX_30, False): ALL_INT8,
    ("mixed", RTX_40, True): ALL_INT8,
    ("mixed", RTX_40, False): ALL_INT8,
    ("mixed", RTX_50, True): ["int8 folded", "nvfp4 appended", "int8 folded", "int8 folded"],
    ("mixed", RTX_50, False): ["int8 folded", "nvfp4 beside", "int8 folded", "mxfp8 beside"],
    ("mixed", H100, True): ["fp8-rowwise appended", "exact beside", "exact beside", "expanded-rowwise appended"],
    ("mixed", H100, False): ["fp8-rowwise beside", "exact beside", "exact beside", "expanded-rowwise beside"],
    **{("int8", gpu, True): ["kitchen-int8 folded"] * 2 for gpu in (RTX_30, RTX_40, RTX_50, H100)},
    **{("int8", gpu, False): ["kitchen-int8 beside"] * 2 for gpu in (RTX_30, RTX_40, RTX_50, H100)},
}


@pytest.fixture(scope="module")
def files(wrapper_server):
    """For each file: its name, the rest of its graph, and the float twin's latents with and without the LoRA."""
    lora = wrapper_server.add_model("on-gpus.safetensors", models.lora(STATE, 0.23, rank=8), "loras")
    graph = {"nodes": {"lora": lora_select(lora, merge=False), "swap": block_swap(1)}, "blocks": 1, "steps": 1}
    made = {}
    for file, writers in FILES.items():
        name, twin = add_pair(wrapper_server, f"on-gpus-{file}", STATE, list(writers.values()))
        runs = [wrapper_server.sample(short_graph(stock_loader(twin, **each), **graph)) for each in (WITH_LORA, {})]
        made[file] = name, graph, runs[0][0], runs[1][0]
    return made


@pytest.mark.parametrize(("file", "gpu", "triton"), EXPECTED, ids=str)
def test_with_nothing_set_each_swapped_layer_runs_on_its_kernel_with_its_lora(wrapper_server, files, file, gpu, triton):
    if triton and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    name, graph, truth, without_lora = files[file]
    loader = our_loader(name, base_precision="bf16", block_swap_args=["swap", 0], **WITH_LORA)
    probes = stand_in_gpu(watch_ops=False), emulated(gpu, by_layer=True, triton=triton, windows=gpu != H100)

    latent, _, state = sample_and_look(wrapper_server, short_graph(loader, *probes, **graph))

    expected = dict(zip(reference.block_layers(STATE), cycle(EXPECTED[file, gpu, triton])))
    if file == "int8":  # The text has more tokens than these layers are wide, which repays folding without Triton too.
        expected |= dict.fromkeys(("blocks.0.cross_attn.k", "blocks.0.cross_attn.v"), "kitchen-int8 folded")
    (calls,) = state["emulated_calls"]
    assert calls == {layer: dict.fromkeys(words.split(), 1) for layer, words in expected.items()} and len(calls) == 10
    assert state["passes"][0]["counted"] == state["passes"][0]["pinned"] > 0 and not state["report"]["warnings"]
    assert 1e-3 < relative_error(latent, truth) < relative_error(without_lora, truth) / 2


@pytest.fixture(scope="module")
def nvfp4(wrapper_server):
    return add_pair(wrapper_server, "precise", STATE, [reference.comfy_nvfp4], ["blocks.0.self_attn.o"])[0]


def precise_passes(server, loader, nodes=None, **sampler):
    state = sample_and_look(server, short_graph(loader, emulated(RTX_50), blocks=1, nodes=nodes, **sampler))[2]
    assert all(sum(calls["all"].values()) == 1 for calls in state["emulated_calls"])
    return ["nvfp4" not in calls["all"] for calls in state["emulated_calls"]], state


def sigmas(first, last, steps=5, shift=5):
    noise = [1 - step / steps for step in range(first, last + 1)]
    return node("ManualSigmas", sigmas=", ".join(f"{shift * each / (1 + (shift - 1) * each):.5f}" for each in noise))


def scheduler_node(**inputs):
    settings = {"scheduler": "unipc", "steps": 5, "shift": 5.0, "start_step": 0, "end_step": -1}
    return node("WanVideoScheduler", **settings | inputs)


LAST_THREE_STEPS = {
    "start_step": ({}, {"start_step": 2}),
    "scheduler node": ({"schedule": scheduler_node(start_step=2)}, {"scheduler": ["schedule", 3]}),
    "split sigmas": ({"sigmas": sigmas(2, 5)}, {"sigmas": ["sigmas", 0], "scheduler": "unipc"}),
    "both": (
        {"sigmas": sigmas(2, 5), "schedule": scheduler_node(sigmas=["sigmas", 0])},
        {"scheduler": ["schedule", 3]},
    ),
}


@pytest.mark.parametrize("way", sweep(LAST_THREE_STEPS, "start_step", "both"))
def test_a_second_sampler_goes_on_counting(wrapper_server, nvfp4, way):
    nodes, inputs = LAST_THREE_STEPS[way]
    precise, state = precise_passes(wrapper_server, our_loader(nvfp4, precise_steps=0.6), nodes, steps=5, **inputs)
    assert precise == [True, False, False]
    assert any("3 of 5 steps precise" in layer["kernel"] for layer in state["report"]["layers"])


def test_a_first_sampler_counts_the_steps_that_it_leaves(wrapper_server, nvfp4):
    assert precise_passes(wrapper_server, our_loader(nvfp4, precise_steps=0.4), steps=5, end_step=2)[0] == [True, True]


def test_the_default_does_not_slow_four_steps(wrapper_server, nvfp4):
    assert precise_passes(wrapper_server, our_loader(nvfp4), steps=4)[0] == [False] * 4


@pytest.mark.release
def test_precise_steps_compile_nothing_anew(wrapper_server, nvfp4):
    before = precise_passes(wrapper_server, our_loader(nvfp4), steps=1)[1]["graphs"]
    loader = our_loader(nvfp4, precise_steps=0.5, compile_args=["compile", 0])
    precise, state = precise_passes(wrapper_server, loader, {"compile": compile_settings("cudagraphs")}, steps=2)
    assert precise == [True, False] and state["graphs"] - before == 1
