"""The quantizers and dequantizers around the GEMMs, bit for bit, in the tiles that a GPU gets."""

from contextlib import nullcontext
from unittest import mock

import comfy_kitchen
import pytest
import torch
from comfy_kitchen.backends.eager import quantization as kitchen_eager
from comfy_kitchen.float_utils import from_blocked, to_blocked

from quantloader.ops import cpu
from quantloader.ops.decode import decode
from quantloader.ops.formats import FP8, NVFP4, PER_CHANNEL
from quantloader.ops.kernels import eager_backend
from quantloader.ops.kernels.backend import InputSpec, Scaling, load_backend
from quantloader.ops.packed import PackedWeight
from quantloader.ops.select import selector
from support.emulator import RTX_40, emulate
from support.forced_kernels import fp8, mxfp8, nvfp4
from support.random_weights import random_weight
from support.reference import relative_error

E4M3 = torch.float8_e4m3fn
RAGGED = (7, 533)
SCHEMES = [
    fp8(shape=(4, 512)),
    fp8(PER_CHANNEL, RAGGED, "e5m2"),
    fp8((1, 64), RAGGED),
    fp8((3, 20), RAGGED),
    fp8((0, 1024), RAGGED),
    fp8(shape=(1, 1)),
    mxfp8((131, 70)),
    nvfp4(shape=(4, 1024)),
    nvfp4(PER_CHANNEL, (131, 41)),
]


@pytest.fixture(params=["triton", "kitchen", "torch"])
def libraries(request):
    return request.param


@pytest.fixture
def backend(libraries):
    with emulate(RTX_40, triton=libraries == "triton", kitchen_cuda=libraries != "torch", real_tiles=True):
        yield load_backend("triton" if libraries == "triton" else "eager")


@pytest.fixture
def triton_backend():
    with emulate(RTX_40, real_tiles=True):
        yield load_backend("triton")


def fp8_of(backend, x, shape, scale=None):
    codes, scale, _ = backend.quantize(
        x, InputSpec(FP8, shape, Scaling.TOKEN if scale is None else Scaling.FIXED, scale)
    )
    return codes.view(E4M3), scale


def heavy_tailed(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).mul(2).exp()


def name(scheme):
    return f"{scheme.variant}-{scheme.codes}-{scheme.shape}-{scheme.block}"


@pytest.mark.parametrize("scheme", SCHEMES, ids=name)
def test_dequantize_rounds_once(backend, scheme):
    weight, value = random_weight(scheme)
    stored = weight.qdata.clone()
    for dtype in (torch.float32, torch.bfloat16, torch.float16)[: 1 if scheme.shape[0] > 100 else 3]:
        actual = backend.dequantize(weight, dtype)
        assert actual.is_contiguous()
        assert torch.equal(actual, value.float().to(dtype))
    assert torch.equal(weight.qdata, stored)


@pytest.mark.parametrize("codes", ["e4m3", "e5m2"])
def test_dequantize_keeps_nan_and_infinity(backend, codes):
    weight = PackedWeight(fp8(shape=(2, 128), codes=codes), torch.arange(256).byte().view(2, 128), torch.ones(1, 1))
    expected = decode(weight, torch.float32)
    assert expected.isnan().any()
    torch.testing.assert_close(backend.dequantize(weight, torch.float32), expected, rtol=0, atol=0, equal_nan=True)


