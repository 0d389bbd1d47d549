"""A worker process: takes its tasks from a folder, and adds a line to a file there as each one ends."""

from __future__ import annotations

import ctypes
import faulthandler
import json
import os
import sys
import time
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import torch

from ...ops import devices
from ...ops.kernels import tiles
from ...ops.select.wording import error_text
from ..stock import comfyui_backends
from . import transfer_check as transfers_check
from .checking import WrongResult
from .route_check import check_route
from .tasks import CRASHED, NO_ROOM, PASSED, RAISED, TASK_TYPES, WRONG, Outcome, RouteTask, Task, TileTask
from .tile_check import check_tile

JOB, ANSWERS = "job.json", "answers.jsonl"
READY, DONE = "ready", "done"  # The first and the last line of the answers.

_NO_ERROR_DIALOGS = 0x0003  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX


def _die_quickly() -> None:
    """A crash says where it was, and waits for no dialog and no dump of gigabytes."""
    faulthandler.enable()
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_ERROR_DIALOGS)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _check(task: Task, device: torch.device) -> Outcome:
    # Data of its own, or a kernel that writes nothing could pass on the last task's result, left in reused memory.
    generator = torch.Generator().manual_seed(zlib.crc32(str(task).encode()))
    if isinstance(task, RouteTask):
        return check_route(task, device, generator)
    if isinstance(task, TileTask):
        return check_tile(task, device, generator)
    figures = asdict(transfers_check.check(device, task.megabytes))
    if not figures.pop("correct"):
        raise WrongResult("weights arrived with other values than were sent")
    return Outcome(PASSED, figures.pop("pinning_error"), figures)


def _outcome(task: Task, device: torch.device) -> Outcome:
    try:
        outcome = _check(task, device)
    except WrongResult as error:
        outcome = Outcome(WRONG, str(error))
    except Exception as error:
        outcome = Outcome(NO_ROOM if devices.is_out_of_memory(error) else RAISED, error_text(error))
    try:
        devices.synchronize(device)
        if device.type == "cuda":
            torch.cuda.empty_cache()  # The next task has other sizes.
    except RuntimeError as error:  # CUDA does not recover from a bad memory access.
        return Outcome(CRASHED, outcome.detail or error_text(error))
    return outcome


def serve(folder: Path) -> NoReturn:
    job = json.loads((folder / JOB).read_bytes())
    _die_quickly()

    def answer(line: object) -> None:
        with open(folder / ANSWERS, "a", encoding="utf-8") as answers:
            answers.write(json.dumps(line) + "\n")
        # This watchdog needs no GIL. It says where we hung, and ends us even if the parent is gone.
        faulthandler.dump_traceback_later(job["patience"], exit=True)

    device = torch.device(job["device"])
    with torch.inference_mode(), comfyui_backends(), devices.activate(device):
        tiles.use_tiles(devices.identify(device), {name: tiles.Tile(*tile) for name, tile in job["tiles"].items()})
        answer(READY)
        for kind, fields in job["tasks"]:
            outcome = _outcome(TASK_TYPES[kind](**fields), device)
            answer(asdict(outcome))
            if outcome.state == CRASHED or time.time() >= job["turn_ends"]:
                break
        answer(DONE)
        os._exit(0)  # Putting a lost card back in order would raise, or hang.
