"""Layers in each producer's dialect, read back against the values that the writer computed."""

import json
from dataclasses import replace

import pytest
import torch
from comfy_kitchen.float_utils import roundup
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import quantloader
from quantloader.loaders.corrections import Corrections
from quantloader.loaders.options import Options
from quantloader.loaders.reading.reader import read_checkpoint
from quantloader.loaders.report import describe
from quantloader.loaders.save import layer_tensors
from quantloader.ops.decode import decode
from quantloader.ops.rows import concat_rows
from quantloader.ops.swizzle import swizzled_shape
from support import dialect_writers as writers
from support import reference
from support.dialect_writers import E4M3, PRODUCERS
from support.reading import assert_reads, randn, saved
from support.reference import comfy_quant, relative_error

LAYER_SHAPES = st.tuples(
    st.one_of(st.integers(1, 300), st.sampled_from([64, 128, 256])),
    st.one_of(st.integers(1, 10).map(lambda n: 32 * n), st.integers(17, 300), st.sampled_from([64, 128, 256])),
)


def assert_canonical(spec):
    weight = spec.load()
    scheme = weight.scheme
    assert scheme == spec.scheme and weight.nbytes == spec.nbytes
    assert weight.qdata.dtype == torch.uint8 and weight.qdata.is_contiguous()
    assert weight.scale.dtype == torch.float32 and weight.scale.shape == scheme.grid
    size = scheme.format.group
    rows, columns = (roundup(length, size) for length in scheme.shape)
    assert weight.padded_shape == (rows, columns)
    if scheme.format_name != "fp8":
        assert weight.block_scale.shape == swizzled_shape(rows, columns // size) and weight.block_scale.is_contiguous()


@pytest.mark.parametrize("producer", PRODUCERS)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    shapes=st.lists(LAYER_SHAPES, min_size=4, max_size=5),
    prefix=st.sampled_from(["", "model.diffusion_model.", "text_encoders.t5xxl."]),
    size=st.sampled_from([0.05, 1.0]),
)
def test_random_layers_read_back(producer, tmp_path_factory, shapes, prefix, size):
    state = {f"{prefix}blocks.{i}.weight": randn(*shape, seed=i) * size for i, shape in enumerate(shapes)}
    path, twin = PRODUCERS[producer](state, tmp_path_factory.mktemp("random"))
    checkpoint = assert_reads(path, twin)
    assert len(checkpoint.layers) == len(shapes) and not checkpoint.tensors
    for spec in checkpoint.layers.values():
        assert_canonical(spec)


@pytest.mark.parametrize(
    "producer",
    ["legacy", "modelopt-fp8", "modelopt-nvfp4", "compressed-tensors", "lightx2v-nvfp4", "torchao-nvfp4"],
)
def test_static_activation_scales_mean_the_same_from_every_producer(producer, tmp_path):
    path, _ = PRODUCERS[producer]({f"blocks.{i}.weight": randn(128, 128) for i in range(4)}, tmp_path)
    static = [w for w in (spec.load() for spec in read_checkpoint(path).layers.values()) if w.input_scale is not None]
    assert static
    for weight in static:
        largest = weight.input_scale * (448 * 6 if weight.scheme.format_name == "nvfp4" else 448)
        assert largest.dim() == 0 and largest.item() == pytest.approx(writers.INPUT_MAX)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(
    ("tile", "shape", "format"),
    [
        ((0, 0), writers.scalar, "fp8-tensor"),
        ((0, 0), writers.vector, "fp8-tensor"),
        ((1, 0), None, "fp8-channel"),
        ((1, 0), writers.vector, "fp8-channel"),
        ((1, 0), lambda rows, _: (rows, 1, 1), "fp8-channel"),
        ((1, 48), lambda rows, blocks: (rows, blocks, 1), "fp8-block"),
    ],
)
def test_musubi_scales_of_any_shape_and_float_type(tmp_path, tile, shape, format, dtype):
    """ComfyUI #10491 and #11665, musubi-tuner #634. The weight is square, so the wrong axis would raise nothing."""
    stored, value = writers.fp8(randn(96, 96), "scale_weight", tile, shape, dtype)
    checkpoint = assert_reads(saved(tmp_path, a=stored), {"a.weight": value})
    assert checkpoint.layers["a"].scheme.variant == format


@pytest.mark.parametrize("writer", [reference.musubi_block, reference.musubi_channel])
def test_bf16_scales_survive_merging_a_lora(tmp_path, writer):
    """comfy-kitchen #2. Hosts merge by dequantizing, adding and quantizing again with the layout's own arguments."""
    stored, value = writer(randn(64, 128))
    weight = quantloader.load_state_dict(saved(tmp_path, a=stored), torch.float32)["a.weight"]
    change = randn(64, 4, seed=1) @ randn(4, 128, seed=2) * 0.3
    layout = weight.layout_cls
    merged = layout.dequantize(*layout.quantize(weight.dequantize() + change, **layout.requantize_kwargs(weight)))
    assert relative_error(merged, value + change) < 0.04 < relative_error(value, value + change)


