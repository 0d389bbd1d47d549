"""The speed estimate's counting, against cases worked by hand."""

import sys

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F

from quantloader.ops.formats import FP8
from quantloader.ops.kernels.backend import InputSpec, Scaling, load_backend
from support.fake_cuda import fake_gpu, skip_on_a_real_gpu
from support.fake_layers import empty, gpu_of, identified_as
from support.fake_tensors import CUDA
from support.paths import ROOT

sys.path.append(str(ROOT / "benchmarks"))

from estimate.counting import Launch, count
from estimate.rates import RESIDENT_WARPS, Gpu

M, K, N = 128, 512, 256
E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def calls():
    skip_on_a_real_gpu()
    with fake_gpu((12, 0)) as recorded:
        yield recorded


def test_views_and_allocations_are_free(calls):
    empty(M, K).t()[:7].unsqueeze(0).view(torch.int16).new_empty(9).to(CUDA).contiguous()
    assert count(calls) == []


@pytest.mark.parametrize(
    ("operation", "nbytes"),
    [
        (lambda x: x * x, [4 * M * K]),
        (lambda x: x.mul_(empty(1, K).expand(M, K)), [4 * M * K + 2 * K]),
        (lambda x: x[:, :16].float(), [6 * M * 16]),
        (lambda x: x.t().reshape(-1), [4 * M * K]),
        (lambda x: x.copy_(empty(M, K, dtype=torch.float32)), [6 * M * K]),
        (lambda x: torch.mul(x, 2, out=empty(M, K, dtype=E4M3)), [3 * M * K]),
        (lambda x: x.abs().amax(), [4 * M * K, 2 * M * K + 2]),
        (lambda x: x.new_zeros(N), [2 * N]),
        (lambda x: x.index_select(0, empty(1, dtype=torch.int64)), [4 * K + 8]),
    ],
)
def test_a_pass_moves_what_it_reads_and_writes(calls, operation, nbytes):
    for _ in range(2):  # The second time, the result's layout comes from the recorder's memory.
        calls.clear()
        operation(empty(M, K))
        assert [launch.nbytes for launch in count(calls)] == nbytes


def test_a_linear_layer_is_one_product(calls):
    F.linear(empty(1, M, K), empty(N, K), empty(N))
    assert count(calls) == [Launch("addmm", 2 * (M * K + N * K + N + M * N), 2 * M * K * N, "16-bit")]


def test_attention_is_two_products(calls):
    F.scaled_dot_product_attention(empty(1, 4, M, 64), empty(1, 4, N, 64), empty(1, 4, N, 64))
    [launch] = count(calls)
    assert launch[1:4] == (2 * 4 * 64 * (2 * M + 2 * N), 2 * 2 * 4 * M * N * 64, "attention")


def test_scales_decide_a_products_rate(calls):
    x, weight, one = empty(M, K, dtype=E4M3), empty(N, K, dtype=E4M3).t(), empty(dtype=torch.float32)
    groups = (empty(rows, K // 32, dtype=torch.float8_e8m0fnu) for rows in (M, N))
    torch._scaled_mm(x, weight, one, one, out_dtype=torch.bfloat16)
    torch._scaled_mm(x, weight, *groups, out_dtype=torch.bfloat16)
    assert [launch[2:4] for launch in count(calls)] == [(2 * M * K * N, "fp8"), (2 * M * K * N, "mxfp8")]


def test_kitchens_nvfp4_launches(calls):
    one = empty(dtype=torch.float32)
    codes, groups = comfy_kitchen.quantize_nvfp4(empty(M, K), one)
    weight, weight_groups = empty(N, K // 2, dtype=torch.uint8), empty(N, K // 16, dtype=E4M3)
    comfy_kitchen.scaled_mm_nvfp4(codes, weight, one, one, groups, weight_groups, out_dtype=torch.bfloat16)
    packed = K // 2 + K // 16
    assert Launch("kitchen quantize_nvfp4", M * (2 * K + packed) + 4) in count(calls)
    assert count(calls)[-1][1:4] == ((M + N) * packed + 2 * M * N + 4, 2 * M * K * N, "nvfp4")


def test_kitchens_int8_launches(calls):
    weight, scale = empty(N, K, dtype=torch.int8), empty(N, 1, dtype=torch.float32)
    comfy_kitchen.int8_linear(empty(M, K), weight, scale, out_dtype=torch.bfloat16, convrot=True)
    assert [launch[1:4] for launch in count(calls)] == [
        (3 * M * K + 4 * M, 0, ""),
        ((M + N) * (K + 4) + 2 * M * N, 2 * M * K * N, "int8"),
    ]


def test_a_triton_launch_moves_each_tensor_once(calls):
    triton = pytest.importorskip("triton")

    @triton.jit
    def double(result, x, unused, length):
        pass

    x = empty(M, K)
    double[(1,)](empty(M, K, dtype=torch.uint8), x, x, length=M * K, num_warps=4)
    assert count(calls) == [Launch("triton double", 3 * M * K)]


@pytest.mark.parametrize(
    ("scaling", "nbytes", "reread"),
    [
        (Scaling.FIXED, [3 * M * K], 0),
        (Scaling.TOKEN, [3 * M * K + 4 * M], 2 * M * K),
        (Scaling.MEASURED, [2 * M * K, 3 * M * K], 0),
        (Scaling.EXPECTED, [3 * M * K, 0], 0),
    ],
)
def test_our_triton_quantizers_launches(calls, scaling, nbytes, reread):
    pytest.importorskip("triton")
    given = empty(1, 1, dtype=torch.float32) if scaling in (Scaling.FIXED, Scaling.EXPECTED) else None
    with identified_as(gpu_of((12, 0))):
        load_backend("triton").quantize(empty(M, K), InputSpec(FP8, (M, K), scaling, given))
    launches = count(calls)
    assert [launch.nbytes for launch in launches] == pytest.approx(nbytes, abs=5000)  # Scales and peaks.
    assert sum(launch.reread_bytes for launch in launches) == reread


def test_a_second_reading_is_free_while_its_rows_fit_the_cache():
    gpu = Gpu("gpu", (8, 9), 1e12, {}, multiprocessors=100, cache_bytes=100 * RESIDENT_WARPS * 1000)
    moved = [gpu.bytes_moved(Launch("", 3 << 30, reread_bytes=2 << 30, bytes_a_warp=each)) for each in (1000, 1001)]
    assert moved == [3 << 30, 5 << 30]


def test_a_product_with_no_formula_is_refused(calls):
    torch.baddbmm(empty(1, M, N), empty(1, M, K), empty(1, K, N))
    with pytest.raises(NotImplementedError, match="baddbmm"):
        count(calls)


def test_time_is_the_slower_of_memory_and_arithmetic():
    gpu = Gpu("gpu", (8, 9), 1e12, {"fp8": 100}, multiprocessors=1, cache_bytes=0, launch_seconds=1e-3)
    launches = [Launch("waits for memory", 5 * 10**9, 10**11, "fp8"), Launch("multiplies", 10**9, 10**12, "fp8")]
    assert gpu.seconds(launches) == pytest.approx((5 + 10 + 2) * 1e-3)
    assert gpu.scaled({"fp8": 0.5, "launch": 0}).seconds(launches) == pytest.approx((5 + 20) * 1e-3)
