"""Swapped blocks travel on a copy stream, in the real wrapper, on a stand-in GPU that fails on any race."""

import pytest
import torch

from support import models, reference, timeline, wan_variants
from support.lora_kinds import lora_file
from support.reference import relative_error
from support.server import PromptFailed, node
from support.timeline import Rates, copied_bytes
from support.wrapper import (
    VACE_EMBEDS,
    add_pair,
    block_swap,
    compile_settings,
    lora_select,
    our_loader,
    sample_and_look,
    short_graph,
    stand_in_gpu,
    stock_loader,
    sweep,
    value,
)

BLOCKS, SWAPPED = 5, 2
STATE = wan_variants.t2v(BLOCKS)
WITH_LORA = {"lora": ["lora", 0]}
WRITERS = (*reference.MIXED, reference.smoothed_nvfp4, lambda weight: ({"weight": weight}, weight))
CALLS = 2 * 8 * BLOCKS


class Swapped:
    """A model whose blocks each have FP8, NVFP4 and unquantized layers, with a LoRA."""

    def __init__(self, server, name):
        self.server = server
        self.name, self.twin = add_pair(server, name, STATE, WRITERS)
        self.nodes = {"lora": lora_select(server.add_model(f"{name}.safetensors", models.lora(STATE, 0.05), "loras"))}
        stored, _ = reference.quantize_state(STATE, WRITERS)
        codes_and_scales = ("weight", "weight_scale", "weight_scale_2", "scale_weight")
        parts = {key: t for key, t in stored.items() if key.startswith("blocks.0.") and key.endswith(codes_and_scales)}
        self.block_bytes = sum(tensor.nbytes for key, tensor in parts.items() if "norm" not in key)

    def graph(self, *between, swap=None, gpu=None, loader=None, nodes=None, **inputs):
        nodes = self.nodes | {"swap": swap or block_swap(SWAPPED)} | (nodes or {})
        set_swap = node("WanVideoSetBlockSwap", block_swap_args=["swap", 0])
        chain = (set_swap, *between, stand_in_gpu(**gpu or {}))
        return short_graph(
            our_loader(self.name, **WITH_LORA, **loader or {}), *chain, blocks=BLOCKS, nodes=nodes, **inputs
        )

    def truth(self, nodes=None, **inputs):
        loader = stock_loader(self.twin, **WITH_LORA)
        return self.server.sample(short_graph(loader, blocks=BLOCKS, nodes=self.nodes | (nodes or {}), **inputs))[0]

    def run(self, expected, *between, calls=CALLS, **graph):
        latent, counted, state = sample_and_look(self.server, self.graph(*between, **graph))
        assert relative_error(latent, expected) < 1e-4 and counted == calls
        assert state["passes"] and all(each["held"] == 0 for each in state["passes"])
        return state

    def in_blocks(self, size):
        """Scales take a little more room in memory than in the file."""
        assert size / self.block_bytes == pytest.approx(round(size / self.block_bytes), rel=0.12)
        return round(size / self.block_bytes)

    def waiting(self, record):
        """How long a pass waits for copies, in blocks' copies, if a copy takes half of a block's time."""
        rate = 2 * self.block_bytes
        blocks = sum(kind == "block" for kind, *_ in record["log"])
        return 2 * (timeline.seconds(record["log"], Rates(1, rate, rate, float("inf"))) - blocks)


@pytest.fixture(scope="module")
def model(wrapper_server):
    return Swapped(wrapper_server, "prefetched")


@pytest.fixture(scope="module")
def expected(model):
    return model.truth()