def test_each_prefix_has_its_own_legacy_marker(tmp_path):
    stored, _ = writers.fp8(randn(8, 8), "scale_weight", shape=writers.scalar)
    layers = {
        "model.diffusion_model": {"scaled_fp8": torch.zeros(0, dtype=E4M3)},
        "text_encoders.t5xxl.transformer": {"scaled_fp8": torch.zeros(2)},
        "model.diffusion_model.a": stored,
        "text_encoders.t5xxl.transformer.a": stored,
        "text_encoders.t5xxl.transformer_2.a": stored,
    }
    checkpoint = read_checkpoint(saved(tmp_path, **layers))
    assert [name for name, spec in checkpoint.layers.items() if spec.scheme.full_precision] == [list(layers)[3]]
    assert not checkpoint.tensors


@pytest.mark.parametrize(
    ("in_keys", "in_header"),
    [
        ("model.diffusion_model.", ""),
        ("", "model.diffusion_model."),
        ("transformer.", ""),
        ("transformer.", "model.diffusion_model."),
        ("pipe.dit.", ""),
        ("", "pipe.dit."),
    ],
)
def test_header_names_may_carry_or_omit_the_prefix_and_outrank_the_tensor(tmp_path, in_keys, in_header):
    stored, value = reference.comfy_nvfp4(randn(128, 64))
    table = {f"{in_header}a": {"format": "nvfp4", "full_precision_matrix_mult": True}}
    path = saved(tmp_path, {"_quantization_metadata": json.dumps({"layers": table})}, **{f"{in_keys}a": stored})
    checkpoint = assert_reads(path, {f"{in_keys}a.weight": value})
    assert checkpoint.layers[f"{in_keys}a"].scheme.full_precision and not checkpoint.metadata


def test_a_header_copied_from_the_source_yields_to_the_tensors(tmp_path):
    stored, value = reference.comfy_nvfp4(randn(128, 64))
    table = dict.fromkeys(["a", "floats", "gone"], "float8_e4m3fn")
    header = {"_quantization_metadata": json.dumps({"layers": table})}
    path = saved(tmp_path, header, a=stored, floats={"weight": randn(4, 4)})
    checkpoint = assert_reads(path, {"a.weight": value, "floats.weight": randn(4, 4)})
    assert any("not used" in sentence for sentence in checkpoint.evidence)


def test_a_models_own_scales_and_byte_tensors_are_ordinary(tmp_path):
    own = [
        "a.logit_scale",
        "norm.query_norm.scale",
        "logit_scale",
        "b.layer_scale",
        "scale_shift_table",
        "snake.alpha",
        "attn.q_scale",
    ]
    tensors = {key: randn(4) for key in [*own, "weight", "conv.weight_g", "conv.weight_v", "scale"]}
    tensors |= {"spiece_model": torch.arange(9, dtype=torch.uint8), "position_ids": torch.arange(4)[None]}
    tensors |= {f"a.{suffix}": tensor for suffix, tensor in reference.comfy_fp8(randn(4, 4))[0].items()}
    save_file(tensors, tmp_path / "own.safetensors")
    checkpoint = read_checkpoint(tmp_path / "own.safetensors")
    assert (
        set(checkpoint.tensors) == {key for key in tensors if not key.startswith(("a.weight", "a.comfy"))}
        and not checkpoint.warnings
    )
    assert all(torch.equal(spec.load(), tensors[key]) for key, spec in checkpoint.tensors.items())


@pytest.mark.parametrize("scale_shape", [(), (1,), (6,), (6, 1), (6, 1, 1, 1, 1)])
@pytest.mark.parametrize("key", ["weight_scale", "scale_weight"])
def test_fp8_convolutions_norms_and_biases_are_decoded(tmp_path, key, scale_shape):
    codes, scale = (randn(6, 6, 1, 2, 6) * 50).to(E4M3), randn(*scale_shape).abs()
    conv = {"weight": codes, key: scale, "bias": randn(6).to(E4M3)}
    expected = {"conv.weight": codes.float() * scale.reshape(-1, 1, 1, 1, 1), "conv.bias": conv["bias"].float()}
    path = saved(tmp_path, conv=conv, norm={"weight": conv["bias"]})
    checkpoint = assert_reads(path, expected | {"norm.weight": conv["bias"].float()})
    assert all(spec.decoded for spec in checkpoint.tensors.values())


