"""The GPU routes. A new kernel is a file in `kernels/` and a row in `ROUTES`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch

from ..adapters.appending import LoraKernel, with_tail
from ..devices import Card, release
from ..formats import FP8, MXFP8, NVFP4, WHOLE, Format
from ..kernels.backend import Kernel
from ..kernels.expanded import after_expansion, expanded_scheme
from ..scheme import Scheme
from . import wording
from .plans import Case, Obstacle

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

# A route's output against the exact route's, in dB, on Gaussian data. tests/ops/test_accuracy.py measures each.
_INPUT_SQNR = {4: 20.4, 8: 31.5}  # By the bits of a float input's codes.
_INT8_SQNR = 38.5
_EXPANDED_SQNR = {FP8: 28.5, MXFP8: 31.5, NVFP4: 30.0}
_ABOUT_AS_ACCURATE = 1.0

Fits = Callable[[Scheme, Card], bool]
Need = Callable[[Case, Card], Obstacle | None]


def _never(_: Scheme, __: Card) -> bool:
    return False


def _imported(name: str) -> Any:
    module, function = name.split(".")
    return getattr(import_module(f"..kernels.{module}", __package__), function)


@dataclass(frozen=True)
class Route:
    id: str
    title: str
    kernel: str  # "module.function" in `kernels/`, imported on first use.
    fits: Fits  # Whether the format and the hardware allow it.
    needs: tuple[Need, ...] = ()  # What else it takes, all of which a user can change.
    dtypes: tuple[torch.dtype, ...] = FLOATS
    input_bits: int = 8
    own_sqnr: float | None = None  # For a route that is not as accurate as float inputs of those bits make it.
    caveat: Obstacle | None = None  # A tip on a loss that the first-use check cannot see.
    lora_kernel: str = ""  # Its own way to take a LoRA in. Without one, the LoRA is appended along K.
    is_long_shot: Fits = _never  # Where the rows below it usually win.
    triton: bool = False  # The GEMM itself is a Triton kernel.
    expands: bool = False  # It gets the weight as per-channel FP8.
    requantizes: bool = False  # It rewrites the weight for each call, which few tokens do not repay.

    def load(self) -> tuple[Kernel, LoraKernel]:
        kernel = _imported(self.kernel)
        lora_kernel = _imported(self.lora_kernel) if self.lora_kernel else with_tail(kernel)
        return (after_expansion(kernel), after_expansion(lora_kernel)) if self.expands else (kernel, lora_kernel)

    def sqnr(self, scheme: Scheme) -> float:
        if self.expands:
            return _EXPANDED_SQNR.get(scheme.traits, _EXPANDED_SQNR[FP8])
        return self.own_sqnr or _INPUT_SQNR[self.input_bits]

    def obstacles(self, case: Case, card: Card) -> list[Obstacle]:
        """`auto` admits a route that is about as accurate as the format's own GEMM, or more so."""
        found = [obstacle for need in self.needs if (obstacle := need(case, card))]
        scheme = case.scheme
        if scheme.matmul != "fast" and self.sqnr(scheme) < _INPUT_SQNR[scheme.code_type.bits] - _ABOUT_AS_ACCURATE:
            found.insert(0, wording.LESS_ACCURATE)
        return found


def _torch(*version: int) -> Need:
    return lambda _, card: None if release(card.torch) >= version else wording.old_torch(card, version)


def _safe_streams(case: Case, card: Card) -> Obstacle | None:
    """On Ada, an older row-wise kernel ignores the current stream, and would race ComfyUI's weight transfers."""
    return _torch(2, 12)(case, card) if card.family == "ada" else None


def _rowwise_output(case: Case, card: Card) -> Obstacle | None:
    return None if case.dtype == torch.bfloat16 else _torch(2, 14)(case, card)


def _cuda_12_9(_: Case, card: Card) -> Obstacle | None:
    return None if release(card.runtime) >= (12, 9) else wording.old_cuda(card)


def _scaled_dot(_: Case, card: Card) -> Obstacle | None:
    return None if not card.triton or release(card.triton) >= (3, 6) else wording.old_triton(card)


def _kitchen_cuda(_: Case, card: Card) -> Obstacle | None:
    return None if card.kitchen_cuda else wording.NO_KITCHEN_CUDA


def _per_token(case: Case, _: Card) -> Obstacle | None:
    return None if case.scheme.activations in ("auto", "per-token") else wording.not_per_token(case.scheme)


def _is_plain(scheme: Scheme) -> bool:
    """FP8 whose scales do not vary along K, so that they can wait until after the GEMM."""
    return scheme.traits is FP8 and scheme.block[1] == WHOLE


