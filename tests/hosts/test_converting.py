"""Converted files in stock ComfyUI, and the three nodes."""

import comfy.ops
import comfy.sd
import pytest
import torch
from safetensors.torch import load_file

import quantloader
from quantloader.convert import Calibrator, convert, load_calibration, save_calibration
from quantloader.hosts.comfyui.calibration import calibrating
from quantloader.hosts.comfyui.loading import load_text_encoder
from quantloader.loaders.options import Options
from quantloader.loaders.quantize.layer import LayerStatistics
from quantloader.ops.tensor.layout import unwrap
from support import models, native
from support.conversion import LOADABLE_FORMATS, decibels, float_state, metadata_of, saved
from support.dialect_writers import PRODUCERS
from support.probe_nodes.tiny_encoders import build_tiny
from support.reference import WRITERS, block_layers, comfy_fp8, quantize_state
from support.server import PromptFailed, native_graph, node

FLUX_INPUTS = {"text": 64, "pooled": 64, "latent": "1,16,8,8"}


@torch.inference_mode()
def stock(path):
    return comfy.sd.load_diffusion_model(str(path))


def assert_stock_reads(path, twin_path, quantized_layers, **inputs):
    model, twin = stock(path), float_state(path)
    weights = {name: getattr(module, "weight", None) for name, module in model.model.diffusion_model.named_modules()}
    packed = {name: weight for name, weight in weights.items() if hasattr(weight, "_qdata")}
    assert len(packed) == quantized_layers
    twin = {key.removeprefix("model.diffusion_model."): tensor for key, tensor in twin.items()}
    assert all(decibels(weight.dequantize(), twin[f"{name}.weight"]) > 48 for name, weight in packed.items())
    assert decibels(native.sample(model, **inputs), native.sample(stock(saved(twin_path, twin)), **inputs)) > 25


@pytest.mark.parametrize(
    "format", ["fp8-tensor", "fp8w8a8-pt", "mxfp8", "nvfp4", "mixed", "int8-convrot", "w4a8", "bf16"]
)
@pytest.mark.parametrize("family", ["wan", "flux"])
def test_the_stock_loader_reads_our_files(tmp_path, family, format):
    state = models.wan() if family == "wan" else {f"model.diffusion_model.{k}": v for k, v in models.flux().items()}
    path = tmp_path / "converted.safetensors"
    result = convert(saved(tmp_path / "source.safetensors", state), path, format, for_stock=True)
    assert len(result.layers) == (0 if format == "bf16" else {"wan": 20, "flux": 10}[family])
    inputs = FLUX_INPUTS if family == "flux" else {}
    assert_stock_reads(path, tmp_path / "twin.safetensors", len(result.layers), **inputs)


@pytest.mark.parametrize("family", ["wan", "flux"])
def test_the_stock_loader_reads_a_repacked_diffusers_export(tmp_path, family):
    source, twin = PRODUCERS["modelopt-nvfp4"](getattr(models, family)(), tmp_path)
    path = tmp_path / "converted.safetensors"
    result = convert(source, path, "nvfp4", for_stock=True)
    written = float_state(path)
    for name in result.layers:  # Only parts with different scales cannot be fused into one tensor scale exactly.
        least = 20 if name.endswith(("qkv", "linear1")) else 120
        assert decibels(written[f"{name}.weight"], twin[f"{name}.weight"]) > least
    inputs = FLUX_INPUTS if family == "flux" else {}
    assert_stock_reads(path, tmp_path / "twin.safetensors", len(result.layers), **inputs)


@pytest.mark.parametrize(("format", "least"), [("int8-convrot", 35), ("w4a8", 22)])
def test_integers_from_fp8_run_on_kitchens_kernel_in_both_loaders(tmp_path, format, least):
    stored, twin = quantize_state(models.wan(), [comfy_fp8])
    source, path = saved(tmp_path / "fp8.safetensors", stored), tmp_path / "int8.safetensors"
    assert convert(source, path, format, for_stock=True).stock_reads == "yes"
    expected, calls = native.sample(stock(saved(tmp_path / "twin.safetensors", twin))), []
    for model in (stock(path), native.load(path), native.load(source, quantize=format)):
        params = model.model.diffusion_model.blocks[0].ffn[2].weight._params
        assert getattr(params, "convrot", True) and params.convrot_groupsize == 256
        with torch.profiler.profile() as profile:
            assert decibels(native.sample(model), expected) > least
        calls.append(sum(event.name == "aten::_int_mm" for event in profile.events()))
    assert calls == [20 * native.STEPS] * 3


