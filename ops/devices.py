"""What a device is and which libraries serve it. Asking runs no kernel and does not import Triton."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata, util
from typing import TypeVar

import torch

_TRITON_DISTRIBUTIONS = ("triton-windows", "triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")

_is_lasting = ContextVar("is_lasting", default=False)


@dataclass(frozen=True)
class DeviceInfo:
    """All that the choice of a kernel depends on. Versions are empty for what is not installed."""

    kind: str  # "nvidia", "amd", "absent" for a GPU that this machine lacks, or torch's name for the device type.
    name: str
    capability: tuple[int, int] = (0, 0)  # NVIDIA's alone. ROCm reports numbers here that look like NVIDIA's.
    architecture: str = ""  # As "sm_89" or "gfx1201".
    runtime: str = ""  # The CUDA or ROCm that torch was built with.
    torch: str = ""
    triton: str = ""
    kitchen: str = ""
    kitchen_cuda: bool = False  # Whether comfy-kitchen's own CUDA kernels are on.
    windows: bool = False

    @property
    def is_gpu(self) -> bool:
        """Whether any of our GPU kernels could run on it."""
        return self.kind in ("nvidia", "amd")

    @property
    def suits_triton(self) -> bool:
        return self.kind == "amd" or self.capability >= (8, 0)

    @property
    def prefers_int8(self) -> bool:
        """Ampere, Ada and the RTX 50 multiply INT8 faster than FP8. An H100 or a B200 does not."""
        return self.capability[0] in (8, 12)

    @property
    def family(self) -> str:
        """Which FP8 tensor cores it has, if any. AMD's gfx942 has them for another encoding than the files'."""
        if self.kind == "amd":
            return "amd" if self.architecture.startswith(("gfx12", "gfx95")) else ""
        if self.capability < (8, 9):
            return ""
        return {8: "ada", 9: "hopper", 12: "blackwell-geforce"}.get(self.capability[0], "blackwell")


def release(version: str) -> tuple[int, ...]:
    """The first two numbers of a version, so that a nightly counts as the release it leads to."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _installed(module: str, *distributions: str) -> str:
    try:
        if util.find_spec(module) is None:
            return ""
    except ValueError:  # Some node packs put a stub into sys.modules.
        return ""
    for distribution in distributions:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution) or "unknown"
    return "unknown"


def _has_kitchen_cuda() -> bool:
    from comfy_kitchen.registry import registry

    # ComfyUI switches the backend off below CUDA 13; saying so here too makes `doctor` agree with it.
    if release(torch.version.cuda or "") < (13,) or not registry.is_available("cuda"):
        return False
    return registry.get_constraints("cuda", "int8_linear") is not None  # Absent if cuBLASLt did not load.


def indexed(device: torch.device) -> torch.device:
    """The device as its tensors name it."""
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    return torch.device(device.type, device.index or 0)


@cache
def identify(device: torch.device) -> DeviceInfo:
    """`device` is `indexed`."""
    info = DeviceInfo(
        "absent" if device.type == "cuda" else device.type,
        str(device),
        torch=str(torch.__version__),
        triton=_installed("triton", *_TRITON_DISTRIBUTIONS),
        kitchen=_installed("comfy_kitchen", "comfy-kitchen"),
        windows=sys.platform == "win32",
    )
    if device.type != "cuda" or not torch.cuda.is_available() or device.index >= torch.cuda.device_count():
        return info
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        architecture = properties.gcnArchName.split(":")[0]
        return replace(info, kind="amd", name=properties.name, architecture=architecture, runtime=torch.version.hip)
    return replace(
        info,
        kind="nvidia",
        name=properties.name,
        capability=(properties.major, properties.minor),
        architecture=f"sm_{properties.major}{properties.minor}",
        runtime=torch.version.cuda or "",
        kitchen_cuda=_has_kitchen_cuda(),
    )


def activate(device: torch.device) -> AbstractContextManager[object]:
    """Triton, kitchen and torch's checks of the architecture all act on the current device, not the tensor's."""
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded on the active device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def lasting_allocations() -> Iterator[None]:
    """For tensors that outlive a model's block. Dynamic VRAM records a block's allocations, and replays them."""
    try:
        from comfy_kitchen.allocation import allocation_context
    except ImportError:  # Older kitchens, whose hosts record nothing.
        allocation_context = nullcontext
    if _is_lasting.get():
        # The host's pause is a flag. Kitchen may have cleared it since, and leaving here would clear it too early.
        allocation_context().__enter__()
        yield
        return
    token = _is_lasting.set(True)
    try:
        with allocation_context():
            yield
    finally:
        _is_lasting.reset(token)


def sums_in_half(dtype: torch.dtype) -> bool:
    """ComfyUI's --fast and the wrapper's fp16_fast set this, which doubles the 16-bit GEMM's rate on a GeForce."""
    return dtype == torch.float16 and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)


def is_out_of_memory(error: BaseException) -> bool:
    """Torch has a class for it; the driver, Triton and cuBLAS only have words."""
    words = str(error).lower()
    return isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)) or any(
        phrase in words for phrase in ("out of memory", "alloc_failed", "can't allocate memory")
    )


Result = TypeVar("Result")


@cache
def _warn_once(activity: str) -> None:
    logging.warning("quantloader: %s ran out of VRAM, so some layers go to the CPU, which is slower.", activity)


def on_cpu_if_full(work: Callable[[torch.device], Result], device: torch.device, activity: str) -> Result:
    """For work that a GPU only speeds up, and that must not fail because the GPU is full."""
    try:
        return work(device)
    except RuntimeError as error:
        if device.type == "cpu" or not is_out_of_memory(error):
            raise
    # Not in the handler, whose traceback holds on to what the first try allocated.
    _warn_once(activity)
    return work(torch.device("cpu"))
