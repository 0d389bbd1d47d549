"""What users are told about a layer's kernel: why it has no faster one, and what would get it one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..devices import DeviceInfo, release
from ..scheme import Scheme

# Triton's release for each of torch's. Any other fails to import, or breaks torch.compile.
_TRITON_FOR_TORCH: dict[tuple[int, ...], str] = {
    (2, 6): "3.2",
    (2, 7): "3.3",
    (2, 8): "3.4",
    (2, 9): "3.5",
    (2, 10): "3.6",
    (2, 11): "3.6",
    (2, 12): "3.7",
    (2, 13): "3.7",
    (2, 14): "3.8",
}


@dataclass(frozen=True)
class Choice:
    """A layer's kernel, as a report gives it."""

    id: str  # Stable, as counted in `selector.calls`.
    title: str  # In an artist's words.
    reason: str
    fallback: bool = False  # The options allow a faster kernel on this device, but it is not in use.
    remedy: str = ""


class Reason(NamedTuple):
    """Why a kernel that exists is not in use, and what the user can do about it."""

    text: str
    remedy: str
    is_fallback: bool = True  # If not, the layer runs as its options ask, and the remedy is only a tip.


FULL_PRECISION = Reason("the file asks for full precision in this layer", "Set matmul to fast to overrule it.")
CAPTURING = Reason(
    "a CUDA graph was being recorded before the kernels had been checked",
    "Restart, and run one step before recording the graph.",
)
LORA_BESIDE = Reason(
    "some LoRAs are too large or too many to go into the kernel, so they run beside it, which is a little slower",
    "Fewer LoRAs, or ones of lower rank, may go in.",
    is_fallback=False,
)
LESS_ACCURATE = Reason("a faster kernel would be less accurate", "Set matmul to fast to allow that.", is_fallback=False)
NO_KITCHEN_CUDA = Reason(
    "comfy-kitchen's CUDA kernels are off", "Install a cu130 build of PyTorch, and update ComfyUI."
)


def error_text(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Triton's compiler puts the source first and the message last.
    line = lines[-1 if type(error).__module__.startswith("triton") else 0] if lines else ""
    return f"{type(error).__name__}: {line[:200]}".rstrip(": ")


def triton_remedy(gpu: DeviceInfo) -> str:
    version = _TRITON_FOR_TORCH.get(release(gpu.torch))
    name = "triton-windows" if gpu.windows else "triton"
    requirement = f'"{name}=={version}.*"' if version else name
    if gpu.windows:
        return (
            f"Install Triton with ComfyUI's own Python: python -m pip install {requirement}. The portable build's "
            "Python is python_embeded\\python.exe, and it also needs the include and libs folders that "
            "triton-windows's instructions link to."
        )
    if gpu.kind == "amd":
        return "Reinstall PyTorch for ROCm, which brings its own Triton, and install a C compiler."
    return f"Install a C compiler, and Triton with ComfyUI's own Python: python -m pip install {requirement}."


def no_triton(gpu: DeviceInfo) -> Reason:
    """With comfy-kitchen's kernels, a layer is about as fast as in ComfyUI's own loader, so this is only a tip."""
    return Reason("Triton is not installed", triton_remedy(gpu), is_fallback=not gpu.kitchen_cuda)


def old_torch(gpu: DeviceInfo, wanted: tuple[int, ...]) -> Reason:
    return Reason(f"PyTorch {gpu.torch} is too old", f"Update PyTorch to {'.'.join(map(str, wanted))} or later.")


def old_cuda(gpu: DeviceInfo) -> Reason:
    return Reason(f"this PyTorch is built for CUDA {gpu.runtime}", "Install a cu130 build of PyTorch.")


def not_per_token(scheme: Scheme) -> Reason:
    text = f"the faster INT8 kernel has no {scheme.activations} activations"
    return Reason(text, "Set activations to per-token to allow it.", is_fallback=False)


def unusual_dtype(dtype: torch.dtype) -> Reason:
    return Reason(f"no quantized kernel takes {dtype} inputs", "Run the model in bf16 or fp16.")


def switched_off(kernel_id: str, title: str) -> Reason:
    remedy = f"To use it again, run `quantloader doctor --enable {kernel_id}` and restart."
    return Reason(f"you have switched off the {title}", remedy, is_fallback=False)


def demoted(title: str) -> Reason:
    remedy = "To use it again, run `quantloader doctor --reset` and restart."
    return Reason(f"`quantloader doctor --full` has demoted the {title} on this GPU", remedy, is_fallback=False)


def vetoed(title: str, fault: str, remedy: str = "") -> Reason:
    remedy = remedy or "It is tried again after a restart. A newer GPU driver or PyTorch may cure it."
    return Reason(f"{title} is switched off, since {fault}", remedy)


def failed_midway(title: str, error: Exception) -> str:
    return (
        f"quantloader's {title} raised an error ({error_text(error)}), and is now switched off. Run the workflow "
        "again, and it will use another kernel from the first step. Changing now would give a picture that the same "
        "seed does not give twice."
    )


def crashed(kernel_id: str, title: str, error: Exception) -> str:
    return (
        f"quantloader's check of the {title} left the GPU unusable ({error_text(error)}). Run "
        f"`quantloader doctor --disable {kernel_id}`, and restart ComfyUI."
    )