@pytest.mark.skipif("w6a8" not in LOADABLE_FORMATS, reason="needs a newer comfy-kitchen")
def test_our_loader_samples_w6a8_from_a_file_and_on_load(tmp_path):
    source, path = saved(tmp_path / "wan.safetensors", models.wan()), tmp_path / "w6a8.safetensors"
    convert(source, path, "w6a8")
    from_file, on_load = native.load(path), native.load(source, quantize="w6a8")
    assert from_file.model.diffusion_model.blocks[0].ffn[2].weight._qdata.shape == (128, 256 * 6 // 8)
    result = native.sample(from_file)
    assert torch.equal(result, native.sample(on_load)) and decibels(result, native.sample(stock(source))) > 32


@pytest.mark.parametrize(("format", "least"), [("nvfp4", 19), ("fp8-tensor", 28), ("int8-convrot", 28)])
def test_stocks_own_module_runs_our_banks_of_experts(tmp_path, format, least):
    bank, name, x = (
        torch.randn(3, 48, 64) * torch.tensor([1, 50, 0.01]).view(3, 1, 1),
        "layers.0.mlp.experts.down_proj",
        torch.randn(5, 64),
    )
    convert(saved(tmp_path / "moe.safetensors", {f"{name}.weight": bank}), tmp_path / "small.safetensors", format)
    experts = comfy.ops.mixed_precision_ops({}, torch.float32, full_precision_mm=True).MoEExperts(3, 64, 48, bias=False)
    experts.load_state_dict(
        {key.removeprefix(f"{name}."): t for key, t in load_file(tmp_path / "small.safetensors").items()}
    )
    assert hasattr(experts.weight, "_qdata")
    with experts.bank_resident(x):
        assert all(decibels(experts.expert_linear(x, index), x @ bank[index].T) > least for index in range(3))


def test_saving_a_model_keeps_the_activations_that_its_format_set(tmp_path):
    source = saved(tmp_path / "wan.safetensors", models.wan())
    for options, expected in (
        ({"quantize": "fp8w8a8-pt"}, "per-tensor"),
        ({"quantize": "fp8w8a8-pt", "activations": "per-token"}, "per-tensor"),
        ({"quantize": "fp8-tensor", "activations": "static"}, "auto"),
    ):
        path = saved(tmp_path / "saved.safetensors", native.load(source, **options).model.diffusion_model.state_dict())
        assert unwrap(quantloader.load_state_dict(path)["blocks.0.ffn.0.weight"]).scheme.activations == expected


def test_nvfp4_never_hides_a_width_that_the_stock_loader_measures(tmp_path):
    source, path = saved(tmp_path / "flux.safetensors", models.flux()), tmp_path / "converted.safetensors"
    result = convert(source, path, "nvfp4", include=["_in"])
    assert result.layers["txt_in"] == "fp8-tensor"
    assert_stock_reads(path, tmp_path / "twin.safetensors", len(result.layers), **FLUX_INPUTS)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_padding_never_hides_a_height_that_the_stock_loader_measures(tmp_path, format):
    source, path = saved(tmp_path / "wan.safetensors", models.wan(ffn=200)), tmp_path / "converted.safetensors"
    padded = saved(tmp_path / "padded.safetensors", quantize_state(models.wan(ffn=200), [WRITERS[format]])[0])
    repacked = convert(padded, None, format, dry_run=True)
    assert "blocks.0.ffn.0: stored with padded rows" in str(repacked) and repacked.stock_reads == "unknown"
    assert convert(padded, None, format, for_stock=True, dry_run=True).layers["blocks.0.ffn.0"] == "fp8-tensor"
    result = convert(source, path, format)
    assert [name for name, each in result.layers.items() if each != format] == ["blocks.0.ffn.0"]
    assert not result.warnings
    assert_stock_reads(path, tmp_path / "twin.safetensors", len(result.layers))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel"])
def test_the_stock_loader_refuses_what_it_would_misread_and_ours_runs_it(tmp_path, format, prefix):
    source = saved(tmp_path / "wan.safetensors", {prefix + key: tensor for key, tensor in models.wan().items()})
    path = tmp_path / "converted.safetensors"
    convert(source, path, format)
    with pytest.raises((KeyError, ValueError), match="quantloader"):
        stock(path)
    ours = native.sample(native.load(path))
    assert decibels(ours, native.sample(native.load(source, quantize=format))) > 100
    assert decibels(ours, native.sample(stock(source))) > 30


@pytest.mark.parametrize("loader", [stock, native.load, lambda path: native.load(path, quantize="fp8-tensor")])
def test_calibrating_changes_no_result_and_no_other_clone(tmp_path, loader):
    model, calibrator, runs = loader(saved(tmp_path / "wan.safetensors", models.wan())), Calibrator(), []
    watched = calibrating(model, calibrator, True, lambda: runs.append(calibrator.statistics()))
    before = native.sample(model)
    assert not calibrator.statistics()
    assert torch.equal(native.sample(watched), before)
    assert {name for name, layer in runs[0].items() if layer.sensitivity > 0} == set(block_layers(models.wan()))

    native.sample(model.clone(), latent="1,16,1,4,4")
    assert len(runs) == 1
    assert all(torch.equal(layer.mean_square, runs[0][n].mean_square) for n, layer in calibrator.statistics().items())


def converter(model_name, format="nvfp4", output_name="", **inputs):
    return node("QuantLoaderConvert", model_name=model_name, format=format, output_name=output_name, **inputs)


def test_one_workflow_calibrates_and_converts_and_the_stock_node_loads_the_result(server):
    state = models.wan()
    lora = models.lora(state, share=0.5, layers=["blocks.0.ffn.0"])
    name, lora_name = server.add_model("to_mix.safetensors", state), server.add_model("mix.safetensors", lora, "loras")
    graph = native_graph(node("UNETLoader", unet_name=name, weight_dtype="default"), model="calibrate")
    graph["calibrate"] = node("QuantLoaderCalibrate", model=["loader", 0])
    options = {"target_size_gb": 0.0034, "lora_1": lora_name, "strength_1": 0.5, "keep": "1.ffn.0, 1.ffn.2"}
    graph["convert"] = converter(
        name, "mixed", calibration=["calibrate", 1], after=["sampler", 0], wait_for_runs=1, **options
    )
    report = server.run(graph)["convert"]["text"][0]
    assert "fp8-tensor" in report and "nvfp4" in report and "Warning" not in report

    path = server.base / "output" / "diffusion_models" / "to_mix_mixed.safetensors"
    assert path.stat().st_size <= 3_400_000 and '"calibration_sha256": null' not in metadata_of(path)["quantloader"]
    assert len(load_calibration(server.base / "output" / "calibration" / "model_00001.safetensors")) == 26
    key, written = "blocks.0.ffn.0.weight", float_state(path)
    assert ((written[key] - state[key]).norm() / state[key].norm()).item() == pytest.approx(0.25, abs=0.03)
    assert torch.equal(written["blocks.1.ffn.2.weight"], state["blocks.1.ffn.2.weight"])

    latent, _ = server.sample(native_graph(node("UNETLoader", unet_name=path.name, weight_dtype="default")))
    assert decibels(latent, native.sample(stock(saved(server.base / "twin.safetensors", written)))) > 25

    graph = {
        "loader": graph["loader"],
        "calibrate": node("QuantLoaderCalibrate", model=["loader", 0], filename_prefix="calibration/empty"),
    }
    with pytest.raises(PromptFailed, match="Nothing has been recorded"):
        server.run(graph | {"convert": converter(name, calibration=["calibrate", 1])})


def test_the_node_writes_only_new_files_inside_the_output_folder(server):
    name = server.add_model("to_convert.safetensors", models.wan(text=64))
    outside = server.base / "outside"
    for bad in ("../../outside", r"..\..\outside", str(outside), "C:outside", "a:stream"):
        with pytest.raises(PromptFailed, match="not a file name inside"):
            server.run({"convert": converter(name, output_name=bad)})
    with pytest.raises(PromptFailed, match="not a file name inside"):
        server.run({"convert": converter(name, calibration=f"../models/diffusion_models/{name}")})
    with pytest.raises(PromptFailed, match="has the same name"):
        server.run({"convert": converter(name, output_name=name, overwrite=True)})
    for bad in ("CON", "nul.txt", "aux/model"):
        with pytest.raises(PromptFailed, match="Windows allows no"):
            server.run({"convert": converter(name, output_name=bad)})
    assert not list(server.base.glob("outside*"))

    dry = converter(name, output_name="sub/mine", dry_run=True, layer_formats="attn=fp8-tensor, ffn.0=bf16")
    assert "nvfp4: 2 layers" in server.run({"convert": dry})["convert"]["text"][0]

    server.run({"convert": converter(name, output_name="sub/mine")})
    with pytest.raises(PromptFailed, match="already exists"):
        server.run({"convert": converter(name, "mxfp8", "sub/mine")})
    assert (
        "mxfp8" in server.run({"convert": converter(name, "mxfp8", "sub/mine", overwrite=True)})["convert"]["text"][0]
    )

    encoder = server.add_model("te.safetensors", {"layers.0.q.weight": torch.randn(32, 32)}, "text_encoders")
    server.run({"convert": converter(f"{encoder} [text_encoders]", "fp8-tensor")})
    choices = server.request("/object_info/CLIPLoader")["CLIPLoader"]["input"]["required"]["clip_name"][0]
    assert "te_fp8-tensor.safetensors" in choices


def test_a_second_queue_converts_again_only_if_the_output_is_gone_or_the_calibration_has_changed(server):
    name = server.add_model("twice.safetensors", {"blocks.0.q.weight": torch.randn(32, 32)})
    path = server.base / "output" / "diffusion_models" / "twice_nvfp4.safetensors"
    for _ in range(2):
        for _ in range(2):
            server.run({"convert": converter(name)})
        path.unlink()

    for peak in (1344.0, 2688.0):
        statistics = {"blocks.0.q": LayerStatistics(torch.ones(32), peak, 0.0)}
        save_calibration(statistics, server.base / "output" / "typed.safetensors")
        server.run({"convert": converter(name, calibration="typed", overwrite=True)})
        assert load_file(path)["blocks.0.q.input_scale"].item() == peak / 1344


def test_the_compare_node(server):
    graph = {
        name: node("EmptyImage", width=8, height=8, batch_size=2, color=color)
        for name, color in (("a", 0), ("b", 0x101010))
    }
    graph["compare"] = node("QuantLoaderCompare", reference=["a", 0], images=["b", 0])
    graph["preview"] = node("PreviewImage", images=["compare", 0])
    outputs = server.run(graph)
    assert "frame 1: PSNR 24.05 dB" in outputs["compare"]["text"][0]  # 20 log10(255 / 16)
    assert len(outputs["preview"]["images"]) == 2


@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-block", "int8-convrot"])
def test_stock_fails_on_a_quantized_clip_whose_scales_it_would_drop(tmp_path, monkeypatch, like_a_prompt, format):
    monkeypatch.setattr(comfy.sd.CLIP, "__init__", build_tiny)
    source = saved(tmp_path / "clip.safetensors", models.clip_l())
    result = convert(source, tmp_path / "quantized.safetensors", format)
    assert result.stock_reads == "no" and "stop with an error" in str(result)
    with pytest.raises(KeyError, match="layers"):
        comfy.sd.load_clip([result.path])
    ours, twin = (
        load_text_encoder([result.path], "stable_diffusion", False, Options()),
        comfy.sd.load_clip([str(source)]),
    )
    assert 15 < decibels(*(each.encode_from_tokens(each.tokenize("a fox")) for each in (ours, twin))) < 60


@pytest.mark.parametrize("format", ["fp8-tensor", "bf16"])
def test_stock_fails_on_a_pruned_model_whose_later_blocks_it_would_drop(tmp_path, like_a_prompt, format):
    pruned = {key: value for key, value in models.wan(blocks=3).items() if not key.startswith("blocks.1.")}
    source = saved(tmp_path / "pruned.safetensors", pruned)
    with pytest.raises(quantloader.CheckpointError, match="cannot run a model with gaps"):
        convert(source, None, format, for_stock=True, dry_run=True)
    result = convert(source, tmp_path / "converted.safetensors", format)
    assert result.stock_reads == "no"
    with pytest.raises(KeyError, match="layers"):
        stock(result.path)
    assert decibels(*(native.sample(native.load(path)) for path in (result.path, source))) > 25
