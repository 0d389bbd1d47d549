import json
import shutil

import comfy_kitchen as ck
import pytest
import torch
from safetensors.torch import load_file

import quantloader
from quantloader.convert import convert
from quantloader.convert.recipe import parse_size
from quantloader.ops.tensor.layout import unwrap
from support import models, reference
from support.conversion import LOADABLE_FORMATS, decibels, float_state, metadata_of, saved, small_wan
from support.dialect_writers import PRODUCERS

LAYER = "blocks.0.ffn.0"


@pytest.mark.parametrize("format", LOADABLE_FORMATS)
def test_a_file_holds_what_quantizing_on_load_gives(wan, out, format):
    result = convert(wan, out, format)
    written, loaded = float_state(out), float_state(wan, quantize=format)
    assert written.keys() == loaded.keys()
    assert all(torch.equal(written[key], loaded[key]) for key in loaded)
    assert set(result.layers) == set(reference.block_layers(small_wan()))
    assert (result.stock_reads == "yes") == (format not in ("fp8-channel", "fp8-block"))
    assert not quantloader.inspect(out).warnings

    metadata = metadata_of(out)
    recipe = json.loads(metadata["quantloader"])
    assert (metadata["author"], recipe["quantloader"], recipe["search"]) == ("someone", quantloader.__version__, True)
    again = out.with_name("again.safetensors")
    convert(shutil.copy(wan, out.with_name("renamed.safetensors")), again, format)
    assert again.read_bytes() == out.read_bytes()


def test_nvfp4_is_read_by_kitchen(wan, out):
    convert(wan, out, "nvfp4")
    file = load_file(out)
    parts = (file[f"{LAYER}.{suffix}"] for suffix in ("weight", "weight_scale_2", "weight_scale"))
    assert decibels(ck.dequantize_nvfp4(*parts, torch.float32), small_wan()[f"{LAYER}.weight"]) > 21.6


@pytest.mark.parametrize(("block_size", "shape"), [(64, (256, 2, 1)), (32, (256, 4, 1)), (256, (256, 1))])
def test_fp8_block_has_musubis_tensors_and_no_others(wan, out, block_size, shape):
    convert(wan, out, "fp8-block", block_size=block_size)
    file, state = load_file(out), small_wan()
    assert set(file) == {*state, *(f"{name}.scale_weight" for name in reference.block_layers(state))}
    scale = file[f"{LAYER}.scale_weight"]
    assert (scale.shape, scale.dtype) == (shape, torch.bfloat16)
    values = file[f"{LAYER}.weight"].bfloat16().view(*shape[:-1], -1) * scale
    assert decibels(values.view(256, 128), state[f"{LAYER}.weight"]) > 32.5


def test_per_part_scales_give_way_to_one_scalar_for_stock(tmp_path, out):
    flux, qkv = saved(tmp_path / "flux.safetensors", models.flux()), "double_blocks.0.img_attn.qkv"
    assert convert(flux, out, "vllm-fp8w8a8-pt").stock_reads != "yes"
    assert load_file(out)[f"{qkv}.weight_scale"].shape == (384, 1)
    assert convert(flux, out, "fp8w8a8-pt", for_stock=True, overwrite=True).stock_reads == "yes"
    assert load_file(out)[f"{qkv}.weight_scale"].shape == ()
    assert unwrap(quantloader.load_state_dict(out)[f"{qkv}.weight"]).scheme.activations == "per-tensor"
    with pytest.raises(ValueError, match="Stock ComfyUI cannot read fp8-block"):
        convert(flux, out, "fp8-block", for_stock=True, overwrite=True)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8-block"])
