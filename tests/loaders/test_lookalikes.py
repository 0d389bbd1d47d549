"""Files whose names and shapes fit more than one reading: the evidence must pick the right one, or say it cannot."""

import json
from functools import partial

import pytest
import torch

import quantloader
from quantloader import CheckpointError
from quantloader.loaders.reading.reader import read_checkpoint
from support import dialect_writers as writers
from support import reference
from support.dialect_writers import ct_config, modelopt_config
from support.reading import assert_reads, randn, saved, values_of
from support.reference import comfy_quant

MODELOPT_HEADER = {"quantization_config": json.dumps(modelopt_config("NVFP4"))}
NVFP4_LABEL = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "nvfp4"}}})}
AWQ_LABEL = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "nvfp4_awq"}}})}
STALE_HEADER = {"quantization_config": json.dumps(modelopt_config("FP8"))}
swizzled_modelopt = partial(writers.modelopt_nvfp4, swizzle=True)


def undeclared(writer):
    def write(weight):
        stored, value = writer(weight)
        return {key: tensor for key, tensor in stored.items() if key != "comfy_quant"}, value

    return write


def one_layer(folder, writer, header=None, config=None, shape=(128, 256)):
    stored, value = writer(randn(*shape))
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return saved(folder, header, a=stored), {"a.weight": value}


@pytest.mark.parametrize(
    ("writer", "header", "config", "shape", "evidence"),
    [
        (swizzled_modelopt, MODELOPT_HEADER | NVFP4_LABEL, None, (128, 256), "the header names ModelOpt"),
        (writers.modelopt_nvfp4, MODELOPT_HEADER | NVFP4_LABEL, None, (128, 256), "in row order"),
        (writers.modelopt_nvfp4, None, modelopt_config("NVFP4"), (128, 256), "config.json names ModelOpt"),
        (undeclared(reference.comfy_nvfp4), NVFP4_LABEL, None, (128, 256), "markers declare"),
        (undeclared(reference.comfy_nvfp4), NVFP4_LABEL | STALE_HEADER, None, (128, 256), "markers declare"),
        (swizzled_modelopt, AWQ_LABEL, None, (128, 256), "the header names ModelOpt"),
        (reference.comfy_nvfp4, None, modelopt_config("NVFP4"), (128, 256), "markers declare"),
        (reference.comfy_nvfp4, MODELOPT_HEADER | {"prompt": "{}"}, None, (128, 256), "markers declare"),
        (writers.modelopt_nvfp4, None, None, (72, 208), "not padded"),
        (writers.modelopt_nvfp4, NVFP4_LABEL, None, (72, 208), "not padded"),
        (writers.modelopt_nvfp4, None, None, (128, 64), "a sample shows"),
        (swizzled_modelopt, None, None, (72, 208), "padding is not ComfyUI's"),
        (writers.modelopt_mxfp8, None, None, (128, 128), "in row order"),
        (undeclared(reference.comfy_mxfp8), None, None, (128, 128), "are swizzled"),
    ],
)
def test_the_evidence_decides_and_is_reported(tmp_path, writer, header, config, shape, evidence):
    checkpoint = assert_reads(*one_layer(tmp_path, writer, header, config, shape))
    assert evidence in " ".join(checkpoint.evidence) and not checkpoint.warnings


@pytest.mark.parametrize("header", [None, NVFP4_LABEL | {"format": "pt"}])
def test_a_modelopt_sidecar_beside_swizzled_scales_decides_with_a_warning(tmp_path, header):
    checkpoint = assert_reads(*one_layer(tmp_path, swizzled_modelopt, header, modelopt_config("NVFP4")))
    assert "comfyui" in checkpoint.warnings[0].remedy


def test_scales_in_row_order_outrank_a_header_label(tmp_path):
    assert not assert_reads(*one_layer(tmp_path, writers.modelopt_nvfp4, NVFP4_LABEL)).warnings


def test_a_stray_modelopt_config_does_not_claim_the_only_download_in_its_folder(tmp_path):
    header = NVFP4_LABEL | {"format": "pt", "converted_by": "a tool for ComfyUI"}
    path, twin = one_layer(tmp_path, undeclared(reference.comfy_nvfp4), header, modelopt_config("NVFP4"))
    assert not assert_reads(path.rename(tmp_path / "wan_nvfp4.safetensors"), twin).warnings


STRUCTURED = {
    "sines": torch.sin(torch.arange(256)[:, None] * torch.logspace(0, -4, 512)),
    "sparse": randn(256, 512) * (randn(256, 512, seed=1) > 1.9),
    "triangle": randn(256, 512).tril(),
}


@pytest.mark.parametrize("kind", STRUCTURED)
@pytest.mark.parametrize("writer", [reference.comfy_nvfp4, reference.comfy_mxfp8, writers.modelopt_mxfp8])
def test_structured_weights_do_not_mislead_the_sample(tmp_path, writer, kind):
    stored, value = writer(STRUCTURED[kind])
    assert not assert_reads(saved(tmp_path, a=stored), {"a.weight": value}).warnings


