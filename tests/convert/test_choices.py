"""Which format each layer gets, under whichever name it is asked for."""

import pytest
import torch
from safetensors.torch import load_file

import quantloader
from quantloader.convert import compare, convert, save_calibration
from quantloader.loaders.quantize.layer import LayerStatistics
from quantloader.loaders.quantize_formats import MIXES
from quantloader.ops.tensor.layout import unwrap
from support import models, reference
from support.conversion import decibels, float_state, saved, small_wan
from support.diffusers_names import to_diffusers


@pytest.mark.parametrize("prefix", ["", "transformer.", "model.diffusion_model."])
def test_patterns_and_calibrations_take_the_names_that_inspect_lists(tmp_path, out, prefix):
    source = saved(tmp_path / "wan.safetensors", {prefix + k: v for k, v in to_diffusers(small_wan()).items()})
    listed, written = f"{prefix}blocks.0.attn1.to_q", prefix.removeprefix("transformer.")
    assert listed in [layer.name for layer in quantloader.inspect(source).layers]
    calibration = tmp_path / "calibration.safetensors"
    save_calibration({"blocks.1.attn1.to_q": LayerStatistics(torch.ones(128), 1344.0, 0.0)}, calibration)
    result = convert(source, out, "nvfp4", keep=listed, layer_formats={"attn2": "mxfp8"}, calibration=calibration)
    assert f"{written}blocks.0.self_attn.q" in result.high_precision and len(result.layers) == 19
    assert result.layers[f"{written}blocks.0.cross_attn.o"] == "mxfp8"
    assert load_file(out)[f"{written}blocks.1.self_attn.q.input_scale"].item() == 1


def test_a_fused_layer_takes_its_parts_calibration(tmp_path, out):
    source, calibration = saved(tmp_path / "flux.safetensors", models.flux()), tmp_path / "calibration.safetensors"
    parts = {f"transformer_blocks.0.attn.to_{part}": LayerStatistics(torch.ones(128), 1344.0, 0.0) for part in "qkv"}
    save_calibration(parts, calibration)
    convert(source, out, "nvfp4", calibration=calibration)
    assert [key for key in load_file(out) if "input_scale" in key] == ["double_blocks.0.img_attn.qkv.input_scale"]


def test_a_format_for_each_pattern(wan, out):
    formats = {"blocks.0.ffn": "bf16", "blocks.0.": "int8-convrot", "self_attn": "fp8-tensor"}
    result = convert(wan, out, "nvfp4", layer_formats=formats, keep="0.cross_attn.o")
    names = ("0.ffn.0", "0.cross_attn.o", "0.self_attn.q", "1.self_attn.q", "1.ffn.0")
    assert [result.layers.get(f"blocks.{name}") for name in names] == [
        None,
        None,
        "int8-convrot",
        "fp8-tensor",
        "nvfp4",
    ]
    assert load_file(out)["blocks.1.self_attn.q.weight"].dtype == torch.float8_e4m3fn
    pinned = convert(wan, None, "mixed", layer_formats={"ffn": "nvfp4"}, target_size="1GB", dry_run=True)
    assert {format for name, format in pinned.layers.items() if "ffn" in name} == {"nvfp4"}
    with pytest.raises(quantloader.CheckpointError, match="all kept in high precision"):
        convert(wan, None, "nvfp4", layer_formats={"head.head": "fp8-tensor"}, dry_run=True)
    with pytest.raises(ValueError, match="Stock ComfyUI cannot read fp8-block"):
        convert(wan, None, "nvfp4", layer_formats={"ffn": "fp8-block"}, for_stock=True, dry_run=True)


