"""Compiles the Triton kernels for a GPU that is not here, and prints what each needs as JSON.

    python -m support.offline_compiler sm_89 [--quick]

It runs the real launch code and Triton's own specialization, under a driver that only names the target, so what is
compiled is what a GPU would be asked for. It needs a process of its own, without Triton's interpreter.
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
from quantloader.ops.kernels import int8, triton_backend
from quantloader.ops.kernels.backend import Int8Weight
from quantloader.ops.kernels.call import Call
from quantloader.ops.kernels.triton_backend import BACKEND
from quantloader.ops.select.case import Case
from quantloader.ops.select.check import sample_branch, sample_weight
from quantloader.ops.select.table import KERNELS

from .emulator import emulate
from .forced_kernels import fp8, mxfp8, nvfp4

SHAPE = (256, 512)
# Between them, these reach every kernel, code type, depth of the GEMM and dtype, and the widest LoRA.
LAYERS = (
    (fp8(shape=SHAPE), torch.bfloat16, 0),
    (fp8(PER_CHANNEL, SHAPE), torch.bfloat16, 256),
    (fp8(shape=SHAPE, activations="static"), torch.bfloat16, 0),
    (fp8((1, 32), SHAPE, "e5m2"), torch.float32, 0),
    (fp8((1, 64), SHAPE), torch.float16, 64),
    (fp8((128, 128), SHAPE), torch.bfloat16, 0),
    (mxfp8(SHAPE), torch.bfloat16, 256),
    (nvfp4(shape=SHAPE), torch.float16, 64),
    (nvfp4(shape=SHAPE), torch.bfloat16, 256),
)
QUICK_LAYERS = ((fp8((1, 64), SHAPE), torch.float16, 64), (mxfp8(SHAPE), torch.bfloat16, 0))


def _branch(rank, dtype):
    branch, copies = sample_branch(SHAPE, 1e-4, torch.device("cpu"), dtype), rank // 64
    return branch._replace(
        down=branch.down.repeat(1, copies), up=branch.up.repeat(copies, 1), gains=branch.gains.repeat(1, copies)
    )


def compile_for(architecture, token_counts, layers=LAYERS):
    """For each token count in turn, the kernels that it had to compile."""
    if architecture.startswith("gfx"):
        gpu, target = architecture, GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    else:
        gpu, target = divmod(int(architecture[3:]), 10), GPUTarget("cuda", int(architecture[3:]), 32)
    driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: architecture))
    run, seen, found = JITFunction.run, [], []

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled = run(kernel, *args, warmup=True, **kwargs)
        if compiled not in seen:
            seen.append(compiled)
            found[-1].append((compiled, kwargs))

    # No kernel runs, so the vendor GEMMs and the test of a LoRA's fit see garbage, and must not judge it.
    with (
        emulate(gpu, triton=False),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("support.cuda_rules.require"),
        mock.patch.object(triton_backend, "fold_gains", lambda *_: True),
    ):
        gpu = devices.identify(torch.device("cpu"))
        for tokens in token_counts:
            found.append([])
            for scheme, dtype, rank in layers:
                weight, x = sample_weight(scheme, torch.Generator()), torch.zeros((tokens, SHAPE[1]), dtype=dtype)
                BACKEND.dequantize(weight, dtype)
                branch = _branch(rank, dtype) if rank else None
                for row in KERNELS.values():
                    if row.fits(Case(scheme, x.device, dtype), gpu):
                        for each in (weight, replace(weight, input_scale=None)):
                            row.run(Call(x, each, None, each.qdata), BACKEND)
                        # An expansion that does not run leaves nothing to join.
                        if branch is not None and not row.id.startswith("expanded"):
                            row.run(Call(x, weight, None, weight.qdata, branch=branch, is_long=True), BACKEND)
                if branch is not None and gpu.kind == "nvidia":
                    stored = Int8Weight(torch.zeros(SHAPE, dtype=torch.int8), torch.ones(SHAPE[0], 1), 256)
                    int8.stored_linear(Call(x, stored, None, stored.codes, branch=branch), BACKEND)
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
        "has_lora": arguments.get("down") is not None,
        "registers": registers,
        "spills": spills,
        "shared": compiled.metadata.shared,
        "instructions": sorted(set(instructions)),
        "prefetches": "cp.async" in compiled.asm.get("ptx", ""),
    }


if __name__ == "__main__":
    first, *later = compile_for(sys.argv[1], (300, 1, 256), LAYERS if sys.argv[2:] != ["--quick"] else QUICK_LAYERS)
    print(json.dumps({"kernels": [usage(*each) for each in first], "recompiled": sum(map(len, later))}, indent=1))
