"""Every kernel's calls on fake CUDA tensors, judged by torch's meta functions and by kitchen's own constraints.

The emulator holds calls to the rules as we have read them. These checks are the libraries' own, so they also catch
what we have misread. They see layouts and dtypes, and no values.
"""

from dataclasses import replace
from itertools import product

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.exceptions import NoCapableBackendError
from comfy_kitchen.registry import registry

from quantloader.ops.formats import FP8, MXFP8, NVFP4, PER_CHANNEL
from quantloader.ops.kernels import float_gemms, int8
from quantloader.ops.kernels.backend import load_backend
from quantloader.ops.kernels.call import Call
from quantloader.ops.scheme import ACTIVATION_MODES, Scheme
from quantloader.ops.select import selector
from quantloader.ops.select.case import FLOATS, Case
from quantloader.ops.select.table import KERNELS
from support.fake_cuda import HAS_TRITON, fake_gpu, skip_on_a_real_gpu
from support.fake_layers import empty, fake_branch, fake_weight, gpu_of, identified_as
from support.fake_tensors import CUDA
from support.forced_kernels import PAIRS, can_run

CAPABILITIES = ((12, 0), (9, 0), (8, 9), (8, 6))
BACKENDS = ("triton", "kitchen", "torch")
SHAPES = ((5120, 13824), (200, 72))  # A real layer, and one that every kernel has to pad.
KINDS = [
    *(
        Scheme(each.name, each.codes, SHAPES[0], block)
        for each in (FP8, MXFP8, NVFP4)
        for block in each.variants.values()
    ),
    Scheme("fp8", "e5m2", SHAPES[0]),
    Scheme("nvfp4", "e2m1", SHAPES[0], PER_CHANNEL),
]
# Tokens, dtype, activations, and whether there is a bias, an input_scale and a LoRA. Each value meets each shape.
CALLS = (
    (32760, torch.bfloat16, "auto", True, True, False),
    (32760, torch.float16, "auto", True, False, True),
    (1, torch.float16, "auto", False, False, False),
    (131, torch.float32, "auto", True, True, True),
    (131, torch.bfloat16, "per-token", False, False, True),
    (131, torch.float16, "per-tensor", True, False, False),
    (1, torch.bfloat16, "static", True, True, False),
)
PRODUCTS = {
    "_scaled_mm",
    "_scaled_mm_v2",
    "cublas_gemm_blockwise_fp4",
    "cutlass_int8_dequant",
    "int8_linear_m1",
    "gemm",
}


@pytest.fixture(autouse=True)
def no_real_gpu():
    skip_on_a_real_gpu()
    yield
    selector.forget()  # The kernels' constants are fake by now.


def skip_without(backend):
    if backend == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")


def gpu_for(capability, backend):
    """Plain torch is what a cu128 build without Triton is left with."""
    return gpu_of(capability, triton=backend == "triton", kitchen_cuda=backend != "torch")


def backend_for(libraries):
    return load_backend("triton" if libraries == "triton" else "eager")


def served(kernel, gpu):
    """The calls that the table could give this kernel on this GPU."""
    for kind, shape, (tokens, dtype, activations, *rest) in product(KINDS, SHAPES, CALLS):
        scheme = replace(kind, shape=shape, matmul="fast", activations=activations)
        if can_run(kernel, Case(scheme, CUDA, dtype), gpu):
            yield scheme, tokens, dtype, *rest


def kitchen_alone(gpu):
    """Kitchen hands a call that its CUDA backend refuses to its eager one, in silence. Here that is an error."""
    if gpu.kitchen_cuda:
        registry.disable("eager")  # `fake_gpu` puts it back.


def run(kernel, backend, gpu, layers):
    with fake_gpu(gpu.capability, gpu.kitchen_cuda) as calls, identified_as(gpu):
        kitchen_alone(gpu)
        for scheme, tokens, dtype, has_bias, has_input_scale, has_lora in layers:
            outputs, inputs = scheme.shape
            x, weight = empty(tokens, inputs, dtype=dtype), fake_weight(scheme, has_input_scale)
            bias = empty(outputs, dtype=dtype) if has_bias else None
            branch = fake_branch(scheme.shape, dtype, rank=24) if has_lora else None
            for _ in range(2):  # Only a layer's first call may wait for the GPU.
                calls.clear()
                y = kernel.run(Call(x, weight, bias, weight.qdata, branch=branch, is_long=True), backend_for(backend))
            assert (y.shape, y.dtype, y.is_contiguous()) == ((tokens, outputs), dtype, True), scheme
            assert sum(call.name in PRODUCTS for call in calls) == 1, scheme
            assert "host sync" not in [call.name for call in calls], scheme


