"""Writing, calibrating and comparing checkpoints."""

from .calibration import Calibrator
from .calibration_file import load_calibration, save_calibration
from .comparison import Comparison, compare
from .conversion import ConversionResult, convert
from .frames import FrameComparison, compare_frames
from .plot import save_plot

__all__ = [
    "Calibrator",
    "Comparison",
    "ConversionResult",
    "FrameComparison",
    "compare",
    "compare_frames",
    "convert",
    "load_calibration",
    "save_calibration",
    "save_plot",
]
