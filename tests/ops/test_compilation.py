"""Every Triton kernel compiles for its GPUs, on tensor cores, without spills and within their shared memory."""

import json

import pytest

pytest.importorskip("triton", minversion="3.6")

KIB = 1024
FP8_MMA = "mma.sync.aligned.m16n8k32.row.col.f32.e4m3"
INT8 = {"dequantize", "to_int8", "add_to_int8"}
FP8 = {"dequantize", "expand", "quantize", "rescale"}
# The most shared memory that a program can have, and the kernels that the table can give the GPU.
TARGETS = {
    "sm_80": (99 * KIB, INT8),  # With the limit of sm_86, which compiles alike.
    "sm_89": (99 * KIB, INT8 | FP8 | {"gemm"}),
    "sm_90": (227 * KIB, FP8 | {"add_to_int8"}),
    "sm_100": (227 * KIB, FP8 | {"add_to_int8"}),
    "sm_120": (99 * KIB, INT8 | FP8 | {"gemm"}),
    "gfx1100": (64 * KIB, {"dequantize"}),
    "gfx1201": (64 * KIB, FP8),
}


@pytest.mark.parametrize(
    "arguments", ["sm_89 --quick", *(pytest.param(target, marks=pytest.mark.release) for target in TARGETS)]
)
def test_kernels_compile(arguments, run_python):
    result = run_python("-m", "support.offline_compiler", *arguments.split(), env={"TRITON_INTERPRET": "0"})
    assert result.returncode == 0, result.stderr
    report, (shared, expected) = json.loads(result.stdout), TARGETS[arguments.split()[0]]

    assert {kernel["kernel"] for kernel in report["kernels"]} == expected
    assert any(kernel["constants"].get("RANK") for kernel in report["kernels"]) == ("quantize" in expected)
    assert report["recompiled"] == 0, "a new token count compiled a kernel"

    for kernel in report["kernels"]:
        # For sm_120, ptxas may spill two registers to stop at 128, with which two programs fit a multiprocessor.
        assert kernel["spills"] <= (8 if (arguments, kernel["registers"]) == ("sm_120", 128) else 0), kernel
        assert kernel["shared"] <= shared, kernel
        if kernel["has_lora"]:
            assert kernel["instructions"], kernel
        if kernel["kernel"] == "gemm":
            assert kernel["instructions"] and all(FP8_MMA in found for found in kernel["instructions"]), kernel
            assert kernel["prefetches"], kernel