def test_odd_shapes_and_dtypes_survive_and_stay_aligned(tmp_path, out, format):
    others = {"flag": torch.tensor([True]), "steps": torch.arange(3), "none": torch.empty(0, 3), "x": torch.tensor(2.0)}
    state = {"blocks.0.q.weight": torch.randn(37, 75), "blocks.0.q.bias": torch.randn(37).half(), **others}
    convert(saved(tmp_path / "odd.safetensors", state), out, format)
    assert decibels(float_state(out)["blocks.0.q.weight"], state["blocks.0.q.weight"]) > 20
    file, data = load_file(out), out.read_bytes()
    assert all(torch.equal(file[key], tensor) for key, tensor in others.items())
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    assert all((start + header[key]["data_offsets"][0]) % tensor.itemsize == 0 for key, tensor in file.items())


@pytest.mark.parametrize(("format", "least"), [("same", 200), ("bf16", 50), ("fp8-tensor", 29), ("nvfp4", 20)])
def test_every_producers_scales_are_honoured(corpus, tmp_path, format, least):
    for case in json.loads((corpus / "manifest.json").read_text())["cases"]:
        source, out = corpus / case / "model.safetensors", tmp_path / f"{case}.safetensors"
        convert(source, out, format)
        stored, written, read = load_file(source), float_state(out), float_state(source)
        for key, expected in load_file(corpus / case / "expected.safetensors").items():
            expected = expected.float() * stored.get(key.replace(".weight", ".pre_quant_scale"), 1)
            rows, columns = expected.shape
            assert written[key].shape[0] == rows, (case, key)
            assert decibels(written[key][:, :columns], expected) > min(least, 45), (case, key)
            assert decibels(written[key], read[key][:rows]) > least, (case, key)


@pytest.mark.parametrize("case", ["20_modelopt_nvfp4_aligned", "21_modelopt_nvfp4_swizzled_header", "25_ct_nvfp4"])
def test_nvfp4_is_repacked_without_loss_even_beside_the_old_config(corpus, tmp_path, case):
    folder = shutil.copytree(corpus / case, tmp_path / case, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    source, out = folder / "model.safetensors", folder / "new.safetensors"
    before, old = float_state(source), quantloader.load_state_dict(source)[f"{LAYER}.weight"]
    input_scale = unwrap(old).input_scale
    assert all("padded rows" in notice.message for notice in convert(source, out, "nvfp4").warnings)
    assert not {"quantization_config", "_quantization_metadata"} & set(metadata_of(out))
    alone = tmp_path / "alone"
    alone.mkdir()
    for sidecar in folder.glob("*.json"):
        shutil.copy(sidecar, alone)
    for path in (out, shutil.copy(out, alone / "model.safetensors")):
        assert all(torch.equal(tensor, before[key]) for key, tensor in float_state(path).items())
    assert load_file(out).get(f"{LAYER}.input_scale") == input_scale


@pytest.mark.parametrize(
    ("writer", "format"),
    [
        (reference.plain_fp8, "fp8-tensor"),
        (reference.comfy_fp8, "fp8-block"),
        (reference.musubi_channel, "fp8-block"),
        (reference.deepseek_tiles, "fp8-block"),
        (reference.comfy_mxfp8, "mxfp8"),
        (reference.smoothed_nvfp4, "mixed"),
    ],
)
def test_a_format_that_can_hold_the_codes_loses_nothing(tmp_path, out, writer, format):
    stored, twin = reference.quantize_state(models.wan(text=64), [writer])
    assert "quantized before" not in str(convert(saved(tmp_path / "old.safetensors", stored), out, format))
    assert all(decibels(tensor, twin[key]) > 130 for key, tensor in float_state(out).items())


def test_sensitive_layers_of_an_all_fp8_source_come_out_in_16_bits(tmp_path, out):
    state = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in models.wan(text=64).items()}
    result = convert(saved(tmp_path / "fp8.safetensors", state), out, "nvfp4")
    file = load_file(out)
    for key in (key for key in state if key.removesuffix(".weight") not in result.layers):
        assert file[key].dtype == torch.bfloat16 and torch.equal(file[key], state[key].bfloat16())
    assert "head.head" in result.high_precision