def test_copies_of_a_layer_are_no_further_evidence(tmp_path):
    for seed in range(6):
        stored, _ = reference.comfy_nvfp4(randn(128, 64))
        stored["weight"] = reference.comfy_nvfp4(randn(128, 64, seed=seed + 1))[0]["weight"]
        checkpoint = read_checkpoint(saved(tmp_path, **{f"l{index}": stored for index in range(90)}))
        assert checkpoint.producer == "ComfyUI" and not checkpoint.warnings


def test_a_sample_that_contradicts_comfy_quant_needs_a_dialect(tmp_path):
    stored, value = writers.modelopt_nvfp4(randn(128, 256))
    path = saved(tmp_path, a=stored | {"comfy_quant": comfy_quant(format="nvfp4")})
    with pytest.raises(CheckpointError, match=r'in row order.*dialect.*"modelopt"'):
        quantloader.load_state_dict(path)
    assert_reads(path, {"a.weight": value}, "modelopt")


@pytest.mark.parametrize("writer", [writers.modelopt_nvfp4, writers.modelopt_mxfp8])
def test_a_layer_that_is_the_same_in_every_order_needs_no_dialect(tmp_path, writer):
    stored, value = writer(torch.ones(128, 128))
    assert_reads(saved(tmp_path, a=stored), {"a.weight": value})


def relabelled(weight):
    stored, value = swizzled_modelopt(weight)
    return stored | {"comfy_quant": comfy_quant(format="nvfp4")}, value


@pytest.mark.parametrize(
    ("writer", "header", "config", "dialect"),
    [
        (undeclared(reference.comfy_nvfp4), None, None, "comfyui"),
        (swizzled_modelopt, None, None, "modelopt-swizzled"),
        (undeclared(reference.comfy_nvfp4), NVFP4_LABEL, modelopt_config("NVFP4"), "comfyui"),
        (swizzled_modelopt, NVFP4_LABEL, modelopt_config("NVFP4"), "modelopt-swizzled"),
        (reference.comfy_nvfp4, MODELOPT_HEADER, None, "comfyui"),
        (relabelled, MODELOPT_HEADER, None, "modelopt-swizzled"),
    ],
)
def test_where_nothing_decides_the_report_says_so_and_loading_needs_a_dialect(
    tmp_path, writer, header, config, dialect
):
    path, twin = one_layer(tmp_path, writer, header, config)
    assert "ambiguous" in quantloader.inspect(path, device="cpu").warnings[0].message
    with pytest.raises(CheckpointError, match=f"ambiguous.*dialect.*{dialect}"):
        quantloader.load_state_dict(path)
    assert not assert_reads(path, twin, dialect).warnings


def test_the_users_dialect_outranks_the_markers_but_not_the_shapes(tmp_path):
    assert_reads(*one_layer(tmp_path, swizzled_modelopt, NVFP4_LABEL), "modelopt-swizzled")
    path, _ = one_layer(tmp_path, writers.modelopt_nvfp4, shape=(72, 208))
    with pytest.raises(CheckpointError, match='dialect to "auto"'):
        read_checkpoint(path, "comfyui")


def test_one_layers_shape_settles_the_order_for_the_whole_file(tmp_path):
    flat = torch.ones(128, 64)  # A sample of it shows nothing.
    layers = {"a": writers.modelopt_nvfp4(flat)[0], "b": writers.modelopt_nvfp4(randn(16, 64))[0]}
    assert not assert_reads(saved(tmp_path, **layers), {"a.weight": flat}).warnings


@pytest.mark.parametrize("writer", [writers.modelopt_nvfp4, swizzled_modelopt])
def test_evenly_spread_weights_need_a_larger_sample_and_get_it(tmp_path, writer):
    state = {f"blocks.{index}.weight": torch.special.ndtr(randn(256, 256, seed=index)) - 0.5 for index in range(16)}
    written = writers.write(state, tmp_path, writers=[writer], config=modelopt_config("NVFP4"), labels="modelopt")
    assert not assert_reads(*written).warnings


def tiled(folder, tile, shapes, key="weight_scale", config=None, **options):
    layers = {f"l{i}": writers.fp8(randn(*shape, seed=i), key, tile, **options) for i, shape in enumerate(shapes)}
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    path = saved(folder, **{name: stored for name, (stored, _) in layers.items()})
    return path, {f"{name}.weight": value for name, (_, value) in layers.items()}


@pytest.mark.parametrize(
    ("tile", "shapes"),
    [
        ((128, 128), [(288, 288)] * 3),
        ((96, 96), [(288, 288)] * 3),
        ((96, 96), [(192, 288), (960, 960)]),
        ((128, 128), [(320, 192), (100, 140)]),
        ((64, 128), [(200, 272), (128, 128)]),
        ((1, 128), [(20, 272)]),
        ((16, 16), [(40, 40)]),
        ((96, 96), [(270, 280)] * 3),
        ((1, 96), [(64, 280)]),
        ((48, 48), [(200, 200)]),
    ],
)
def test_the_tile_size_is_found_without_a_config(tmp_path, tile, shapes):
    assert not assert_reads(*tiled(tmp_path, tile, shapes)).warnings


