"""LoRAs merged by the converter, against the weights that ComfyUI's Load LoRA gives."""

import comfy.lora
import comfy.model_detection
import comfy.sd
import pytest
import torch

from quantloader import CheckpointError
from quantloader.convert import convert
from quantloader.hosts.comfyui.lora_merging import merge_as_comfyui
from support import models
from support.architectures import narrow
from support.conversion import decibels, float_state, saved

pytestmark = pytest.mark.usefixtures("like_a_prompt")

AS_THE_NODE = {"host_merger": merge_as_comfyui, "allow_unmatched": True}


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))) / 8


def as_load_lora(source, loras):
    """The model's tensors that change, by the file's keys."""
    model = comfy.sd.load_diffusion_model(str(source))
    for lora, strength in loras:
        model = comfy.sd.load_lora_for_models(model, None, dict(lora), strength, 0)[0]
    state = model.model.state_dict()
    return {
        key.removeprefix("diffusion_model."): comfy.lora.calculate_weight(patches, state[key].float().clone(), key)
        for key, patches in model.patches.items()
    }


def merge(source, loras, **options):
    paths = [(saved(source.with_name(f"lora{n}.safetensors"), lora), s) for n, (lora, s) in enumerate(loras)]
    result = convert(source, source.with_name("merged.safetensors"), "same", loras=paths, overwrite=True, **options)
    return result, float_state(result.path)


def assert_as_load_lora(source, loras, prefix="", **options):
    expected, before = as_load_lora(source, loras), float_state(source)
    result, merged = merge(source, loras, **options)
    assert expected and merged.keys() == before.keys()
    for key, tensor in merged.items():
        assert decibels(tensor, expected.get(key.removeprefix(prefix), before[key])) > 50, key  # BF16's rounding.
    return result


@pytest.mark.parametrize(
    ("name", "style"),
    [
        ("z_image", "transformer."),
        ("flux2", "transformer."),
        ("krea2", "transformer."),
        ("sd3.5", "transformer."),
        ("sdxl", "unet."),
        pytest.param("sdxl", "lycoris_", marks=pytest.mark.release),
    ],
)
def test_diffusers_names(tmp_path, name, style):
    source, lora, taken = tmp_path / "source.safetensors", {}, set()
    with narrow.narrowed(name):
        narrow.write(name, source)
        model = comfy.sd.load_diffusion_model(str(source)).model
        state = model.state_dict()
        for alias, target in comfy.lora.model_lora_keys_unet(model, {}).items():
            key, offset = (target, None) if isinstance(target, str) else target[:2]
            is_new = (key, offset) not in taken and "proj_mlp" not in alias
            if alias.startswith(style) and is_new and key in state and state[key].dim() > 1:
                taken.add((key, offset))
                shape = (state[key] if offset is None else state[key].narrow(*offset)).shape
                lora[f"{alias}.lora_B.weight"] = noise(shape[0], 2, *[1] * (len(shape) - 2)) * (1 + len(lora) % 7)
                lora[f"{alias}.lora_A.weight"] = noise(2, *shape[1:])
        for options in ({}, AS_THE_NODE):
            assert not assert_as_load_lora(source, [(lora, 0.7)], **options).unmatched_keys


@pytest.fixture
def wan(tmp_path):
    return saved(tmp_path / "wan.safetensors", models.wan(text=64))


@pytest.fixture(autouse=True)
def narrow_text(monkeypatch):
    """Spares each Wan a text layer that is larger than all the rest."""
    detect = comfy.model_detection.detect_unet_config

    def detected(*args, **kwargs):
        config = detect(*args, **kwargs)
        return config | {"text_dim": 64} if config and config.get("image_model") == "wan2.1" else config

    monkeypatch.setattr(comfy.model_detection, "detect_unet_config", detected)


@pytest.mark.parametrize("options", [{}, AS_THE_NODE], ids=["command", "node"])
def test_an_i2v_lora_on_a_t2v_model(wan, options):
    extra = {
        "diffusion_model.blocks.0.cross_attn.k_img.lora_up.weight": noise(128, 2),
        "diffusion_model.blocks.0.cross_attn.k_img.lora_down.weight": noise(2, 128),
        "diffusion_model.img_emb.proj.0.diff_b": noise(1280),
        "diffusion_model.patch_embedding.diff": noise(128, 36, 1, 2, 2),
    }
    result = assert_as_load_lora(wan, [(models.lora(models.wan(text=64), 0.3) | extra, 1.0)], **options)
    assert len(result.unmatched_keys["lora0.safetensors"]) == 4
    assert all(word in str(result) for word in ("k_img.lora_up", "img_emb", "patch_embedding"))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_the_node_takes_every_kind_in_order(tmp_path, monkeypatch, prefix):
    monkeypatch.setattr("quantloader.loaders.quantize.values._ELEMENTS_AT_ONCE", 100 * 128)
    source = saved(tmp_path / "wan.safetensors", {prefix + k: v for k, v in models.wan(text=64).items()})
    layer = "diffusion_model.blocks.0.ffn.0"
    dora = models.lora(models.wan(text=64), 0.3, layers=["blocks.0.ffn.0"]) | {f"{layer}.dora_scale": 1 + noise(256, 1)}
    lokr = {f"{layer}.lokr_w1": noise(4, 4), f"{layer}.lokr_w2": noise(64, 32), "lora_te_x.alpha": torch.tensor(1.0)}
    loha = {f"{layer}.hada_w{n}_a": noise(256, 2 + n) for n in (1, 2)}
    loha |= {f"{layer}.hada_w{n}_b": noise(2 + n, 128) for n in (1, 2)}
    loha["diffusion_model.blocks.1.norm3.set_weight"] = noise(128)
    result = assert_as_load_lora(source, [(lokr, 2.0), (dora, 0.8), (loha, 9.0)], prefix, **AS_THE_NODE)
    assert result.unmatched_keys == {"lora0.safetensors": ["lora_te_x.alpha"]}


