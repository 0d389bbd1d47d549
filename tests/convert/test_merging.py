import json

import pytest
import torch

import quantloader
from quantloader.convert import convert
from support import models, reference
from support.conversion import decibels, float_state, saved, small_wan

STYLES = {
    "comfyui": lambda key: key,
    "peft": lambda key: key.replace("lora_down", "lora_A").replace("lora_up", "lora_B"),
    "peft with adapter": lambda key: (
        key.replace("diffusion_model", "base_model.model").replace("_down", "_A.default").replace("_up", "_B.default")
    ),
    "kohya": lambda key: "lora_unet_" + key.removeprefix("diffusion_model.").replace(".", "_", 3),
    "diffusers": lambda key: (
        key.replace("diffusion_model", "transformer")
        .replace("self_attn.o", "attn1.to_out.0")
        .replace("cross_attn.o", "attn2.to_out.0")
        .replace("self_attn.", "attn1.to_")
        .replace("cross_attn.", "attn2.to_")
        .replace("ffn.0", "ffn.net.0.proj")
        .replace("ffn.2", "ffn.net.2")
    ),
}


def change(lora, name):
    up, down = (lora[f"diffusion_model.{name}.lora_{part}.weight"] for part in ("up", "down"))
    return up @ down * lora.get(f"diffusion_model.{name}.alpha", len(down)) / len(down)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("style", STYLES)
def test_key_styles(tmp_path, out, style, prefix):
    state = models.wan(text=64)
    lora = models.lora(state, share=0.3, alpha=2)
    source = saved(tmp_path / "wan.safetensors", {prefix + key: tensor for key, tensor in state.items()})
    path = saved(tmp_path / "lora.safetensors", {STYLES[style](key): tensor for key, tensor in lora.items()})
    assert convert(source, out, "same", loras=[(path, 0.5), (path, -2)]).merged_tensors == 20
    merged = float_state(out)
    for name in reference.block_layers(state):
        assert decibels(merged[f"{prefix}{name}.weight"], state[f"{name}.weight"] - 1.5 * change(lora, name)) > 110


def test_a_diffusers_lora_lands_in_the_right_rows_of_flux(tmp_path, out, monkeypatch):
    monkeypatch.setattr("quantloader.loaders.quantize.values._ELEMENTS_AT_ONCE", 100 * 128)
    state, lora = models.flux(), {}
    expected = {key: tensor.clone() for key, tensor in state.items()}
    for theirs, ours, rows in (
        ("transformer_blocks.0.attn.to_k", "double_blocks.0.img_attn.qkv", range(128, 256)),
        ("transformer_blocks.0.attn.add_v_proj", "double_blocks.0.txt_attn.qkv", range(256, 384)),
        ("single_transformer_blocks.0.attn.to_q", "single_blocks.0.linear1", range(128)),
        ("single_transformer_blocks.0.proj_mlp", "single_blocks.0.linear1", range(384, 896)),
        ("norm_out.linear", "final_layer.adaLN_modulation.1", [*range(128, 256), *range(128)]),
    ):
        up, down = torch.randn(len(rows), 2), torch.randn(2, 128)
        lora |= {f"transformer.{theirs}.lora_B.weight": up, f"transformer.{theirs}.lora_A.weight": down}
        expected[f"{ours}.weight"][list(rows)] += up @ down
    paths = [saved(tmp_path / f"{name}.safetensors", tensors) for name, tensors in (("flux", state), ("lora", lora))]
    convert(paths[0], out, "same", loras=paths[1:])
    assert all(decibels(tensor, expected[key]) > 110 for key, tensor in float_state(out).items())