def test_layers_may_differ_in_an_undeclared_tile_size(tmp_path):
    layers = {
        f"l{i}": writers.fp8(randn(256, 256), tile=tile) for i, tile in enumerate([(128, 128), (64, 64), (1, 32)])
    }
    path = saved(tmp_path, **{name: stored for name, (stored, _) in layers.items()})
    assert not assert_reads(path, {f"{name}.weight": value for name, (_, value) in layers.items()}).warnings


def test_each_producer_in_a_file_has_its_own_tile_size(tmp_path):
    a, a_value = writers.fp8(randn(512, 512), "weight_scale_inv", (128, 128))
    b, b_value = writers.fp8(randn(288, 288), "weight_scale", (96, 96))
    assert not assert_reads(saved(tmp_path, a=a, b=b), {"a.weight": a_value, "b.weight": b_value}).warnings


def test_a_grid_that_the_codes_contradict_is_refused(tmp_path):
    stored, _ = writers.fp8(randn(256, 512), tile=(128, 128))
    with pytest.raises(CheckpointError, match=r"folder of its own with its config\.json"):
        read_checkpoint(saved(tmp_path, a=stored | {"weight_scale": stored["weight_scale"].T.contiguous()}))


@pytest.mark.parametrize("size", [[100, None], [100], [0, 112], "wide"])
def test_a_damaged_tile_size_is_not_replaced_by_a_guess(tmp_path, size):
    with pytest.raises(CheckpointError, match="not a pair of whole numbers"):
        read_checkpoint(tiled(tmp_path, (100, 112), [(130, 200)], config=ct_config({"block_structure": size}))[0])


@pytest.mark.parametrize("size", [[100, 112], ["100", 112.0], "100x112"])
def test_a_declared_tile_size_outranks_a_power_of_two(tmp_path, size):
    config = ct_config({"block_structure": size})
    assert not assert_reads(*tiled(tmp_path, (100, 112), [(130, 200)], config=config)).warnings


def test_each_config_group_has_its_own_tile_size(tmp_path):
    config = ct_config({"block_structure": [128, 128]}, {"block_structure": [100, 100]})
    config["config_groups"]["group_1"]["targets"] = [r"re:.*\.ffn.*"]
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    layers = {
        "b.q": writers.fp8(randn(150, 150), tile=(128, 128)),
        "b.ffn": writers.fp8(randn(150, 150), tile=(100, 100)),
    }
    path = saved(tmp_path, **{name: stored for name, (stored, _) in layers.items()})
    assert_reads(path, {f"{name}.weight": value for name, (_, value) in layers.items()})


@pytest.mark.parametrize("key", ["weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "fp8", "weight_block_size": [96, 96]},
        ct_config({"block_structure": [96, 96]}) | {"transform_config": {"config_groups": {"u": {}}}},
        modelopt_config("NVFP4"),
    ],
)
def test_a_config_in_a_shared_folder_changes_nothing(tmp_path, key, config):
    path, twin = tiled(tmp_path, (128, 128), [(192, 192)], key, config)
    path = path.rename(tmp_path / "my download.safetensors")
    (tmp_path / "other.safetensors").touch()
    assert "shared with other models" in " ".join(assert_reads(path, twin).evidence)


@pytest.mark.parametrize("shapes", [[(288, 288)] * 3, [(288, 288), (512, 512)]])
def test_a_config_that_the_tensors_contradict_is_not_used(tmp_path, shapes):
    checkpoint = assert_reads(*tiled(tmp_path, (128, 128), shapes, config=ct_config({"block_structure": [96, 96]})))
    assert "not used" in checkpoint.warnings[0].message


def test_a_config_in_a_shared_folder_counts_where_a_sample_bears_it_out(tmp_path):
    path, twin = tiled(tmp_path, (96, 96), [(270, 280)] * 3, config=ct_config({"block_structure": [96, 96]}))
    (tmp_path / "other.safetensors").touch()
    assert_reads(path.rename(tmp_path / "my download.safetensors"), twin)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"quantization_config": 3}'])
def test_a_damaged_config_is_harmless_to_a_file_that_needs_none(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    layers = {"a": reference.comfy_nvfp4(randn(128, 64))[0], "b": writers.fp8(randn(8, 8), tile=(1, 0))[0]}
    assert len(values_of(read_checkpoint(saved(tmp_path, **layers)))) == 2


def test_a_damaged_config_that_the_file_needs_is_an_error(tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"weight_block')
    with pytest.raises(CheckpointError, match=r"config\.json.*not valid JSON"):
        read_checkpoint(tiled(tmp_path, (128, 128), [(192, 192)])[0])


def test_modelopts_older_sidecar_is_read(tmp_path):
    content = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(content))
    assert "hf_quant_config.json" in " ".join(assert_reads(*one_layer(tmp_path, swizzled_modelopt)).evidence)


def test_rotated_weights_are_refused(tmp_path):
    config = ct_config({"num_bits": 4}) | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}
    with pytest.raises(CheckpointError, match="rotated"):
        read_checkpoint(one_layer(tmp_path, writers.ct_nvfp4, config=config)[0])
