"""The GPU routes. A new kernel is a file in `kernels/` and a row in `ROUTES`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

import torch

from ..devices import Card, release
from ..formats import WHOLE
from ..kernels.expanded import after_expansion, expanded_scheme
from ..kernels.operands import Kernel
from ..scheme import Scheme

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

# The Triton that each torch was built for. Any other fails to import, or breaks torch.compile.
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


class Obstacle(NamedTuple):
    """Why a kernel that exists is not in use, and what the user can do about it."""

    reason: str
    remedy: str
    is_fault: bool = True  # If not, the layer runs as its options ask, and the remedy is only a tip.


Need = Callable[[Scheme, Card], Obstacle | None]


@dataclass(frozen=True)
class Route:
    id: str
    title: str
    kernel: str  # "module.function" in `kernels/`, imported on first use.
    fits: Callable[[Scheme, Card], bool]  # Whether the format and the hardware allow it.
    needs: tuple[Need, ...] = ()  # What else it takes, all of which a user can change.
    dtypes: tuple[torch.dtype, ...] = FLOATS
    triton: bool = False  # The GEMM itself is a Triton kernel.
    expands: bool = False  # It gets the weight as per-channel FP8.
    requantizes: bool = False  # It rounds the weight again, so its check allows more error.

    def load(self) -> Kernel:
        module, function = self.kernel.split(".")
        kernel = getattr(import_module(f"..kernels.{module}", __package__), function)
        return after_expansion(kernel) if self.expands else kernel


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


def _torch(*version: int) -> Need:
    def need(_: Scheme, card: Card) -> Obstacle | None:
        if release(card.torch) >= version:
            return None
        wanted = ".".join(map(str, version))
        return Obstacle(f"PyTorch {card.torch} is too old", f"Update PyTorch to {wanted} or later.")

    return need


def _safe_streams(scheme: Scheme, card: Card) -> Obstacle | None:
    """On Ada, an older row-wise kernel ignores the current stream, and would race ComfyUI's weight transfers."""
    return _torch(2, 12)(scheme, card) if card.family == "ada" else None


def _cuda_12_9(_: Scheme, card: Card) -> Obstacle | None:
    if release(card.runtime) >= (12, 9):
        return None
    return Obstacle(f"this PyTorch is built for CUDA {card.runtime}", "Install a cu130 build of PyTorch.")


def _scaled_dot(_: Scheme, card: Card) -> Obstacle | None:
    if not card.triton or release(card.triton) >= (3, 6):
        return None
    return Obstacle(f"Triton {card.triton} is too old", "Update PyTorch to 2.10 or later, and Triton with it.")


def _kitchen_cuda(_: Scheme, card: Card) -> Obstacle | None:
    if card.kitchen_cuda:
        return None
    return Obstacle("comfy-kitchen's CUDA kernels are off", "Install a cu130 build of PyTorch, and update ComfyUI.")


def _fast(scheme: Scheme, _: Card) -> Obstacle | None:
    if scheme.matmul == "fast":
        return None
    return Obstacle("a faster kernel would round the weights again", "Set matmul to fast to allow that.", False)


def _fast_for_fp8(scheme: Scheme, card: Card) -> Obstacle | None:
    """Expanding costs NVFP4 and MXFP8 less than their own GEMMs' inputs do. It costs block-wise FP8 3 dB."""
    return _fast(scheme, card) if scheme.layout == "fp8" else None


def _per_token(scheme: Scheme, _: Card) -> Obstacle | None:
    if scheme.activations in ("auto", "per-token"):
        return None
    return Obstacle(f"INT8 has no {scheme.activations} activations", "Set activations to per-token.")


def _is_plain(scheme: Scheme) -> bool:
    """FP8 whose scales do not vary along K, so that they can wait until after the GEMM."""
    return scheme.layout == "fp8" and scheme.block[1] == WHOLE