def test_the_node_still_takes_names_that_only_we_know(wan):
    up, down = noise(128, 2), noise(2, 128)
    lora = {"transformer.blocks.0.attn1.to_q.lora_B.weight": up, "transformer.blocks.0.attn1.to_q.lora_A.weight": down}
    result, merged = merge(wan, [(lora, 1.0)], **AS_THE_NODE)
    key = "blocks.0.self_attn.q.weight"
    assert not result.unmatched_keys and decibels(merged[key], float_state(wan)[key] + up @ down) > 110
    with pytest.raises(CheckpointError, match="none fits a layer"):
        merge(wan, [({"other.lora_A.weight": down, "other.lora_B.weight": up}, 1.0)], **AS_THE_NODE)


def test_the_node_honours_an_alpha_in_the_header(wan):
    up, down, names = noise(128, 4), noise(4, 128), ("blocks.0.self_attn.q", "blocks.1.attn1.to_q", "blocks.7.ffn.0")
    lora = {
        f"diffusion_model.{name}.lora_{part}.weight": each.clone()
        for name in names
        for part, each in (("B", up), ("A", down))
    }
    path = saved(wan.with_name("lora.safetensors"), lora, {"lora_adapter_metadata": '{"lora_alpha": 16, "r": 4}'})
    result = convert(wan, wan.with_name("merged.safetensors"), "same", loras=[path], **AS_THE_NODE)
    assert result.unmatched_keys == {"lora.safetensors": sorted(key for key in lora if "blocks.7" in key)}
    for key in ("blocks.0.self_attn.q.weight", "blocks.1.self_attn.q.weight"):  # ComfyUI knows only the first name.
        assert decibels(float_state(result.path)[key], float_state(wan)[key] + 4 * up @ down) > 110


def test_a_control_lora_widens_the_first_layer(tmp_path):
    state = models.flux()
    lora = {"img_in.lora_A.weight": noise(2, 128), "img_in.lora_B.weight": noise(128, 2)}
    lora["single_blocks.0.norm.key_norm.scale"] = 1 + noise(128)
    source = saved(tmp_path / "flux.safetensors", state)
    expected, (_, merged) = as_load_lora(source, [(lora, 1.0)]), merge(source, [(lora, 1.0)], **AS_THE_NODE)
    assert merged["img_in.weight"].shape == (128, 128)
    assert decibels(merged["img_in.weight"], expected["img_in.weight"]) > 110
    assert torch.equal(merged["single_blocks.0.norm.key_norm.scale"], lora["single_blocks.0.norm.key_norm.scale"])


def test_the_node_merges_into_a_checkpoints_text_encoders(tmp_path):
    source = tmp_path / "sdxl.safetensors"
    clip_l = "conditioner.embedders.0.transformer.text_model.encoder.layers.0.mlp.fc1.weight"
    clip_g = "conditioner.embedders.1.model.transformer.resblocks.0.attn.in_proj_weight"  # ComfyUI splits this one.
    up, down, lora = noise(64, 2), noise(2, 96), {}
    for name in ("te1_text_model_encoder_layers_0_mlp_fc1", "te2_text_model_encoder_layers_0_self_attn_k_proj"):
        lora |= {f"lora_{name}.lora_up.weight": up.clone(), f"lora_{name}.lora_down.weight": down.clone()}
    with narrow.narrowed("sdxl"):
        narrow.write("sdxl", source)
        state = {f"model.diffusion_model.{key}": tensor for key, tensor in float_state(source).items()}
        state |= {clip_l: noise(64, 96), clip_g: noise(192, 96)}
        result, merged = merge(saved(tmp_path / "checkpoint.safetensors", state), [(lora, 0.5)], **AS_THE_NODE)
    state[clip_l] += up @ down / 2
    state[clip_g][64:128] += up @ down / 2
    assert not result.unmatched_keys and all(decibels(merged[key], state[key]) > 110 for key in (clip_l, clip_g))