def test_the_calls_cover_every_option():
    assert {call[1] for call in CALLS} == set(FLOATS)
    assert {call[2] for call in CALLS} == set(ACTIVATION_MODES)


@pytest.mark.parametrize(("kernel_id", "backend"), PAIRS)
def test_the_libraries_accept_a_kernels_calls(kernel_id, backend):
    skip_without(backend)
    kernel = KERNELS[kernel_id]
    gpus = [gpu_for(capability, backend) for capability in CAPABILITIES]
    gpus += [replace(gpu, runtime="12.9") for gpu in gpus]  # For a kernel that needs a newer cuBLAS.
    gpu = next(gpu for gpu in gpus if any(served(kernel, gpu)))
    run(kernel, backend, gpu, list(served(kernel, gpu)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_libraries_accept_a_dequantizers_calls(backend):
    skip_without(backend)
    gpu = gpu_for((8, 6), backend)
    with fake_gpu(gpu.capability, gpu.kitchen_cuda), identified_as(gpu):
        kitchen_alone(gpu)
        for kind, shape, dtype in product(KINDS, SHAPES, FLOATS):
            values = backend_for(backend).dequantize(fake_weight(replace(kind, shape=shape)), dtype)
            assert (values.shape, values.dtype, values.is_contiguous()) == (shape, dtype, True)


def _unpadded(weight, *_):
    return weight.qdata.view(torch.float8_e4m3fn)


def _column_major(weight, *_):
    return _unpadded(weight).t().contiguous().t()


def _unswizzled_scales(codes):
    return codes.new_empty((len(codes), codes.shape[1] // 32), dtype=torch.uint8)


def _half_scales(weight, outputs):
    return empty(1, outputs, dtype=torch.float16)


def _as_it_is(matrix, shape):
    return matrix


@pytest.mark.parametrize(
    ("kernel_id", "capability", "module", "name", "fault", "error", "words"),
    [
        ("fp8-scaled", (8, 9), float_gemms, "fp8_codes", _unpadded, RuntimeError, "divisible by 16"),
        ("fp8-scaled", (8, 9), float_gemms, "fp8_codes", _column_major, RuntimeError, "col_major"),
        ("fp8-rowwise", (9, 0), float_gemms, "output_scales", _half_scales, RuntimeError, "fp32"),
        ("fp8-mx", (12, 0), float_gemms, "_unit_block_scales", _unswizzled_scales, RuntimeError, "blockwise scaling"),
        (
            "nvfp4",
            (12, 0),
            float_gemms,
            "padded",
            _as_it_is,
            (AssertionError, NoCapableBackendError),
            "dimensions|divisible",
        ),
        ("nvfp4", (12, 0), float_gemms, "E4M3", torch.uint8, NoCapableBackendError, "block_scale_a"),
        ("int8", (8, 6), int8, "padded", _as_it_is, (AssertionError, RuntimeError, ValueError), "divisible|must match"),
    ],
)
def test_a_broken_kernel_is_refused(monkeypatch, kernel_id, capability, module, name, fault, error, words):
    kernel, gpu = KERNELS[kernel_id], gpu_for(capability, "kitchen")
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(error, match=words):
        run(kernel, "kitchen", gpu, (layer for layer in served(kernel, gpu) if torch.bfloat16 in layer))


def test_kitchen_refuses_a_gpu_that_is_too_old():
    kernel = KERNELS["nvfp4"]
    with pytest.raises(NoCapableBackendError, match="compute capability"):
        run(kernel, "kitchen", gpu_for((8, 9), "kitchen"), served(kernel, gpu_for((12, 0), "kitchen")))


def test_the_process_is_left_as_it_was():
    before = registry.list_backends(), torch.tensor, torch.cuda.current_stream
    with fake_gpu((12, 0)):
        kitchen_alone(gpu_of((12, 0)))
    assert (registry.list_backends(), torch.tensor, torch.cuda.current_stream) == before
    assert comfy_kitchen.quantize_per_tensor_fp8(F.relu(torch.ones(2)), torch.tensor(0.5)).tolist() == [2, 2]