def test_patterns(wan, out):
    result = convert(wan, out, "mxfp8", keep=["blocks.0.", "*.ffn.?"], include="time_projection")
    attention = {f"blocks.1.{kind}_attn.{part}" for kind in ("self", "cross") for part in "qkvo"}
    assert set(result.layers) == {*attention, "time_projection.1"}
    with pytest.raises(ValueError, match="matches the pattern 'bloks'"):
        convert(wan, out, "mxfp8", keep="bloks", overwrite=True)
    with pytest.raises(ValueError, match="left to quantize"):
        convert(wan, out, "mxfp8", keep="*", overwrite=True)


def test_mixed_fills_its_target_size_without_passing_it(wan, out):
    least, most = (convert(wan, out, format, overwrite=True).file_bytes for format in ("nvfp4", "fp8-tensor"))
    for share in (0.2, 0.5, 0.8):
        target = round(least + share * (most - least))
        result = convert(wan, out, "mixed", target_size=target, overwrite=True)
        assert target - 0.15 * (most - least) < out.stat().st_size <= target
        assert set(result.layers.values()) == {"nvfp4", "fp8-tensor"}
    assert set(convert(wan, out, "mixed", target_size="1GB", overwrite=True).layers.values()) == {"fp8-tensor"}
    with pytest.raises(ValueError, match="still takes"):
        convert(wan, out, "mixed", target_size=least - 1, overwrite=True)
    with pytest.raises(ValueError, match="needs the format mixed"):
        convert(wan, out, "nvfp4", target_size="1GB", overwrite=True)


def test_the_target_holds_when_fp8_gives_the_headers_offsets_another_digit(tmp_path, out):
    state = {f"{n}.bias": torch.ones(8) for n in range(400)} | {"a": torch.zeros(908_000, dtype=torch.uint8)}
    source = saved(tmp_path / "m.safetensors", state | {f"blocks.{n}.q.weight": torch.ones(256, 256) for n in (0, 1)})
    convert(source, out, "mixed", target_size="1GB")
    most = out.stat().st_size
    for target in range(most - 600, most + 100, 100):
        assert convert(source, out, "mixed", target_size=target, overwrite=True).file_bytes <= target


def test_sizes():
    sizes = {"12GB": 12 * 10**9, " 1.5 gib": 3 << 29, "800M": 8 * 10**8, "4096": 4096, ".5kB": 500}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "12,5GB", "-1GB", "twelve", "1e9", "9" * 400, "9" * 5000 + "GB"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_any_producers_file_is_repacked_exactly_and_requantized_faithfully(tmp_path, out, producer):
    source, twin = PRODUCERS[producer](models.wan(text=64, blocks=1), tmp_path)
    for format, least in (("same", 120), ("mxfp8", 28)):
        convert(source, out, format, overwrite=True)
        written = float_state(out)
        assert written.keys() == twin.keys()
        assert all(decibels(written[key], tensor) > least for key, tensor in twin.items())


def test_a_model_whose_scales_stock_would_drop_is_flagged(tmp_path, out):
    clip = saved(tmp_path / "clip.safetensors", {"text_model.encoder.layers.0.mlp.fc1.weight": torch.randn(64, 32)})
    with pytest.raises(quantloader.CheckpointError, match="CLIP text encoder"):
        convert(clip, out, "fp8-tensor", for_stock=True)
    result = convert(clip, out, "fp8-tensor")
    assert result.stock_reads != "yes" and "stop with an error" in str(result)


def test_smoothing_that_stock_would_ignore_is_folded_into_the_weight(tmp_path, out):
    stored, _ = reference.quantize_state(models.wan(text=64), [reference.comfy_fp8])
    for name in (LAYER, "head.head"):
        stored[f"{name}.pre_quant_scale"] = torch.linspace(0.5, 2, 128)
    source = saved(tmp_path / "smoothed.safetensors", stored)
    convert(source, out, "fp8-tensor", for_stock=True)
    assert not [key for key in load_file(out) if "pre_quant_scale" in key]
    expected = float_state(source)
    assert all(decibels(tensor, expected[key]) > 31 for key, tensor in float_state(out).items())