def test_codes_that_were_widened_to_bf16_keep_their_scale(tmp_path):
    stored, value = writers.fp8(randn(8, 8), "scale_weight", shape=writers.scalar)
    unscaled = {"weight": randn(8, 8), "scale_weight": torch.ones(())}
    path = saved(tmp_path, a=stored | {"weight": stored["weight"].bfloat16()}, b=unscaled)
    assert_reads(path, {"a.weight": value, "b.weight": randn(8, 8)})


def test_plain_fp8_may_sit_beside_scaled_fp8(tmp_path):
    table = (randn(32, 8) * 20).to(E4M3)
    plain, value = reference.plain_fp8(randn(8, 8))
    path = saved(tmp_path, a=reference.musubi_channel(randn(8, 8))[0], b=plain, shared={"weight": table})
    assert_reads(path, {"b.weight": value, "shared.weight": table.float()})


@pytest.mark.parametrize("weight", [randn(64, 64) * 5, torch.full((2, 2), 4.0), torch.zeros(8, 8)])
def test_large_plain_values_that_fill_no_range_are_a_weights_own(tmp_path, weight):
    plain, value = reference.plain_fp8(weight)
    for others in ({}, {"a": reference.comfy_fp8(randn(8, 8))[0]}):
        assert not assert_reads(saved(tmp_path, **others, b=plain), {"b.weight": value}).warnings


@pytest.mark.parametrize("writer", [reference.musubi_channel, reference.comfy_nvfp4])
def test_a_layer_that_was_saved_by_itself(tmp_path, writer):
    stored, value = writer(randn(16, 32))
    save_file(stored | {"bias": randn(16)}, tmp_path / "layer.safetensors")
    layer = torch.nn.Linear(32, 16)
    quantloader.load_model(layer, tmp_path / "layer.safetensors")
    torch.testing.assert_close(layer.weight, value)


def test_a_global_input_scale_of_zero_is_not_calibrated(tmp_path):
    stored, value = writers.ct_nvfp4(randn(16, 32))
    checkpoint = assert_reads(saved(tmp_path, a=stored | {"input_global_scale": torch.zeros(1)}), {"a.weight": value})
    assert checkpoint.layers["a"].load().input_scale is None


def test_a_full_checkpoints_plain_text_encoder_may_hold_large_values(tmp_path):
    plain, value = reference.plain_fp8(randn(8, 8) * 5)
    layers = {"model.diffusion_model.a": reference.comfy_fp8(randn(8, 8))[0], "text_encoders.t5xxl.wi": plain}
    assert_reads(saved(tmp_path, **layers), {"text_encoders.t5xxl.wi.weight": value})


@pytest.mark.parametrize("writer", [reference.musubi_block, reference.deepseek_tiles, reference.comfy_nvfp4])
@pytest.mark.parametrize("zero_rows", [128, 256])
def test_a_zero_scale_on_zero_weights_is_ordinary(tmp_path, writer, zero_rows):
    weight = randn(256, 128)
    weight[:zero_rows] = 0
    stored, value = writer(weight)
    assert_reads(saved(tmp_path, a=stored), {"a.weight": value.nan_to_num(0)})


def test_power_of_two_tile_scales_and_deepseeks_short_key(tmp_path):
    codes, exponents = randn(200, 256).to(E4M3), torch.tensor([[120, 127], [130, 100]], dtype=torch.uint8)
    scale = (exponents.float() - 127).exp2()
    layers = {
        "a": {"weight": codes, "weight_scale_inv": exponents},
        "b": {"weight": codes, "weight_scale": exponents.view(torch.float8_e8m0fnu)},
        "c": {"weight": codes, "scale": scale},
    }
    value = codes.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200]
    assert_reads(saved(tmp_path, **layers), {f"{name}.weight": value for name in layers})


def test_scales_that_do_not_affect_the_weights_are_reported(tmp_path):
    stored, value = writers.fp8(randn(8, 8), k_scale=torch.ones(1), weight_zero_point=torch.zeros(1, dtype=E4M3))
    grouped, mx_value = reference.comfy_mxfp8(randn(32, 32))
    hybrid = grouped | {"comfy_quant": comfy_quant(format="hybrid_mxfp8"), "weight_scalar": torch.ones(())}
    checkpoint = assert_reads(saved(tmp_path, a=stored, b=hybrid), {"a.weight": value, "b.weight": mx_value})
    assert "a.k_scale" in checkpoint.warnings[0].message and "weight_scalar" in " ".join(checkpoint.evidence)
    assert not checkpoint.tensors