@pytest.mark.parametrize("format", ["nvfp4", "mixed", "int8-convrot", "w4a8", "w6a8", "bf16"])
def test_a_dry_run_foretells_the_file_and_reads_no_weight(wan, out, monkeypatch, format):
    with monkeypatch.context() as patch:
        patch.setattr("quantloader.loaders.files.model_files.ModelFiles.tensor", lambda *_: pytest.fail("it read"))
        dry = convert(wan, out, format, dry_run=True)
    assert not out.parent.exists()
    result = convert(wan, out, format)
    assert (dry.layers, dry.bytes_by_format) == (result.layers, result.bytes_by_format)
    assert 0.99 * dry.file_bytes < out.stat().st_size <= dry.file_bytes
    held = dict.fromkeys(dry.bytes_by_format, 0)
    for key, tensor in load_file(out).items():
        name, _, suffix = key.rpartition(".")
        if suffix != "comfy_quant":
            held[dry.layers.get(name, "high precision") if suffix.startswith("weight") else "high precision"] += (
                tensor.nbytes
            )
    assert held == dry.bytes_by_format


@pytest.mark.parametrize("better", ["fp8-tensor", "int8-convrot", "w4a8"])
def test_mixed_to_mixed_changes_nothing(wan, tmp_path, better):
    paths = [wan, *(tmp_path / f"{n}.safetensors" for n in range(3))]
    results = [convert(*paths[n : n + 2], "mixed", mixed_with=better) for n in range(3)]
    assert set(results[0].layers.values()) == set(MIXES[better])
    assert results[0].layers == results[2].layers and "quantized before" not in str(results[2])
    first = float_state(paths[1])
    assert all(torch.equal(tensor, first[key]) for key, tensor in float_state(paths[3]).items())


@pytest.mark.parametrize("format", ["nvfp4", "fp8-tensor", "int8-convrot"])
def test_large_modulation_gets_fp8_and_exact_inputs(tmp_path, out, format):
    state = {"blocks.0.mod.lin.weight": torch.randn(2048, 1024), "blocks.1.mod.lin.weight": torch.randn(64, 64)}
    source = saved(tmp_path / "model.safetensors", state)
    assert convert(source, out, format, search=False).layers == {"blocks.0.mod.lin": "fp8-tensor"}
    for loaded in (quantloader.load_state_dict(out), quantloader.load_state_dict(source, quantize=format)):
        assert unwrap(loaded["blocks.0.mod.lin.weight"]).scheme.full_precision


def test_int8_is_what_kitchen_makes_of_the_whole_weight(tmp_path, out, monkeypatch):
    from comfy_kitchen.tensor import QuantizedTensor

    monkeypatch.setattr("quantloader.ops.quantize.rounding._ELEMENTS_AT_ONCE", {"cpu": 5000})
    state = {f"blocks.0.{width}.weight": torch.randn(40, width) for width in (512, 192, 48, 40)}
    result, file = convert(saved(tmp_path / "m.safetensors", state), out, "int8-convrot"), load_file(out)
    assert result.layers["blocks.0.40"] == "fp8-tensor"  # No rotation divides its width.
    for width, group in ((512, 256), (192, 64), (48, 16)):
        key, settings = f"blocks.0.{width}.weight", {"per_channel": True, "convrot": True, "convrot_groupsize": group}
        kitchens = QuantizedTensor.from_float(state[key], "TensorWiseINT8Layout", **settings)
        assert (file[key] != kitchens._qdata).float().mean() < 1e-3  # A product's order of sums may tip a tie.
        assert decibels(float_state(out)[key], state[key]) > 41

    state["blocks.0.48.weight"][3, 3] = torch.nan
    with pytest.raises(quantloader.CheckpointError, match=r"blocks\.0\.48.*NaN"):
        convert(saved(tmp_path / "nan.safetensors", state), out, "int8-convrot", overwrite=True)


@pytest.mark.parametrize("format", ["same", "int8-convrot"])
def test_a_small_lora_survives_in_an_int8_source(wan, tmp_path, out, format):
    source, lora = tmp_path / "int8.safetensors", models.lora(models.wan(text=64), share=0.002)
    convert(wan, source, "int8-convrot")
    result = convert(source, out, format, loras=[saved(tmp_path / "lora.safetensors", lora)])
    assert set(result.layers.values()) == {"int8-convrot"} and len(result.layers) == 20
    before, after = float_state(source), float_state(out)
    got = torch.cat([(after[f"{name}.weight"] - before[f"{name}.weight"]).flatten() for name in result.layers])
    factors = [[lora[f"diffusion_model.{n}.lora_{part}.weight"] for part in ("up", "down")] for n in result.layers]
    wanted = torch.cat([(up @ down).flatten() for up, down in factors])
    assert (got @ wanted / wanted.square().sum()).item() == pytest.approx(1, abs=0.05)


