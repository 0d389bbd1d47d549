"""Compiles the Triton kernels for a card that is not here, and prints what each needs as JSON.

    python -m support.offline_compiler sm_89 [bfloat16 ...]

It runs the real launch code with each kernel replaced by a recorder, so what is compiled is what a card would be asked
for. It needs a process of its own: Triton cannot compile while its interpreter is on.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from quantloader.ops import devices
from quantloader.ops.kernels import fp8_triton, triton_activations, triton_passes, triton_weights
from quantloader.ops.route_table import ROUTES
from quantloader.ops.scheme import PER_CHANNEL, PER_TENSOR, Scheme
from quantloader.ops.trials import sample_weight

from .emulator import emulate

KERNELS = {
    triton_weights: ("dequantize", "expand"),
    triton_activations: ("quantize_fp8", "quantize_groups", "rescale"),
    fp8_triton: ("gemm",),
}
POINTERS = {
    torch.uint8: "*u8",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e5m2: "*fp8e5",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
}
SHAPE = (256, 512)
SCHEMES = (
    Scheme("fp8", "e4m3", SHAPE, PER_TENSOR),
    Scheme("fp8", "e4m3", SHAPE, PER_CHANNEL),
    Scheme("fp8", "e4m3", SHAPE, (1, 32)),
    Scheme("fp8", "e4m3", SHAPE, (1, 64)),
    Scheme("fp8", "e4m3", SHAPE, (128, 128)),
    Scheme("fp8", "e5m2", SHAPE, (1, 64)),
    Scheme("mxfp8", "e4m3", SHAPE),
    Scheme("nvfp4", "e2m1", SHAPE),
)


class Recorder:
    """Stands in for a kernel, and notes each launch as Triton's cache would tell it from the others."""

    def __init__(self, kernel, launches):
        self.kernel, self.launches = kernel, launches

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, *args, num_warps, num_stages=None, **kwargs):
        values = dict(zip(self.kernel.arg_names, args, strict=False)) | kwargs
        signature, constants, aligned = {}, {}, []
        for index, parameter in enumerate(self.kernel.params):
            name, value = parameter.name, values[parameter.name]
            if isinstance(value, torch.Tensor):
                signature[name], value = POINTERS[value.dtype], value.data_ptr()
            elif parameter.is_constexpr or (value == 1 and not parameter.do_not_specialize):
                signature[name], constants[name] = "constexpr", value
                continue
            else:
                signature[name] = "i32"
            if value % 16 == 0 and not parameter.do_not_specialize:
                aligned.append(index)
        options = {"num_warps": num_warps} | ({"num_stages": num_stages} if num_stages else {})
        launch = (signature, constants, aligned, options)
        self.launches[self.kernel.__name__, json.dumps(launch)] = (self.kernel, *launch)


def record(architecture, dtypes, tokens=300, schemes=SCHEMES):
    """Every launch that the routes of this card make."""
    launches = {}
    card = architecture if architecture.startswith("gfx") else divmod(int(architecture[3:]), 10)
    with emulate(card, triton=False), ExitStack() as stack:
        for module, names in KERNELS.items():
            for name in names:
                stack.enter_context(mock.patch.object(module, name, Recorder(getattr(module, name), launches)))
        # A recorder writes nothing, so the vendor GEMMs would see garbage.
        stack.enter_context(mock.patch("support.cuda_rules.require"))
        card = devices.identify(torch.device("cpu"))
        for scheme in schemes:
            weight = sample_weight(scheme, torch.Generator())
            for dtype in dtypes:
                triton_passes.dequantize(weight, dtype)
                x = torch.zeros((tokens, scheme.shape[1]), dtype=dtype)
                for route in ROUTES:
                    if route.id != "int8" and route.fits(scheme, card) and dtype in route.dtypes:
                        route.load()(x, weight, None, triton_passes)
    return launches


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


def compile_launch(architecture, kernel, signature, constants, aligned, options):
    if architecture.startswith("gfx"):
        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    else:
        target = GPUTarget("cuda", int(architecture[3:]), 32)
    attributes = {(index,): [["tt.divisibility", 16]] for index in aligned}
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=options)
    registers, spills, instructions = (_amd_usage if target.backend == "hip" else _nvidia_usage)(compiled)
    return {
        "kernel": kernel.__name__,
        "pointers": [kind for kind in signature.values() if kind.startswith("*")],
        "constants": constants,
        "registers": registers,
        "spills": spills,
        "shared": compiled.metadata.shared,
        "instructions": sorted(set(instructions)),
    }


if __name__ == "__main__":
    architecture, *names = sys.argv[1:]
    recorded = record(architecture, [getattr(torch, name) for name in names or ["bfloat16"]])
    print(json.dumps([compile_launch(architecture, *launch) for launch in recorded.values()]))