def test_differences_and_unquantized_layers_are_merged_too(wan, tmp_path, out):
    state = {key: tensor.float() for key, tensor in small_wan().items()}
    lora = models.lora(state, share=0.5, layers=["head.head", "blocks.0.ffn.0"])
    changes = {f"{name}.weight": change(lora, name) for name in ("head.head", "blocks.0.ffn.0")}
    for theirs, ours in {
        "blocks.0.ffn.0.diff_b": "blocks.0.ffn.0.bias",
        "blocks.1.norm3.diff": "blocks.1.norm3.weight",
        "blocks.1.diff_m": "blocks.1.modulation",
        "patch_embedding.diff": "patch_embedding.weight",
    }.items():
        changes[ours] = lora[f"diffusion_model.{theirs}"] = torch.randn_like(state[ours])
    convert(wan, out, "fp8-block", loras=[saved(tmp_path / "lora.safetensors", lora)])
    merged = float_state(out)
    assert all(decibels(merged[key], state[key] + delta) > 33 for key, delta in changes.items())


@pytest.mark.parametrize(
    ("writer", "format"),
    [
        (None, "nvfp4"),
        (reference.comfy_nvfp4, "nvfp4"),
        (reference.smoothed_nvfp4, "same"),
        (reference.comfy_fp8, "fp8-tensor"),
        (reference.plain_fp8, "mxfp8"),
        (reference.musubi_block, "fp8-tensor"),
    ],
)
def test_rounding_does_not_erase_a_small_lora(tmp_path, out, writer, format):
    state = models.wan(text=64, blocks=4)
    lora = models.lora(state, share=0.01)
    source = saved(tmp_path / "wan.safetensors", reference.quantize_state(state, [writer])[0] if writer else state)
    result = convert(source, out, format, loras=[saved(tmp_path / "lora.safetensors", lora)])
    assert ("before the LoRA was merged" in str(result)) == bool(writer)
    before, after, names = float_state(source), float_state(out), reference.block_layers(state)
    got = torch.cat([(after[f"{name}.weight"] - before[f"{name}.weight"]).flatten() for name in names])
    wanted = torch.cat([change(lora, name).flatten() for name in names])
    assert (got @ wanted / wanted.square().sum()).item() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("diffusion_model.blocks.0.ffn.0.dora_scale", torch.ones(256, 1), "dora_scale, cannot be merged"),
        ("diffusion_model.blocks.9.ffn.0.diff_b", torch.ones(256), r"blocks\.9.* cannot be merged"),
        ("diffusion_model.head.head.lora_up.weight", torch.ones(64, 4), "lora_up.weight, cannot be merged"),
        ("diffusion_model.blocks.0.ffn.0.lora_down.weight", torch.ones(4, 96), "does not fit"),
        ("diffusion_model.blocks.0.ffn.0.diff", torch.ones(128, 256), "does not fit"),
        ("diffusion_model.blocks.0.ffn.0.lora_down.weight", torch.full((4, 128), torch.nan), "NaN"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_an_error(wan, tmp_path, out, key, tensor, message):
    path = saved(tmp_path / "lora.safetensors", models.lora(models.wan(text=64)) | {key: tensor})
    with pytest.raises(quantloader.CheckpointError, match=rf"lora\.safetensors.*{message}"):
        convert(wan, out, "nvfp4", loras=[path])
    assert not out.exists()


def test_unmatched_keys_are_left_out_only_if_that_is_allowed(wan, tmp_path, out):
    lora = models.lora(models.wan(text=64, blocks=3), 0.5, layers=["blocks.0.ffn.0", "blocks.2.ffn.0"])
    path = saved(tmp_path / "lora.safetensors", lora)
    with pytest.raises(quantloader.CheckpointError, match="--allow-unmatched") as caught:
        convert(wan, out, "same", loras=[path])
    assert "made for" not in str(caught.value)
    result = convert(wan, out, "same", loras=[path], allow_unmatched=True)
    assert result.unmatched_keys == {"lora.safetensors": sorted(key for key in lora if "blocks.2" in key)}
    expected = small_wan()["blocks.0.ffn.0.weight"] + change(lora, "blocks.0.ffn.0")
    assert decibels(float_state(out)["blocks.0.ffn.0.weight"], expected) > 50

    saved(path, lora | {"diffusion_model.blocks.0.ffn.0.dora_scale": torch.ones(256, 1)})
    with pytest.raises(quantloader.CheckpointError, match="not a plain LoRA"):
        convert(wan, out, "same", loras=[path], allow_unmatched=True, overwrite=True)


@pytest.mark.parametrize("format", ["same", "nvfp4", "fp8-tensor"])
def test_a_zero_in_pre_quant_scale_is_no_damage(tmp_path, out, format):
    state, name = models.wan(text=64), "blocks.0.ffn.0"
    stored, _ = reference.quantize_state(state, [reference.smoothed_nvfp4])
    stored[f"{name}.pre_quant_scale"][5] = 0
    source, lora = saved(tmp_path / "wan.safetensors", stored), models.lora(state, 0.5, layers=[name])
    convert(source, out, format, loras=[saved(tmp_path / "lora.safetensors", lora)])
    assert decibels(float_state(out)[f"{name}.weight"], float_state(source)[f"{name}.weight"] + change(lora, name)) > 14


PEFT_LAYERS = ["blocks.0.ffn.0", "blocks.1.ffn.0"]
# PEFT's settings for a rank of 4, and the factor on up @ down that they give each of those layers.
PEFT_SETTINGS = [
    ({"lora_alpha": 4}, (1, 1)),
    ({"lora_alpha": 16}, (4, 4)),
    ({"lora_alpha": 4, "use_rslora": True}, (2, 2)),
    ({"lora_alpha": 2, "alpha_pattern": {r"^blocks\.1\..*": 12, "1.ffn": 40}}, (0.5, 3)),
]


def peft_lora(prefix):
    lora = models.lora(models.wan(text=64), 0.1, layers=PEFT_LAYERS)
    return lora, {STYLES["peft"](key).replace("diffusion_model.", prefix): each for key, each in lora.items()}


def merged_gains(wan, out, lora, path):
    result, before = convert(wan, out, "same", loras=[path], overwrite=True), small_wan()
    after, gains = float_state(out), []
    for name in PEFT_LAYERS:
        wanted = change(lora, name)
        gains.append(((after[f"{name}.weight"] - before[f"{name}.weight"]) * wanted).sum() / wanted.square().sum())
    assert not result.unmatched_keys
    return pytest.approx(torch.stack(gains).tolist(), rel=0.01), "the alpha that it was trained with" in str(result)


@pytest.mark.parametrize(("settings", "gains"), PEFT_SETTINGS)
@pytest.mark.parametrize("place", ["adapter_config.json", "a model's header", "a pipeline's header"])
def test_alpha_and_rslora_count_wherever_they_are_kept(wan, tmp_path, out, place, settings, gains):
    prefix = {"adapter_config.json": "base_model.model.", "a pipeline's header": "transformer."}.get(place, "")
    (lora, tensors), path = peft_lora(prefix), tmp_path / "lora" / "renamed.safetensors"
    if place == "adapter_config.json":
        saved(path, tensors).with_name(place).write_text(json.dumps(settings), encoding="utf-8-sig")
    else:
        saved(path, tensors, {"lora_adapter_metadata": json.dumps({prefix + k: v for k, v in settings.items()})})
    assert merged_gains(wan, out, lora, path) == (list(gains), gains != (1, 1))


@pytest.mark.parametrize(
    ("metadata", "beside"),
    [
        ({"alpha": "16"}, None),
        ({"network_alpha": "16.0"}, None),
        ({"adapter_config": '{"lora_alpha": 16}'}, None),
        ({"peft_config": '{"default": {"lora_alpha": 16}}'}, None),
        ({"lora_adapter_metadata": '{"transformer.lora_alpha": 16, "text_encoder.lora_alpha": 1}'}, None),
        (None, "optimizer.bin"),
        (None, "training_args.bin"),
    ],
)
def test_alpha_counts_in_a_lora_that_was_renamed_for_comfyui(wan, tmp_path, out, metadata, beside):
    lora, tensors = peft_lora("diffusion_model.")
    path = saved(tmp_path / "lora" / "my style.safetensors", tensors, metadata)
    if beside:
        path.with_name(beside).touch()
        path.with_name("adapter_config.json").write_text('{"lora_alpha": 16}')
    assert merged_gains(wan, out, lora, path) == ([4, 4], True)


@pytest.mark.parametrize(("alpha", "warnings"), [("16.0", 1), ("4.0", 0)])
def test_kohyas_alpha_without_its_tensors_is_in_the_factors_and_is_named(wan, tmp_path, out, alpha, warnings):
    lora, tensors = peft_lora("diffusion_model.")
    path = saved(tmp_path / "lora" / "converted.safetensors", tensors, {"ss_network_alpha": alpha})
    assert merged_gains(wan, out, lora, path) == ([1, 1], False)
    assert str(convert(wan, None, "same", loras=[path], dry_run=True)).count("an alpha of 16,") == warnings


def test_an_alpha_tensor_outranks_a_config_and_another_loras_config_does_not_count(wan, tmp_path, out):
    (lora, tensors), folder = peft_lora("base_model.model."), tmp_path / "loras"
    own = saved(
        folder / "adapter_model.safetensors", tensors | {f"base_model.model.{PEFT_LAYERS[0]}.alpha": torch.tensor(2)}
    )
    (folder / "adapter_config.json").write_text('{"lora_alpha": 8}')
    assert merged_gains(wan, out, lora, saved(folder / "other.safetensors", tensors)) == ([1, 1], False)
    assert "was not applied" in str(convert(wan, None, "same", loras=[folder / "other.safetensors"], dry_run=True))
    assert merged_gains(wan, out, lora, own) == ([0.5, 2], True)
    (folder / "adapter_config.json").write_text('{"lora_alpha": 12}')
    with pytest.raises(FileExistsError, match="another set of LoRAs"):
        convert(wan, out, "same", loras=[own], reuse=True)
    for damaged in ('{"lora_alpha": 8', '{"lora_alpha": NaN}', "[]", '{"lora_alpha": 8, "alpha_pattern": {"(": 1}}'):
        (folder / "adapter_config.json").write_text(damaged)
        with pytest.raises(quantloader.CheckpointError, match=r"alpha.*cannot be read from adapter_config\.json"):
            convert(wan, None, "same", loras=[own], dry_run=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lora_whose_download_stopped_is_refused(wan, tmp_path, dtype):
    lora = {key: each.to(dtype) for key, each in models.lora(models.wan(text=64), alpha=2).items()}
    whole = saved(tmp_path / "lora.safetensors", lora).read_bytes()
    for start, end in ((0.3, 1), (0.51, 1), (0.77, 1), (0.9, 1), (0.4, 0.6)):
        start, end = (round(share * len(whole)) for share in (start, end))
        (path := tmp_path / f"{start}.safetensors").write_bytes(whole[:start] + bytes(end - start) + whole[end:])
        with pytest.raises(quantloader.CheckpointError, match="download is unfinished"):
            convert(wan, None, "same", loras=[path], dry_run=True)


def test_a_loras_own_zeros_are_no_damage(wan, tmp_path):
    lora = models.lora(models.wan(text=64))
    for key, tensor in lora.items():
        if "blocks.1." in key or ("cross_attn" in key and "lora_up" in key):  # Switched off, and never trained.
            tensor.zero_()
        elif "ffn.0.lora_up" in key:  # Fused from parts, of which the last has no LoRA.
            tensor.copy_(torch.block_diag(tensor[:64, :2], tensor[:64, 2:], torch.zeros(128, 0)))
    assert convert(wan, None, "same", loras=[saved(tmp_path / "lora.safetensors", lora)], dry_run=True).merged_tensors