def test_banks_of_experts_are_converted_or_named(tmp_path, out):
    name, bare = "layers.0.mlp.experts.down_proj", "layers.1.mlp.experts.down_proj"
    state = {
        f"{name}.weight": torch.randn(3, 32, 64),
        bare: torch.randn(3, 64, 32),
        "layers.0.q.weight": torch.randn(32, 32),
    }
    source, back = saved(tmp_path / "moe.safetensors", state), tmp_path / "back.safetensors"
    result = convert(source, out, "nvfp4")
    assert result.layers[name] == "nvfp4" and f"{bare}: these banks of experts stay unquantized" in str(result)
    assert not quantloader.inspect(out).warnings
    assert [19 < each.sqnr_db < 24 for each in compare(source, out).layers if name in each.name] == [True]
    assert name not in convert(source, None, "nvfp4", keep="experts", dry_run=True).layers
    assert not convert(out, back, "bf16").layers
    assert 19 < decibels(load_file(back)[f"{name}.weight"], state[f"{name}.weight"]) < 24


@pytest.mark.parametrize("model", [models.wan(text=64, blocks=1), models.flux()], ids=["wan", "flux"])
def test_svdquants_low_rank_terms_are_never_lost(tmp_path, out, model):
    theirs = to_diffusers(model)
    layers = [key.removesuffix(".weight") for key, tensor in theirs.items() if tensor.dim() == 2 and "blocks" in key]
    stored, twin = reference.quantize_state(
        theirs, [reference.smoothed_nvfp4], [*layers, *(["norm_out.linear"] if "img_in.weight" in model else [])]
    )
    for name in (key.removesuffix(".pre_quant_scale") for key in list(stored) if key.endswith(".pre_quant_scale")):
        rows, columns = twin[f"{name}.weight"].shape
        down, up = torch.randn(4, columns) / 8, torch.randn(rows, 4) / 4
        stored |= {f"{name}.svdquant_lora_a": down, f"{name}.svdquant_lora_b": up}
        twin[f"{name}.weight"] = twin[f"{name}.weight"] + up @ down * stored[f"{name}.pre_quant_scale"]
    source, expected = saved(tmp_path / "svd.safetensors", stored), saved(tmp_path / "twin.safetensors", twin)
    for format, least in (("bf16", 50), ("fp8-tensor", 30), ("nvfp4", 19), ("same", 110)):
        result = convert(source, out, format, overwrite=True)
        assert (result.stock_reads == "yes") == (format != "same")
        assert min(layer.sqnr_db for layer in compare(expected, out).layers) > least
    key = next(key for key in twin if key.endswith("to_q.weight"))
    assert decibels(float_state(source, quantize="fp8-channel")[key], twin[key]) > 30


def test_svdquant_parts_that_are_smoothed_apart_are_fused_with_their_terms(tmp_path, out):
    parts = [f"transformer_blocks.0.attn.to_{part}" for part in "qkv"]
    stored, _ = reference.quantize_state(to_diffusers(models.flux()), [reference.smoothed_nvfp4], parts)
    stored[f"{parts[1]}.pre_quant_scale"] *= 2
    plain = float_state(saved(tmp_path / "plain.safetensors", stored))
    down, up = torch.randn(4, 128) / 8, torch.randn(128, 4) / 4
    stored |= {f"{parts[1]}.svdquant_lora_a": down, f"{parts[1]}.svdquant_lora_b": up}
    plain[f"{parts[1]}.weight"] += up @ down * stored[f"{parts[1]}.pre_quant_scale"]
    convert(saved(tmp_path / "svd.safetensors", stored), out, "bf16")
    expected = torch.cat([plain[f"{part}.weight"] for part in parts])
    assert decibels(float_state(out)["double_blocks.0.img_attn.qkv.weight"], expected) > 50
