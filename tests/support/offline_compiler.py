"""Compiles the Triton kernels for a card that is not here, and prints what each needs as JSON.

    python -m support.offline_compiler sm_89

It runs the real launch code and Triton's own specialization, under a driver that only names the target, so what is
compiled is what a card would be asked for. It needs a process of its own, without Triton's interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from quantloader.ops import devices
from quantloader.ops.formats import PER_CHANNEL
from quantloader.ops.kernels.triton_backend import BACKEND
from quantloader.ops.select.samples import sample_branch, sample_weight
from quantloader.ops.select.table import ROUTES

from .emulator import emulate
from .forced_routes import fp8, mxfp8, nvfp4

SHAPE = (256, 512)
# Between them, these reach every kernel, code type, depth of the GEMM and dtype, and the widest LoRA.
LAYERS = (
    (fp8(shape=SHAPE), torch.bfloat16, 0),
    (fp8(PER_CHANNEL, SHAPE), torch.bfloat16, 256),
    (fp8((1, 32), SHAPE, "e5m2"), torch.float32, 0),
    (fp8((1, 64), SHAPE), torch.float16, 64),
    (fp8((128, 128), SHAPE), torch.bfloat16, 0),
    (mxfp8(SHAPE), torch.bfloat16, 256),
    (nvfp4(shape=SHAPE), torch.float16, 64),
    (nvfp4(shape=SHAPE), torch.bfloat16, 256),
)


def _branch(rank, dtype):
    branch, copies = sample_branch(SHAPE, 1e-4, torch.device("cpu"), dtype), rank // 64
    return replace(
        branch, down=branch.down.repeat(1, copies), up=branch.up.repeat(copies, 1), gains=branch.gains.repeat(1, copies)
    )


def compile_for(architecture, token_counts, layers=LAYERS):
    """For each token count in turn, the kernels that it had to compile."""
    if architecture.startswith("gfx"):
        card, target = architecture, GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    else:
        card, target = divmod(int(architecture[3:]), 10), GPUTarget("cuda", int(architecture[3:]), 32)
    driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: architecture))
    run, seen, found = JITFunction.run, [], []

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled = run(kernel, *args, warmup=True, **kwargs)
        if compiled not in seen:
            seen.append(compiled)
            found[-1].append((compiled, kwargs))

    # No kernel runs, so the vendor GEMMs see garbage and must not judge it.
    with (
        emulate(card, triton=False),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("support.cuda_rules.require"),
    ):
        card = devices.identify(torch.device("cpu"))
        for tokens in token_counts:
            found.append([])
            for scheme, dtype, rank in layers:
                weight, x = sample_weight(scheme, torch.Generator()), torch.zeros((tokens, SHAPE[1]), dtype=dtype)
                BACKEND.dequantize(weight, dtype)
                for route in ROUTES:
                    if route.id != "int8" and route.fits(scheme, card) and dtype in route.dtypes:
                        kernel, lora_kernel = route.load()
                        kernel(x, weight, None, BACKEND)
                        kernel(x, replace(weight, input_scale=None), None, BACKEND)
                        if rank and not route.expands:  # An expansion that does not run leaves nothing to join.
                            lora_kernel(x, weight, None, BACKEND, _branch(rank, dtype))
    return found


def _nvidia_usage(compiled):
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        text = subprocess.run([tools / "cuobjdump", "-res-usage", cubin], capture_output=True, text=True, check=True)
    usage = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", text.stdout)}
    instructions = re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\S*", compiled.asm["ptx"])
    return usage["REG"], usage["STACK"] + usage["LOCAL"], instructions


def _amd_usage(compiled):
    text = compiled.asm["amdgcn"]
    registers, spills = (int(re.search(rf"\.{name}:\s*(\d+)", text)[1]) for name in ("vgpr_count", "vgpr_spill_count"))
    return registers, spills, re.findall(r"\bv_(?:wmma|mfma)\w+", text)


def usage(compiled, arguments):
    registers, spills, instructions = (_amd_usage if "amdgcn" in compiled.asm else _nvidia_usage)(compiled)
    return {
        "kernel": compiled.name,
        "constants": {name: value for name, value in arguments.items() if name.isupper()},
        "registers": registers,
        "spills": spills,
        "shared": compiled.metadata.shared,
        "instructions": sorted(set(instructions)),
        "prefetches": "cp.async" in compiled.asm.get("ptx", ""),
    }


if __name__ == "__main__":
    first, *later = compile_for(sys.argv[1], (300, 1, 256))
    print(json.dumps({"kernels": [usage(*each) for each in first], "recompiled": sum(map(len, later))}, indent=1))