def test_by_default_copies_hide_behind_compute_in_the_same_vram(model, expected):
    first, second = model.run(expected)["passes"]
    # One more block is swapped, and one more is on the GPU.
    assert model.in_blocks(copied_bytes(second["log"], "pinned")) == SWAPPED + 1
    assert model.in_blocks(second["peak"]) == 2
    assert copied_bytes(first["log"], "pageable") == copied_bytes(second["log"], "pageable") == 0
    assert not [entry for entry in second["log"] if entry[0] in ("pin", "synchronize")]
    assert model.waiting(first) == model.waiting(second) == 0

    _, unaided = model.run(expected, gpu={"overlap": False})["passes"]
    assert model.waiting(unaided) == pytest.approx(SWAPPED, rel=0.25) and unaided["pinned"] == 0


@pytest.mark.parametrize(
    ("swapped", "ahead", "peak"),
    [pytest.param(3, 1, 2, marks=pytest.mark.release), (3, 2, 3), pytest.param(48, 0, 2, marks=pytest.mark.release)],
)
def test_prefetch_blocks_sets_how_far_ahead(model, expected, swapped, ahead, peak):
    swap = block_swap(swapped, prefetch_blocks=ahead, use_non_blocking=True)
    record = model.run(expected, swap=swap)["passes"][-1]
    assert model.in_blocks(copied_bytes(record["log"], "pinned")) == min(swapped, BLOCKS)
    assert model.in_blocks(record["peak"]) == peak
    # With every block swapped, the first has nothing to hide behind.
    assert model.waiting(record) == pytest.approx(1 if swapped >= BLOCKS else 0, abs=0.1)


def test_pins_outlive_force_offload_and_go_when_nothing_is_swapped(model, expected):
    model.run(expected, force_offload=True)
    for force_offload in (False, True):
        first, _ = model.run(expected, force_offload=force_offload)["passes"]
        assert first["pinned"] > 0 and "pin" not in {kind for kind, *_ in first["log"]}
    assert model.run(expected, swap=block_swap(0))["passes"][0]["pinned"] == 0


REFUSALS = {"driver": "the driver refused", "host": "limit for pinned memory", "ram": "too little RAM"}


@pytest.mark.parametrize("limit", sweep(REFUSALS, "host"))
def test_what_cannot_be_pinned_still_arrives_and_the_run_says_so(model, expected, limit):
    reason = REFUSALS[limit]
    model.run(expected, swap=block_swap(0))
    allowed, logged = 0 if limit == "ram" else 1.5 * model.block_bytes, len(model.server.log)

    state = model.run(expected, gpu={limit: allowed})

    record = state["passes"][-1]
    assert allowed / 2 <= record["pinned"] <= allowed and copied_bytes(record["log"], "pageable") > model.block_bytes
    assert model.waiting(record) == 0 and model.server.log[logged:].count(reason) == 1
    assert any(reason in warning["message"] for warning in state["report"]["warnings"])
    assert copied_bytes(model.run(expected)["passes"][0]["log"], "pageable") == 0


@pytest.mark.parametrize("force_offload", sweep([True, False], True))
def test_cancelling_with_a_block_on_its_way(model, expected, force_offload):
    cancel = node("ProbeWanCancel", block=2 if force_offload else 3)
    model.run(expected)
    with pytest.raises(PromptFailed, match="interrupted"):
        model.server.sample(model.graph(cancel, force_offload=force_offload))
    latent, _, state = sample_and_look(model.server, model.graph(force_offload=force_offload))
    assert relative_error(latent, expected) < 1e-4
    assert [each["held"] for each in state["passes"]] == [0, 0, 0]


def test_skipped_blocks_and_skipped_passes(model):
    nodes = {
        "negative": node("WanVideoTextEmbedBridge", positive=["inputs", 0], negative=["inputs", 0]),
        "threshold": value(100.0),
        "skip": node("WanVideoSLG", blocks="3", start_percent=0.0, end_percent=1.0),
        "cache": node(
            "WanVideoTeaCache",
            **{"rel_l1_thresh": ["threshold", 0], "start_step": 0, "end_step": -1, "use_coefficients": False},
            cache_device="offload_device",
        ),
    }
    inputs = {
        "cfg": 2.0,
        "steps": 3,
        "text_embeds": ["negative", 0],
        "slg_args": ["skip", 0],
        "cache_args": ["cache", 0],
    }
    expected = model.truth(nodes, **inputs)
    latent, _, state = sample_and_look(model.server, model.graph(nodes=nodes, **inputs))
    assert relative_error(latent, expected) < 1e-4
    blocks_run = {sum(kind == "block" for kind, *_ in each["log"]) for each in state["passes"]}
    assert blocks_run == {BLOCKS, BLOCKS - 1, 0}
    assert all(each["held"] == 0 and model.in_blocks(each["peak"]) <= 2 for each in state["passes"])


