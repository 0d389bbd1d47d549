"""What each kernel costs a layer's output, and the limit that the default options keep to."""

import math

import pytest
import torch

from quantloader.ops.decode import decode
from quantloader.ops.dispatch import packed_linear
from quantloader.ops.kernels.int8 import find_balance
from quantloader.ops.quantize import quantize
from support.emulator import B200, H100, RTX_30, RTX_40, RTX_50, emulate
from support.forced_kernels import PAIRS, SERVED, on_emulated_gpu
from support.reference import relative_error

CASES = sorted({(kernel_id, scheme.variant) for kernel_id, (_, schemes) in SERVED.items() for scheme in schemes})
# In dB from the exact result, on Gaussian data. All the others round only the input, to FP8.
DECIBELS = {"nvfp4": 20.4, "int8": 39.0}
EXPANDED_DECIBELS = {"fp8-block": 28.5, "fp8-tile": 28.5, "mxfp8": 31.5, "nvfp4": 30.0}


def decibels(y, truth):
    return -20 * math.log10(relative_error(y, truth))


def gaussian_layer():
    return torch.randn((2, 128, 512), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("kernel_id", "format"), CASES)
def test_a_kernel_has_its_documented_accuracy(kernel_id, format, kernel_calls):
    original, x = gaussian_layer()
    weight, x = quantize(original, format, search=False).with_policy("fast", "auto"), x.bfloat16()
    with on_emulated_gpu(kernel_id, "kitchen" if (kernel_id, "kitchen") in PAIRS else "triton"):
        y = packed_linear(x, weight, None)
    assert kernel_calls() == {kernel_id: 1}
    expected = EXPANDED_DECIBELS[format] if kernel_id.startswith("expanded") else DECIBELS.get(kernel_id, 31.5)
    assert decibels(y, x.double() @ decode(weight, torch.float32).double().t()) == pytest.approx(expected, abs=0.5)


def loud_inputs_on_small_weights(original, x):
    """As in a U-Net's shortcuts, where plain rotated INT8 loses 13 dB."""
    original[:, ::9] /= 40
    x[:, ::9] *= 40


def one_value_dominates(original, x):
    """As in T5's feed-forward outputs. Only a scale of the token's own keeps that value exact in FP8."""
    x[:, 7] *= 3000


def dead_columns(original, x):
    original[:, :50] = 0
    x[:, :50] *= 1000


@pytest.mark.parametrize("distort", [loud_inputs_on_small_weights, one_value_dominates, dead_columns])
@pytest.mark.parametrize(
    ("gpu", "options", "kernels"),
    [
        (RTX_30, {"triton": True}, dict.fromkeys(["fp8-tensor", "nvfp4"], "int8")),
        (RTX_40, {"windows": True}, dict.fromkeys(["fp8-tensor", "fp8-block", "mxfp8", "nvfp4"], "int8")),
        (RTX_50, {"kitchen_cuda": False}, {"fp8-tensor": "fp8-mx", "mxfp8": "mxfp8"}),
        (H100, {}, {"fp8-tensor": "fp8-rowwise", "mxfp8": "expanded-rowwise", "nvfp4": "exact"}),
        (B200, {}, {"fp8-tensor": "fp8-scaled", "mxfp8": "mxfp8"}),
    ],
)
def test_the_default_kernel_keeps_to_the_noise_limit(gpu, options, kernels, distort, kernel_calls):
    original, x = gaussian_layer()
    distort(original, x)
    x = x.bfloat16()
    scale = x.float().abs().amax(1, keepdim=True) / 448
    in_fp8 = (x / scale).to(torch.float8_e4m3fn).double() * scale
    with emulate(gpu, length_limits=(2, 4), **{"triton": False} | options):
        for format, kernel in kernels.items():
            weight = quantize(original, format, search=False)
            weight.input_scale = torch.tensor(0.01)
            values = decode(weight, torch.float32).double().t()
            limit = min(35, decibels(in_fp8 @ values, x.double() @ values) - 1)
            assert decibels(packed_linear(x, weight, None), x.double() @ values) >= limit, format
            assert kernel_calls() == {kernel: 1}, format


def test_only_uneven_columns_are_balanced_and_by_factors_that_any_input_can_hold():
    original, x = gaussian_layer()
    assert find_balance(original.norm(dim=0)) is None
    assert find_balance(torch.zeros(512)) is None
    dead_columns(original, x)
    balance = find_balance(original.norm(dim=0))
    assert torch.equal(balance.half().bfloat16().float(), balance) and balance.max() <= 1
