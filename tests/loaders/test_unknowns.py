"""What a file says or holds, and we do not expect, is read right or reported. What is not needed does no harm."""

import json

import pytest
import torch

import quantloader
from quantloader import CheckpointError
from quantloader.loaders.open import open_checkpoint
from quantloader.loaders.options import Options
from quantloader.loaders.reading.reader import read_checkpoint
from support import dialect_writers as writers
from support import reference
from support.reading import assert_reads, randn, saved
from support.reference import comfy_quant

WEIGHT = randn(128, 256)
CODES, SCALES, OUTER, VALUE = writers.nvfp4(WEIGHT)
FP8, FP8_VALUE = writers.fp8(WEIGHT, tile=(1, 0))


def config(**fields):
    return {"quantization_config": json.dumps(fields)}


def torchao_entry(swizzled):
    return {"a.weight": json.dumps({"_type": "NVFP4Tensor", "_data": {"is_swizzled_scales": swizzled}})}


def packed(scales):
    return {"weight_packed": CODES, "weight_scale": scales, "weight_global_scale": 1 / OUTER}


def lightx2v(scales):
    return {"weight": CODES, "weight_scale": scales, "weight_global_scale": 1 / OUTER}


def torchao(scales):
    return {"_weight_qdata": CODES, "_weight_scale": scales, "_weight_per_tensor_scale": OUTER}


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize(
    ("layer", "header", "says_swizzled"),
    [
        (packed, None, False),
        (packed, config(quant_method="nvfp4", scale_layout="128x4"), True),
        (lightx2v, None, True),
        (torchao, None, False),
        (torchao, torchao_entry(False), False),
        (torchao, torchao_entry(True), True),
    ],
)
def test_the_data_outranks_what_names_and_headers_say_of_the_scale_order(
    tmp_path, layer, header, says_swizzled, swizzled
):
    path = saved(tmp_path, header, a=layer(writers.swizzled(SCALES) if swizzled else SCALES))
    assert len(assert_reads(path, {"a.weight": VALUE}).warnings) == (swizzled != says_swizzled)


@pytest.mark.parametrize("witness", ["our declaration", "a bank", "the option"])
def test_an_order_that_cannot_be_overruled_is_still_tested(tmp_path, witness):
    for scales, warnings in ((writers.swizzled(SCALES), 0), (SCALES, 1)):
        stored = {"weight": CODES, "weight_scale": scales, "weight_scale_2": OUTER}
        if witness == "a bank":
            stored = {key: torch.stack([tensor] * 2) for key, tensor in stored.items()}
            stored["comfy_quant"] = comfy_quant(format="nvfp4", num_experts=2)
        elif witness == "our declaration":
            stored["comfy_quant"] = comfy_quant(format="quantloader", version=1, layout="nvfp4", block=[0, 0])
        path = saved(tmp_path, a=stored)
        if warnings and witness != "the option":
            with pytest.raises(CheckpointError, match=r"in row order.*dialect"):
                read_checkpoint(path)
        checkpoint = read_checkpoint(path, "comfyui" if warnings or witness == "the option" else "auto")
        assert ["in row order" in notice.message for notice in checkpoint.warnings] == [True] * warnings


@pytest.mark.parametrize(
    ("header", "extra", "word"),
    [
        (config(quant_method="novel"), {}, 'method "novel"'),
        (config(quant_method="modelopt", quant_algo="FP8_NOVEL"), {}, "fp8_novel"),
        (config(quant_method="fp8", companding="mu-law"), {}, "companding"),
        (config(quant_method="compressed-tensors", config_groups={"g": {"weights": {"bend": 2}}}), {}, "bend"),
        (None, {"comfy_quant": comfy_quant(format="float8_e4m3fn_rowwise", gamma=2)}, "gamma"),
        (None, {"offset": randn(128)}, "a.offset"),
        (None, {"mixer.weight": randn(4, 4)}, "a.mixer.weight"),
    ],
)
def test_an_unknown_method_setting_or_tensor_is_a_warning_that_scripts_see_too(tmp_path, caplog, header, extra, word):
    path = saved(tmp_path, header, a=FP8 | extra)
    [notice] = assert_reads(path, {"a.weight": FP8_VALUE}).warnings
    quantloader.load_state_dict(path)
    assert word in notice.message and notice.message in caplog.text


@pytest.mark.parametrize(
    ("header", "stored", "cause"),
    [
        (config(quant_method="novel", online_rotation="h64"), FP8, "rotated.*online_rotation"),
        (config(quant_method="fp8", is_shuffled=True), FP8, "rearranged.*is_shuffled"),
        (config(swap_weight_nibbles=True), packed(SCALES), "rearranged.*swap_weight_nibbles"),
        (None, FP8 | {"comfy_quant": comfy_quant(format="float8_e4m3fn", params={"convrot": True})}, "rotated"),
        *((None, FP8 | {name: randn(8, 8)}, name) for name in ("svd_up", "hadamard_matrix", "input_perm", "lora_up")),
    ],
)
def test_one_that_changes_the_weights_is_refused(tmp_path, header, stored, cause):
    with pytest.raises(CheckpointError, match=cause):
        read_checkpoint(saved(tmp_path, header, a=stored))


