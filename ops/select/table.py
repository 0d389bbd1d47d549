"""The GPU kernels, in the order in which a layer tries them. A new kernel is a function in `kernels/` and a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..devices import DeviceInfo, release
from ..formats import FP8, MXFP8, NVFP4, WHOLE
from ..kernels import float_gemms, int8
from ..kernels.backend import EAGER, TRITON, Backend
from ..kernels.call import Call
from ..kernels.float_gemms import expanded_scheme, run_expanded, run_gemm
from ..packed import PackedWeight
from ..scheme import Scheme
from . import reasons
from .case import FLOATS, Case, Length
from .reasons import Reason

Fits = Callable[[Case, DeviceInfo], bool]
Need = Callable[[Case, DeviceInfo], Reason | None]


@dataclass(frozen=True)
class Kernel:
    id: str
    title: str
    run: Callable[[Call[PackedWeight], Backend], torch.Tensor]
    fits: Fits  # Whether it suits the format, the GPU and the input.
    needs: tuple[Need, ...] = ()  # What else it takes, all of which a user can change.
    backends: tuple[str, ...] = (TRITON, EAGER)
    input_bits: int = 8
    rounds_weight: bool = False  # It quantizes the weight a second time.


def _torch(*version: int) -> Need:
    return lambda _, gpu: None if release(gpu.torch) >= version else reasons.old_torch(gpu, version)


def _safe_streams(case: Case, gpu: DeviceInfo) -> Reason | None:
    """On Ada, an older row-wise kernel ignores the current stream, and would race ComfyUI's weight transfers."""
    return _torch(2, 12)(case, gpu) if gpu.family == "ada" else None


def _rowwise_output(case: Case, gpu: DeviceInfo) -> Reason | None:
    return None if case.dtype == torch.bfloat16 else _torch(2, 14)(case, gpu)


def _cuda_12_9(_: Case, gpu: DeviceInfo) -> Reason | None:
    return None if release(gpu.runtime) >= (12, 9) else reasons.old_cuda(gpu)


def _kitchen_cuda(_: Case, gpu: DeviceInfo) -> Reason | None:
    return None if gpu.kitchen_cuda else reasons.NO_KITCHEN_CUDA


def _per_token(case: Case, _: DeviceInfo) -> Reason | None:
    return None if case.scheme.activations in ("auto", "per-token") else reasons.not_per_token(case.scheme)


def _lossless_or_fast(case: Case, _: DeviceInfo) -> Reason | None:
    """MXFP8's codes expand as they are. Other weights are rounded again, which costs 1.5 to 3 dB."""
    return None if case.scheme.format is MXFP8 or case.scheme.matmul == "fast" else reasons.LESS_ACCURATE


def _is_plain_fp8(scheme: Scheme) -> bool:
    """Its scales do not vary along K, so they can wait until after the GEMM."""
    return scheme.format is FP8 and scheme.block[1] == WHOLE


def _fits_nvfp4(case: Case, gpu: DeviceInfo) -> bool:
    return case.scheme.format is NVFP4 and gpu.family.startswith("blackwell") and not case.is_precise


def _fits_int8(length: Length) -> Fits:
    def fits(case: Case, gpu: DeviceInfo) -> bool:
        if _fits_mxfp8(case, gpu) and not gpu.triton:  # Torch decodes MXFP8 too slowly to beat its own GEMM.
            return False
        return case.length is length and gpu.prefers_int8

    return fits


def _fits_mxfp8(case: Case, gpu: DeviceInfo) -> bool:
    return case.scheme.format is MXFP8 and gpu.family.startswith("blackwell")


def _fits_unit_mx(case: Case, gpu: DeviceInfo) -> bool:
    return _is_plain_fp8(case.scheme) and gpu.family == "blackwell-geforce"


def _fits_tiles(case: Case, gpu: DeviceInfo) -> bool:
    scheme = case.scheme
    has_whole_tiles = scheme.block == (128, 128) and scheme.shape[0] % 128 == 0 and scheme.shape[1] % 128 == 0
    return scheme.format is FP8 and has_whole_tiles and gpu.family == "hopper" and case.dtype in FLOATS[:2]


