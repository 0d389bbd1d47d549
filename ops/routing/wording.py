"""All that routing says to a user: why a layer has its kernel, and what would get it a faster one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from ..devices import Card, release
from ..scheme import Scheme
from .plans import CPU, EXACT, Obstacle, Plan, Step
from .timing import SIZE_LIMITS
from .verdicts import SIZE_CLASSES, Verdict

_MEDIUM, _LONG = SIZE_LIMITS
SIZE_NAMES = (f"under {_MEDIUM} tokens", f"{_MEDIUM} to {_LONG - 1} tokens", f"{_LONG} tokens or more")
BACKEND_TITLES = {"triton": "Triton", "kitchen": "comfy-kitchen's quantizer", "torch": "PyTorch's FP8 dequantizer"}
PLAIN_TITLES = {EXACT: "dequantize, then matmul", CPU: "chunked decode and matmul"}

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

FULL_PRECISION = Obstacle("the file asks for full precision in this layer", "Set matmul to fast to overrule it.")
CAPTURING = Obstacle(
    "a CUDA graph was being recorded before the kernels had been checked",
    "Restart, and run one step before recording the graph.",
)
UNTIMED = Obstacle(
    "there was too little free memory to time the kernels, so it has the usual winner",
    "To have them timed, restart and run a smaller job once.",
    is_fault=False,
)
LORA_BESIDE = Obstacle(
    "some LoRAs are too large or too many to go into the kernel, so they run beside it, which is a little slower",
    "Fewer LoRAs, or ones of lower rank, may go in.",
    is_fault=False,
)
LESS_ACCURATE = Obstacle("a faster kernel would be less accurate", "Set matmul to fast to allow that.", is_fault=False)
INT8_MAY_NOT_SUIT = Obstacle(
    "some models lose more detail in INT8 than in other kernels",
    "If a picture is worse than you expect, compare it with activations set to per-tensor, which rules INT8 out.",
    is_fault=False,
)
NO_KITCHEN_CUDA = Obstacle(
    "comfy-kitchen's CUDA kernels are off", "Install a cu130 build of PyTorch, and update ComfyUI."
)


@dataclass(frozen=True)
class Choice:
    route: str  # A stable id, as counted in `calls`.
    title: str  # The kernel, in an artist's words.
    reason: str
    fallback: bool = False  # The options allow a faster kernel on this device, but it is not in use.
    remedy: str = ""


def error_text(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Triton's compiler puts the source first and the message last.
    line = lines[-1 if type(error).__module__.startswith("triton") else 0] if lines else ""
    return f"{type(error).__name__}: {line[:200]}".rstrip(": ")


def triton_remedy(card: Card) -> str:
    version = _TRITON_FOR_TORCH.get(release(card.torch))
    name = "triton-windows" if card.windows else "triton"
    requirement = f'"{name}=={version}.*"' if version else name
    if card.windows:
        return (
            f"Install Triton with ComfyUI's own Python: python -m pip install {requirement}. The portable build's "
            "Python is python_embeded\\python.exe, and it also needs the include and libs folders that "
            "triton-windows's instructions link to."
        )
    if card.kind == "amd":
        return "Reinstall PyTorch for ROCm, which brings its own Triton, and install a C compiler."
    return f"Install a C compiler, and Triton with ComfyUI's own Python: python -m pip install {requirement}."


def no_triton(card: Card) -> Obstacle:
    """With comfy-kitchen's kernels, a layer is about as fast as in ComfyUI's own loader, so this is only a tip."""
    return Obstacle("Triton is not installed", triton_remedy(card), is_fault=not card.kitchen_cuda)


def old_torch(card: Card, wanted: tuple[int, ...]) -> Obstacle:
    return Obstacle(f"PyTorch {card.torch} is too old", f"Update PyTorch to {'.'.join(map(str, wanted))} or later.")


def old_cuda(card: Card) -> Obstacle:
    return Obstacle(f"this PyTorch is built for CUDA {card.runtime}", "Install a cu130 build of PyTorch.")


def old_triton(card: Card) -> Obstacle:
    return Obstacle(f"Triton {card.triton} is too old", "Update PyTorch to 2.10 or later, and Triton with it.")


def not_per_token(scheme: Scheme) -> Obstacle:
    return Obstacle(f"INT8 has no {scheme.activations} activations", "Set activations to per-token.")


def unusual_dtype(dtype: torch.dtype) -> Obstacle:
    return Obstacle(f"no quantized kernel takes {dtype} inputs", "Run the model in bf16 or fp16.")


def switched_off(route_id: str, title: str) -> Obstacle:
    remedy = f"To use it again, run `quantloader doctor --enable {route_id}` and restart."
    return Obstacle(f"you have switched off the {title}", remedy, is_fault=False)


def failed(title: str, verdict: Verdict, card: Card, store: Path, is_triton: bool = False) -> Obstacle:
    what = {"wrong": "failed its check", "raised": "raised an error", "crashed": "crashed"}[verdict.state]
    if verdict.state != "raised":
        remedy = f"To check it again, run `quantloader doctor --reset` or delete {store}, and restart."
    elif is_triton:
        remedy = triton_remedy(card)
    else:
        remedy = "It is tried again after a restart. A newer GPU driver or PyTorch may cure it."
    return Obstacle(f"{title} {what} and is switched off: {verdict.detail}", remedy)


def failed_midway(title: str, error: Exception) -> str:
    return (
        f"quantloader's {title} raised an error ({error_text(error)}), and is now switched off. Run the workflow "
        "again, and it will use another kernel from the first step. Changing now would give a picture that the same "
        "seed does not give twice."
    )


def occasion(has_lora: bool, is_precise: bool, is_calibrated: bool) -> str:
    phrases = {" with a LoRA": has_lora, " in precise steps": is_precise, " with an input_scale": is_calibrated}
    return "".join(phrase for phrase, applies in phrases.items() if applies)


def _why(scheme: Scheme, card: Card, plan: Plan, step: Step) -> str:
    if step.route == CPU:
        return "it runs on a CPU"
    if step.route != EXACT:
        # No figure here: reports group the layers by this text, and each shape has a speed of its own.
        if step.speedup:
            return "it passed its check and was the fastest"
        return "it passed its check" if UNTIMED in plan.obstacles else "to be checked and timed on first use"
    if scheme.matmul == "exact":
        return "matmul is set to exact"
    if plan.has_kernel:
        return "no quantized kernel was clearly faster for a layer of this size"
    if card.kind == "absent":
        return "this machine has no such GPU, so its kernels are unknown"
    return "" if plan.obstacles and card.suits_triton else f"{card.name} has no {scheme.format} kernel"


def choice(scheme: Scheme, card: Card, plans: Mapping[tuple[torch.dtype, str], Plan]) -> Choice:
    """Headed by the longest inputs, which take the time. What other inputs got follows.

    Plans go by their inputs' dtype and their occasion, the most telling first.
    """
    has_run = any(any(plan.used) for plan in plans.values())
    cases = [
        (size, dtype, occasion, plan)
        for size in reversed(range(SIZE_CLASSES))
        for (dtype, occasion), plan in plans.items()
        if plan.used[size] or not has_run
    ]
    size, _, _, plan = cases[0]
    step = plan.steps[size]
    reasons = [_why(scheme, card, plan, step)]
    has_several_dtypes = len({dtype for dtype, _ in plans}) > 1
    for size, dtype, occasion, plan in cases[1:]:
        if plan.steps[size].route != step.route:
            inputs = f"{str(dtype).removeprefix('torch.')} inputs" if has_several_dtypes else "inputs"
            reasons.append(f"{inputs} of {SIZE_NAMES[size]}{occasion} take {plan.steps[size].title}")
    obstacles = [obstacle for *_, plan in cases for obstacle in plan.obstacles]
    obstacles += [caveat for size, *_, plan in cases if (caveat := plan.steps[size].caveat)]
    reasons += [obstacle.reason for obstacle in obstacles]
    remedy = " ".join(dict.fromkeys(obstacle.remedy for obstacle in obstacles))
    fallback = any(obstacle.is_fault for obstacle in obstacles)
    return Choice(step.route, step.title, "; ".join(dict.fromkeys(filter(None, reasons))), fallback, remedy)
