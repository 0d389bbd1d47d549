"""What a panel says before a run, against what the run and the kernel table then do."""

import re
from types import SimpleNamespace

import comfy.sd
import folder_paths
import pytest
import torch
from comfy.diffusers_convert import convert_text_enc_state_dict_v20
from safetensors.torch import save_file

from quantloader import inspect
from quantloader.hosts.comfyui.file_kinds import check_text_encoders
from quantloader.loaders.errors import CheckpointError
from quantloader.loaders.quantize.integer import LABELS, kitchen_runs
from quantloader.loaders.quantize_formats import ON_LOAD
from quantloader.nodes.loaders import FILE_INPUTS, CheckpointLoader, ModelLoader, TextEncoderLoader
from quantloader.nodes.reports import preview
from quantloader.nodes.widgets import format_advice
from support import models, narrow_encoders
from support.diffusers_names import to_diffusers
from support.emulator import B200, H100, RTX_20, RTX_30, RTX_40, RTX_50, emulate
from support.encoder_table import ENCODERS
from support.probe_nodes.tiny_encoders import build_tiny


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def open_clip():
    named = convert_text_enc_state_dict_v20(prefixed("clip_g.transformer.", models.clip_l()))
    return {key.removeprefix("clip_g."): tensor.clone() for key, tensor in named.items()}


def flux_controlnet():
    copied = {key: tensor for key, tensor in models.flux().items() if not key.startswith(("single", "final"))}
    return copied | {"controlnet_blocks.0.weight": torch.ones(128, 128)}


FILES = {
    "model": lambda: models.wan(blocks=1),
    "diffusers-model": lambda: to_diffusers(models.flux()),
    "checkpoint": lambda: prefixed("model.diffusion_model.", models.wan(blocks=1)),
    "clip": models.clip_l,
    "open-clip": open_clip,
    "ltx-projection": lambda: {"text_embedding_projection.aggregate_embed.weight": torch.ones(8, 8)},
    "clip-vision": lambda: {"vision_model.encoder.layers.0.mlp.fc1.weight": torch.ones(8, 8)},
    "controlnet": flux_controlnet,
    "lora": lambda: models.lora(models.wan(blocks=1)),
    "vae": lambda: {"decoder.conv_in.weight": torch.ones(8, 4, 3, 3)},
    "upscaler": lambda: {"model.0.weight": torch.ones(64, 3, 3, 3), "model.1.sub.0.RDB1.conv1.0.bias": torch.ones(32)},
}
LOADS = {
    ModelLoader: {"model", "diffusers-model", "checkpoint"},
    CheckpointLoader: {"checkpoint"},
    TextEncoderLoader: {"clip", "open-clip"},
}


@pytest.fixture
def put(tmp_path, monkeypatch, like_a_prompt):
    """Saves a file where every loader lists it."""
    monkeypatch.setattr(comfy.sd.CLIP, "__init__", build_tiny)
    for folder in ("diffusion_models", "checkpoints", "text_encoders"):
        monkeypatch.setitem(folder_paths.folder_names_and_paths, folder, ([str(tmp_path)], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})

    def save(name, tensors):
        save_file(tensors, tmp_path / f"{name}.safetensors")
        return f"{name}.safetensors"

    return save


@pytest.mark.parametrize("kind", FILES)
def test_a_preview_is_red_for_just_the_files_that_fail_to_load(put, kind):
    name = put(kind, FILES[kind]())
    for loader, loadable in LOADS.items():
        type = loader.define_schema().node_id
        inputs = {next(iter(FILE_INPUTS[type])): name}
        if loader is TextEncoderLoader:
            inputs["type"] = "stable_diffusion"
        answer = preview(type, inputs)
        if kind in loadable:
            assert answer["report"]["warnings"] == [] and loader.execute(**inputs).result[0], type
        else:
            assert answer["error"]["remedy"], type
            with pytest.raises(CheckpointError):
                loader.execute(**inputs)
    assert ("report" in preview("QuantLoaderWanVideoModel", {"model": name})) == (kind in ("model", "checkpoint"))