def _needs_epilogue(scheme: Scheme) -> bool:
    return scheme.block[0] != WHOLE or scheme.activations == "per-token"


def _scaled(scheme: Scheme, card: Card) -> bool:
    return _is_plain(scheme) and bool(card.family)


def _unit_mx(scheme: Scheme, card: Card) -> bool:
    return _is_plain(scheme) and card.family == "blackwell-geforce"


def _rowwise(scheme: Scheme, card: Card) -> bool:
    has_kernel = card.family in ("ada", "hopper") and not card.windows
    return has_kernel and _is_plain(scheme) and _needs_epilogue(scheme) and scheme.codes == "e4m3"


def _tiles(scheme: Scheme, card: Card) -> bool:
    is_whole = scheme.shape[0] % 128 == 0 and scheme.shape[1] % 128 == 0
    return card.family == "hopper" and scheme.layout == "fp8" and scheme.block == (128, 128) and is_whole


def _triton(scheme: Scheme, card: Card) -> bool:
    if scheme.layout != "fp8" or not card.family:
        return False
    return _needs_epilogue(scheme) if _is_plain(scheme) else scheme.block[1] % 32 == 0  # An FP8 dot is 32 deep.


def _triton_mx(scheme: Scheme, card: Card) -> bool:
    return _triton(scheme, card) and card.family == "blackwell-geforce"


def _native(layout: str) -> Callable[[Scheme, Card], bool]:
    return lambda scheme, card: scheme.layout == layout and card.family.startswith("blackwell")


def _expanded(fits: Callable[[Scheme, Card], bool]) -> Callable[[Scheme, Card], bool]:
    return lambda scheme, card: not _is_plain(scheme) and fits(expanded_scheme(scheme), card)


def _int8(_: Scheme, card: Card) -> bool:
    return card.capability >= (8, 0)


def _after_expansion(route: Route, id: str) -> Route:
    title, needs = f"{route.title}, on weights expanded to FP8", (_fast_for_fp8, *route.needs)
    return Route(id, title, route.kernel, _expanded(route.fits), needs, route.dtypes, route.triton, True, True)


_ROWWISE = Route(
    "fp8-rowwise", "row-wise FP8 GEMM", "fp8_rowwise.linear", _rowwise, (_torch(2, 5), _safe_streams), FLOATS[:1]
)
_SCALED = Route("fp8-scaled", "FP8 GEMM", "fp8_scaled.linear", _scaled, (_torch(2, 5),))
_TRITON = Route("fp8-triton", "Triton FP8 GEMM", "fp8_triton.linear", _triton, triton=True)

# Every route that a layer can take is timed. An earlier row wins unless a later one is clearly faster.
ROUTES = (
    Route("nvfp4", "NVFP4 GEMM", "nvfp4.linear", _native("nvfp4"), (_torch(2, 8),)),
    Route("mxfp8", "MXFP8 GEMM", "mxfp8.linear", _native("mxfp8"), (_torch(2, 8),)),
    Route("fp8-mx", "MXFP8 GEMM with unit scales", "mxfp8.linear", _unit_mx, (_torch(2, 8),)),
    Route("fp8-tiles", "tile-wise FP8 GEMM", "fp8_tiles.linear", _tiles, (_torch(2, 10), _cuda_12_9), FLOATS[:2]),
    _ROWWISE,
    _SCALED,
    Route(
        "fp8-triton-mx", "Triton MXFP8 GEMM", "fp8_triton.unit_scale_linear", _triton_mx, (_scaled_dot,), triton=True
    ),
    _TRITON,
    _after_expansion(_ROWWISE, "expanded-rowwise"),
    _after_expansion(_SCALED, "expanded"),
    _after_expansion(_TRITON, "expanded-triton"),
    Route("int8", "rotated INT8 GEMM", "int8.linear", _int8, (_fast, _kitchen_cuda, _per_token), requantizes=True),
)
