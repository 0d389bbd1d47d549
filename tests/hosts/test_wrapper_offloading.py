"""Block swap, offloading, cancelling and compiling in WanVideoWrapper graphs."""

import pytest
import torch

from support import models, reference, wan_variants
from support.lora_kinds import lora_file
from support.reference import relative_error
from support.server import PromptFailed, node
from support.wrapper import (
    VACE_EMBEDS,
    add_pair,
    block_swap,
    compile_settings,
    lora_select,
    our_loader,
    sample_and_look,
    short_graph,
    stock_loader,
    sweep,
    value,
)

BLOCKS, SWAPPED = 4, 2
CALLS = 2 * 10 * BLOCKS
WITH_LORA = {"lora": ["lora", 0]}


@pytest.fixture(scope="module")
def mixed(wrapper_server):
    """A mixed model's name, the nodes for a LoRA, and its twin's latent with that LoRA merged."""
    state = wan_variants.t2v(BLOCKS)
    writers = (*reference.MIXED, reference.smoothed_nvfp4, reference.comfy_mxfp8)
    name, twin = add_pair(wrapper_server, "swapped", state, writers)
    tensors = models.lora(state, 0.05) | {"diffusion_model.blocks.3.ffn.2.diff_b": torch.full((192,), 0.1)}
    nodes = {"lora": lora_select(wrapper_server.add_model("swapped.safetensors", tensors, "loras"))}
    expected, _ = wrapper_server.sample(short_graph(stock_loader(twin, **WITH_LORA), blocks=BLOCKS, nodes=nodes))
    return name, nodes, expected


@pytest.mark.parametrize("from_loader", sweep([True, False], True))
@pytest.mark.parametrize("prefetch", sweep([0, 1], 1))
def test_block_swap_moves_payload_and_scales_but_no_lora(wrapper_server, mixed, from_loader, prefetch):
    name, nodes, expected = mixed
    nodes = nodes | {
        "swap": block_swap(SWAPPED, offload_txt_emb=True, prefetch_blocks=prefetch, use_non_blocking=bool(prefetch))
    }
    swap = {"block_swap_args": ["swap", 0]}
    # The probe stays on a model for good, so each case loads its own.
    loader = our_loader(name, activations=("auto", "per-token")[prefetch], **WITH_LORA, **swap if from_loader else {})
    between = [] if from_loader else [node("WanVideoSetBlockSwap", **swap)]
    graph = short_graph(loader, *between, node("ProbeWanRealSwap", record=True), blocks=BLOCKS, nodes=nodes)

    latent, calls, state = sample_and_look(wrapper_server, graph)

    assert relative_error(latent, expected) < 1e-4
    assert calls == CALLS and len(state["copies"]) == 10 * BLOCKS
    for layer, copies in state["copies"].items():
        is_swapped = int(layer.split(".")[1]) >= BLOCKS - SWAPPED
        assert len(copies["weight"]) >= 2 and set(copies["weight"]) == {2 if is_swapped else 1}
        assert copies["lora"] == 1
    assert torch.equal(sample_and_look(wrapper_server, graph)[0], latent)


def test_queueing_again_with_force_offload_on_and_off(wrapper_server, mixed):
    name, nodes, expected = mixed
    digests = set()
    for force_offload in (True, True, False, False, True):
        graph = short_graph(our_loader(name, **WITH_LORA), blocks=BLOCKS, nodes=nodes, force_offload=force_offload)
        latent, calls, state = sample_and_look(wrapper_server, graph)
        assert relative_error(latent, expected) < 1e-4
        assert calls == CALLS and state["packed"] == 10 * BLOCKS
        assert state["offloaded"] == (10 * BLOCKS if force_offload else 0)
        assert (state["lora_bytes"] == 0) == force_offload
        assert state["report"]["loras"] == {"side branch": 10 * BLOCKS}
        digests.add(state["file_digest"])
    assert len(digests) == 1


def test_loras_come_back_when_a_long_video_reloads_the_weights(wrapper_server, mixed):
    name, nodes, expected = mixed
    graph = short_graph(
        our_loader(name, matmul="exact", **WITH_LORA), node("ProbeWanReload"), blocks=BLOCKS, nodes=nodes
    )
    assert relative_error(wrapper_server.sample(graph)[0], expected) < 1e-4


@pytest.mark.parametrize("force_offload", sweep([True, False], False))
def test_cancelling_during_block_swap_then_queueing_again(wrapper_server, mixed, force_offload):
    name, nodes, expected = mixed
    loader = our_loader(name, block_swap_args=["swap", 0], **WITH_LORA)
    probes = node("ProbeWanRealSwap", record=False), node("ProbeWanCancel", block=2 if force_offload else 1)
    nodes = nodes | {"swap": block_swap(SWAPPED, prefetch_blocks=1)}
    graph = short_graph(loader, *probes, blocks=BLOCKS, nodes=nodes, force_offload=force_offload)
    with pytest.raises(PromptFailed, match="interrupted"):
        wrapper_server.sample(graph)
    assert relative_error(wrapper_server.sample(graph)[0], expected) < 1e-4
    latent, calls = wrapper_server.sample(graph)
    assert relative_error(latent, expected) < 1e-4 and sum(calls.values()) == CALLS


