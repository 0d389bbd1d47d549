"""Files for diffusers without this pack. The truth is diffusers' own reading of them."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quantloader import CheckpointError, inspect, load_model, load_state_dict
from quantloader.cli import main
from quantloader.convert import convert
from support.every_format import WRITERS
from support.reference import quantize_state, relative_error
from support.tiny_diffusers import build, run

diffusers = pytest.importorskip("diffusers")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    torch.manual_seed(0)
    for family in ("Wan", "Flux"):
        build(family).save_pretrained(folder / family)
    return folder


def open_in_diffusers(family, path, sources, **options):
    return type(build(family)).from_single_file(str(path), config=str(sources / family), **options)


def with_config():
    return {"quantization_config": diffusers.BFLQuantizationConfig(compute_dtype=torch.float32)}


@pytest.mark.parametrize("family", ["Wan", "Flux"])
@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel", "fp8w8a8-pt", "nvfp4", "mixed"])
def test_diffusers_reads_what_we_read(sources, tmp_path, family, format):
    path, usual = tmp_path / "for_diffusers.safetensors", tmp_path / "usual.safetensors"
    result = convert(sources / family, path, format, for_diffusers=True)
    assert result.opens_in == ["quantloader", "diffusers"] and "BFLQuantizationConfig" in str(result)
    assert result.file_bytes <= convert(sources / family, None, format, for_diffusers=True, dry_run=True).file_bytes
    theirs, ours = open_in_diffusers(family, path, sources, **with_config()), build(family)
    report = load_model(ours, path, matmul="exact")
    assert relative_error(run(theirs), run(ours)) < 1e-5 and not report.warnings
    quantized = {name for name, layer in theirs.named_modules() if hasattr(layer, "weight_scale")}
    assert quantized == set(result.layers) and len(quantized) >= 10
    assert {*result.layers, *result.high_precision} == {
        name for name, layer in theirs.named_modules() if isinstance(layer, torch.nn.Linear)
    }
    convert(sources / family, usual, format)  # It holds the same values.
    load_model(again := build(family), usual, matmul="exact")
    assert relative_error(run(again), run(ours)) < 1e-6


@pytest.mark.parametrize("format", ["fp8-tensor", "nvfp4"])
def test_a_quantized_file_goes_there_and_back_without_rounding(sources, tmp_path, format):
    usual, there, back = (tmp_path / f"{name}.safetensors" for name in ("usual", "there", "back"))
    convert(sources / "Flux", usual, format)
    assert main(["convert", str(usual), str(there), "--format", "same", "--for-diffusers"]) == 0
    convert(there, back, "same")
    first, last = (load_state_dict(path, torch.float32) for path in (usual, back))
    assert sorted(first) == sorted(last) and all(torch.equal(first[key] + 0, last[key] + 0) for key in first)


@pytest.mark.parametrize("kind", ["smoothed", "svdquant", "fp8-block", "int8"])
def test_a_layer_that_diffusers_cannot_read_is_rounded_anew_or_refused(sources, tmp_path, kind):
    source, path, twin = tmp_path / "source.safetensors", tmp_path / "out.safetensors", build("Wan")
    stored, values = quantize_state(twin.state_dict(), [WRITERS[kind]], ["blocks.0.ffn.net.2"])
    twin.load_state_dict(values)
    save_file(stored, source)
    with pytest.raises(CheckpointError, match=r"ffn\.2: Diffusers cannot read"):
        convert(source, path, "same", for_diffusers=True)
    convert(source, path, "fp8-channel", for_diffusers=True)
    assert relative_error(run(open_in_diffusers("Wan", path, sources, **with_config())), run(twin)) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int8-convrot"}, "Diffusers cannot read int8-convrot"),
        ({"format": "mixed", "mixed_with": "int8-convrot"}, "Diffusers cannot read int8-convrot"),
        ({"format": "nvfp4", "layer_formats": {"ffn": "mxfp8"}}, "Diffusers cannot read mxfp8"),
        ({"format": "nvfp4", "for_stock": True}, "Convert once for each"),
    ],
)
def test_options_that_diffusers_cannot_serve(sources, options, message):
    with pytest.raises(ValueError, match=message):
        convert(sources / "Wan", None, dry_run=True, for_diffusers=True, **options)


def test_an_unknown_model_keeps_its_names_and_its_flags(tmp_path):
    source, path = tmp_path / "source.safetensors", tmp_path / "out.safetensors"
    save_file({"blocks.0.fc.weight": torch.randn(32, 40), "blocks.0.mod.weight": torch.randn(2048, 1024)}, source)
    result = convert(source, path, "nvfp4", for_diffusers=True, search=False)
    assert result.layers == {"blocks.0.fc": "fp8-tensor", "blocks.0.mod": "fp8-tensor"}  # 40 is no multiple of 16.
    assert result.opens_in == ["quantloader"] and "knows no class" in result.warnings[0].message
    assert load_state_dict(path)["blocks.0.mod.weight"].params.scheme.full_precision

    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["_quantization_metadata"])
    save_file(load_file(path), source, {"_quantization_metadata": json.dumps(header | {"version": 2})})
    with pytest.raises(CheckpointError, match="A newer quantloader wrote it"):
        inspect(source)


@pytest.mark.parametrize("family", ["Wan", "Flux"])
@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel", "int8-convrot", "mxfp8", "nvfp4"])
def test_from_single_file_fails_on_an_ordinary_file(sources, tmp_path, family, format):
    result = convert(sources / family, path := tmp_path / "usual.safetensors", format)
    assert "diffusers" not in result.opens_in and ("stock ComfyUI" in result.opens_in) == (format != "fp8-channel")
    with pytest.raises((RuntimeError, ValueError), match=r"shape|size" if format == "nvfp4" else "__contains__"):
        open_in_diffusers(family, path, sources)
    assert "state_dict" not in load_state_dict(path) and not inspect(path).warnings