def test_a_pinned_weight_follows_its_patches(model):
    """`ffn.2` is unquantized, so a scheduled patch rewrites it between steps; merging replaces the other weights."""
    tensors = lora_file("full-size diff", STATE, ["blocks.4.ffn.2"])
    scheduled = lora_select(model.server.add_model("rewriting.safetensors", tensors, "loras"), ["schedule", 0], False)
    set_loras = node("WanVideoSetLoRAs", lora=["other", 0])
    merged = lora_select(model.nodes["lora"]["inputs"]["lora"], 4.0, False)
    for other in (scheduled, merged):
        inputs = {"nodes": {"schedule": value([8.0, -8.0]), "other": other}, "loader": {"lora_mode": "merge"}}
        latent, _ = model.server.sample(model.graph(set_loras, **inputs))
        unpinned, _ = model.server.sample(model.graph(set_loras, gpu={"overlap": False}, **inputs))
        assert torch.equal(latent, unpinned)
        model.server.sample(model.graph(loader={"lora_mode": "merge"}))


def test_vace_blocks_are_prefetched_too(wrapper_server):
    name, twin = add_pair(wrapper_server, "prefetched-vace", wan_variants.t2v(4) | wan_variants.vace(2))
    expected, _ = wrapper_server.sample(short_graph(stock_loader(twin), blocks=4, embeds=VACE_EMBEDS))
    nodes = {"swap": block_swap(1, vace_blocks_to_swap=1)}
    loader = our_loader(name, block_swap_args=["swap", 0])

    graph = short_graph(loader, stand_in_gpu(), blocks=4, embeds=VACE_EMBEDS, nodes=nodes)
    latent, _, state = sample_and_look(wrapper_server, graph)
    without_vace = sample_and_look(wrapper_server, short_graph(loader, stand_in_gpu(), blocks=4, nodes=nodes))[2]

    assert relative_error(latent, expected) < 1e-4
    log = state["passes"][-1]["log"]
    rate = copied_bytes(log, "pinned")
    assert timeline.seconds(log, Rates(1, rate, float("inf"), rate)) == 6
    assert 0.55 < copied_bytes(without_vace["passes"][-1]["log"], "pinned") / rate < 0.7


@pytest.mark.release
@pytest.mark.parametrize("blocks_only", [True, False], ids=["blocks", "whole model"])
def test_compiled(wrapper_server, blocks_only):
    name, twin = add_pair(wrapper_server, f"prefetched-{blocks_only}", wan_variants.t2v(3), [reference.comfy_nvfp4])
    expected, _ = wrapper_server.sample(short_graph(stock_loader(twin), blocks=3))
    nodes = {"swap": block_swap(1), "compile": compile_settings("cudagraphs", blocks_only)}
    loader = our_loader(name, block_swap_args=["swap", 0], compile_args=["compile", 0])
    before = sample_and_look(wrapper_server, short_graph(our_loader(name), blocks=3))[2]["graphs"]

    graph = short_graph(loader, stand_in_gpu(watch_ops=False), blocks=3, nodes=nodes)
    latent, calls, state = sample_and_look(wrapper_server, graph)

    assert relative_error(latent, expected) < 1e-4 and calls == 60
    assert copied_bytes(state["passes"][-1]["log"], "pinned") > 0 and state["passes"][-1]["held"] == 0
    assert state["graphs"] - before == 1 or not blocks_only
