"""Where nothing declares a layout, the values prove it or the file is refused."""

import json

import pytest
import torch
import torch.nn.functional as F

import quantloader
from quantloader import CheckpointError
from quantloader.loaders.reading.reader import read_checkpoint
from support import dialect_writers as writers
from support import reference
from support.int8_writers import REGULAR, SYLVESTER, like_trained, rotate
from support.reading import assert_reads, randn, saved


def tiles(weight, size, rounded_up):
    scale = F.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / 448
    scale = scale.log2().ceil().exp2() if rounded_up else scale
    spread = scale.kron(torch.ones(size, size))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(writers.E4M3)
    return {"weight": codes, "weight_scale_inv": scale}, codes.float() * spread


def uneven(width, seed):
    return like_trained(width, width, seed) * (randn(width, 1, seed=seed + 50) / 2).exp()


@pytest.mark.parametrize("rounded_up", [False, True])
@pytest.mark.parametrize(("width", "size"), [(256, 72), (256, 100), (384, 100), (384, 120), (512, 136), (131, 70)])
def test_an_odd_tile_size_is_read_right_or_refused(tmp_path, width, size, rounded_up):
    for seed in range(3):
        stored, value = tiles(uneven(width, seed), size, rounded_up)
        try:
            assert_reads(saved(tmp_path, a=stored), {"a.weight": value})
        except CheckpointError as error:
            assert "tile size is not declared" in error.cause and "config.json" in error.remedy


@pytest.mark.parametrize("rounded_up", [False, True])
@pytest.mark.parametrize("size", [128, 120, 72])
def test_a_few_layers_prove_any_tile_size(tmp_path, size, rounded_up):
    layers = {f"l{seed}": tiles(uneven(400, seed), size, rounded_up) for seed in range(3)}
    path = saved(tmp_path, **{name: stored for name, (stored, _) in layers.items()})
    assert not assert_reads(path, {f"{name}.weight": value for name, (_, value) in layers.items()}).warnings


@pytest.mark.parametrize("patch", [(1, 32), (16, 16), (32, 32), (64, 1)])
def test_patches_of_large_weights_are_not_taken_for_tiles(tmp_path, patch):
    for seed in range(4):
        sizes = (randn(256 // patch[0], 384 // patch[1], seed=seed + 9) / 2).exp().kron(torch.ones(patch))
        stored, value = tiles(randn(256, 384, seed=seed) * sizes, 128, rounded_up=False)
        assert_reads(saved(tmp_path, a=stored), {"a.weight": value})


@pytest.mark.parametrize("rounded_up", [False, True])
@pytest.mark.parametrize("ramp", [torch.linspace(0.1, 10, 256), torch.logspace(1, -1, 256)], ids=["up", "down"])
def test_a_ramp_is_no_edge(tmp_path, ramp, rounded_up):
    for weight in (randn(256, 256) * ramp[:, None], randn(256, 256) * ramp, randn(256, 256) * ramp * ramp[:, None]):
        stored, value = tiles(weight, 128, rounded_up)
        assert_reads(saved(tmp_path, a=stored), {"a.weight": value})


def test_only_the_first_rows_of_a_large_weight_are_sampled(tmp_path):
    stored, value = tiles(randn(1500, 1024), 136, rounded_up=False)
    assert_reads(saved(tmp_path, a=stored), {"a.weight": value})


def test_codes_that_show_nothing_are_refused_unless_the_size_makes_no_difference(tmp_path):
    codes = torch.full((192, 192), 448.0).to(writers.E4M3)
    path = saved(tmp_path, a={"weight": codes, "weight_scale_inv": torch.tensor([[1.0, 2], [4, 8]])})
    with pytest.raises(CheckpointError, match=r"ambiguous.*128x128 or 96x96"):
        read_checkpoint(path)
    assert_reads(
        saved(tmp_path, a={"weight": codes, "weight_scale_inv": torch.ones(2, 2)}), {"a.weight": codes.float()}
    )


def sdnq(weight):
    return writers.fp8(weight, "scale", (1, 0))


@pytest.mark.parametrize("text", ['{"quantization_config": {"use_hadamard": true,}}', "// mine\n{}", ""])
def test_sdnq_needs_its_damaged_config(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"config\.json: It is not valid JSON"):
        read_checkpoint(saved(tmp_path, a=sdnq(randn(64, 64))[0]))


def test_sdnq_without_its_config_loads_only_if_its_values_are_not_rotated(tmp_path):
    weight = like_trained(128, 512)
    stored, value = sdnq(weight)
    assert not assert_reads(saved(tmp_path, a=stored), {"a.weight": value}).warnings
    for size, base in ((256, REGULAR), (64, REGULAR), (128, SYLVESTER), (64, SYLVESTER)):
        with pytest.raises(CheckpointError, match="shows that SDNQ rotated"):
            read_checkpoint(saved(tmp_path, a=sdnq(rotate(weight, size, base))[0]))
    with pytest.raises(CheckpointError, match=r"config\.json is missing.*does not show"):
        read_checkpoint(saved(tmp_path, a=sdnq(randn(128, 512))[0]))


def feed_forwards(folder, low_first, tie, header, is_gated=False):
    """Swizzled NVFP4 with no comfy_quant. A hidden channel's column is as large as its row to the power `tie`."""
    layers, twin = {}, {}
    for block in range(2):
        sizes = (randn(512, seed=block) / 3).exp()
        up, down = randn(512, 128, seed=block + 10) * sizes[:, None], randn(128, 512, seed=block + 20) * sizes**tie
        if is_gated:
            up = torch.cat([up, randn(512, 128, seed=block + 30) * sizes[:, None]])
        for name, weight in ((f"blocks.{block}.ffn.0", up), (f"blocks.{block}.ffn.2", down)):
            stored, value = writers.modelopt_nvfp4(weight, swizzle=True) if low_first else reference.comfy_nvfp4(weight)
            layers[name] = {key: tensor for key, tensor in stored.items() if key != "comfy_quant"}
            twin[f"{name}.weight"] = value
    if header is not None:
        header = header | {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(layers, "nvfp4")})}
    return saved(folder, header, **layers), twin


