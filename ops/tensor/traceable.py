from .custom_ops import dequantize as dequantized  # noqa: F401
from .custom_ops import traceable_linear  # noqa: F401
