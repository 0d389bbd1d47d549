"""The INT8 GEMM's fused activation, its weights against kitchen's own, and LoRAs on a file's INT8 layers."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from quantloader.ops.kernels import int8
from quantloader.ops.kernels.backend import load_backend
from quantloader.ops.kernels.call import Call
from quantloader.ops.linear import linear
from quantloader.ops.lora.adapter import Adapter
from quantloader.ops.lora.forms import LowRank
from quantloader.ops.lora.side_branch import SideBranch
from quantloader.ops.quantize import quantize
from quantloader.ops.select import selector
from quantloader.ops.tensor.layout import wrap
from support.emulator import RTX_30, emulate
from support.forced_kernels import fp8, mxfp8, nvfp4
from support.random_weights import random_weight
from support.reference import relative_error
from support.small_layer import CPU, replaced

ACTIVATIONS = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "swiglu": lambda x: F.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
}
each_backend = pytest.mark.parametrize("triton", [True, False], ids=["triton", "eager"])


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def lora(value, share, strengths=(1.0,), seed=2):
    """An adapter whose change is `share` of the weight's norm, and that change."""
    down, up = randn(20, value.shape[1], seed=seed) / 40, randn(len(value), 20, seed=seed + 1)
    down, up = down.bfloat16().float(), (up * share * value.norm() / (up @ down).norm()).bfloat16().float()
    return Adapter(LowRank(up, down), strengths), (up @ down).double()


def branch_of(*adapters):
    return SideBranch.of(adapters, adapters[0].form.shape, CPU, torch.bfloat16)


def stored_int8(original, **options):
    """As kitchen quantizes it, and its value."""
    options = options or {"per_channel": True, "convrot": True}
    weight = QuantizedTensor.from_float(original, "TensorWiseINT8Layout", **options)
    return weight.to(torch.bfloat16), weight.dequantize().double()


def rtx_30(triton, **options):
    selector.lora_calls.clear()
    return emulate(RTX_30, triton=triton, length_limits=(2, 4), **options)


@pytest.mark.parametrize(
    "scheme", [fp8((3, 20), (19, 300)), mxfp8((16, 256)), nvfp4(shape=(20, 530))], ids=lambda s: s.variant
)
def test_triton_writes_the_rotated_codes_that_kitchen_would(scheme):
    weight, value = random_weight(scheme)
    balance = 2.0 ** -torch.arange(scheme.shape[1]).remainder(3)
    padded = F.pad(value.float() / balance, (0, -scheme.shape[1] % 256))
    codes, scale = torch.ops.comfy_kitchen.quantize_int8_convrot_weight(padded, 256)
    with rtx_30(True, real_tiles=True):
        ours = load_backend("triton").to_int8(Call(torch.ones(1, 1), weight, None, weight.qdata), balance)
    torch.testing.assert_close(ours.scale[: len(codes)], scale, rtol=2e-3, atol=0)
    differences = (ours.codes[: len(codes)].int() - codes).abs()
    assert differences.max() <= 1 and differences.float().mean() < 0.02  # TF32 moves values that are near a tie.


@each_backend
def test_no_row_of_the_int8_weight_comes_out_too_large_or_small(triton, kernel_calls):
    weight, x = wrap(quantize(randn(64, 4096, seed=0) * 1e-5, "nvfp4"), torch.float32), randn(2048, 4096, seed=1)
    with rtx_30(triton):
        y, expected = linear(x, weight, None), x @ weight.dequantize().t()
    assert ((y * expected).sum(0) / expected.square().sum(0) - 1).abs().max() < 0.0015
    assert kernel_calls() == {"int8": 1}


@each_backend
@pytest.mark.parametrize("input_act", ACTIVATIONS)
@pytest.mark.parametrize("file", ["fp8", "int8"])
def test_a_layer_with_a_lora_keeps_its_fused_activation(file, input_act, triton):
    original = randn(64, 256, seed=0) * 0.02
    weight, value = stored_int8(original)
    if file == "fp8":
        weight = wrap(quantize(original, "fp8-tensor"), torch.bfloat16)
        value = weight.dequantize().double()
    (adapter, change), x = lora(original, 0.2), randn(2, 9, 512 if input_act == "swiglu" else 256, seed=1).bfloat16()
    with rtx_30(triton) as vendor:
        y = linear(x, weight, None, branch=branch_of(adapter), input_act=input_act)
    assert (vendor.fused_activations, selector.lora_calls) == ([input_act], {"folded": 1})
    assert relative_error(y, ACTIVATIONS[input_act](x.double()) @ (value + change).t()) < 0.02


