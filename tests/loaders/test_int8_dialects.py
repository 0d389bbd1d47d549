"""Integer layers that are not in ComfyUI's own form, against the values that their producers mean."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import quantloader
from quantloader import CheckpointError
from quantloader.convert import convert
from quantloader.loaders.reading.reader import read_checkpoint
from quantloader.ops.quantize import requantize
from support import int8_writers as writers
from support import reference
from support.emulator import RTX_30, emulate
from support.reading import assert_reads, randn, saved
from support.reference import comfy_quant, relative_error

WEIGHT = writers.like_trained(192, 256)
ROTATED = {"convrot": True, "convrot_groupsize": 64}
# Each one's writer, header, and format in the report.
KINDS = {
    "no marker": (writers.plain, None, "int8_tensorwise"),
    "no marker, flat scales": (partial(writers.plain, shape=(-1,), dtype=torch.bfloat16), None, "int8_tensorwise"),
    "one scale": (partial(writers.plain, scale_key="scale_weight", tile=(0, 0), shape=()), None, "int8_tensorwise"),
    "no format": (partial(writers.plain, rotation=64, marker=ROTATED | {"per_row": True}), None, "int8_tensorwise"),
    "no format, no rotation": (partial(writers.plain, marker={"convrot": False}), None, "int8_tensorwise"),
    "LightX2V": (writers.lightx2v_rotated, None, "int8_tensorwise"),
    "ai-toolkit": (writers.ai_toolkit, writers.ai_toolkit_header(a=64), "int8_tensorwise"),
    "ai-toolkit, not rotated": (
        partial(writers.ai_toolkit, rotation=1),
        writers.ai_toolkit_header(a=1),
        "int8_tensorwise",
    ),
    "quanto": (writers.quanto, None, "int8-channel"),
    "convert_to_quant": (writers.ctq_tiles, None, "int8-tile"),
    "convert_to_quant, no marker": (writers.ctq_legacy_tiles, None, "int8-tile"),
    "TurboDiffusion": (writers.turbodiffusion, None, "int8-tile"),
    "AWQ": (writers.awq, None, "awq_w4a16"),
    "AWQ, other spelling": (partial(writers.awq, group=32, zeros_key="weight_zero"), None, "awq_w4a16"),
}


def one_linear():
    return torch.nn.ModuleDict({"a": torch.nn.Linear(256, 192, bias=False)})


def table(**layers):
    return {"_quantization_metadata": json.dumps({"layers": layers})}


@pytest.mark.parametrize("kind", KINDS)
def test_it_loads_packed_with_its_producers_values_and_saves_again(tmp_path, kind):
    writer, header, format = KINDS[kind]
    stored, value = writer(WEIGHT)
    path, model, x = saved(tmp_path, header, a=stored), one_linear(), randn(5, 256)
    assert list(quantloader.load_state_dict(path)) == ["a.weight"]
    report = quantloader.load_model(model, path, matmul="exact")
    assert report.formats == {format: 1} and report.producer != "unquantized" and not report.warnings
    assert report.loaded_bytes < 1.05 * WEIGHT.numel()
    assert relative_error(model.a(x), x @ value.T) < 1e-5

    save_file(quantloader.checkpoint_tensors(model), again := tmp_path / "again.safetensors")
    model = one_linear().bfloat16()
    assert quantloader.load_model(model, again).formats == {format: 1}
    assert relative_error(model.a(x.bfloat16()), x @ value.T) < 0.03


@pytest.mark.parametrize("format", ["same", "bf16"])
@pytest.mark.parametrize("kind", ["ai-toolkit", "LightX2V", "TurboDiffusion", "quanto", "AWQ"])
def test_it_is_a_source_for_the_converter(tmp_path, kind, format):
    writer, header, _ = KINDS[kind]
    stored, value = writer(WEIGHT)
    result = convert(saved(tmp_path, header, a=stored), tmp_path / "converted.safetensors", format)
    weight = quantloader.load_state_dict(result.path, torch.float32)["a.weight"]
    assert relative_error(weight.dequantize().float(), value) < (1e-6 if format == "same" else 3e-3)


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("writer", [writers.ctq_tiles, writers.quanto])
def test_tiles_and_weight_only_files_run_on_the_rotated_int8_kernel(tmp_path, kernel_calls, writer, triton):
    stored, value = writer(WEIGHT)
    weight, x = quantloader.load_state_dict(saved(tmp_path, a=stored))["a.weight"], randn(64, 256).bfloat16()
    with emulate(RTX_30, triton=triton, length_limits=(8, 16)), torch.no_grad():
        kernel_calls()
        assert relative_error(F.linear(x, weight), x.float() @ value.T) < 0.018
        assert kernel_calls() == {"int8": 1}


def test_a_changed_weight_goes_back_into_its_tiles(tmp_path):
    stored, value = writers.ctq_tiles(WEIGHT)
    packed = read_checkpoint(saved(tmp_path, a=stored)).layers["a"].load()
    assert torch.equal(requantize(value, packed).qdata, packed.qdata)
    changed = requantize(3 * value + 0.5, packed)
    values = changed.qdata.view(torch.int8) * changed.scale.kron(torch.ones(64, 64))
    assert relative_error(values, 3 * value + 0.5) < 0.03


def test_a_convolution_is_decoded(tmp_path):
    stored, value = writers.quanto(WEIGHT)
    stored["weight._data"] = stored["weight._data"].view(192, 16, 4, 4)
    stored["weight._scale"] = stored["weight._scale"].view(192, 1, 1, 1)
    del stored["input_scale"]
    assert_reads(saved(tmp_path, a=stored), {"a.weight": value.view(192, 16, 4, 4)})


def test_smoothed_int8_keeps_its_smoothing(tmp_path):
    stored, value = writers.plain(WEIGHT)
    smoothing, model, x = randn(256).exp(), one_linear(), randn(5, 256)
    quantloader.load_model(model, saved(tmp_path, a=stored | {"pre_quant_scale": smoothing}))
    assert relative_error(model.a(x), x * smoothing @ value.T) < 1e-5


@pytest.mark.parametrize("rotation", [16, 64, 256])
def test_rotated_int8_that_lost_its_marker_is_refused(tmp_path, rotation):
    with pytest.raises(CheckpointError, match="were rotated, and the marker"):
        read_checkpoint(saved(tmp_path, a=writers.plain(WEIGHT, rotation=rotation)[0]))


@pytest.mark.parametrize("place", ["comfy_quant", "header"])
def test_so_is_rotated_int8_whose_declaration_lost_the_rotation(tmp_path, place):
    def declared(stored):
        if place == "header":
            return saved(tmp_path, {"_quantization_metadata": '{"layers": {"a": "int8_tensorwise"}}'}, a=stored)
        return saved(tmp_path, a=stored | {"comfy_quant": comfy_quant(format="int8_tensorwise")})

    with pytest.raises(CheckpointError, match="were rotated, and the marker"):
        read_checkpoint(declared(writers.plain(WEIGHT, rotation=256)[0]))
    stored, value = writers.plain(WEIGHT)
    assert_reads(declared(stored), {"a.weight": value})


@pytest.mark.parametrize("format", ["int8_tensorwise", ""])
def test_a_rotation_that_is_declared_in_words_is_refused(tmp_path, format):
    stored = writers.plain(WEIGHT)[0] | {"comfy_quant": comfy_quant(format=format, convrot="false")}
    with pytest.raises(CheckpointError, match="convrot, 'false', is neither true nor false"):
        read_checkpoint(saved(tmp_path, a=stored))


@pytest.mark.parametrize(
    "weight",
    [randn(192, 256), randn(192, 1) * randn(1, 256), torch.arange(256.0).expand(192, -1) - 128, torch.ones(8, 64)],
    ids=["random", "rank 1", "ramp", "constant"],
)
def test_odd_weights_are_not_taken_for_rotated_ones(tmp_path, weight):
    stored, value = writers.plain(weight)
    assert_reads(saved(tmp_path, a=stored), {"a.weight": value})


@pytest.mark.parametrize(
    ("header", "stored", "cause"),
    [
        (None, writers.ai_toolkit(WEIGHT)[0], "does not give its rotation"),
        (writers.ai_toolkit_header(a=32), writers.ai_toolkit(WEIGHT)[0], "not a power of 4"),
        (writers.ai_toolkit_header(a="64"), writers.ai_toolkit(WEIGHT)[0], "does not divide"),
        (None, writers.lightx2v_rotated(WEIGHT)[0] | {"comfy_quant": comfy_quant(convrot=False)}, "disagree"),
        (None, writers.plain(WEIGHT, tile=(64, 64), marker=ROTATED)[0], "does not fit"),
        (None, writers.plain(WEIGHT, marker={"convrot_groupsize": 64})[0], "names no format"),
        (None, writers.plain(WEIGHT)[0] | {"weight_zero_point": torch.ones(192, 1)}, "not zero"),
        (None, writers.plain(WEIGHT)[0] | {"rotation": randn(4, 4)}, "rotation belongs to no format"),
        ({"quantization_config": '{"transform_config": {"u": 1}}'}, writers.plain(WEIGHT)[0], "rotated"),
        (None, writers.awq(WEIGHT)[0] | {"weight_zeros": randn(192, 4)}, "weight_zeros has shape"),
        (None, writers.plain(WEIGHT, marker={"format": "float8_e4m3fn"})[0], "I8 integers"),
    ],
)
def test_what_is_not_certain_is_refused(tmp_path, header, stored, cause):
    with pytest.raises(CheckpointError, match=cause):
        read_checkpoint(saved(tmp_path, header, a=stored))


def test_ai_toolkits_header_may_lack_the_keys_prefix(tmp_path):
    stored, value = writers.ai_toolkit(WEIGHT)
    path = saved(tmp_path, writers.ai_toolkit_header(a=64), **{"diffusion_model.a": stored})
    assert not assert_reads(path, {"diffusion_model.a.weight": value}, atol=1e-5).metadata


@pytest.mark.parametrize(
    ("marker", "entry"),
    [
        ({"format": "int8_tensorwise", **ROTATED}, {"format": "int8_tensorwise"}),
        ({"format": "int8_tensorwise", "params": ROTATED}, "int8_tensorwise"),
        ({"format": "int8_tensorwise"}, {"format": "int8_tensorwise", **ROTATED}),
        (ROTATED, {"format": "int8_tensorwise", "convrot": True}),
        ({"format": "int8_tensorwise", **ROTATED}, {"format": "asym_w4a8_int8", "convrot_groupsize": 256}),
    ],
)
def test_the_header_and_the_marker_are_joined(tmp_path, marker, entry):
    stored, value = writers.plain(WEIGHT, rotation=64, marker=marker)
    assert not assert_reads(saved(tmp_path, table(a=entry), a=stored), {"a.weight": value}, atol=1e-5).warnings


@pytest.mark.parametrize("change", [{"convrot": False}, {"convrot_groupsize": 256}, {"format": "convrot_w4a4"}])
def test_a_header_that_contradicts_the_marker_is_refused(tmp_path, change):
    marker = {"format": "int8_tensorwise", **ROTATED}
    path = saved(tmp_path, table(a=marker | change), a=writers.plain(WEIGHT, rotation=64, marker=marker)[0])
    with pytest.raises(CheckpointError, match=f"layer a: Its comfy_quant gives .* for {next(iter(change))}, and the"):
        read_checkpoint(path)


def test_a_header_does_not_hide_the_rotation_of_fp8(tmp_path):
    stored = reference.comfy_fp8(WEIGHT)[0] | {"comfy_quant": comfy_quant(format="float8_e4m3fn_rowwise", **ROTATED)}
    with pytest.raises(CheckpointError, match="rotated"):
        read_checkpoint(saved(tmp_path, table(a={"format": "float8_e4m3fn"}), a=stored))


@pytest.mark.parametrize("fields", [{}, {"full_precision_matrix_mult": True}])
@pytest.mark.parametrize("writer", [reference.comfy_fp8, reference.comfy_mxfp8, reference.comfy_nvfp4])
def test_a_marker_with_no_format_leaves_it_to_the_tensors(tmp_path, writer, fields):
    stored, value = writer(WEIGHT)
    checkpoint = assert_reads(saved(tmp_path, a=stored | {"comfy_quant": comfy_quant(**fields)}), {"a.weight": value})
    assert checkpoint.layers["a"].scheme.full_precision == bool(fields) and not checkpoint.warnings


@pytest.mark.parametrize(("rows_differ", "sidecar"), [(True, "config.json"), (False, "quantization_config.json")])
def test_vllm_omnis_svdquant(tmp_path, rows_differ, sidecar):
    stored, value = writers.vllm_omni(WEIGHT, rows_differ)
    path, model, x = saved(tmp_path, a=stored), one_linear(), randn(5, 256)
    with pytest.raises(CheckpointError, match=r"Nunchaku.*vLLM-Omni"):
        read_checkpoint(path)
    config = writers.VLLM_OMNI_CONFIG
    (tmp_path / sidecar).write_text(json.dumps({"quantization_config": config} if rows_differ else config))
    report = quantloader.load_model(model, path, matmul="exact")
    assert report.formats == {"nvfp4": 1} and not report.warnings
    assert relative_error(model.a(x), x @ value.T) < 1e-5
    with pytest.raises(CheckpointError, match="Nunchaku"):
        read_checkpoint(saved(tmp_path, a=stored | {"smooth_factor_orig": stored["smooth_factor"]}))


BYTES = torch.ones(8, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    "stored",
    [
        {"cr_qdata": BYTES, "cr_scales": BYTES, "cr_pts": BYTES[0, :4]},
        {"orbit_packed": BYTES.flatten(), "orbit_norms": randn(8)},
        {"w8": BYTES.char(), "s": randn(8)},
        {"weight": BYTES.int(), "steps": randn(8)},
        {"f8": randn(8, 16).to(torch.float8_e4m3fn), "scale": randn(8)},
        {"f8_qdata": randn(8, 16).to(torch.float8_e4m3fn)},
    ],
    ids=lambda stored: next(iter(stored)),
)
def test_codes_of_an_unknown_kind_are_never_called_unquantized(tmp_path, stored):
    with pytest.raises(CheckpointError, match=f"layer b: Its {next(iter(stored))} holds .* codes in a format"):
        quantloader.inspect(saved(tmp_path, a={"weight": WEIGHT}, b=stored), device="cpu")


def test_a_models_own_integers_are_no_codes(tmp_path):
    own = {"position_ids": BYTES.long(), "bias": BYTES[None], "attn_mask": BYTES, "spiece_model": BYTES.flatten()}
    path = saved(tmp_path, a={"weight": WEIGHT}, b=own)
    assert assert_reads(path, {f"b.{key}": tensor for key, tensor in own.items()}).producer == "unquantized"


@pytest.mark.parametrize(
    ("matrix", "other"), [("text_projection", "logit_scale"), ("scale_shift_table", "audio_scale_shift_table")]
)
def test_a_models_own_fp8_matrix_is_no_codes_beside_its_own_scale(tmp_path, matrix, other):
    """As in an SDXL checkpoint whose CLIP-G was cast to FP8."""
    own = {matrix: randn(8, 16).to(torch.float8_e4m3fn), other: randn(1)}
    state = quantloader.load_state_dict(saved(tmp_path, a={"weight": WEIGHT}, b=own), torch.float32)
    assert all(torch.equal(state[f"b.{key}"], tensor.float()) for key, tensor in own.items())


def test_the_report_names_a_format_as_the_quantize_option_does(tmp_path):
    path = saved(tmp_path, **{"blocks.0.q": {"weight": WEIGHT}})
    report = quantloader.inspect(path, device="cpu", quantize="int8-convrot")
    assert [(group["format"], group["title"]) for group in report.to_dict()["groups"]] == [
        ("int8_tensorwise", "int8-convrot")
    ]
    assert "int8-convrot" in report.text() and "unquantized" not in report.text()
