"""Each architecture, converted and then loaded by stock ComfyUI; and its LoRAs' names, against ComfyUI's own map."""

import re

import comfy.lora
import comfy.sd
import pytest
import torch

from quantloader.convert import convert
from quantloader.convert.loras import LoraTargets
from quantloader.hosts.comfyui.lora_merging import host_key_map
from quantloader.loaders.open import open_checkpoint
from quantloader.loaders.options import Options
from support.architectures import narrow
from support.conversion import decibels

pytestmark = pytest.mark.usefixtures("like_a_prompt")

MODULATION = re.compile(r"_mod\.|modulation|adaln|adain|norm\d*\.linear", re.IGNORECASE)
IN_16_BITS = re.compile(r"to_gate_logits|before_proj|after_proj|motion_encoder|final_layer|ff_i\.gate$")
QUICK = ("wan", "flux2", "z_image", "qwen_image", "minimax_h3", "sd3.5")
ARCHITECTURES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.release) for name in narrow.MODELS]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request, tmp_path_factory):
    """The architecture's name, its BF16 file, and that as ComfyUI loads it."""
    path = tmp_path_factory.mktemp("narrow") / "source.safetensors"
    with narrow.narrowed(request.param), torch.inference_mode():
        narrow.write(request.param, path)
        yield request.param, path, comfy.sd.load_diffusion_model(str(path))
    path.unlink()


@pytest.mark.parametrize("asked", ["nvfp4", "w4a8"])
def test_stock_runs_what_we_write(model, tmp_path, monkeypatch, asked):
    name, source, original = model
    monkeypatch.setattr("quantloader.loaders.quantize.rules._LARGE", 0)  # As at the real sizes.
    keep = ["llm_adapter.blocks.[1-9]"] if name == "anima" else []  # They cannot be narrowed, and take long.
    result = convert(source, tmp_path / "small.safetensors", asked, keep=keep, for_stock=True, search=False)
    assert not [layer for layer in result.layers if IN_16_BITS.search(layer)]
    assert asked in result.layers.values()

    converted = comfy.sd.load_diffusion_model(result.path)
    for layer, format in result.layers.items():
        ours, theirs = (each.model.diffusion_model.get_submodule(layer) for each in (converted, original))
        assert decibels(ours.weight.dequantize(), theirs.weight) > (19 if format == asked else 30), layer
        if MODULATION.search(layer):
            assert format == "fp8-tensor" and ours._full_precision_mm_config, layer
    assert decibels(narrow.sample(converted, name), narrow.sample(original, name)) > 15
    (tmp_path / "small.safetensors").unlink()


def test_loras_find_the_layers_that_comfyui_finds(model):
    _, source, original = model
    state, checkpoint = original.model.state_dict(), open_checkpoint(source, Options(), rename=True, stream=True)
    expected = {}
    for alias, target in comfy.lora.model_lora_keys_unet(original.model, {}).items():
        key, offset, function = (target, None, None) if isinstance(target, str) else (*target, None)[:3]
        if key in state and key.endswith(".weight"):
            expected[alias] = key, offset, function
    targets, wrong = LoraTargets(checkpoint), []
    patchable = {key: shape for key, shape in targets.shapes.items() if shape and all(shape)}
    assert expected and set(expected) <= set(host_key_map(checkpoint, patchable).names)

    for alias, (key, offset, function) in expected.items():
        rows = range(len(state[key])) if offset is None else range(offset[1], offset[1] + offset[2])
        found = targets.find(alias, "up")
        got = found and (f"diffusion_model.{found[0]}", found[1].rows or range(len(state[key])), found[1].swapped)
        # ComfyUI takes Flux 2's feed-forward part to be as wide as Flux 1's.
        if got != (key, rows, function is not None) and not (model[0] == "flux2" and alias.endswith("proj_mlp")):
            wrong.append((alias, got, key, rows))
    assert not wrong, (len(wrong), wrong[:: len(wrong) // 6 + 1])