def _fits_rowwise(case: Case, gpu: DeviceInfo) -> bool:
    scheme = case.scheme
    if gpu.family not in ("ada", "hopper") or gpu.windows or case.dtype not in FLOATS[:2]:
        return False
    has_many_scales = scheme.block[0] != WHOLE or scheme.activations in ("auto", "per-token")
    return _is_plain_fp8(scheme) and scheme.codes == "e4m3" and has_many_scales


def _fits_scaled(case: Case, gpu: DeviceInfo) -> bool:
    return _is_plain_fp8(case.scheme) and bool(gpu.family)


def _fits_triton(case: Case, gpu: DeviceInfo) -> bool:
    """No GPU has timed this GEMM, so it is kept to where the estimate gives it a wide lead over the 16-bit one."""
    scheme = case.scheme
    has_blocks = scheme.format is FP8 and scheme.block[1] != WHOLE and scheme.block[1] % 32 == 0  # A dot is 32 deep.
    return has_blocks and gpu.family in ("ada", "blackwell-geforce") and not case.sums_in_half


def _run_triton(call: Call[PackedWeight], backend: Backend) -> torch.Tensor:
    from ..kernels.fp8_triton import fp8_triton  # Imports Triton.

    return run_gemm(fp8_triton, call, backend)


def _on_expanded_weights(kernel: Kernel, id: str, gemm: float_gemms.Gemm) -> Kernel:
    def fits(case: Case, gpu: DeviceInfo) -> bool:
        is_as_fast_in_half = case.sums_in_half and gpu.family in ("ada", "blackwell-geforce")
        if _is_plain_fp8(case.scheme) or case.length is Length.SHORT or is_as_fast_in_half:
            return False
        return kernel.fits(case._replace(scheme=expanded_scheme(case.scheme)), gpu)

    title, needs = f"{kernel.title}, on weights expanded to FP8", (_lossless_or_fast, *kernel.needs)
    return Kernel(id, title, partial(run_expanded, gemm), fits, needs, rounds_weight=True)


_INT8 = Kernel(
    "int8",
    "rotated INT8 GEMM",
    int8.rotated_linear,
    _fits_int8(Length.LONG),
    (_per_token, _kitchen_cuda),
    rounds_weight=True,
)
_ROWWISE = Kernel(
    "fp8-rowwise",
    "row-wise FP8 GEMM",
    partial(run_gemm, float_gemms.fp8_rowwise),
    _fits_rowwise,
    (_torch(2, 5), _safe_streams, _rowwise_output),
)
_SCALED = Kernel("fp8-scaled", "FP8 GEMM", partial(run_gemm, float_gemms.fp8_scaled), _fits_scaled, (_torch(2, 5),))
_MX_GEMM = partial(run_gemm, float_gemms.mxfp8)

TABLE = (
    Kernel("nvfp4", "NVFP4 GEMM", partial(run_gemm, float_gemms.nvfp4), _fits_nvfp4, (_torch(2, 8),), input_bits=4),
    _INT8,
    Kernel("mxfp8", "MXFP8 GEMM", _MX_GEMM, _fits_mxfp8, (_torch(2, 8),)),
    Kernel("fp8-mx", "MXFP8 GEMM with unit scales", _MX_GEMM, _fits_unit_mx, (_torch(2, 8),)),
    Kernel(
        "fp8-tiles",
        "tile-wise FP8 GEMM",
        partial(run_gemm, float_gemms.fp8_tiles),
        _fits_tiles,
        (_torch(2, 10), _cuda_12_9),
    ),
    _ROWWISE,
    _SCALED,
    # A medium input repays INT8's pass over the weight only where no GEMM takes the weight as it is.
    replace(_INT8, fits=_fits_int8(Length.MEDIUM)),
    Kernel("fp8-triton", "Triton FP8 GEMM", _run_triton, _fits_triton, backends=(TRITON,)),
    _on_expanded_weights(_ROWWISE, "expanded-rowwise", float_gemms.fp8_rowwise),
    _on_expanded_weights(_SCALED, "expanded", float_gemms.fp8_scaled),
)
KERNELS = {kernel.id: kernel for kernel in reversed(TABLE)}
