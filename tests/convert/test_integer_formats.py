"""INT8, W6A8 and W4A8, against comfy-kitchen's own quantizer and decoder."""

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import load_file

import quantloader
from quantloader.convert import convert
from quantloader.loaders.quantize.integer import kitchen_runs
from quantloader.ops.quantize import feedback
from quantloader.ops.quantize.rotated import quantize_rotated
from support import models, reference
from support.conversion import decibels, float_state, saved

needs_w6a8 = pytest.mark.skipif(not kitchen_runs("w6a8"), reason="needs a newer comfy-kitchen")
GROUPED = ["w4a8", pytest.param("w6a8", marks=needs_w6a8)]
KEY = "blocks.0.q.weight"


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def rotation(size, width):
    """Kitchen's, as it decodes an identity matrix of INT8 codes."""
    settings = {"per_channel": True, "convrot": True, "convrot_groupsize": size}
    weight = QuantizedTensor.from_float(torch.ones(width, width), "TensorWiseINT8Layout", **settings)
    weight._qdata.copy_(torch.eye(width))
    weight._params.scale.fill_(1)
    return weight.dequantize().double()


def decoded(weight, size):
    """From the format's description, so that it also serves a kitchen that has no 6 bits."""
    values, stored = weight.codes.double(), weight.codes.view(torch.uint8).long()
    if weight.group_scale is not None:
        width = 16 * weight.group_scale.shape[1]
        codes = torch.stack([stored[:, : width // 2] & 15, stored[:, : width // 2] >> 4], 2).flatten(1)
        if weight.codebook is None:
            tops = torch.stack([stored[:, width // 2 :] >> shift & 3 for shift in (0, 2, 4, 6)], 2).flatten(1)
            levels = (codes + 16 * tops - 32).float()
        else:
            levels = weight.codebook[codes]
        scales = weight.group_scale.view(torch.float8_e4m3fn).float().repeat_interleave(16, 1)
        values = (levels * scales).round().clamp(-127, 127).double()
    return values * weight.row_scale[:, None] @ rotation(size, values.shape[1])


def inputs(width):
    """Tokens with correlated channels of unequal strength, and their true statistics."""
    mixing, spread = normal(12, width, seed=1), normal(width, seed=2).exp()
    variance = mixing.square().sum(0) + 0.25
    x = (normal(400, 12, seed=3) @ mixing + 0.5 * normal(400, width, seed=4)) * spread
    return x.double(), variance * spread.square(), mixing / variance.sqrt()


WEIGHTS = {
    "gaussian": normal(48, 512),
    "heavy tails": normal(48, 512) * normal(48, 512, seed=1).exp(),
    "strong columns": normal(48, 512) * normal(512, seed=1).mul(1.5).exp(),
    "rows far apart": normal(48, 512) * torch.logspace(-4, 2, 48)[:, None],
}


@pytest.mark.parametrize("format", GROUPED)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_without_a_calibration_kitchens_quantizer_does_no_better(tmp_path, out, format, kind):
    weight, settings = WEIGHTS[kind], {"bits": 6} if format == "w6a8" else {}
    kitchens = QuantizedTensor.from_float(weight, "AsymW4A8Int8Layout", **settings)
    convert(saved(tmp_path / "m.safetensors", {KEY: weight}), out, format)
    ours, file = float_state(out)[KEY], load_file(out)
    assert decibels(ours, weight) > decibels(kitchens.dequantize(), weight)
    assert ((ours * weight).sum() / weight.square().sum()).item() == pytest.approx(1, abs=1e-4)  # No shrinkage.
    for key, tensor in kitchens.state_dict(KEY).items():
        assert (file[key].dtype, file[key].shape) == (tensor.dtype, tensor.shape)


@pytest.mark.parametrize(("bits", "least"), [(4, 22.7), (6, 33.7), (8, 41.5)])
@pytest.mark.parametrize(("width", "size"), [(512, 256), (192, 64), (160, 16)])
def test_a_calibration_lowers_the_error_in_the_output(bits, least, width, size):
    weight, (x, importance, directions) = normal(40, width), inputs(width)
    weight[0] = 0
    assert decibels(decoded(quantize_rotated(weight, bits, size), size), weight) > least
    quality = []
    for given in ({}, {"importance": importance}, {"importance": importance, "directions": directions}):
        values = decoded(quantize_rotated(weight, bits, size, **given), size)
        assert not values[0].any()
        quality.append(decibels(x @ values.T, x @ weight.double().T))
    assert quality[1] > quality[0] + 2 and quality[2] > quality[0] + 9


def test_int8_rounds_as_gptq_does_with_the_whole_rotated_matrix():
    weight, (_, importance, directions) = normal(24, 192), inputs(192)
    ours = quantize_rotated(weight, 8, 64, importance=importance, directions=directions)

    energy, turn = importance.double(), rotation(64, 192)
    correlated = directions.double() * energy.sqrt()
    moments = correlated.T @ correlated
    moments.diagonal().copy_(energy * (1 + feedback._DAMPING_BY_OWN) + feedback._DAMPING_BY_MEAN * energy.mean())
    order = torch.arange(192).view(3, 64)[energy.view(3, 64).sum(1).argsort(descending=True)].flatten()
    inverse = (turn @ moments @ turn)[order][:, order].inverse()
    left = (weight.double() @ turn / ours.row_scale[:, None])[:, order]
    codes = torch.empty_like(left)
    for column in range(192):
        codes[:, order[column]] = left[:, column].round().clamp(-127, 127)
        share = inverse[column] / inverse[column, column]
        left -= (left[:, column] - codes[:, order[column]]).outer(share)
        inverse -= inverse[:, column].outer(share)
    assert (ours.codes == codes).all(1).sum() >= 22  # One near tie changes the rest of its row.


@pytest.mark.parametrize("format", GROUPED)
@pytest.mark.parametrize("to", ["same", "int8-convrot"])
def test_a_small_lora_survives_in_a_source_that_is_on_the_grid(tmp_path, out, format, to):
    source, up, down = tmp_path / "small.safetensors", normal(512, 2, seed=1) / 10, normal(2, 512, seed=2) / 10
    convert(saved(tmp_path / "m.safetensors", {KEY: normal(512, 512)}), source, format)
    lora = saved(tmp_path / "lora.safetensors", {"blocks.0.q.lora_up.weight": up, "blocks.0.q.lora_down.weight": down})
    assert convert(source, out, to, loras=[lora]).layers == {"blocks.0.q": format if to == "same" else to}
    change, wanted = float_state(out)[KEY] - float_state(source)[KEY], up @ down
    assert ((change * wanted).sum() / wanted.square().sum()).item() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("format", ["w4a8", "w6a8"])
def test_mixed_gives_int8_to_a_third_or_fills_its_target(wan, out, format):
    least, most = (convert(wan, None, each, dry_run=True).file_bytes for each in (format, "int8-convrot"))
    result = convert(wan, None, "mixed", mixed_with=format, dry_run=True)
    assert set(result.layers.values()) == {format, "int8-convrot"}
    assert (result.file_bytes - least) / (most - least) == pytest.approx(1 / 3, abs=0.05)
    target = round(0.3 * least + 0.7 * most)
    result = convert(wan, out, "mixed", mixed_with=format, target_size=target)
    assert target - 0.15 * (most - least) < out.stat().st_size <= target
    assert ("needs ComfyUI 0.38" in str(result)) == (format == "w6a8")


def test_mixed_with_counts_only_for_mixed(wan, out):
    convert(wan, out, "nvfp4")
    assert convert(wan, out, "nvfp4", mixed_with="w4a8", reuse=True).reused


def test_a_width_that_a_format_cannot_hold_or_that_stock_measures_gets_a_wider_one(tmp_path):
    source = saved(tmp_path / "m.safetensors", {f"blocks.0.{n}.weight": normal(16, n) for n in (40, 48, 64)})
    assert list(convert(source, None, "w4a8", dry_run=True).layers.values()) == ["fp8-tensor", "w4a8", "w4a8"]
    assert list(convert(source, None, "w6a8", dry_run=True).layers.values()) == ["fp8-tensor", "int8-convrot", "w6a8"]
    flux = saved(tmp_path / "flux.safetensors", models.flux())
    assert convert(flux, None, "w4a8", include="_in", dry_run=True).layers["txt_in"] == "int8-convrot"


def test_stock_is_not_promised_a_layer_whose_zero_points_it_would_drop(tmp_path):
    for symmetric, verdict in ((True, "yes"), (False, "no")):
        state, key = models.wan(text=64, blocks=1), "blocks.0.ffn.2.weight"
        state |= QuantizedTensor.from_float(state[key], "AsymW4A8Int8Layout", symmetric=symmetric).state_dict(key)
        state["blocks.0.ffn.2.comfy_quant"] = reference.comfy_quant(format="asym_w4a8_int8")
        assert (
            convert(saved(tmp_path / f"{verdict}.safetensors", state), None, "same", dry_run=True).stock_reads
            == verdict
        )


def test_w6a8_on_load_names_the_kitchen_that_it_needs(wan, monkeypatch):
    monkeypatch.delattr("comfy_kitchen.tensor.AsymW4A8Int8Layout.bits", raising=False)
    with pytest.raises(quantloader.CheckpointError, match=r"0\.2\.36 or later. Update ComfyUI"):
        quantloader.load_state_dict(wan, quantize="w6a8")


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 6, 8])
def test_a_gpu_does_as_well_as_the_cpu(bits):
    weight, (x, importance, directions) = normal(300, 512), inputs(512)
    for given in ({}, {"seed": 1}, {"importance": importance, "directions": directions}):
        quality = []
        for device in ("cpu", "cuda"):
            result = quantize_rotated(weight.to(device), bits, 256, **given)
            on_cpu = type(result)(*(part if part is None else part.cpu() for part in vars(result).values()))
            quality.append(decibels(x @ decoded(on_cpu, 256).T, x @ weight.double().T))
        assert quality[1] == pytest.approx(quality[0], abs=0.5)
