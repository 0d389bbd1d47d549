"""Stands in for the command that starts a worker of `doctor --full`: the real worker, on an emulated card.

    python doctor_worker.py CARD doctor --worker FOLDER

CARD is JSON: `emulate`'s arguments, and `planted`, which names the faults and made-up speeds to build in.
"""

import ctypes
import json
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch

from support import paths

paths.import_checkout()

from quantloader.cli import main  # noqa: E402
from quantloader.cli.doctor import route_check, tile_check  # noqa: E402
from quantloader.cli.doctor import transfer_check as transfers_check  # noqa: E402
from quantloader.ops.kernels import tiles  # noqa: E402
from quantloader.ops.kernels.backend import load_backend  # noqa: E402
from quantloader.ops.select import table  # noqa: E402
from support.emulator import emulate  # noqa: E402
from support.strict_streams import CARD, strict_streams  # noqa: E402


def _segfault(y, x):
    ctypes.string_at(0)


def _hang(y, x):
    time.sleep(600)


def _raise(y, x):
    raise OSError(f"cannot open {Path.home() / 'My Secret Project' / 'kernel.so'}: gone")


def _run_out_of_memory(y, x):
    raise torch.OutOfMemoryError("CUDA out of memory")


def _misplace_a_tile(y, x):
    if len(y) > 128:
        y[-16:, :16] = y[-144:-128, :16]


# Each spoils a right result `y` for the input `x`.
FAULTS = {
    "segfault": _segfault,
    "hang": _hang,
    "raise": _raise,
    "no-memory": _run_out_of_memory,
    "misplaced-tile": _misplace_a_tile,
    "one-token": lambda y, x: y.mul_(1.1) if len(x) == 1 else None,
    "one-nan": lambda y, x: y[-1, -1:].fill_(torch.nan),
    "lost-lora": lambda y, x: None,
    "nothing": lambda y, x: None,
}


@dataclass(frozen=True)
class PlantedRoute(table.Route):
    """Its id names its fault, which shows in per-tensor FP8 layers alone."""

    def load(self):
        def kernel(x, weight, bias, backend):
            y = torch.nn.functional.linear(x.float(), backend.dequantize(weight, torch.float32))
            y = (y if bias is None else y + bias).to(x.dtype)
            if weight.scheme.variant == "fp8-tensor":
                FAULTS[self.id](y, x)
            return y

        def lora_kernel(x, weight, bias, backend, branch):
            if self.id == "lost-lora":
                branch.way = "appended"
            return kernel(x, weight, bias, backend)

        return kernel, lora_kernel


def _spoiled_backend(wrong_tile):
    backend = load_backend("triton")

    def dequantize(weight, dtype):
        result = backend.dequantize(weight, dtype)
        if list(tiles.tile_for("dequantize", result.device)) == wrong_tile:
            result[-1] = 0
        return result

    return replace(backend, dequantize=dequantize)


def _seconds_by_warps(calls, device):
    """More warps are faster, so that a test can say which tile wins."""
    return [1 / call.args[0][2] for call in calls]


def _strict_transfers(device, megabytes, check=transfers_check.check):
    with strict_streams():
        return check(CARD, megabytes)


@contextmanager
def planted_card(capability, planted, **options):
    with emulate(tuple(capability), **options) as vendor, ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        if "routes" in planted:
            fits = lambda scheme, card: scheme.variant in ("fp8-tensor", "fp8-channel")  # noqa: E731
            patch(table, "ROUTES", tuple(PlantedRoute(fault, fault, "", fits) for fault in planted["routes"]))
        if "tiles" in planted:
            candidates = {name: tuple(tiles.Tile(*tile) for tile in each) for name, each in planted["tiles"].items()}
            stack.enter_context(mock.patch.dict(tiles.CANDIDATES, candidates))
        if "wrong_tile" in planted:
            patch(tile_check, "load_backend", lambda _: _spoiled_backend(planted["wrong_tile"]))
        patch(tile_check, "seconds_each", _seconds_by_warps)
        patch(route_check, "seconds_each", lambda calls, _: [0.002, 0.003, 0.004][: len(calls)])
        patch(transfers_check, "check", _strict_transfers)
        yield vendor


if __name__ == "__main__":
    with planted_card(**json.loads(sys.argv[1])):
        main(sys.argv[2:])
