"""ComfyUI's progress bar, as the callback that loading, converting and calibrating take."""

from __future__ import annotations

from collections.abc import Callable

import comfy.model_management
import comfy.utils

from ...state_dict import Progress


def progress_bar(describe: Callable[[int, int], str] | None = None, node_id: str | None = None) -> Progress:
    """Moves the running node's bar, and raises once the user cancels. `describe` gives the text under that node."""
    bar = comfy.utils.ProgressBar(1)
    shown = ""

    def progress(done: int, total: int) -> None:
        nonlocal shown
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)
        if describe is not None and (text := describe(done, total)) != shown:
            from server import PromptServer

            shown = text
            PromptServer.instance.send_progress_text(text, node_id)

    return progress
