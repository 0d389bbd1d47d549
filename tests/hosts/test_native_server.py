"""Whole graphs on a real ComfyUI server."""

import pytest
import torch
from safetensors.torch import load_file

from support import models
from support.reference import quantize_state, relative_error
from support.server import PromptFailed, native_graph, node

ONE_RUN = {"cpu": 40}


@pytest.fixture(scope="module")
def wan(server):
    """Loader nodes for a Wan that mixes per-tensor FP8, block-wise FP8 and NVFP4, and for its twin."""
    quantized, twin = quantize_state(models.wan())
    server.add_model("lora.safetensors", models.lora(twin), "loras")
    ours = node("QuantLoaderModel", unet_name=server.add_model("mixed wän 模型.safetensors", quantized))
    stock = node("UNETLoader", unet_name=server.add_model("mixed-twin.safetensors", twin), weight_dtype="default")
    return ours, stock


def with_lora(loader, strength=1.0, seed=1):
    lora = node("LoraLoaderModelOnly", model=["loader", 0], lora_name="lora.safetensors", strength_model=strength)
    return native_graph(loader, model="lora", seed=seed) | {"lora": lora}


def test_the_mixed_wan_matches_its_twin(server, wan):
    expected, _ = server.sample(native_graph(wan[1]))
    latent, calls = server.sample(native_graph(wan[0]))
    assert relative_error(latent, expected) < 1e-4
    assert calls == ONE_RUN
    assert "nvfp4: 6 layers" in server.log


def test_a_mixed_flux_matches_its_twin(server):
    quantized, twin = quantize_state(models.flux())
    inputs = {"text": 64, "pooled": 64, "latent": "1,16,8,8"}
    stock = node("UNETLoader", unet_name=server.add_model("flux-twin.safetensors", twin), weight_dtype="default")
    expected, _ = server.sample(native_graph(stock, **inputs))
    ours = node("QuantLoaderModel", unet_name=server.add_model("flux.safetensors", quantized))
    latent, calls = server.sample(native_graph(ours, **inputs))
    assert relative_error(latent, expected) < 1e-4
    assert calls == {"cpu": 26}


def test_unload_models_then_queue_again(server, wan):
    expected, _ = server.sample(with_lora(wan[1], seed=3))
    server.sample(with_lora(wan[0], seed=2))
    server.request("/free", {"unload_models": True})
    latent, calls = server.sample(with_lora(wan[0], seed=3))
    assert relative_error(latent, expected) < 1e-5
    assert calls == ONE_RUN


def test_a_new_lora_strength_loads_nothing_again(server, wan):
    base, expected = (server.sample(graph)[0] for graph in (native_graph(wan[1]), with_lora(wan[1], 0.5)))
    plain, _ = server.sample(native_graph(wan[0]))
    loads = server.log.count("nvfp4: 6 layers")
    server.sample(with_lora(wan[0]))
    latent, calls = server.sample(with_lora(wan[0], 0.5))
    assert relative_error(latent - plain, expected - base) < 0.01
    assert calls == ONE_RUN and server.log.count("nvfp4: 6 layers") == loads


def test_model_save_then_reload(server, wan):
    expected, _ = server.sample(native_graph(wan[0]))
    server.run({"loader": wan[0], "save": node("ModelSave", model=["loader", 0], filename_prefix="saved")})
    (saved,) = (server.base / "output").glob("saved*.safetensors")
    reloaded = node("QuantLoaderModel", unet_name=server.add_model("reloaded.safetensors", load_file(saved)))
    latent, calls = server.sample(native_graph(reloaded))
    assert relative_error(latent, expected) < 1e-6 and calls == ONE_RUN


def test_the_server_runs_the_next_prompt_after_a_bad_file(server, wan):
    folder = server.base / "models" / "diffusion_models"
    quantized, _ = quantize_state(models.wan())
    server.add_model("nan.safetensors", quantized | {"blocks.0.self_attn.q.weight_scale": torch.tensor(torch.nan)})
    server.add_model("a-lora.safetensors", models.lora(models.wan()))
    (folder / "page.safetensors").write_text("<!DOCTYPE html><html>Sign in</html>")
    (folder / "short.safetensors").write_bytes((folder / "nan.safetensors").read_bytes()[:-1000])
    for name in ("nan", "a-lora", "page", "short"):
        with pytest.raises(PromptFailed, match=rf"CheckpointError: .*{name}\.safetensors"):
            server.sample(native_graph(node("QuantLoaderModel", unet_name=f"{name}.safetensors")))
    assert server.sample(native_graph(wan[0], seed=9))[1] == ONE_RUN


def test_saved_workflows_keep_their_widget_order(server):
    options = ["matmul", "activations", "lora_mode", "dialect", "quantize"]
    for node_id, first in {
        "QuantLoaderModel": ["unet_name"],
        "QuantLoaderTextEncoder": ["clip_name", "type", "clip_name2", "device"],
        "QuantLoaderCheckpoint": ["ckpt_name"],
    }.items():
        order = server.request(f"/object_info/{node_id}")[node_id]["input_order"]
        assert (order["required"] + order["optional"])[: len(first + options)] == first + options
