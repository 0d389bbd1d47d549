"""The Triton kernels that read GGUF's blocks compile for each GPU, within its registers and shared memory."""

import json

import pytest

from quantloader.ops.formats import GGUF_FORMATS

pytest.importorskip("triton", minversion="3.6")

SHARED_BYTES = 99 << 10
PROGRAM = """
import json, sys, torch
from quantloader.ops.formats import GGUF_FORMATS
from quantloader.ops.scheme import Scheme
from support.offline_compiler import SHAPE, compile_for, usage

target, *names = sys.argv[1:]
layers = [(Scheme(GGUF_FORMATS[name].name, "blocks", SHAPE), torch.bfloat16, 64) for name in names]
(compiled,) = compile_for(target, [300], layers)
print(json.dumps([usage(*each) for each in compiled]))
"""


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("sm_86", ["Q4_K"]),
        *(pytest.param(each, list(GGUF_FORMATS), marks=pytest.mark.release) for each in ("sm_86", "sm_89", "sm_120")),
    ],
)
def test_gguf_kernels_compile(target, names, run_python):
    result = run_python("-c", PROGRAM, target, *names, env={"TRITON_INTERPRET": "0"})
    assert result.returncode == 0, result.stderr
    kernels = [kernel for kernel in json.loads(result.stdout) if "CODES" in kernel["constants"]]
    found = {(kernel["constants"]["CODES"], kernel["kernel"], kernel["has_lora"]) for kernel in kernels}
    assert found >= {(name, *job) for name in names for job in (("dequantize", False), ("to_int8", True))}
    for kernel in kernels:
        # For sm_120, ptxas may spill two registers to stop at 128, with which two programs fit a multiprocessor.
        allowed = 8 if (target, kernel["registers"]) == ("sm_120", 128) else 0
        assert kernel["spills"] <= allowed and kernel["shared"] <= SHARED_BYTES, kernel
