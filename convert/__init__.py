"""Writing, calibrating and comparing checkpoints.

The names below load on first use, since ComfyUI reads `recipe` as it starts.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .calibration.file import load_calibration, save_calibration
    from .calibration.recorder import Calibrator
    from .calibration.statistics import Calibration
    from .comparison import Comparison, compare, save_plot
    from .conversion import convert
    from .frames import FrameComparison, compare_frames, compare_latents
    from .result import ConversionResult

__all__ = [
    "Calibration",
    "Calibrator",
    "Comparison",
    "ConversionResult",
    "FrameComparison",
    "compare",
    "compare_frames",
    "compare_latents",
    "convert",
    "load_calibration",
    "save_calibration",
    "save_plot",
]

_HOMES = {
    "Calibration": ".calibration.statistics",
    "Calibrator": ".calibration.recorder",
    "Comparison": ".comparison",
    "ConversionResult": ".result",
    "FrameComparison": ".frames",
    "compare": ".comparison",
    "compare_frames": ".frames",
    "compare_latents": ".frames",
    "convert": ".conversion",
    "load_calibration": ".calibration.file",
    "save_calibration": ".calibration.file",
    "save_plot": ".comparison",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
