"""A process of `doctor --full`. It checks and times one kernel's rows, and adds a line to a file as each one ends."""

from __future__ import annotations

import ctypes
import faulthandler
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from ...ops import devices
from ...ops.decode import decode
from ...ops.formats import VARIANTS
from ...ops.kernels.call import Call
from ...ops.packed import PackedWeight
from ...ops.quantize import scheme_for
from ...ops.rows import take_rows
from ...ops.scheme import Scheme
from ...ops.select import check, table
from ...ops.select.case import Case, Length
from ...ops.select.plan import EXACT, Plan, dequantizer
from ...ops.select.reasons import error_text
from ..bench.measure import median_seconds
from ..flags import DTYPES
from ..stock import calibrated_scale, comfyui_backends, stock_reads, warm_stock_call
from . import transfer_check

FORMATS = (*VARIANTS, "gguf-Q4_K", "gguf-Q8_0")  # The commonest of GGUF's two kinds of block stand for all.
JOB, ANSWERS = "job.json", "answers.jsonl"
TRANSFERS = "transfers"  # In place of a kernel's id.

PASSED = "passed"
WRONG, RAISED, CRASHED, HUNG = FAILURES = "wrong", "raised", "crashed", "hung"
NO_ROOM, CUT, SKIPPED = "out of memory", "cut", "skipped"  # These say nothing about the kernel.

_ROUNDS = 3
_DISTINCT = 256  # Rows of the timed weight and input.
_ACTIVATION_BYTES, _WEIGHT_BYTES = 8, 12  # Generous, for each element of a layer's input and output, and of its weight.
_NO_ERROR_DIALOGS = 0x0003  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX


def layer_scheme(format: str, shape: Sequence[int]) -> Scheme:
    if format in VARIANTS:
        return scheme_for(format, (shape[0], shape[1]))
    return Scheme(format, "blocks", (shape[0], shape[1]))


def sample_layer(scheme: Scheme, device: torch.device) -> PackedWeight:
    """Random rows that repeat, which a GEMM's time does not depend on."""
    outputs, inputs = scheme.shape
    distinct = check.sample_weight(replace(scheme, shape=(min(outputs, _DISTINCT), inputs)), check.own_generator())
    return check.repeat_rows(distinct.to(device), outputs)


@dataclass
class Row:
    """One kernel on one layer, and what came of it."""

    kernel: str
    backend: str = ""
    format: str = ""
    shape: Sequence[int] = ()
    dtype: str = ""
    activations: str = "auto"
    tokens: Sequence[int] = ()
    state: str = CUT  # Until a worker has got to it.
    detail: str = ""
    figures: dict[str, Any] = field(default_factory=dict)

    def case(self, device: torch.device, tokens: int, matmul: str = "fast") -> Case:
        """`fast` admits every kernel."""
        scheme = layer_scheme(self.format, self.shape).with_policy(matmul, self.activations)
        return Case(scheme, device, DTYPES[self.dtype], Length.of(tokens))


def free_bytes(device: torch.device) -> float:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")


