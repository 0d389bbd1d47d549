"""The emulator is only worth something if it refuses what a GPU refuses."""

import pytest
import torch

from support.cuda_rules import E4M3, E5M2, E8M0, CudaRuleError
from support.emulator import RTX_30, RTX_40, RTX_50, emulate


def codes(rows, columns, dtype=E4M3):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows)).to(dtype)


def e8m0(*shape):
    return torch.full(shape, 127, dtype=torch.uint8).view(E8M0)


def call(**changes):
    good = {"a": codes(5, 64), "b": codes(32, 64).t(), "scale_a": torch.tensor(2.0), "scale_b": torch.tensor(0.25)}
    options = good | {"bias": torch.ones(32).bfloat16(), "out_dtype": torch.bfloat16} | changes
    operands = [options.pop(name) for name in good]
    return torch._scaled_mm(*operands, **options)


ROWS = {"scale_a": torch.rand(5, 1), "scale_b": torch.rand(1, 32)}
GROUPS = {"scale_a": e8m0(128, 4), "scale_b": e8m0(128, 4)}


@pytest.mark.parametrize("scales", [{}, ROWS])
def test_a_good_call_gives_torchs_own_numbers(scales):
    expected = call(**scales)
    with emulate(RTX_40, triton=False):
        torch.testing.assert_close(call(**scales), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("gpu", "options", "changes", "rule"),
    [
        (RTX_30, {}, {}, "capability 8.9"),
        ("gfx1100", {}, {}, "capability 8.9"),
        (RTX_40, {}, {"a": codes(5, 48)}, "cannot be multiplied"),
        (RTX_40, {}, {"a": codes(5, 40), "b": codes(32, 40).t()}, "multiples of 16"),
        (RTX_40, {}, {"b": codes(24, 64).t(), "bias": None}, "multiples of 16"),
        (RTX_40, {}, {"b": codes(64, 32)}, "column-major"),
        (RTX_40, {}, {"a": codes(5, 64, E5M2), "b": codes(32, 64, E5M2).t()}, "two e5m2"),
        (RTX_40, {}, {"out_dtype": torch.float32}, "takes no bias"),
        (RTX_40, {}, {"out_dtype": torch.float16}, "output's dtype"),
        (RTX_40, {}, {"scale_a": torch.tensor(1.0).bfloat16()}, "must be float32"),
        (RTX_40, {}, {"scale_a": torch.ones(2)[1]}, "aligned"),
        (RTX_40, {}, {"scale_b": ROWS["scale_b"]}, "invalid scaling"),
        (RTX_40, {"windows": True}, ROWS, "Windows"),
        (RTX_40, {"torch_version": "2.11.0"}, ROWS, "current stream"),
        (RTX_40, {}, GROUPS, "Blackwell"),
        (RTX_50, {}, GROUPS | {"scale_a": e8m0(5, 2)}, "padded to 128 x 4"),
    ],
)
def test_a_bad_call_is_refused(gpu, options, changes, rule):
    with emulate(gpu, triton=False, **options), pytest.raises(CudaRuleError, match=rule):
        call(**changes)