def test_settings_that_are_off_are_nothing_to_report(tmp_path):
    header = config(quant_method="fp8", use_hadamard=False, hadamard_size=0, rotation="none", novel=None)
    assert not read_checkpoint(saved(tmp_path, header, a=FP8)).warnings


def test_sglangs_swap_is_not_trusted_beside_scales_in_row_order(tmp_path):
    header = config(quant_method="modelopt", quant_algo="NVFP4", swap_weight_nibbles=True)
    path = saved(tmp_path, header, a=writers.modelopt_nvfp4(WEIGHT)[0])
    assert "swap_weight_nibbles" in assert_reads(path, {"a.weight": VALUE}).warnings[0].message


@pytest.mark.parametrize("marker", [b"", b"{}", b"null", b"{oops", b'{"convrot": false}'])
def test_a_float_layer_needs_no_marker(tmp_path, marker):
    path = saved(tmp_path, a=FP8, b={"weight": WEIGHT, "comfy_quant": torch.tensor(list(marker), dtype=torch.uint8)})
    assert not assert_reads(path, {"a.weight": FP8_VALUE, "b.weight": WEIGHT}).warnings


@pytest.mark.parametrize("key", ["_quantization_metadata", "quantization_config"])
def test_a_float_model_needs_no_header(tmp_path, key):
    assert not assert_reads(saved(tmp_path, {key: "{"}, a={"weight": WEIGHT}), {"a.weight": WEIGHT}).warnings


def test_a_config_in_place_of_the_table_still_names_its_producer(tmp_path):
    header = {"_quantization_metadata": json.dumps(writers.modelopt_config("NVFP4"))}
    assert_reads(saved(tmp_path, header, a=writers.modelopt_nvfp4(WEIGHT, swizzle=True)[0]), {"a.weight": VALUE})


@pytest.mark.parametrize(
    "change",
    [
        {"comfy_quant": torch.tensor([0xFF, 0xFE, 0xFD], dtype=torch.uint8)},
        {"comfy_quant": torch.tensor([0x80, 0x81], dtype=torch.uint8)},
        {"comfy_quant": comfy_quant(format=7)},
        {"weight_scale": torch.ones(3)},
        {"weight_scale": torch.tensor(float("nan"))},
    ],
)
def test_a_fault_that_was_written_is_not_blamed_on_the_download_or_a_codec(tmp_path, change):
    with pytest.raises(CheckpointError) as caught:
        quantloader.load_state_dict(saved(tmp_path, a=FP8 | change))
    text = f"{caught.value.cause} {caught.value.remedy}".lower()
    assert not [word for word in ("download", "codec", "decode", "column 1") if word in text]


def test_a_low_rank_term_and_the_codes_make_the_whole_weight(tmp_path):
    stored, value = writers.modelopt_svdquant(WEIGHT)
    path = saved(tmp_path, a=stored)
    checkpoint = open_checkpoint(path, Options())
    term = checkpoint.low_rank["a"].load()
    codes = quantloader.load_state_dict(path, torch.float32)["a.weight"].dequantize()
    assert reference.relative_error(codes * stored["pre_quant_scale"] + term.up @ term.down, value) < 1e-6
    assert quantloader.inspect(path, device="cpu").loaded_bytes == sum(tensor.nbytes for tensor in stored.values())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"svdquant_lora_b": None}, "svdquant_lora_b is missing"),
        ({"svdquant_lora_a": randn(8, 128)}, "does not fit"),
        ({"svdquant_lora_b": randn(128, 4)}, "does not fit"),
        ({"svdquant_lora_a": torch.full((8, 256), torch.inf)}, "infinite"),
        ({"weight": WEIGHT, "weight_scale": None, "weight_scale_2": None}, "cannot be left out"),
    ],
)
def test_a_damaged_low_rank_term(tmp_path, change, cause):
    stored = {key: value for key, value in (writers.modelopt_svdquant(WEIGHT)[0] | change).items() if value is not None}
    with pytest.raises(CheckpointError, match=cause):
        quantloader.load_state_dict(saved(tmp_path, a=stored))


@pytest.mark.parametrize("format", ["nvfp4", "fp8-tensor"])
def test_quantizing_on_load_keeps_the_low_rank_term_or_folds_it_in(tmp_path, format):
    stored, value = writers.modelopt_svdquant(WEIGHT, rank=64)
    state = quantloader.load_state_dict(saved(tmp_path, **{"blocks.0.q": stored}), torch.float32, quantize=format)
    weight = state["blocks.0.q.weight"].dequantize()
    if "blocks.0.q.svdquant_lora_a" in state:
        weight = weight + state["blocks.0.q.svdquant_lora_b"] @ state["blocks.0.q.svdquant_lora_a"]
    assert reference.relative_error(weight * state.get("blocks.0.q.pre_quant_scale", 1), value) < 0.11