def test_dequantize_reads_every_e8m0_scale_as_torch_does(backend):
    groups = torch.arange(256).byte().view(32, 8)
    weight = PackedWeight(mxfp8((32, 256)), torch.ones(32, 256).to(E4M3).view(torch.uint8), torch.ones(1, 1))
    weight.block_scale = to_blocked(groups, flatten=False).contiguous()
    expected = groups.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    for dequantize in (backend.dequantize, decode, cpu.dequantize):
        torch.testing.assert_close(dequantize(weight, torch.float32), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", [mxfp8((5, 2100)), nvfp4(PER_CHANNEL, (5, 2100)), fp8((2, 48), RAGGED)], ids=name)
def test_expansion_loses_nothing_of_mxfp8_and_little_of_the_rest(backend, scheme):
    weight, value = random_weight(scheme)
    codes, scale = backend.expand(weight)
    peaks = codes.view(E4M3).float().abs().amax(1)
    assert ((peaks >= 224) & (peaks <= 448)).all()
    limit = {"mxfp8": 1e-4, "nvfp4": 0.02, "fp8": 0.03}[scheme.format_name]  # MXFP8 drops only what underflows.
    assert relative_error(codes.view(E4M3).double() * scale, value) < limit


def test_the_fp8_encoder_matches_torch_on_every_bfloat16(backend, libraries):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(16, 4096)
    codes, _ = fp8_of(backend, x, (16, 4096), torch.ones(1, 1))
    expected = x.float().clamp(-448, 448).to(E4M3)
    if libraries == "kitchen":  # It has no NaN.
        codes, expected = (each.float()[~x.isnan()] for each in (codes, expected))
    torch.testing.assert_close(codes.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_per_token_scales_and_padding(backend):
    x = heavy_tailed(5, 2100).half()
    codes, scale = fp8_of(backend, x, (8, 2112))
    torch.testing.assert_close(scale, x.float().abs().amax(1, keepdim=True) / 448)
    assert any(torch.equal(codes[:5, :2100].float(), each.to(E4M3).float()) for each in (x * (1 / scale), x / scale))
    assert not codes.view(torch.uint8)[5:].any()
    assert not codes.view(torch.uint8)[:, 2100:].any()


def test_an_appended_loras_mxfp8_columns_match_kitchens():
    x = heavy_tailed(64, 320).bfloat16()
    expected_codes, expected_groups = kitchen_eager.quantize_mxfp8(x.float())
    codes, groups = eager_backend.encode_mxfp8(x)
    assert torch.equal(codes.view(E4M3).float(), expected_codes.float())
    assert torch.equal(groups, expected_groups.view(torch.uint8))


def test_nvfp4_activations_match_kitchens(triton_backend):
    x = heavy_tailed(37, 320)
    x[3] = 0
    x[4, :16] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5, 0])
    scale = torch.tensor(0.25)  # Row 4 then holds every tie, and the largest blocks saturate.
    expected_codes, expected_groups = comfy_kitchen.quantize_nvfp4(x, scale, pad_16x=True)
    codes, _, groups = triton_backend.quantize(x, InputSpec(NVFP4, (48, 320), Scaling.FIXED, scale.view(1, 1)))
    assert torch.equal(groups, expected_groups.view(torch.uint8))
    live = from_blocked(groups, 48, 20).repeat_interleave(8, 1) != 0  # Elsewhere only the sign of zero can differ.
    assert torch.equal(codes * live, expected_codes * live)


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("triton", "cpu"),
        *(pytest.param(kind, "cuda", marks=pytest.mark.gpu) for kind in ("triton", "eager")),
    ],
)
def test_a_gpu_writes_the_bytes_that_a_cpu_does(kind, device):
    """A machine with a GPU skips the interpreter's tests. Scales are powers of two: a GPU's division is inexact."""

    def results(backend, device):
        x, scale = heavy_tailed(37, 300).bfloat16().to(device), torch.full((1, 1), 0.25, device=device)
        found = [
            *fp8_of(backend, x, (48, 304), scale),
            *backend.expand(random_weight(mxfp8((5, 2100)))[0].to(device)),
        ]
        return [tensor.view(torch.uint8).cpu() for tensor in found]

    if kind == "triton":
        pytest.importorskip("triton")
    with emulate(RTX_40, real_tiles=True) if device == "cpu" else nullcontext():
        assert all(map(torch.equal, results(load_backend(kind), device), results(load_backend("eager"), "cpu")))


def test_rescale_turns_bfloat16_into_float16_in_place(backend):
    y = (heavy_tailed(9, 272) * 1e6).bfloat16()
    rows, columns, bias = torch.rand(9, 1) * 1e-3, torch.rand(1, 272) * 1e-3, torch.randn(272).half()
    expected = y.double() * rows * columns + bias
    result = backend.rescale(y, rows, columns, bias, torch.float16)
    assert (result.dtype, result.data_ptr()) == (torch.float16, y.data_ptr())
    assert relative_error(result, expected) < 0.004


def test_offsets_pass_2_to_the_31(triton_backend):
    """Runs only each launch's last program, so the tensors' other pages are never touched and take no memory."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    from quantloader.ops.kernels import fp8_triton

    run = InterpretedFunction.run

    def last_program(kernel, *args, grid, **kwargs):
        def place(*_):
            interpreter_builder.grid_idx = (grid[0] - 1, 0, 0)

        with mock.patch.object(interpreter_builder, "set_grid_idx", place):
            return run(kernel, *args, grid=(1,), **kwargs)

    tokens, width, one = 2**23 + 128, 256, torch.ones(1, 1)
    x = torch.empty((tokens, width), dtype=torch.bfloat16)
    x[-128:] = 3
    weight, value = random_weight(fp8((1, 64), (256, width)))
    with mock.patch.object(InterpretedFunction, "run", last_program):
        assert (fp8_of(triton_backend, x, x.shape)[0][-1].float() == 448).all()
        y = fp8_triton.fp8_triton(x, weight, None, triton_backend)
        assert relative_error(y[-1, -128:], 3 * value.sum(1)[-128:]) < 0.004
        del y
        assert (triton_backend.rescale(x, one, torch.full((1, width), 2.0), None, x.dtype)[-1] == 6).all()
        huge = PackedWeight(fp8(shape=(tokens, width)), torch.empty((tokens, width), dtype=torch.uint8), one)
        huge.qdata[-4:] = 0x38
        assert (triton_backend.dequantize(huge, torch.float16)[-1] == 1).all()
        assert (triton_backend.expand(huge)[0][-1].view(E4M3).float() == 256).all()


@pytest.mark.parametrize(("scheme", "kernel"), [(fp8(), "dequantize_fp8"), (nvfp4(), "dequantize_nvfp4")])
def test_without_triton_a_weight_is_dequantized_in_one_launch_of_kitchens(scheme, kernel):
    weight, value = random_weight(scheme)
    with emulate(RTX_40, triton=False) as vendor:
        assert torch.equal(selector.dequantize(weight, torch.float16), value.float().half())
    assert vendor.conversions == [kernel] * 2  # The first is its check.


def test_the_peak_is_found_among_more_programs_than_it_has_places_for(triton_backend, monkeypatch):
    from quantloader.ops.kernels import triton_activations

    monkeypatch.setattr(triton_activations, "PEAK_PLACES", type(triton_activations.PEAK_PLACES)(2))
    for row in (0, 9, 39):
        x = torch.ones(40, 16)
        x[row, 3] = 448 * 7
        assert triton_backend.quantize(x, InputSpec(FP8, (40, 16), Scaling.MEASURED)).scale == 8
