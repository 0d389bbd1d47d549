"""ComfyUI's progress bar, as the callback that loading, converting and calibrating take."""

from __future__ import annotations

import comfy.model_management
import comfy.utils

from ...loaders.state_dict import Progress


def progress_bar() -> Progress:
    """Moves the running node's bar, and raises once the user cancels."""
    bar = comfy.utils.ProgressBar(1)

    def progress(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)

    return progress
