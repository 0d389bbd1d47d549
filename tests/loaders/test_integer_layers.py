"""ComfyUI's integer formats, against the comfy-kitchen that wrote them."""

import comfy_kitchen.tensor as kitchen
import pytest
import torch
import torch.nn.functional as F

import quantloader
from quantloader.loaders.report import held_bytes, kitchen_label
from support.reading import randn, saved
from support.reference import comfy_quant, relative_error

ROTATED = {"convrot_groupsize": 64}
FORMATS = {
    "int8": ("int8_tensorwise", "TensorWiseINT8Layout", {}),
    "int8 rotated": ("int8_tensorwise", "TensorWiseINT8Layout", {"per_channel": True, "convrot": True, **ROTATED}),
    "w4a4": ("convrot_w4a4", "TensorCoreConvRotW4A4Layout", ROTATED),
    "w4a8": ("asym_w4a8_int8", "AsymW4A8Int8Layout", ROTATED),
    "w6a8": ("w6a8_int8", "AsymW4A8Int8Layout", {"bits": 6, **ROTATED}),
    "w6a8 wide groups": ("w6a8_int8", "AsymW4A8Int8Layout", {"bits": 6, "group_size": 32, **ROTATED}),
}
HAS_SIX_BITS = hasattr(getattr(kitchen, "AsymW4A8Int8Layout", None), "bits")


@pytest.fixture(params=FORMATS)
def written(request, tmp_path):
    format, layout, options = FORMATS[request.param]
    if not hasattr(kitchen, layout) or ("bits" in options and not HAS_SIX_BITS):
        pytest.skip(f"this comfy-kitchen cannot write {format}")
    original = kitchen.QuantizedTensor.from_float(randn(64, 256), layout, **options)
    stored = original.state_dict("weight")
    path = saved(tmp_path, a=stored | {"comfy_quant": comfy_quant(format=format, params=options)})
    return path, format, original, sum(tensor.nbytes for tensor in stored.values())


def test_the_report_has_the_real_shape_and_size(written):
    path, format, _, nbytes = written
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(256, 64, bias=False)})
    for report in (quantloader.inspect(path, device="cpu"), quantloader.load_model(model, path)):
        [layer] = report.layers
        assert (layer.format, layer.shape, layer.nbytes, layer.route) == (format, (64, 256), nbytes, "host")
        assert (report.loaded_bytes, report.bf16_bytes, report.warnings) == (nbytes, 2 * 64 * 256, [])
    assert (kitchen_label(model.a.weight), held_bytes(model.a.weight)) == (format, nbytes)


def test_by_default_a_layer_runs_kitchens_own_kernel(written):
    path, _, original, _ = written
    weight, x = quantloader.load_state_dict(path, torch.float32)["a.weight"], randn(20, 256)
    assert torch.equal(weight.dequantize(), original.dequantize())
    assert torch.equal(F.linear(x, weight), F.linear(x, original))
    assert relative_error(F.linear(x, weight), x @ original.dequantize().T) > 1e-3


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_exact_is_exact_and_stays_packed(written, mode):
    path, _, original, nbytes = written
    x, bias, values = randn(2, 10, 256), randn(64), original.dequantize().double()
    with mode():
        loaded = quantloader.load_state_dict(path, torch.float32, matmul="exact")["a.weight"]
        for weight in (loaded, loaded.clone(), loaded.half().float()):
            assert held_bytes(weight) == nbytes
            assert relative_error(F.linear(x, weight, bias), x.double() @ values.T + bias) < 1e-6
            assert relative_error(x[0] @ weight.t(), x[0].double() @ values.T) < 1e-6
    assert quantloader.inspect(path, device="cpu", matmul="exact").layers[0].route == "exact"


@pytest.mark.skipif(HAS_SIX_BITS, reason="this comfy-kitchen reads six bits")
def test_an_older_kitchen_reports_on_six_bits_and_asks_for_an_update(tmp_path):
    stored = {
        "weight": randn(64, 192).char(),
        "weight_s_rel": torch.ones(64, 16, dtype=torch.float8_e4m3fn),
        "weight_s_channel": torch.ones(64),
    }
    path = saved(tmp_path, a=stored | {"comfy_quant": comfy_quant(format="w6a8_int8")})
    assert quantloader.inspect(path, device="cpu").layers[0].shape == (64, 256)
    with pytest.raises(quantloader.CheckpointError, match=r"w6a8_int8.*needs a newer comfy-kitchen\. Update ComfyUI"):
        quantloader.load_state_dict(path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"format": "int8_tensorwise", "convrot": True}, "convrot_groupsize, 256, does not divide"),
        ({"format": "int8_tensorwise", "quarot": True}, "rotated"),
        ({"quarot": True}, "rotated"),
    ],
)
def test_a_faulty_declaration(tmp_path, fields, cause):
    stored = {"weight": randn(8, 64).char(), "weight_scale": torch.ones(8, 1), "comfy_quant": comfy_quant(**fields)}
    with pytest.raises(quantloader.CheckpointError, match=cause):
        quantloader.inspect(saved(tmp_path, a=stored), device="cpu")
