"""Quantized weights as comfy-kitchen `QuantizedTensor`s: our layouts, their aten handlers and the custom ops."""

from itertools import count

import torch

# A pip copy and a custom_nodes copy of the pack can share a process. Each registers its ops and layouts under its own.
NAMESPACE = next(
    name for name in (f"quantloader{copy or ''}" for copy in count()) if not hasattr(getattr(torch.ops, name), "linear")
)