def test_a_balanced_layer_activates_a_slice_at_a_time(monkeypatch):
    original, x = randn(64, 256, seed=0), randn(600, 512, seed=1).bfloat16()
    original[:, ::4] /= 50
    weight, activate = wrap(quantize(original, "fp8-tensor"), x.dtype), mock.Mock(wraps=int8.activate)
    with rtx_30(False):
        linear(x[:, :256], weight, None)
        monkeypatch.setattr(int8, "_ACTIVATED_AT_ONCE", 256 * 512)
        monkeypatch.setattr(int8, "activate", activate)
        y = linear(x, weight, None, input_act="swiglu")
    assert [len(call.args[0]) for call in activate.call_args_list] == [256, 256, 88]
    assert relative_error(y, ACTIVATIONS["swiglu"](x.double()) @ weight.dequantize().double().t()) < 0.02


def test_a_weight_that_moves_is_not_measured_again():
    packed, key, x = random_weight(fp8())[0], torch.empty(0), randn(9, 192, seed=1).bfloat16()
    with rtx_30(False):
        linear(x, wrap(packed, x.dtype), None, layer_key=key)
        with mock.patch.object(int8, "find_balance", return_value=None) as find_balance:
            packed.qdata = packed.qdata.clone()
            linear(x, wrap(packed, x.dtype), None, layer_key=key)
            assert not find_balance.called
            linear(x, wrap(packed, x.dtype), None, layer_key=torch.empty(0))
            assert find_balance.called


@each_backend
@pytest.mark.parametrize("options", [{}, {"per_channel": False}], ids=["rotated", "per-tensor"])
def test_a_lora_folded_into_stored_codes_has_its_whole_effect(options, triton):
    original = randn(1024, 1024, seed=0) * 0.02
    (weight, value), x = stored_int8(original, **options), randn(2400, 1024, seed=1).bfloat16()
    codes = weight._qdata.clone()
    with rtx_30(triton):
        for share in (0.002, 0.05):
            (adapter, change), (opposite, _) = lora(original, share), lora(original, share, (-1.0,))
            y = linear(x, weight, None, branch=branch_of(adapter)).float()
            effect, wanted = (
                (y - linear(x, weight, None, branch=branch_of(opposite))) / 2,
                x.float() @ change.float().t(),
            )
            assert (effect * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.015), share
            assert relative_error(y, x.float() @ value.float().t() + wanted) < 10 ** (-35 / 20), share
    assert selector.lora_calls == {"folded": 4}
    assert torch.equal(weight._qdata, codes)


@each_backend
def test_scheduled_loras_never_overflow_stored_codes(triton):
    original = randn(48, 256, seed=0) * 0.02
    original[:5] = 0
    (weight, value), x = stored_int8(original), randn(400, 256, seed=1).bfloat16()
    (first, change), (second, other) = lora(original, 1.0, (0.0, 3.0, -1.0)), lora(original, 0.5, seed=7)
    branch, smoothing = branch_of(first, second), torch.rand(256, generator=torch.Generator().manual_seed(0)) + 1
    with rtx_30(triton):
        for step, strength in enumerate((0, 3, -1, -1)):
            y = linear(x, weight, None, branch=branch.at(torch.tensor(step)), smoothing=smoothing)
            assert relative_error(y, x.double() @ (value * smoothing + strength * change + other).t()) < 0.04
    assert selector.lora_calls == {"folded": 4}


def test_a_lora_at_strength_zero_changes_no_stored_layer():
    original = randn(48, 256, seed=0)
    weight, x = stored_int8(original)[0], randn(400, 256, seed=1).bfloat16()
    with rtx_30(False):
        assert torch.equal(linear(x, weight, None, branch=branch_of(lora(original, 1, (0.0,))[0])), F.linear(x, weight))


def test_without_triton_few_tokens_keep_a_lora_beside_stored_codes():
    original = randn(256, 256, seed=0)
    (weight, value), (adapter, change), x = stored_int8(original), lora(original, 0.2), randn(40, 256, seed=1)
    with rtx_30(False):
        y = linear(x.bfloat16(), weight, None, branch=branch_of(adapter))
    assert selector.lora_calls == {"beside": 1}
    assert relative_error(y, x.double() @ (value + change).t()) < 0.02


def test_a_triton_that_loses_the_lora_in_stored_codes_is_vetoed(caplog):
    original = randn(48, 256, seed=0)
    (weight, value), (adapter, change), x = stored_int8(original), lora(original, 0.2), randn(400, 256, seed=1)
    with rtx_30(True), replaced("triton", add_to_int8=lambda weight, *_: weight):
        y = linear(x.bfloat16(), weight, None, branch=branch_of(adapter))
    assert "Triton is switched off" in caplog.text
    assert relative_error(y, x.double() @ (value + change).t()) < 0.02


def test_codes_that_disagree_with_the_shape_raise():
    """The newest ComfyUI joins sibling layers' codes, and keeps the first one's scales."""
    weight = wrap(random_weight(fp8((1, 64)))[0], torch.float32)
    weight._qdata = torch.cat([weight._qdata] * 2)
    for use in (lambda x: F.linear(x, weight), lambda x: linear(x, weight, None), lambda _: weight.dequantize()):
        with pytest.raises(RuntimeError, match="its scales do not cover"):
            use(torch.ones(2, 192))
