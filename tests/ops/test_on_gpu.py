"""What only a real GPU can show. `pytest -m gpu` runs these, and the real half of test_gpu_kernels.py."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from quantloader.ops.dispatch import packed_linear
from quantloader.ops.formats import PER_CHANNEL
from quantloader.ops.kernels.backend import load_backend
from quantloader.ops.select import selector
from quantloader.ops.select.case import FLOATS
from quantloader.ops.tensor.layout import wrap
from support.forced_kernels import PAIRS, SERVED, fp8, mxfp8, nvfp4, on_real_gpu
from support.random_weights import random_weight
from support.reference import relative_error

pytestmark = pytest.mark.gpu

SHAPE = (5120, 5120)
FORMATS = [*(fp8(b, SHAPE) for b in ((0, 0), PER_CHANNEL, (1, 64), (128, 128))), mxfp8(SHAPE), nvfp4(shape=SHAPE)]
each_format = pytest.mark.parametrize("scheme", FORMATS, ids=lambda scheme: scheme.variant)
each_kernel = pytest.mark.parametrize(("kernel_id", "backend"), PAIRS)


def layer(kernel_id, device, shape=(256, 512), tokens=300):
    weight, value = random_weight(replace(SERVED[kernel_id][1][0], shape=shape))
    x = torch.randn((tokens, shape[1]), dtype=torch.bfloat16, device=device)
    return x, weight.to(device), value.float().to(device)


def assert_right(y, x, value):
    assert relative_error(y, x.float() @ value.t()) < 0.12


@each_format
@pytest.mark.parametrize("backend", ["triton", "eager"])
def test_dequantizers_are_exact(scheme, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    weight, value = random_weight(replace(scheme, shape=(300, 1100)))
    for dtype in FLOATS:
        actual = load_backend(backend).dequantize(weight.to("cuda"), dtype)
        assert torch.equal(actual.cpu(), value.float().to(dtype))


@each_format
def test_the_real_checks_find_no_fault(scheme, kernel_calls):
    weight, value = random_weight(scheme)
    x = torch.randn((2, 2048, SHAPE[1]), dtype=torch.bfloat16, device="cuda")
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    selector.forget()
    with torch.inference_mode():
        y = F.linear(x, wrap(weight.to("cuda"), x.dtype))
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    assert_right(y, x, value.float().cuda())
    choice = selector.describe(scheme, x.device)
    assert kernel_calls() == {choice.id: 1}
    assert "switched off" not in choice.reason


@each_kernel
def test_no_call_waits_for_the_gpu_or_keeps_memory(kernel_id, backend, kernel_calls):
    with on_real_gpu(kernel_id, backend) as device:
        if kernel_id == "nvfp4" and backend == "torch":
            pytest.skip("kitchen's eager quantizer is not ours to hold to this")
        x, weight, _ = layer(kernel_id, device)
        packed_linear(x, weight, None)
        held = torch.cuda.memory_allocated(device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            packed_linear(x, weight, None)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.cuda.memory_allocated(device) == held
    assert kernel_calls() == {kernel_id: 2}


@each_kernel
def test_more_than_2_to_the_31_elements(kernel_id, backend, kernel_calls):
    with on_real_gpu(kernel_id, backend) as device:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < 20 << 30:
            pytest.skip("needs 20 GiB of free GPU memory")
        x, weight, value = layer(kernel_id, device, (2048, 2048), 2**20 + 300)
        y = packed_linear(x, weight, None)
        for rows in (slice(300), slice(-600, None)):
            assert_right(y[rows], x[rows], value)
    assert kernel_calls() == {kernel_id: 1}


@each_kernel
def test_a_device_that_is_not_the_current_one(kernel_id, backend, kernel_calls):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with on_real_gpu(kernel_id, backend, index=1) as device, torch.cuda.device(0):
        x, weight, value = layer(kernel_id, device)
        assert_right(packed_linear(x, weight, None), x, value)
        assert torch.equal(selector.dequantize(weight, torch.float32), value)
        assert torch.cuda.current_device() == 0
    assert kernel_calls() == {kernel_id: 1}


@each_kernel
@pytest.mark.parametrize("warm", [True, False])
def test_a_cuda_graph_replays_on_new_inputs(kernel_id, backend, warm, kernel_calls):
    with on_real_gpu(kernel_id, backend) as device:
        x, weight, value = layer(kernel_id, device)
        F.linear(x, value.bfloat16())  # cuBLAS cannot start during a capture.
        if warm:
            packed_linear(x, weight, None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = packed_linear(x, weight, None)
        x.normal_(std=100)
        graph.replay()
        assert_right(y, x, value)
    assert kernel_calls() == ({kernel_id: 2} if warm else {"exact": 1})
