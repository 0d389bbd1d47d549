"""Routes CPU tensors as if they were on a GPU.

    with emulate((8, 9)) as card:
        F.linear(x, weight)  # Chooses, checks and runs the kernels that an RTX 40 would.

Vendor GEMMs go through `cuda_rules`, and Triton kernels through Triton's interpreter. Only the timing is made up.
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


def _card(devices, capability, triton, windows, kitchen_cuda, torch_version, cuda):
    software = {"torch": torch_version, "triton": "3.8.0" if triton is True else triton or "", "windows": windows}
    if isinstance(capability, tuple):
        name = "sm_{}{}".format(*capability)
        nvidia = {"runtime": cuda, "kitchen_cuda": kitchen_cuda}
        return devices.Card("nvidia", f"emulated {name}", capability, name, **nvidia, **software)
    if capability.startswith("gfx"):
        return devices.Card("amd", f"emulated {capability}", architecture=capability, runtime="7.0", **software)
    return devices.Card(capability, f"emulated {capability}", **software)


def _interpreter():
    if importlib.util.find_spec("triton") is None:
        raise SkipTest("Triton is not installed")
    import triton.language as tl
    from triton.runtime import interpreter

    if not isinstance(tl.cdiv, interpreter.InterpretedFunction):
        raise SkipTest("emulating Triton needs TRITON_INTERPRET=1 from the start of the process")
    return interpreter


def _mend(interpreter, stack):
    """The interpreter truncates to bfloat16 and loses subnormals, where a card rounds. Torch's casts are right."""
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


def _noted_in(calls, function):
    def noted(*args, **kwargs):
        calls.append(function)
        return function(*args, **kwargs)

    return noted


def _insisting_on_a_gemm(routes, vendor, triton_dots):
    """The router counts the route that it chose. This fails a call in which that route's GEMM did not run."""
    attempt = routes._attempt

    def checked_attempt(case, size, x, weight, *rest):
        step = routes._plan(case, weight).steps[size]  # First, since the first-use checks run GEMMs too.
        before = len(vendor.calls) + len(triton_dots)
        y = attempt(case, size, x, weight, *rest)
        if y is not None and step.route != "exact":
            assert len(vendor.calls) + len(triton_dots) > before, f"{step.route} was counted, but ran no GEMM"
        return y

    return checked_attempt


def made_up_contest(speedups):
    """Takes the place of the timing. A route that `speedups` does not name is twice as fast as `exact`."""

    def contest(candidates, *_):
        found = {key: speedups.get(bound.route.id, (2, 2, 2)) for key, bound in candidates.items()}
        return {key: tuple(map(float, each)) for key, each in found.items()}

    return contest


@contextmanager
def emulate(
    capability,
    *,
    triton=True,
    windows=False,
    kitchen_cuda=True,
    torch_version="2.14.0",
    cuda="13.0",
    speedups=None,
    store=None,
    real_tiles=False,
    size_limits=None,
    package="quantloader",
):
    """Yields the card's `Vendor`, whose `calls` lists the vendor GEMMs that ran, those of the checks included.

    capability: NVIDIA's as a pair, an AMD architecture such as "gfx1201", or a device type such as "mps".
    triton: False, True or a version. With Triton wanted and unavailable, the test is skipped.
    speedups: by route id, the speed over `exact` for short, medium and long inputs. Other routes get 2 for each, so
        the table's order decides. "timed" runs the real timing, on the CPU.
    store: a folder for the verdicts. By default each emulation starts with none.
    real_tiles: launch Triton's kernels as a card would. By default their tiles are taller, which interprets faster.
    size_limits: the token counts at which medium and long inputs begin, so that a tiny model has long ones.
    package: the pack's module name, which is another inside a ComfyUI server.
    """
    modules = ("devices", "kernels.tiles", "routing", "routing.timing", "routing.trials")
    devices, tiles, routing, timing, trials = (importlib.import_module(f"{package}.ops.{name}") for name in modules)
    routes = routing.routes
    card = _card(devices, capability, triton, windows, kitchen_cuda, torch_version, cuda)
    vendor, identify, triton_dots = Vendor(card), devices.identify, []

    with ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        if triton and card.is_gpu:
            _mend(_interpreter(), stack)
            builder = _interpreter().InterpreterBuilder
            for name in ("create_dot", "create_dot_scaled"):
                patch(builder, name, _noted_in(triton_dots, getattr(builder, name)))
            if not real_tiles:
                tall = {name: (tiles.Tile(128, 256, 4),) for name in tiles.CANDIDATES if name != "gemm"}
                patch(tiles, "CANDIDATES", tiles.CANDIDATES | tall)
        folder = store or stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, QUANTLOADER_CACHE=str(folder)))
        patch(devices, "identify", lambda device: card if device.type == "cpu" else identify(device))
        if card.is_gpu:
            patch(routes, "_attempt", _insisting_on_a_gemm(routes, vendor, triton_dots))
        if speedups != "timed":
            patch(timing, "contest", made_up_contest(speedups or {}))
            patch(trials, "full_size_fault", lambda *_: "")
        if size_limits:
            patch(timing, "SIZE_LIMITS", size_limits)
        patch(torch, "_scaled_mm", vendor.scaled_mm)
        patch(F, "scaled_mm", vendor.scaled_mm_v2)
        patch(comfy_kitchen, "int8_linear", vendor.kitchen_int8)
        if kitchen_cuda:  # Otherwise kitchen's real eager backend runs, down to torch's scaled matmul.
            patch(comfy_kitchen, "scaled_mm_nvfp4", vendor.kitchen_nvfp4)
            for name in KITCHEN_CONVERSIONS:
                patch(comfy_kitchen, name, getattr(vendor, name))
        if devices.release(torch_version) < (2, 10):
            del F.scaled_mm
            stack.callback(setattr, F, "scaled_mm", None)
            patch(importlib.import_module("comfy_kitchen.scaled_mm_v2"), "_HAS_SCALED_MM_V2", False)
        routes.forget()
        stack.callback(routes.forget)
        yield vendor
