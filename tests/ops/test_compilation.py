"""Every Triton kernel compiles for its cards, on tensor cores, without spills and within their shared memory."""

import json

import pytest

pytest.importorskip("triton", minversion="3.6")

KIB = 1024
# The most shared memory that a program can have, and what the GEMM's instruction must contain.
TARGETS = {
    "sm_80": (99 * KIB, None),  # With the limit of sm_86, which compiles alike.
    "sm_89": (99 * KIB, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3"),
    "sm_90": (227 * KIB, "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3"),
    "sm_100": (227 * KIB, "tcgen05.mma.cta_group::1.kind::f8f6f4"),
    "sm_120": (99 * KIB, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3"),
    "gfx1100": (64 * KIB, None),
    "gfx1201": (64 * KIB, "v_wmma_f32_16x16x16_"),
}


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_compile(target, run_python, tmp_path, pytestconfig):
    # Triton keys its cache by source and version, so a second run compiles only what has changed.
    cache = pytestconfig.cache.mkdir("triton") if hasattr(pytestconfig, "cache") else tmp_path
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    result = run_python("-m", "support.offline_compiler", target, env=environment, timeout=400)
    assert result.returncode == 0, result.stderr
    report, (shared, instruction) = json.loads(result.stdout), TARGETS[target]

    expected = {"dequantize"}
    if instruction:
        expected |= {"expand", "quantize", "rescale", "gemm"}
    assert {kernel["kernel"] for kernel in report["kernels"]} == expected
    assert any(kernel["constants"].get("RANK") for kernel in report["kernels"]) == bool(instruction)
    assert report["recompiled"] == 0, "a new token count compiled a kernel"

    for kernel in report["kernels"]:
        assert kernel["spills"] == 0, kernel
        assert kernel["shared"] <= shared, kernel
        if kernel["constants"].get("RANK"):
            assert kernel["instructions"], kernel
        if kernel["kernel"] == "gemm":
            wanted = "kind::mxf8f6f4.block_scale" if kernel["constants"]["UNIT_SCALES"] else instruction
            assert kernel["instructions"], kernel
            assert all(wanted in found for found in kernel["instructions"]), kernel
            if target.startswith("gfx"):
                assert all(found.endswith("fp8") for found in kernel["instructions"]), kernel
            else:
                assert kernel["prefetches"], kernel
