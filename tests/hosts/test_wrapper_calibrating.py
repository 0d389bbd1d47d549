"""Calibrating a model in WanVideoWrapper graphs."""

import pytest
import torch

from quantloader.convert import load_calibration
from support import models, reference, wan_variants
from support.reference import block_layers
from support.server import PromptFailed, node
from support.wrapper import (
    I2V_EMBEDS,
    add_pair,
    block_swap,
    compile_settings,
    lora_select,
    our_loader,
    randn,
    short_graph,
    stand_in_gpu,
    stock_loader,
    sweep,
    value,
)

STATE = wan_variants.t2v()
LINEAR = {key.removesuffix(".weight") for key, t in STATE.items() if key.endswith(".weight") and t.dim() == 2}


def calibrate(prefix, **inputs):
    return node("QuantLoaderWanVideoCalibrate", filename_prefix=prefix, **inputs)


def recorded(server, prefix):
    return load_calibration(server.base / "output" / f"{prefix}_00001.safetensors")


@pytest.fixture(scope="module")
def pair(wrapper_server):
    return add_pair(wrapper_server, "to-calibrate", STATE)


def test_both_loaders_record_every_layer_alike_and_change_no_video(wrapper_server, pair):
    lora = wrapper_server.add_model("calibrated.safetensors", models.lora(STATE, 0.05), "loras")
    nodes = {
        "lora": lora_select(lora),
        "text": node("WanVideoTextEmbedBridge", positive=["inputs", 0], negative=["inputs", 0]),
        "swap": block_swap(1),
        "cache": node(
            "WanVideoTeaCache",
            **{"rel_l1_thresh": ["threshold", 0], "start_step": 2, "end_step": -1, "use_coefficients": False},
            cache_device="offload_device",
        ),
        "threshold": value(100.0),
    }
    inputs = {"nodes": nodes, "cfg": 2.0, "steps": 4, "cache_args": ["cache", 0]}
    ours = our_loader(pair[0], lora=["lora", 0], block_swap_args=["swap", 0]), stand_in_gpu(watch_ops=False)
    for prefix, chain in (("stock", [stock_loader(pair[1], lora=["lora", 0])]), ("ours", ours)):
        unwatched, _ = wrapper_server.sample(short_graph(*chain, **inputs))
        assert torch.equal(wrapper_server.sample(short_graph(*chain, calibrate(prefix), **inputs))[0], unwatched)
        wrapper_server.sample(short_graph(*chain, **inputs))  # Another clone of the same model.

    stock, ours = recorded(wrapper_server, "stock"), recorded(wrapper_server, "ours")
    assert set(stock) == set(ours) == LINEAR and stock.runs == ours.runs == 1
    assert stock["blocks.1.ffn.2"].tokens == 32 * 2 * 3  # TeaCache skips the last step.
    for name in LINEAR:
        assert torch.allclose(stock[name].mean_square, ours[name].mean_square, rtol=1e-2, atol=1e-7)
    for calibration in (stock, ours):
        assert {name for name, layer in calibration.items() if layer.sensitivity > 0} == set(block_layers(STATE))


@pytest.mark.parametrize("blocks_only", sweep([True, False], True), ids=["blocks", "whole model"])
def test_a_compiled_model_is_seen_whole(wrapper_server, pair, blocks_only):
    loader, prefix = our_loader(pair[0], compile_args=["compile", 0]), f"compiled-{blocks_only}"
    nodes = {"compile": compile_settings("cudagraphs", blocks_only)}
    wrapper_server.sample(short_graph(loader, calibrate(prefix, rank_layers=False), nodes=nodes))
    calibration = recorded(wrapper_server, prefix)
    assert set(calibration) == LINEAR and calibration["blocks.1.ffn.2"].tokens == 32 * 2


def test_new_seeds_and_prompts_add_up_and_a_cancelled_or_repeated_run_does_not_count(wrapper_server, pair):
    graph = short_graph(our_loader(pair[0]), node("ProbeWanCancel", block=0), calibrate("runs", rank_layers=False))
    with pytest.raises(PromptFailed, match="interrupted"):
        wrapper_server.sample(graph)
    for seed, runs in ((1, 1), (2, 2), (1, 2)):
        graph["sampler"]["inputs"]["seed"] = seed
        wrapper_server.sample(graph)
        assert recorded(wrapper_server, "runs").runs == runs
    graph["text"] = value({"prompt_embeds": [randn(9, 64)], "negative_prompt_embeds": None})
    wrapper_server.sample(graph)
    assert recorded(wrapper_server, "runs").runs == 3


def test_one_workflow_calibrates_animate_and_converts_it(wrapper_server):
    """The wrapper renames Animate's face fusers, and the converter needs the file's names."""
    state = wan_variants.animate()
    name = wrapper_server.add_model("animate-to-convert.safetensors", state)
    embeds = I2V_EMBEDS | {"pose_latents": randn(1, 16, 1, 8, 8), "face_pixels": randn(1, 3, 1, 512, 512)}
    graph = short_graph(our_loader(name), calibrate("animate", rank_layers=False), blocks=6, embeds=embeds, steps=1)
    links = {"calibration": ["model", 1], "after": ["sampler", 0], "wait_for_runs": 1}
    graph["convert"] = node("QuantLoaderConvert", model_name=name, format="nvfp4", output_name="", **links)

    report = wrapper_server.run(graph)["convert"]["text"][0]

    assert set(reference.block_layers(state)) <= set(recorded(wrapper_server, "animate"))
    assert "nvfp4" in report and "Warning" not in report