def _needs_epilogue(scheme: Scheme) -> bool:
    return scheme.block[0] != WHOLE or scheme.activations == "per-token"


def _scaled(scheme: Scheme, card: Card) -> bool:
    return _is_plain(scheme) and bool(card.family)


def _unit_mx(scheme: Scheme, card: Card) -> bool:
    return _is_plain(scheme) and card.family == "blackwell-geforce"


def _rowwise(scheme: Scheme, card: Card) -> bool:
    has_kernel = card.family in ("ada", "hopper") and not card.windows
    has_use = _needs_epilogue(scheme) or scheme.activations == "auto"
    return has_kernel and has_use and _is_plain(scheme) and scheme.codes == "e4m3"


def _tiles(scheme: Scheme, card: Card) -> bool:
    is_whole = scheme.shape[0] % 128 == 0 and scheme.shape[1] % 128 == 0
    return card.family == "hopper" and scheme.traits is FP8 and scheme.block == (128, 128) and is_whole


def _triton(scheme: Scheme, card: Card) -> bool:
    if scheme.traits is not FP8 or not card.family:
        return False
    return _needs_epilogue(scheme) if _is_plain(scheme) else scheme.block[1] % 32 == 0  # An FP8 dot is 32 deep.


def _triton_mx(scheme: Scheme, card: Card) -> bool:
    return _triton(scheme, card) and card.family == "blackwell-geforce"


def _native(format: Format) -> Fits:
    return lambda scheme, card: scheme.traits is format and card.family.startswith("blackwell")


def _int8(_: Scheme, card: Card) -> bool:
    return card.capability >= (8, 0)


def _has_full_rate_fp8(_: Scheme, card: Card) -> bool:
    """A GeForce multiplies INT8 twice as fast as plain FP8. A data centre's card does not."""
    return card.family in ("hopper", "blackwell")


def _needs_extra_pass(scheme: Scheme, card: Card) -> bool:
    """Only our own quantizer folds the weight's scale into the input, and only if there is just one."""
    return not card.triton or _needs_epilogue(scheme)


def _has_slow_token_scales(scheme: Scheme, card: Card) -> bool:
    return not card.triton and not _needs_epilogue(scheme)


def _after_expansion(route: Route, id: str) -> Route:
    def fits(scheme: Scheme, card: Card) -> bool:
        return not _is_plain(scheme) and route.fits(expanded_scheme(scheme), card)

    title = f"{route.title}, on weights expanded to FP8"
    return replace(route, id=id, title=title, fits=fits, is_long_shot=_never, expands=True, requantizes=True)


_ROWWISE = Route(
    "fp8-rowwise",
    "row-wise FP8 GEMM",
    "fp8_rowwise.linear",
    _rowwise,
    (_torch(2, 5), _safe_streams, _rowwise_output),
    FLOATS[:2],
    is_long_shot=_has_slow_token_scales,
)
_SCALED = Route("fp8-scaled", "FP8 GEMM", "fp8_scaled.linear", _scaled, (_torch(2, 5),))
_TRITON = Route("fp8-triton", "Triton FP8 GEMM", "fp8_triton.linear", _triton, triton=True)

# In order of promise for long inputs. Every route that a layer can take is timed, and a later one must be faster.
ROUTES = (
    Route("nvfp4", "NVFP4 GEMM", "nvfp4.linear", _native(NVFP4), (_torch(2, 8),), input_bits=4),
    Route("mxfp8", "MXFP8 GEMM", "mxfp8.linear", _native(MXFP8), (_torch(2, 8),)),
    Route(
        "fp8-mx",
        "MXFP8 GEMM with unit scales",
        "mxfp8.linear",
        _unit_mx,
        (_torch(2, 8),),
        is_long_shot=_needs_extra_pass,
    ),
    Route(
        "int8",
        "rotated INT8 GEMM",
        "int8.linear",
        _int8,
        (_kitchen_cuda, _per_token),
        own_sqnr=_INT8_SQNR,
        caveat=wording.INT8_MAY_NOT_SUIT,
        lora_kernel="int8.folded_linear",
        is_long_shot=_has_full_rate_fp8,
        requantizes=True,
    ),
    Route("fp8-tiles", "tile-wise FP8 GEMM", "fp8_tiles.linear", _tiles, (_torch(2, 10), _cuda_12_9), FLOATS[:2]),
    _ROWWISE,
    Route(
        "fp8-triton-mx", "Triton MXFP8 GEMM", "fp8_triton.unit_scale_linear", _triton_mx, (_scaled_dot,), triton=True
    ),
    _SCALED,
    _TRITON,
    _after_expansion(_ROWWISE, "expanded-rowwise"),
    _after_expansion(_SCALED, "expanded"),
    _after_expansion(_TRITON, "expanded-triton"),
)
