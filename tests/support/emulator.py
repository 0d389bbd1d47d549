"""Runs CPU tensors as if they were on a GPU.

    with emulate((8, 9)) as gpu:
        F.linear(x, weight)  # Chooses, checks and runs the kernels that an RTX 40 would.

Vendor GEMMs go through `cuda_rules`, and Triton kernels through Triton's interpreter.
The interpreter needs TRITON_INTERPRET=1 in the environment, which conftest.py sets on a machine without a GPU.
"""

import importlib
import importlib.util
import os
import tempfile
from contextlib import ExitStack, contextmanager
from unittest import SkipTest, mock

import comfy_kitchen
import numpy as np
import torch
import torch.nn.functional as F

from .cuda_rules import KITCHEN_CONVERSIONS, Vendor

RTX_20, RTX_30, RTX_40, H100, B200, RTX_50 = (7, 5), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)


def _device_info(devices, capability, triton, windows, kitchen_cuda, torch_version, cuda):
    software = {"torch": torch_version, "triton": "3.8.0" if triton is True else triton or "", "windows": windows}
    if isinstance(capability, tuple):
        name = "sm_{}{}".format(*capability)
        nvidia = {"runtime": cuda, "kitchen_cuda": kitchen_cuda}
        return devices.DeviceInfo("nvidia", f"emulated {name}", capability, name, **nvidia, **software)
    if capability.startswith("gfx"):
        return devices.DeviceInfo("amd", f"emulated {capability}", architecture=capability, runtime="7.0", **software)
    return devices.DeviceInfo(capability, f"emulated {capability}", **software)


def _interpreter():
    if importlib.util.find_spec("triton") is None:
        raise SkipTest("Triton is not installed")
    import triton.language as tl
    from triton.runtime import interpreter

    if not isinstance(tl.cdiv, interpreter.InterpretedFunction):
        raise SkipTest("emulating Triton needs TRITON_INTERPRET=1 from the start of the process")
    return interpreter


def _mend(interpreter, stack):
    """The interpreter truncates to bfloat16 and loses subnormals, where a GPU rounds. Torch's casts are right."""
    names = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    names |= {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

    def convert(data, source, target, rounding_mode):
        raw = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8))
        converted = raw.view(names[source.scalar.name]).to(names[target.scalar.name])
        return converted.view(torch.uint8).numpy().view(f"u{converted.element_size()}").reshape(data.shape)

    def dot(builder, a, b, total, *_):
        # As the interpreter's own, but in float32: numpy multiplies float16 very slowly.
        a, b = (convert(each.data, each.dtype, total.dtype, None).view(np.float32) for each in (a, b))
        return interpreter.TensorHandle(a @ b + total.data, total.dtype.scalar)

    stack.enter_context(mock.patch.object(interpreter, "_convert_float", convert))
    stack.enter_context(mock.patch.object(interpreter.InterpreterBuilder, "create_dot", dot))
    stack.enter_context(np.errstate(all="ignore"))


def _noting_launches(interpreter, launches):
    launch = interpreter.GridExecutor.__call__

    def noted(executor, *args, **kwargs):
        launches.append(executor.fn.__name__)
        return launch(executor, *args, **kwargs)

    return noted


def _insisting_on_a_gemm(run, vendor, triton_launches):
    """The selector counts the kernel that it chose. This fails a call in which that kernel's GEMM did not run."""

    def checked_run(plan, call):
        before = len(vendor.calls), triton_launches.count("gemm")
        y = run(plan, call)
        if plan.kernel is not None:
            assert (len(vendor.calls), triton_launches.count("gemm")) > before, f"{plan.id} was chosen, but ran no GEMM"
        return y

    return checked_run


@contextmanager
def emulate(
    capability,
    *,
    triton=True,
    windows=False,
    kitchen_cuda=True,
    torch_version="2.14.0",
    cuda="13.0",
    store=None,
    real_tiles=False,
    length_limits=None,
    package="quantloader",
):
    """Yields the GPU's `Vendor`. Its `calls` list the vendor GEMMs that ran, and its `triton_launches` our kernels.

    Both include those of the first-use checks.

    capability: NVIDIA's as a pair, an AMD architecture such as "gfx1201", or a device type such as "mps".
    triton: False, True or a version. With Triton wanted and unavailable, the test is skipped.
    store: a folder for the doctor's settings. By default each emulation starts with none.
    real_tiles: launch Triton's kernels as a GPU would. By default their tiles are taller, which interprets faster.
    length_limits: the token counts at which medium and long inputs begin, so that a tiny model has long ones.
    package: the pack's module name, which is another inside a ComfyUI server.
    """

    def module(name):
        return importlib.import_module(f"{package}.ops.{name}")

    devices, selector, plan = module("devices"), module("select").selector, module("select.plan").Plan
    gpu = _device_info(devices, capability, triton, windows, kitchen_cuda, torch_version, cuda)
    vendor, identify = Vendor(gpu), devices.identify

    with ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        if triton and gpu.is_gpu:
            interpreter = _interpreter()
            _mend(interpreter, stack)
            patch(interpreter.GridExecutor, "__call__", _noting_launches(interpreter, vendor.triton_launches))
            if not real_tiles:
                backend = module("kernels.triton_backend")
                patch(backend, "TILES", dict.fromkeys(backend.TILES, backend.Tile(128, 256, 4)))
        folder = store or stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, QUANTLOADER_CACHE=str(folder)))
        patch(devices, "identify", lambda device: gpu if device.type == "cpu" else identify(device))
        patch(plan, "run", _insisting_on_a_gemm(plan.run, vendor, vendor.triton_launches))
        if length_limits:
            patch(module("select.case"), "LENGTH_LIMITS", length_limits)
        patch(torch, "_scaled_mm", vendor.scaled_mm)
        patch(F, "scaled_mm", vendor.scaled_mm_v2)
        if kitchen_cuda:  # Otherwise kitchen's real eager backend runs, down to torch's scaled matmul.
            patch(comfy_kitchen, "int8_linear", vendor.kitchen_int8)
            # A layout's handler goes through an op, which asks the registry for its backend on each call.
            patch(comfy_kitchen.backends.eager, "int8_linear", vendor.kitchen_int8)
            patch(comfy_kitchen.backends.eager, "quantize_int8_convrot_weight", vendor.quantize_int8_convrot_weight)
            patch(comfy_kitchen, "scaled_mm_nvfp4", vendor.kitchen_nvfp4)
            for name in KITCHEN_CONVERSIONS:
                patch(comfy_kitchen, name, getattr(vendor, name))
        if devices.release(torch_version) < (2, 10):
            del F.scaled_mm
            stack.callback(setattr, F, "scaled_mm", None)
            patch(importlib.import_module("comfy_kitchen.scaled_mm_v2"), "_HAS_SCALED_MM_V2", False)
        selector.forget()
        stack.callback(selector.forget)
        yield vendor
