"""Every kernel against float64, with Triton and without: on an emulated GPU, and on a real one where there is one."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from quantloader.ops.dispatch import packed_linear
from quantloader.ops.kernels import operands
from quantloader.ops.packed import PackedWeight
from quantloader.ops.select import selector
from quantloader.ops.select.case import FLOATS
from quantloader.ops.select.table import KERNELS, TABLE
from support.emulator import RTX_40, RTX_50, emulate
from support.forced_kernels import PAIRS, SERVED, fp8, nvfp4, on_emulated_gpu, on_real_gpu, only
from support.random_weights import random_weight
from support.reference import relative_error

VARIANTS = [
    pytest.param((place, kernel_id, backend), id=f"{name}-{kernel_id}-{backend}", marks=marks)
    for place, name, marks in ((on_emulated_gpu, "emulated", ()), (on_real_gpu, "real", pytest.mark.gpu))
    for kernel_id, backend in PAIRS
]
UNQUANTIZED_NOISE = 0.004  # Above bf16's rounding. A kernel that is more exact than this has multiplied floats.


def randn(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def grid_values(*shape):
    """Exact in every activation format, so that only a fault can move the result."""
    signs, powers = randn(*shape).sign(), randn(*shape, seed=2).round().clamp(-1, 1)
    return signs * 3 * 2**powers


class Subject:
    def __init__(self, kernel, backend, device, kernel_calls):
        self.kernel, self.backend, self.device, self.kernel_calls = kernel, backend, device, kernel_calls
        self.schemes = SERVED[kernel.id][1]
        self.dtypes = FLOATS[:2] if "rowwise" in kernel.id or kernel.id == "fp8-tiles" else FLOATS
        self.noise = 0.12 if kernel.id == "nvfp4" else 0.045  # Of 4- and 8-bit activations, with some room.

    def run(self, x, weight, bias=None):
        x, weight = x.to(self.device), weight.to(self.device)
        bias = None if bias is None else bias.to(self.device, x.dtype)
        inputs = [tensor for tensor in (x, bias, weight.qdata, weight.scale) if tensor is not None]
        before = [tensor.clone() for tensor in inputs]
        y = packed_linear(x, weight, bias)
        choice = selector.describe(weight.scheme, self.device)
        assert self.kernel_calls() == {self.kernel.id: 1}, choice.reason
        assert "switched off" not in choice.reason
        assert (y.shape, y.dtype, y.is_contiguous()) == ((len(x), weight.scheme.shape[0]), x.dtype, True)
        torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
        return y.cpu()


@pytest.fixture(params=VARIANTS)
def subject(request, kernel_calls):
    place, kernel_id, backend = request.param
    with place(kernel_id, backend) as device:
        yield Subject(KERNELS[kernel_id], backend, device, kernel_calls)


def test_every_kernel_is_covered():
    assert set(SERVED) == {kernel.id for kernel in TABLE}


def test_each_layer_and_dtype_matches_float64(subject):
    dtypes = subject.dtypes
    first, *others = subject.schemes
    cases = [(first, dtype) for dtype in dtypes] + [(s, dtypes[-1 - i % len(dtypes)]) for i, s in enumerate(others)]
    for scheme, dtype in cases:
        weight, value = random_weight(scheme)
        x = randn(37, scheme.shape[1]).to(dtype)
        product = x.double() @ value.t()
        bias = (randn(scheme.shape[0]) * product.std()).to(dtype)
        error = relative_error(subject.run(x, weight, bias), product + bias)
        assert UNQUANTIZED_NOISE < error < subject.noise, (scheme, dtype)


def test_unaligned_shapes_and_strided_inputs(subject):
    for scheme in subject.schemes[:3]:
        if subject.kernel.id != "fp8-tiles":
            scheme = replace(scheme, shape=(37, 205))
        weight, value = random_weight(scheme)
        x = grid_values(scheme.shape[1] + 1, 6).bfloat16().to(subject.device).t()[::2, 1:]
        for tokens in (x, x[:1]):
            error = relative_error(subject.run(tokens, weight), tokens.cpu().double() @ value.t())
            assert error < (subject.noise if subject.kernel.rounds_weight else 0.008), scheme


def test_extreme_inputs(subject):
    scheme = subject.schemes[0]
    weight, value = random_weight(scheme)
    weight.input_scale = torch.tensor(0.01)  # Calibrated on other data. `auto` must not trust it.
    dtype = subject.dtypes[:2][-1]  # float16 wherever the kernel takes it.
    bias = randn(scheme.shape[0]).to(dtype)

    zeros = torch.zeros((5, scheme.shape[1]), dtype=dtype)
    assert torch.equal(subject.run(zeros, weight, bias), bias.expand(5, -1))

    outliers = randn(24, scheme.shape[1]).to(dtype)
    outliers[::3, 7] = 10_000
    y, expected = subject.run(outliers, weight), outliers.double() @ value.t()
    assert relative_error(y, expected) < subject.noise
    assert relative_error(y[1::3], expected[1::3]) < subject.noise  # The quiet tokens beside them.

    # INT8's rotated input has to fit float16 too.
    large = (grid_values(8, scheme.shape[1]) * (2_500 if subject.kernel.id == "int8" else 10_000)).to(dtype)
    doublings = math.floor(math.log2(60_000 / (large.double() @ value.t()).abs().max()))  # To the end of float16.
    gain = 2.0**doublings
    louder = replace(weight, scale=weight.scale * gain)
    if not scheme.format.stores_float_scale:
        louder = replace(weight, block_scale=(weight.block_scale.int() + doublings).clamp(min=0).byte())
    assert relative_error(subject.run(large, louder), large.double() @ value.t() * gain) < subject.noise

    outliers[2, 3] = torch.nan
    y = subject.run(outliers, replace(weight, input_scale=None))
    assert relative_error(y[3:], expected[3:]) < subject.noise
    if subject.backend == "triton" and subject.kernel.id != "int8":  # Kitchen's kernels clamp it, as in ComfyUI.
        assert y[2].isnan().all()


def test_operands_that_are_views_into_a_hosts_buffer(subject):
    def misaligned(tensor):
        buffer = torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device=subject.device)
        return buffer[1:].view(tensor.shape).copy_(tensor)

    weight, _ = random_weight(subject.schemes[0])
    x, bias = randn(9, weight.scheme.shape[1]).bfloat16(), randn(weight.scheme.shape[0]).bfloat16()
    tensors = (misaligned(each) for each in (weight.qdata, weight.scale, weight.block_scale) if each is not None)
    moved = subject.run(misaligned(x), PackedWeight(weight.scheme, *tensors), misaligned(bias))
    assert torch.equal(moved, subject.run(x, weight, bias))


def test_activation_modes(subject):
    def run(mode, x, input_scale=None):
        weight = replace(stored, scheme=replace(stored.scheme, activations=mode), input_scale=input_scale)
        return subject.run(x.bfloat16(), weight)

    stored, value = random_weight(subject.schemes[0])
    x = grid_values(4, value.shape[1])
    x[0] *= 2**-24  # Below what one scale for all tokens can reach.
    assert relative_error(run("per-token", x)[0], x[0].double() @ value.t()) < subject.noise
    if subject.kernel.id == "int8":
        return
    shared = run("per-tensor", x)
    assert not shared[0].any()
    assert relative_error(shared, x.double() @ value.t()) < subject.noise

    largest = 448 * 6 if stored.scheme.format_name == "nvfp4" else 448
    for input_scale, limit in (
        (torch.tensor(0.5), largest / 2),
        (None, largest if subject.kernel.id == "nvfp4" else 448),
    ):
        expected = (x.double()[1:].sign() * limit) @ value.t()
        assert relative_error(run("static", x[1:] * 10_000, input_scale), expected) < subject.noise


@pytest.mark.parametrize("torch_version", ["2.8.0", "2.14.0"])
@pytest.mark.parametrize("triton", [True, False])
def test_nvfp4_through_kitchens_eager_backend(torch_version, triton, kernel_calls):
    """ComfyUI switches the CUDA backend off below cu130. The eager one ignores `alpha`, and used to scale too late."""
    weight, value = random_weight(nvfp4())
    x = (randn(20, 192) * 1000).half()
    with emulate(RTX_50, triton=triton, kitchen_cuda=False, torch_version=torch_version, cuda="12.8"), only("nvfp4"):
        assert relative_error(packed_linear(x, weight, None), x.double() @ value.t()) < 0.12
    assert kernel_calls() == {"nvfp4": 1}


def test_per_tensor_fp8_is_one_gemm_that_waits_for_nothing():
    class NoReadBack(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten._local_scalar_dense.default
            return op(*args, **(kwargs or {}))

    weight, _ = random_weight(fp8())
    x, bias = randn(8, 192).bfloat16(), randn(144).bfloat16()
    with emulate(RTX_40, triton=False, windows=True) as vendor:
        packed_linear(x, weight, bias)
        vendor.calls.clear()
        with NoReadBack():
            packed_linear(x, weight, bias)
    assert vendor.calls == ["tensor"]


def test_kernels_of_others_get_long_inputs_in_slices(monkeypatch):
    weight, value = random_weight(nvfp4())
    x = grid_values(700, 192).bfloat16()
    with emulate(RTX_50, triton=False) as vendor, only("nvfp4"):
        packed_linear(x, weight, None)
        vendor.calls.clear()
        monkeypatch.setattr(operands, "MOST_ELEMENTS", 256 * 512)
        assert relative_error(packed_linear(x, weight, None), x.double() @ value.t()) < 0.008
    assert len(vendor.calls) == 6
