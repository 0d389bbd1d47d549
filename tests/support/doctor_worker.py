"""Stands in for the command that starts a worker of `doctor --full`: the real worker, on an emulated GPU.

    python doctor_worker.py GPU doctor --worker FOLDER

GPU is JSON: the arguments of `planted_gpu`.
"""

import ctypes
import json
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch

from support import paths

paths.import_checkout()

from quantloader.cli import main  # noqa: E402
from quantloader.cli.doctor import full, worker  # noqa: E402
from quantloader.ops.select import table  # noqa: E402
from support.emulator import emulate  # noqa: E402

SHAPE, MEDIUM, LONG = (128, 256), 16, 300
SECONDS = {"seconds": 0.002, "lora_seconds": 0.003, "stock_seconds": 0.004}


def _hang(y):
    time.sleep(600)


def _raise(y):
    raise OSError(f"cannot open {Path.home() / 'My Secret Project' / 'kernel.so'}: gone")


def _run_out_of_memory(y):
    raise torch.OutOfMemoryError("CUDA out of memory")


def _misplace_a_tile(y):
    if len(y) > 200:
        y[-16:, :16] = y[-144:-128, :16]


# Each spoils a right result.
FAULTS = {
    "segfault": lambda y: ctypes.string_at(0),
    "hang": _hang,
    "raise": _raise,
    "no-memory": _run_out_of_memory,
    "misplaced-tile": _misplace_a_tile,
    "one-token": lambda y: y.mul_(1.2) if len(y) == 1 else None,
    "one-nan": lambda y: y[-1, -1:].fill_(torch.nan),
    "lost-lora": lambda y: None,
    "nothing": lambda y: None,
}


def _planted(fault, sound=table.KERNELS["fp8-scaled"]):
    """The FP8 GEMM, under the name of the fault that it has in per-channel layers."""

    def run(call, backend):
        y = sound.run(replace(call, branch=None) if fault == "lost-lora" else call, backend)
        if call.weight.scheme.variant == "fp8-channel":
            FAULTS[fault](y)
        return y

    return replace(sound, id=fault, title=fault, run=run)


@contextmanager
def planted_gpu(capability, faults=None, **options):
    """Layers are small and times are made up. With `faults`, the table has a kernel for each, and no other."""
    options = {"triton": False, "length_limits": (8, 128)} | options
    with emulate(tuple(capability), **options) as vendor, ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        if faults is not None:
            patch(table, "KERNELS", {fault: _planted(fault) for fault in faults})
            patch(table, "TABLE", tuple(table.KERNELS.values()))
        patch(full, "SHAPES", (SHAPE,))
        patch(full, "GPU_TOKENS", (MEDIUM, LONG))
        patch(worker, "median_seconds", lambda calls, *_: {name: SECONDS[name] for name in calls})
        yield vendor


if __name__ == "__main__":
    with planted_gpu(**json.loads(sys.argv[1])):
        main(sys.argv[2:])