def test_an_unknown_language_model_is_amber_and_hunyuans_bert_is_not(put):
    def warnings(name, tensors):
        inputs = {"clip_name": put(name, tensors | {"words.weight": torch.ones(47020, 2)})}
        return [each["message"] for each in preview("QuantLoaderTextEncoder", inputs)["report"]["warnings"]]

    assert warnings("gpt", {}) == ["ComfyUI does not recognise gpt.safetensors, so it will probably not load."]
    assert warnings("bert", {"bert.encoder.layer.0.attention.self.query.weight": torch.ones(8, 8)}) == []


@pytest.mark.release
@pytest.mark.parametrize("name", ENCODERS)
def test_no_encoder_that_comfyui_loads_is_refused_or_doubted(name):
    """At their published sizes, so only as headers."""
    states = narrow_encoders.named(ENCODERS[name], narrow_encoders.empty_files(ENCODERS[name]))
    headers = [SimpleNamespace(path=name, tensors=state, layers={}, kitchen_layers={}) for state in states]
    assert check_text_encoders(headers) == []


INT8_AND_SMALLER = ["int8-convrot", *(["w6a8"] if kitchen_runs("w6a8") else []), "w4a8"]


@pytest.mark.parametrize(
    ("gpu", "kitchen_cuda", "formats", "kernels"),
    [
        (RTX_20, True, ["fp8-tensor", "nvfp4"], ["exact", "exact"]),
        (RTX_30, True, INT8_AND_SMALLER, ["int8"] * len(INT8_AND_SMALLER)),
        (RTX_40, True, INT8_AND_SMALLER, ["int8"] * len(INT8_AND_SMALLER)),
        (RTX_50, True, ["int8-convrot", "nvfp4"], ["int8", "nvfp4"]),
        (RTX_30, False, ["fp8-tensor", "nvfp4"], ["exact", "exact"]),
        (RTX_40, False, ["fp8-tensor", "nvfp4"], ["fp8-rowwise", "exact"]),
        (RTX_50, False, ["fp8-tensor", "nvfp4"], ["fp8-mx", "nvfp4"]),
        (H100, True, ["fp8-tensor", "nvfp4"], ["fp8-rowwise", "exact"]),
        (B200, True, ["fp8-tensor", "nvfp4"], ["fp8-scaled", "nvfp4"]),
    ],
)
def test_the_advice_names_the_formats_that_the_table_runs_fast(put, tmp_path, gpu, kitchen_cuda, formats, kernels):
    path = tmp_path / put("float", models.wan(dim=256, blocks=1))
    with emulate(gpu, triton=False, kitchen_cuda=kitchen_cuda):
        advice = format_advice()
        # The table has no row for ComfyUI's integer formats. They have the GEMM that `int8` gives an FP8 file.
        assert [kernel_of(path, "fp8-tensor" if each in LABELS else each) for each in formats] == kernels
    assert [word for word in re.findall(r"[\w-]+", advice) if word in ON_LOAD] == formats
    assert ("mainly saves memory" in advice) == (set(kernels) == {"exact"})
    assert ("most speed" in advice) == ("nvfp4" in kernels)
    assert ("slower" in advice) == (kernels[0] != kernels[-1] == "exact")


def kernel_of(path, quantize, activations="auto"):
    layers = inspect(path, device="cpu", quantize=quantize, activations=activations).layers
    return next(layer.route for layer in layers if layer.name == "blocks.0.ffn.0")


@pytest.mark.parametrize("gpu", [RTX_30, RTX_40, RTX_50])
def test_the_activations_that_are_said_to_rule_out_int8_do(put, tmp_path, gpu):
    name = put("float", models.wan(dim=256, blocks=1))
    with emulate(gpu, triton=False):
        assert kernel_of(tmp_path / name, "fp8-tensor") == "int8"
        for value in ("per-token", "per-tensor", "static"):
            (note,) = preview("QuantLoaderModel", {"unet_name": name, "activations": value})["notes"]
            assert ("rules out" in note) == (kernel_of(tmp_path / name, "fp8-tensor", value) != "int8")