def _fitting_tokens(row: Row, device: torch.device) -> list[int]:
    """Fewer if the GPU is short of room. Windows would spill into shared memory, and we would time the bus."""
    room = (free_bytes(device) - _WEIGHT_BYTES * row.shape[0] * row.shape[1]) / (_ACTIVATION_BYTES * sum(row.shape))
    lengths = [tokens if tokens <= room else int(room) // 128 * 128 for tokens in row.tokens]
    if min(lengths) < 1 or list(map(Length.of, lengths)) != list(map(Length.of, row.tokens)):
        raise MemoryError("too little of the GPU's memory is free")
    return lengths


def _measure(plan: Plan, case: Case, tokens: int) -> tuple[dict[str, Any], float, str]:
    """The seconds for each call, the accuracy in dB on a Gaussian input, and any trouble with stock's call."""
    (outputs, inputs), device = case.scheme.shape, case.device
    distinct = torch.randn((min(tokens, _DISTINCT), inputs), generator=check.own_generator()).to(case.dtype)
    x = distinct.to(device).repeat(-(-tokens // _DISTINCT), 1)[:tokens]

    def calibrated_layer(scheme: Scheme) -> PackedWeight:
        input_scale = calibrated_scale(float(distinct.abs().max()), scheme, device)
        return replace(sample_layer(scheme, device), input_scale=input_scale)

    weight, bias = calibrated_layer(case.scheme), x.new_zeros(outputs)
    plain = Call(x, weight, bias, weight.qdata, is_long=case.length is Length.LONG)
    with_lora = replace(plain, branch=check.sample_branch(case.scheme.shape, 1e-4, device, case.dtype))

    first_rows = take_rows(weight, [range(min(outputs, _DISTINCT))]).to("cpu")
    truth = distinct.double() @ decode(first_rows, torch.float32).double().t()
    error = plan.run(plain)[:_DISTINCT, :_DISTINCT].cpu().double() - truth
    accuracy = -20 * float((error.norm() / truth.norm()).clamp_min(1e-10).log10())
    plan.run(with_lora)
    calls = {"seconds": lambda: plan.run(plain), "lora_seconds": lambda: plan.run(replace(with_lora, lora_way=""))}
    # Where stock cannot read the format, it gets the file that its user would take instead.
    is_read = stock_reads(case.scheme.variant)
    stocks_weight = weight if is_read else calibrated_layer(scheme_for("fp8-tensor", case.scheme.shape))
    stock, remark = warm_stock_call(stocks_weight, bias, x)
    seconds = median_seconds(calls if stock is None else calls | {"stock_seconds": stock}, device, _ROUNDS)
    return {"tokens": tokens, "stock_seconds": None, **seconds, "lora_way": with_lora.lora_way}, accuracy, remark


def _examine_kernel(row: Row, device: torch.device) -> Row:
    gpu, kernel = devices.identify(device), table.KERNELS.get(row.kernel)
    plan, lengths = Plan(gpu, kernel, row.backend, row.kernel), _fitting_tokens(row, device)
    matmul = "exact" if row.kernel == EXACT and not gpu.is_gpu else "fast"
    cases = [(row.case(device, tokens, matmul), tokens) for tokens in lengths]
    if fault := check.check_dequantizer(dequantizer(row.backend, gpu), cases[0][0]):
        return replace(row, state=WRONG, detail=fault)
    for case, tokens in cases:
        for has_lora in (False, True) if case.length is Length.LONG else (False,):
            rounds_weight = kernel is not None and kernel.rounds_weight
            if fault := check.check_kernel(plan.run, case._replace(has_lora=has_lora), tokens, rounds_weight):
                return replace(row, state=WRONG, detail=f"with a LoRA, {fault}" if has_lora else fault)
    timings, accuracies, remarks = zip(*(_measure(plan, case, tokens) for case, tokens in cases), strict=True)
    figures = {"accuracy_db": round(min(accuracies), 1), "least_db": None, "timings": timings}
    return replace(row, state=PASSED, detail=max(remarks), figures=figures)


def _examine_transfers(row: Row, device: torch.device) -> Row:
    figures = asdict(transfer_check.check(device))
    if not figures.pop("correct"):
        return replace(row, state=WRONG, detail="weights arrived with other values than were sent")
    return replace(row, state=PASSED, detail=figures.pop("pinning_error"), figures=figures)


@torch.inference_mode()
@comfyui_backends()
def examine(row: Row, device: torch.device) -> Row:
    try:
        with devices.activate(device):
            row = _examine_transfers(row, device) if row.kernel == TRANSFERS else _examine_kernel(row, device)
    except Exception as error:
        row = replace(row, state=NO_ROOM if devices.is_out_of_memory(error) else RAISED, detail=error_text(error))
    try:
        devices.synchronize(device)
        torch.cuda.empty_cache()  # The next row has other sizes.
    except RuntimeError as error:  # CUDA does not recover from a bad memory access.
        return replace(row, state=CRASHED, detail=row.detail or error_text(error))
    return row


def serve(folder: Path) -> NoReturn:
    # A crash says where it was, and waits for no dialog and no dump of gigabytes.
    faulthandler.enable()
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_ERROR_DIALOGS)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    job = json.loads((folder / JOB).read_bytes())
    with open(folder / ANSWERS, "w", encoding="utf-8") as answers:
        for fields in job["rows"]:
            faulthandler.dump_traceback_later(job["patience"], exit=True)  # It needs no GIL, and says where we hung.
            row = examine(Row(**fields), torch.device(job["device"]))
            print(json.dumps(asdict(row)), file=answers, flush=True)
            if row.state == CRASHED or time.time() >= job["turn_ends"]:
                break
    os._exit(0)  # Putting a lost GPU back in order would raise, or hang.
