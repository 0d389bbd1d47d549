"""The main job on each card, and `precise_steps`, in WanVideoWrapper's sampler with the card emulated."""

import importlib.util

import pytest

from support import models, reference, wan_variants
from support.emulator import H100, RTX_30, RTX_40, RTX_50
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
    stand_in_card,
    stock_loader,
)

STATE = wan_variants.t2v(1, dim=384)
WRITERS = {"fp8-tensor": reference.comfy_fp8, "nvfp4": reference.comfy_nvfp4, "fp8-block": reference.musubi_block}
WITH_LORA = {"lora": ["lora", 0]}

# The routes of FP8, NVFP4 and block-wise FP8, by card and by whether it has Triton.
EXPECTED = {
    (RTX_30, True): "int8 int8 int8",
    (RTX_30, False): "int8 int8 int8",
    (RTX_40, True): "int8 int8 int8",
    (RTX_40, False): "int8 int8 int8",
    (RTX_50, True): "fp8-mx nvfp4 int8",
    (RTX_50, False): "int8 nvfp4 int8",
    (H100, True): "fp8-rowwise expanded-rowwise fp8-triton",
    (H100, False): "fp8-scaled expanded-rowwise int8",
}


@pytest.fixture(scope="module")
def mixed(wrapper_server):
    """Its name, the rest of its graph, and the float twin's latents with and without the LoRA."""
    name, twin = add_pair(wrapper_server, "on-cards", STATE, list(WRITERS.values()))
    lora = wrapper_server.add_model("on-cards.safetensors", models.lora(STATE, 0.23, rank=8), "loras")
    graph = {"nodes": {"lora": lora_select(lora, merge=False), "swap": block_swap(1)}, "blocks": 1, "steps": 1}
    latents = [wrapper_server.sample(short_graph(stock_loader(twin, **each), **graph))[0] for each in (WITH_LORA, {})]
    return name, graph, *latents


@pytest.mark.parametrize(("card", "triton"), EXPECTED, ids=str)
def test_each_swapped_layer_runs_on_its_route_with_its_lora_inside(wrapper_server, mixed, card, triton):
    if triton and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    name, graph, truth, without_lora = mixed
    loader = our_loader(name, base_precision="fp16", block_swap_args=["swap", 0], **WITH_LORA)
    probes = stand_in_card(watch_ops=False), emulated(card, by_layer=True, triton=triton, windows=card != H100)

    latent, _, state = sample_and_look(wrapper_server, short_graph(loader, *probes, **graph))

    selector = dict(zip(WRITERS, EXPECTED[card, triton].split(), strict=True))
    formats = {layer["name"]: layer["format"] for layer in state["report"]["layers"]}
    (calls,) = state["emulated_calls"]
    assert len(calls) == 10 and state["passes"][0]["pinned"] > 0
    for layer, counted in calls.items():
        route = selector[formats[layer]]
        assert counted == {route: 1, "folded" if route == "int8" else "appended": 1}, (layer, formats[layer])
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


@pytest.mark.parametrize("way", LAST_THREE_STEPS)
def test_a_second_sampler_goes_on_counting(wrapper_server, nvfp4, way):
    nodes, inputs = LAST_THREE_STEPS[way]
    precise, state = precise_passes(wrapper_server, our_loader(nvfp4, precise_steps=0.6), nodes, steps=5, **inputs)
    assert precise == [True, False, False]
    assert any("3 of 5 steps precise" in layer["kernel"] for layer in state["report"]["layers"])


def test_a_first_sampler_counts_the_steps_that_it_leaves(wrapper_server, nvfp4):
    assert precise_passes(wrapper_server, our_loader(nvfp4, precise_steps=0.4), steps=5, end_step=2)[0] == [True, True]


def test_the_default_does_not_slow_four_steps(wrapper_server, nvfp4):
    assert precise_passes(wrapper_server, our_loader(nvfp4), steps=4)[0] == [False] * 4


def test_precise_steps_compile_nothing_anew(wrapper_server, nvfp4):
    before = precise_passes(wrapper_server, our_loader(nvfp4), steps=1)[1]["graphs"]
    loader = our_loader(nvfp4, precise_steps=0.5, compile_args=["compile", 0])
    precise, state = precise_passes(wrapper_server, loader, {"compile": compile_settings("cudagraphs")}, steps=2)
    assert precise == [True, False] and state["graphs"] - before == 1
