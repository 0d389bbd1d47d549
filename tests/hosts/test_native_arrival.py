"""Every layer arrives: each format in each architecture, under each set of names, against a float twin."""

from functools import partial

import comfy.model_detection
import comfy.ops
import comfy.sd
import pytest
import torch
from comfy.weight_adapter import LoRAAdapter
from safetensors.torch import load_file

from quantloader.hosts.comfyui.loading import load_checkpoint
from quantloader.hosts.comfyui.storage import quantized_modules
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from support import models
from support.architectures import narrow
from support.encoder_table import open_clip
from support.native import load
from support.native_product import (
    DIFFUSERS_TABLES,
    FORMATS,
    from_diffusers,
    to_diffusers,
    write,
)
from support.probe_nodes.tiny_encoders import CONFIGS, build_tiny, detect_tiny
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

EXACT = Options(matmul="exact")
PREFIX = "model.diffusion_model."
NAMED_MODELS = [
    *(f"{name}, {names}" for names in ("own names", "prefixed") for name in narrow.MODELS),
    *(f"{name}, diffusers" for name in DIFFUSERS_TABLES),
]
SLOW = ("anima", "wan_humo", "wan_animate", "ltx2.3")
# In CI, each other architecture comes once under its own names, and every other set of names in an integer format.
IN_CI = [
    *(
        (f"{name}, own names", FORMATS[index % len(FORMATS)])
        for index, name in enumerate(narrow.MODELS)
        if name not in SLOW
    ),
    *((f"{name}, diffusers", "int8-convrot") for name in DIFFUSERS_TABLES),
    ("z_image, diffusers", "w4a4"),
    ("flux, diffusers", "nvfp4"),
    ("wan, prefixed", "int8"),
    ("hidream, own names", "int8-convrot"),  # Its routers are bare parameters.
]


def narrow_state(name, folder):
    narrow.write(name, folder / "source.safetensors")
    return load_file(folder / "source.safetensors")


def loras_for(patcher):
    """One for each module that stayed packed, a tenth of its weight in size."""
    generator, loras = torch.Generator().manual_seed(0), {}
    for key, module in quantized_modules(patcher.model).items():
        (rows, columns), size = module.built_shape, module.values(module.weight, torch.float32).square().mean().sqrt()
        up, down = (torch.randn(*shape, generator=generator) for shape in ((rows, 2), (2, columns)))
        loras[key] = LoRAAdapter(set(), (up * size / 14, down, None, None, None, None))
    return loras


def assert_alike(ours, twin, patcher, run):
    """Without LoRAs and with them."""
    plain, twin_plain, loras = run(ours), run(twin), loras_for(patcher)
    assert relative_error(plain, twin_plain) < 1e-3
    ours, twin = ours.clone(), twin.clone()
    assert len(ours.add_patches(loras)) == len(twin.add_patches(loras)) == len(loras) > 0
    assert relative_error(run(ours) - plain, run(twin) - twin_plain) < 0.01
    return loras


@pytest.mark.parametrize(
    ("model", "format"),
    [
        pytest.param(model, format, marks=() if (model, format) in IN_CI else pytest.mark.release)
        for model in NAMED_MODELS
        for format in FORMATS
        if not (model.startswith("boogu") and format == "svdquant")  # The writer takes none of its 240-wide layers.
    ],
)
def test_a_diffusion_model(tmp_path, monkeypatch, model, format):
    name, names = model.split(", ")
    if model == "sdxl, diffusers":  # ComfyUI knows these only at their published sizes.
        config = narrow.MODELS[name]["config"]
        monkeypatch.setattr(comfy.model_detection, "unet_config_from_diffusers_unet", lambda *_: dict(config))
    with narrow.narrowed(name):
        source, metadata = narrow_state(name, tmp_path), narrow.metadata(name)
        state = to_diffusers(name, source) if names == "diffusers" else source
        prefix = PREFIX if names == "prefixed" else ""
        state = {prefix + key: value for key, value in state.items()}
        path, values, keys = write(tmp_path / "model", state, format, metadata)
        values = from_diffusers(name, values, source) if names == "diffusers" else values
        twin = comfy.sd.load_diffusion_model_state_dict(values, metadata=metadata)
        ours = load(path, matmul="exact")
        if names == "prefixed":  # From here on, it is the same model as under its own names.
            assert relative_error(narrow.sample(ours, name), narrow.sample(twin, name)) < 1e-3
            loras = {}
        else:
            loras = assert_alike(ours, twin, ours, partial(narrow.sample, name=name))
    report = latest_report(str(path), EXACT)
    assert report.loras == ({"side branch": len(loras)} if loras else {})
    of_speed_alone = ("expanded to 16 or 32 bits", "loaded unquantized")
    assert not [each for each in report.warnings if not any(words in each.message for words in of_speed_alone)]
    if names == "diffusers":  # Parts whose smoothing, codebook or format differs cannot share one packed weight.
        assert not report.warnings or format not in ("fp8-tensor", "int8-convrot", "nvfp4")
    elif not report.warnings:
        assert len(quantized_modules(ours.model)) == len(keys)
    for file in tmp_path.iterdir():
        file.unlink()


@pytest.fixture
def tiny_encoders(monkeypatch):
    monkeypatch.setattr(comfy.sd.CLIP, "__init__", build_tiny)
    monkeypatch.setattr(comfy.sd, "detect_te_model", detect_tiny)
    monkeypatch.setattr(comfy.sd.model_management.args, "fp32_text_enc", True)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "projection_dim": 64}
    for name in ("clip_l", "clip_g"):
        monkeypatch.setitem(CONFIGS, f"{name}_model_config", sizes | {"num_hidden_layers": 3})


def shallow_clip():
    return {key: value for key, value in models.clip_l().items() if ".layers." not in key or int(key.split(".")[3]) < 3}


def encode(clip):
    return clip.encode_from_tokens(clip.tokenize("a red fox in the snow"))


@pytest.mark.parametrize(
    "format", [pytest.param(each, marks=() if each == "int8-convrot" else pytest.mark.release) for each in FORMATS[:-1]]
)
def test_an_all_in_one_sdxl(tmp_path, tiny_encoders, format):
    with narrow.narrowed("sdxl"):
        parts = {PREFIX: narrow_state("sdxl", tmp_path), "conditioner.embedders.1.model.": open_clip(shallow_clip())}
        parts["conditioner.embedders.0.transformer."] = shallow_clip()
        state = {prefix + key: value for prefix, part in parts.items() for key, value in part.items()}
        path, values, _ = write(tmp_path / "checkpoint", state, format)
        model, clip, _ = load_checkpoint(str(path), EXACT, ["model", "clip"])
        twin_model, twin_clip, *_ = comfy.sd.load_state_dict_guess_config(values, output_vae=False)
    assert_alike(model, twin_model, model, partial(narrow.sample, name="sdxl"))
    assert_alike(clip, twin_clip, clip.patcher, encode)