@pytest.mark.release
def test_fullgraph_inductor_with_block_swap_and_a_lora(wrapper_server, mixed):
    name, nodes, expected = mixed
    nodes = nodes | {"swap": block_swap(SWAPPED), "compile": compile_settings("inductor")}
    loader = our_loader(name, block_swap_args=["swap", 0], compile_args=["compile", 0], **WITH_LORA)
    graph = short_graph(loader, node("ProbeWanRealSwap", record=False), blocks=BLOCKS, nodes=nodes)
    graphs = []
    for _ in range(2):
        latent, calls, state = sample_and_look(wrapper_server, graph)
        assert relative_error(latent, expected) < 1e-4 and calls == CALLS
        graphs.append(state["graphs"])
    assert 0 < graphs[0] == graphs[1]


@pytest.mark.release
def test_compiled_vace_takes_new_loras_schedules_and_lengths(wrapper_server):
    """The cudagraphs backend traces as inductor does, and on a CPU generates no code."""
    state = wan_variants.t2v(1) | wan_variants.vace()
    name, twin = add_pair(wrapper_server, "compiled", state, [reference.comfy_nvfp4, reference.musubi_block])
    lora = wrapper_server.add_model("compiled.safetensors", models.lora(state, 0.05), "loras")
    longer = VACE_EMBEDS | {
        "target_shape": [16, 3, 8, 8],
        "vace_context": [{"randn": [96, 3, 8, 8]}],
        "vace_seq_len": 48,
    }
    runs = [([1.0, 0.0], VACE_EMBEDS), ([0.5, -2.0], VACE_EMBEDS), ([0.5, -2.0], longer)]

    def graph(loader, schedule, embeds):
        nodes = {"schedule": value(schedule), "compile": compile_settings("cudagraphs")}
        nodes["lora"] = lora_select(lora, ["schedule", 0], merge=False)
        return short_graph(loader, node("WanVideoSetLoRAs", **WITH_LORA), blocks=1, embeds=embeds, nodes=nodes)

    expected = [wrapper_server.sample(graph(stock_loader(twin), *run))[0] for run in runs]
    graphs = []
    for run, truth in zip(runs, expected, strict=True):
        latent, calls, seen = sample_and_look(
            wrapper_server, graph(our_loader(name, compile_args=["compile", 0]), *run)
        )
        assert relative_error(latent, truth) < 1e-4 and calls == 2 * 22
        graphs.append(seen["graphs"])
    assert graphs[0] == graphs[1] < graphs[2]


@pytest.mark.release
def test_every_kind_of_patch_compiles_without_a_break(wrapper_server):
    state = wan_variants.t2v(BLOCKS)
    name, twin = add_pair(wrapper_server, "compiled-lokr", state, [reference.comfy_fp8])
    tensors = {}
    for kind, part in (
        ("LoKr", "ffn.0"),
        ("LoHa", "ffn.2"),
        ("DoRA", "self_attn.v"),
        ("full-size diff", "self_attn.o"),
    ):
        tensors |= lora_file(kind, state, [f"blocks.{index}.{part}" for index in range(BLOCKS)])
    lora = wrapper_server.add_model("compiled-lokr.safetensors", tensors, "loras")
    nodes = {"lora": lora_select(lora), "compile": compile_settings("cudagraphs")}
    expected, _ = wrapper_server.sample(short_graph(stock_loader(twin, **WITH_LORA), blocks=BLOCKS, nodes=nodes))
    before = sample_and_look(wrapper_server, short_graph(our_loader(name), blocks=BLOCKS))[2]["graphs"]

    graph = short_graph(our_loader(name, compile_args=["compile", 0], **WITH_LORA), blocks=BLOCKS, nodes=nodes)
    latent, calls, seen = sample_and_look(wrapper_server, graph)

    assert relative_error(latent, expected) < 1e-4
    assert calls == CALLS - 2 * BLOCKS  # Only the diff leaves its kernel.
    assert seen["graphs"] - before == 1


@pytest.mark.release
def test_compiling_the_whole_model(wrapper_server):
    state = wan_variants.t2v(1)
    name, twin = add_pair(wrapper_server, "compiled-whole", state)
    lora = wrapper_server.add_model("compiled-whole.safetensors", models.lora(state, 0.05), "loras")
    nodes = {"schedule": value([2.0, 0.5]), "lora": lora_select(lora, ["schedule", 0], merge=False)}
    nodes["compile"] = compile_settings("cudagraphs", blocks_only=False)
    (expected, _), (latent, calls) = (
        wrapper_server.sample(short_graph(loader, node("WanVideoSetLoRAs", **WITH_LORA), blocks=1, nodes=nodes))
        for loader in (stock_loader(twin), our_loader(name, compile_args=["compile", 0]))
    )
    assert relative_error(latent, expected) < 1e-4 and sum(calls.values()) == 20


@pytest.mark.release
def test_scheduled_lokr_and_dora_compile_once(wrapper_server):
    state = wan_variants.t2v(1)
    name, _ = add_pair(wrapper_server, "compiled-dora", state, [reference.comfy_fp8])
    tensors = lora_file("LoKr", state, ["blocks.0.ffn.0"]) | lora_file("DoRA", state, ["blocks.0.ffn.2"])
    lora = lora_select(wrapper_server.add_model("compiled-dora.safetensors", tensors, "loras"), ["schedule", 0], False)
    nodes = {"schedule": value([0.9, 0.7, 0.4]), "lora": lora, "compile": compile_settings("cudagraphs")}
    (expected, _, before), (latent, calls, after) = (
        sample_and_look(
            wrapper_server, short_graph(our_loader(name, **WITH_LORA, **more), blocks=1, nodes=nodes, steps=3)
        )
        for more in ({}, {"compile_args": ["compile", 0]})
    )
    assert relative_error(latent, expected) < 1e-5 and calls == 30 and after["graphs"] - before["graphs"] == 1
