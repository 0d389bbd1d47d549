"""Tiny models in each producer's dialect, sampled in both hosts against their float twins."""

import comfy.model_detection
import pytest
import torch
from safetensors.torch import save_file

from quantloader.loaders.families.renaming import native_names
from quantloader.loaders.reading.reader import read_checkpoint
from support import models, wan_variants
from support.dialect_writers import PRODUCERS
from support.diffusers_names import to_diffusers
from support.reading import values_of
from support.reference import block_layers, relative_error
from support.server import PromptFailed, native_graph, node
from support.wrapper import our_loader, short_graph, stock_loader

STEPS = 2
FLUX_INPUTS = {"text": 64, "pooled": 64, "latent": "1,16,8,8"}


def install(server, label, producer, state, metadata=None):
    """The names of the file that a user would pick, which may be one shard, and of its twin."""
    models_folder = server.base / "models" / "diffusion_models"
    folder = models_folder / f"{label} {producer}"
    folder.mkdir(parents=True)
    path, twin = PRODUCERS[producer](state, folder, metadata=metadata)
    twin_name = server.add_model(f"{folder.name} twin.safetensors", twin, metadata=metadata)
    return str(path.relative_to(models_folder)), twin_name


def assert_samples_alike(server, ours, twin, state):
    expected, _ = server.sample(twin)
    latent, calls = server.sample(ours)
    assert relative_error(latent, expected) < 1e-4
    assert calls == {"cpu": STEPS * len(block_layers(state))}


def assert_samples_natively(server, names, state, **inputs):
    ours = node("QuantLoaderModel", unet_name=names[0])
    twin = node("UNETLoader", unet_name=names[1], weight_dtype="default")
    assert_samples_alike(server, native_graph(ours, **inputs), native_graph(twin, **inputs), state)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_wan_in_a_native_graph(server, producer):
    state = wan_variants.t2v()
    assert_samples_natively(
        server, install(server, "wan", producer, state, models.WRAPPER_WAN_METADATA), state, text=64
    )


@pytest.mark.parametrize("producer", [name for name in PRODUCERS if name.startswith(("modelopt", "torchao"))])
def test_diffusers_named_flux_in_a_native_graph(server, producer):
    state = models.flux()
    assert_samples_natively(server, install(server, "flux", producer, state), state, **FLUX_INPUTS)


def test_the_server_runs_the_next_prompt_after_each_bad_file(server):
    state = models.flux()
    names = install(server, "bad", "modelopt-nvfp4", state)
    shard = server.base / "models" / "diffusion_models" / names[0]
    content = shard.read_bytes()
    for damaged, cause in ((content[:-100], "incomplete"), (b"<!DOCTYPE html><html></html>", "web page")):
        shard.write_bytes(damaged)
        with pytest.raises(PromptFailed, match=f"CheckpointError.*{cause}"):
            server.sample(native_graph(node("QuantLoaderModel", unet_name=names[0]), **FLUX_INPUTS))
    shard.write_bytes(content)
    assert_samples_natively(server, names, state, **FLUX_INPUTS)


@pytest.mark.parametrize(
    "producer",
    [pytest.param(each, marks=pytest.mark.release if index % 6 else ()) for index, each in enumerate(PRODUCERS)],
)
def test_wan_in_a_wrapper_graph(wrapper_server, producer):
    state = wan_variants.t2v()
    ours, twin = install(wrapper_server, "wrapper", producer, state)
    assert_samples_alike(wrapper_server, short_graph(our_loader(ours)), short_graph(stock_loader(twin)), state)


def test_flux_is_renamed_as_comfyui_renames_it(tmp_path):
    state = to_diffusers(models.flux())
    for key in [key for key in state if "timestep_embedder" in key]:
        state[key.replace("timestep", "guidance")] = state[key] + 1
    save_file(state, tmp_path / "flux.safetensors")
    ours = values_of(native_names(read_checkpoint(tmp_path / "flux.safetensors")))
    # ComfyUI takes the original "scale" of a norm as well as its own "weight".
    ours = {key.replace("_norm.scale", "_norm.weight"): tensor for key, tensor in ours.items()}
    theirs = comfy.model_detection.convert_diffusers_mmdit(state)
    assert set(ours) == set(theirs) and all(torch.equal(ours[key], theirs[key]) for key in ours)
