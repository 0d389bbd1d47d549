"""Diffusers-named checkpoints under the original names. Diffusers' own converters are the truth."""

import pytest
import torch
from safetensors.torch import save_file

from quantloader import CheckpointError, load_model
from quantloader.convert import convert
from quantloader.loaders.families.renaming import native_names
from quantloader.loaders.quantize_formats import AS_IS
from quantloader.loaders.reading.reader import read_checkpoint
from support import dialect_writers as writers
from support import models, reference
from support.diffusers_names import from_diffusers, to_diffusers
from support.reading import assert_values, randn, values_of

Q, K, V = (f"transformer_blocks.0.attn.to_{part}" for part in "qkv")
QKV = "double_blocks.0.img_attn.qkv"


def renamed(folder, tensors, prefix=""):
    save_file({prefix + key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return native_names(read_checkpoint(folder / "model.safetensors"))


def assert_same(actual, expected):
    assert set(actual) == set(expected)
    assert [key for key in expected if not torch.equal(actual[key], expected[key])] == []


@pytest.mark.parametrize("model", [models.wan(text=64), models.flux()], ids=["wan", "flux"])
@pytest.mark.parametrize("producer", [name for name in writers.PRODUCERS if name.startswith(("modelopt", "torchao"))])
def test_exports_stay_packed_under_the_original_names(tmp_path, producer, model):
    path, twin = writers.PRODUCERS[producer](model, tmp_path)
    checkpoint = assert_values(native_names(read_checkpoint(path)), twin)
    assert set(values_of(checkpoint)) == set(model) and set(checkpoint.layers) == set(reference.block_layers(model))
    assert all(spec.load().scheme == spec.scheme for spec in checkpoint.layers.values()) and not checkpoint.warnings


@pytest.mark.parametrize(("prefix", "kept"), [("model.diffusion_model.",) * 2, ("transformer.", "")])
def test_prefixes(tmp_path, prefix, kept):
    model = models.wan(text=64)
    assert_same(values_of(renamed(tmp_path, to_diffusers(model), prefix)), {kept + k: t for k, t in model.items()})


def test_original_names_are_left_alone(tmp_path):
    checkpoint = read_checkpoint(writers.PRODUCERS["comfyui"](models.flux(), tmp_path)[0])
    assert native_names(checkpoint) is checkpoint


@pytest.mark.parametrize("format", reference.WRITERS)
def test_fluxs_final_modulation_is_swapped_while_packed(tmp_path, format):
    model = models.flux()
    tensors, twin = reference.quantize_state(to_diffusers(model), [reference.WRITERS[format]], ["norm_out.linear"])
    assert list(assert_values(renamed(tmp_path, tensors), from_diffusers(twin, model)).layers) == [
        "final_layer.adaLN_modulation.1"
    ]


def unquantized(weight):
    return {"weight": weight}, weight


@pytest.mark.parametrize("other", [reference.comfy_fp8, unquantized, reference.smoothed_nvfp4])
def test_parts_that_cannot_share_a_layout_are_decoded_with_a_warning(tmp_path, other):
    model = models.flux()
    tensors, twin = reference.quantize_state(to_diffusers(model), [reference.comfy_nvfp4, other], [Q, K, V])
    checkpoint = assert_values(renamed(tmp_path, tensors), from_diffusers(twin, model))
    assert set(checkpoint.tensors) == set(model) and QKV in checkpoint.warnings[0].message


def test_parts_that_are_smoothed_alike_stay_packed(tmp_path):
    model = models.flux()
    tensors, twin = reference.quantize_state(to_diffusers(model), [reference.smoothed_nvfp4], [Q, K, V])
    checkpoint = renamed(tmp_path, tensors)
    values = values_of(checkpoint)
    assert list(checkpoint.layers) == [QKV]
    expected = from_diffusers(twin, model)[f"{QKV}.weight"]
    torch.testing.assert_close(values[f"{QKV}.weight"] * values[f"{QKV}.pre_quant_scale"], expected)


@pytest.mark.parametrize("missing", [["weight"], ["bias"], ["weight", "bias"]])
def test_a_missing_part_is_named(tmp_path, missing):
    gone = [f"{K}.{suffix}" for suffix in missing]
    with pytest.raises(CheckpointError, match=QKV):
        renamed(tmp_path, {key: tensor for key, tensor in to_diffusers(models.flux()).items() if key not in gone})


WAN = {"num_attention_heads": 2, "attention_head_dim": 8, "text_dim": 8, "ffn_dim": 24, "num_layers": 2}
WAN_IMAGE = WAN | {"image_dim": 12, "added_kv_proj_dim": 16}
FLUX = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 8}
DIFFUSERS_MODELS = {
    "t2v": ("WanTransformer3DModel", WAN, "wan"),
    "i2v": ("WanTransformer3DModel", WAN_IMAGE, "wan"),
    "5b": ("WanTransformer3DModel", WAN | {"in_channels": 48, "out_channels": 48}, "wan"),
    "vace": ("WanVACETransformer3DModel", WAN | {"vace_layers": [0, 1]}, "wan"),
    "animate": (
        "WanAnimateTransformer3DModel",
        WAN_IMAGE
        | {"motion_encoder_channel_sizes": {str(2**n): 4 for n in range(2, 10)}, "motion_style_dim": 8}
        | {"motion_dim": 4, "motion_encoder_dim": 8, "face_encoder_hidden_dim": 8, "inject_face_latents_blocks": 1},
        "wan",
    ),
    "flux2": ("Flux2Transformer2DModel", FLUX, "flux2"),
}


@pytest.mark.parametrize("name", DIFFUSERS_MODELS)
def test_diffusers_converts_the_original_names_back(tmp_path, name):
    diffusers = pytest.importorskip("diffusers")
    from diffusers.loaders import single_file_utils

    class_name, config, family = DIFFUSERS_MODELS[name]
    if not hasattr(diffusers, class_name):
        pytest.skip(f"this diffusers has no {class_name}")
    model = getattr(diffusers, class_name)(**config).state_dict()
    state = {key: randn(*tensor.shape, seed=seed) for seed, (key, tensor) in enumerate(model.items())}
    original = values_of(renamed(tmp_path, state))
    # Its converter would pass over a key that kept diffusers' name.
    shared = ("patch_embedding", "vace_patch", "pose_patch", "face_encoder.out_proj", "face_encoder.padding_tokens")
    assert [key for key in original if key in state and not key.startswith(shared)] == []
    convert = getattr(
        single_file_utils, f"convert_{family}_transformer{'_checkpoint' * (family != 'wan')}_to_diffusers"
    )
    assert_same(convert({key: tensor for key, tensor in original.items() if not key.endswith(".kernel")}), state)


def test_the_test_writers_use_diffusers_own_names():
    diffusers = pytest.importorskip("diffusers")
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    assert_same(to_diffusers(models.wan(text=8)), convert_wan_transformer_to_diffusers(models.wan(text=8)))
    sizes = {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    diffusers.FluxTransformer2DModel(**FLUX | sizes).load_state_dict(to_diffusers(models.flux()))


@pytest.mark.parametrize("name", DIFFUSERS_MODELS)
def test_load_model_gives_diffusers_its_own_names_back(tmp_path, name):
    class_name, config, _ = DIFFUSERS_MODELS[name]
    source, model = (getattr(pytest.importorskip("diffusers"), class_name)(**config) for _ in range(2))
    state = {key: torch.randn_like(tensor) for key, tensor in source.state_dict().items()}
    save_file(state, tmp_path / "diffusers.safetensors")
    convert(tmp_path / "diffusers.safetensors", tmp_path / "original.safetensors", format=AS_IS)
    assert "load under diffusers' names" in load_model(model, tmp_path / "original.safetensors").evidence[-1]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "shares_folder", "is_its_config"),
    [("diffusion_pytorch_model", True, True), ("qwen_edit", False, True), ("qwen_edit", True, False)],
)
def test_a_config_in_a_shared_folder_does_not_change_another_model(tmp_path, name, shares_folder, is_its_config):
    layers = ("proj_out", "transformer_blocks.0.img_mlp.net.2", "transformer_blocks.0.img_mod.1")
    state = {f"{layer}.weight": torch.ones(8, 8) for layer in layers} | {"txt_norm.weight": torch.ones(8)}
    for each in (name, "other")[: 1 + shares_folder]:
        save_file(state, tmp_path / f"{each}.safetensors")
    (tmp_path / "config.json").write_text('{"_class_name": "QwenImageTransformer2DModel", "zero_cond_t": true}')
    checkpoint = native_names(read_checkpoint(tmp_path / f"{name}.safetensors"))
    assert ("__index_timestep_zero__" in checkpoint.tensors) == is_its_config