@pytest.mark.parametrize("smoothed", [False, True])
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("format", reference.WRITERS)
def test_what_the_pack_writes_reads_back_bit_for_bit(tmp_path, format, parts, smoothed):
    stored, _ = reference.WRITERS[format](randn(150, 192 if format == "fp8-block" else 200))
    weight = read_checkpoint(saved(tmp_path, a=stored)).layers["a"].load()
    if weight.block_scale is not None:
        weight.scheme = replace(weight.scheme, shape=(150, 200))
    weight = concat_rows([replace(weight, input_scale=torch.tensor(0.5))] * parts)
    weight.scheme = replace(weight.scheme, full_precision=smoothed)
    tensors = layer_tensors("a.", weight, Corrections(torch.ones(weight.scheme.shape[1]) if smoothed else None))
    save_file(tensors, tmp_path / "ours.safetensors")
    checkpoint = read_checkpoint(tmp_path / "ours.safetensors")
    again = checkpoint.layers["a"].load()
    assert again.scheme == weight.scheme and again.input_scale == 0.5 and len(checkpoint.tensors) == smoothed
    assert torch.equal(again.qdata, weight.qdata)
    assert torch.equal(decode(again, torch.float32), decode(weight, torch.float32))


def test_our_declaration_can_ask_for_per_tensor_activations(tmp_path):
    fields = {"version": 1, "layout": "fp8", "block": [1, 0], "activations": "per-tensor"}
    stored, _ = writers.fp8(randn(8, 8), tile=(1, 0), comfy_quant=comfy_quant(format="quantloader", **fields))
    assert read_checkpoint(saved(tmp_path, a=stored)).layers["a"].scheme.activations == "per-tensor"


@pytest.mark.parametrize("writer", [reference.comfy_fp8, reference.comfy_nvfp4, reference.comfy_mxfp8])
def test_a_bank_of_experts_goes_to_the_host(tmp_path, writer):
    experts, values = zip(*(writer(randn(32, 64, seed=seed) * seed) for seed in (1, 2, 3)), strict=True)
    bank = {key: torch.stack([expert[key] for expert in experts]) for key in experts[0] if key != "comfy_quant"}
    format = json.loads(bytes(experts[0]["comfy_quant"].tolist()))["format"]
    layer = read_checkpoint(saved(tmp_path, a=bank | {"comfy_quant": comfy_quant(format=format, num_experts=3)}))
    assert layer.kitchen_layers["a"].shape == (3, 32, 64) and set(layer.kitchen_layers["a"].stored()) == set(bank)
    assert relative_error(layer.kitchen_layers["a"].load(torch.float32), torch.stack(values)) < 1e-6


def test_a_format_that_only_the_host_knows_goes_to_it_untouched(tmp_path):
    stored = {"weight": torch.ones(4, 2, dtype=torch.uint8), "weight_scale": randn(3), "wscales": randn(2)}
    path = saved(tmp_path, a=stored | {"bias": randn(4), "comfy_quant": comfy_quant(format="int3", extra=1)})
    checkpoint = read_checkpoint(path, host_formats=("int3", "nvfp4"))
    layer = checkpoint.kitchen_layers["a"]
    assert layer.declaration == {"format": "int3", "extra": 1} and list(checkpoint.tensors) == ["a.bias"]
    assert all(torch.equal(layer.stored()[key], tensor) for key, tensor in stored.items())


def test_canonical_codes_are_the_hosts_own_memory_and_nothing_is_written_to_it(tmp_path):
    layers = {"a": reference.comfy_nvfp4(randn(128, 64))[0], "b": reference.comfy_fp8(randn(8, 8))[0]}
    path = saved(tmp_path, **layers, c=writers.ct_nvfp4(randn(128, 64))[0])
    hosts = {key: tensor.clone() for key, tensor in load_file(path).items()}
    opened = []
    checkpoint = read_checkpoint(path, open_file=lambda file: opened.append(file) or hosts)
    assert not opened
    weights = {name: spec.load() for name, spec in checkpoint.layers.items()}
    assert opened == [path] and all(tensor._version == 0 for tensor in hosts.values())
    assert all(weights[name].qdata.data_ptr() == hosts[f"{name}.weight"].data_ptr() for name in "ab")
    assert weights["b"].scale.data_ptr() != hosts["b.weight_scale"].data_ptr()


def test_a_failure_of_the_hosts_reader_is_reported_and_the_file_still_loads(tmp_path):
    def host(_):
        raise KeyError("F8_E8M0")

    stored, value = reference.comfy_mxfp8(randn(32, 32))
    checkpoint = assert_reads(saved(tmp_path, a=stored), {"a.weight": value}, open_file=host)
    [notice] = describe(checkpoint, Options(), torch.device("cpu")).warnings
    assert "own reader failed on model.safetensors (KeyError: 'F8_E8M0')" in notice.message