@pytest.mark.parametrize("header", [None, {}, {"format": "pt"}], ids=["nothing", "a label", "an export's label"])
@pytest.mark.parametrize("tie", [1, -0.5])
@pytest.mark.parametrize("low_first", [False, True])
def test_a_feed_forward_shows_the_order_of_the_nibbles(tmp_path, low_first, tie, header):
    checkpoint = assert_reads(*feed_forwards(tmp_path, low_first, tie, header))
    assert "show the order of the nibbles" in " ".join(checkpoint.evidence) and not checkpoint.warnings


@pytest.mark.parametrize("low_first", [False, True])
def test_so_does_one_with_a_fused_gate(tmp_path, low_first):
    assert not assert_reads(*feed_forwards(tmp_path, low_first, 1, {"format": "pt"}, is_gated=True)).warnings


@pytest.mark.parametrize("name", ["model", "my download"])
@pytest.mark.parametrize(("low_first", "dialect"), [(False, "comfyui"), (True, "modelopt-swizzled")])
def test_an_export_with_only_a_label_needs_a_dialect_if_its_values_show_nothing(tmp_path, low_first, dialect, name):
    path, twin = feed_forwards(tmp_path, low_first, 0, {"format": "pt"})
    path = path.rename(path.with_stem(name))
    with pytest.raises(CheckpointError, match=f"ambiguous.*dialect.*{dialect}"):
        quantloader.load_state_dict(path)
    assert_reads(path, twin, dialect)


@pytest.mark.parametrize("kind", ["e4m3", "e5m2", "int8"])
def test_bytes_of_no_declared_type_must_show_that_they_are_e4m3(tmp_path, kind):
    stored, value = writers.fp8(randn(64, 64), codes=writers.E5M2 if kind == "e5m2" else writers.E4M3)
    codes = (randn(64, 64) * 30).char() if kind == "int8" else stored["weight"]
    path = saved(tmp_path, a=stored | {"weight": codes.view(torch.uint8)})
    if kind == "e4m3":
        assert not assert_reads(path, {"a.weight": value}).warnings
    else:
        with pytest.raises(CheckpointError, match="no declared type"):
            read_checkpoint(path)
