"""Writers of ComfyUI's integer formats, by comfy-kitchen's own quantizers, and a count of its kernels' calls."""

from collections import Counter
from contextlib import contextmanager

from comfy_kitchen.registry import registry
from comfy_kitchen.tensor import QuantizedTensor

from .reference import comfy_quant


def _writer(layout, declaration, **settings):
    def write(weight):
        quantized = QuantizedTensor.from_float(weight, layout, **settings)
        stored = {key: tensor.contiguous() for key, tensor in quantized.state_dict("weight").items()}
        return stored | {"comfy_quant": comfy_quant(**declaration)}, quantized.dequantize().contiguous()

    return write


_ROTATED = {"convrot": True, "convrot_groupsize": 64}
HOST_WRITERS = {
    "int8": _writer("TensorWiseINT8Layout", {"format": "int8_tensorwise"}),
    "int8-convrot": _writer(
        "TensorWiseINT8Layout", {"format": "int8_tensorwise", **_ROTATED}, per_channel=True, **_ROTATED
    ),
    "w4a4": _writer("TensorCoreConvRotW4A4Layout", {"format": "convrot_w4a4"}),
    "w4a8": _writer("AsymW4A8Int8Layout", {"format": "asym_w4a8_int8"}),
}

W6A8 = _writer("AsymW4A8Int8Layout", {"format": "w6a8_int8"}, bits=6)  # For newer kitchens.


@contextmanager
def kitchen_kernel_calls(monkeypatch):
    """Counts kitchen's linear kernels as "plain", or as "fused" where an activation rides along."""
    calls, find = Counter(), registry.get_implementation

    def counting(name, *args, **kwargs):
        if name.endswith("_linear") and not counting.inside:
            kernel = find(name, *args, **kwargs)

            def counted(*operands, **named):
                calls["fused" if named.get("input_act") else "plain"] += 1
                counting.inside = True  # One kernel may call another.
                try:
                    return kernel(*operands, **named)
                finally:
                    counting.inside = False

            return counted
        return find(name, *args, **kwargs)

    counting.inside = False
    with monkeypatch.context() as patch:
        patch.setattr(registry, "get_implementation", counting)
        yield calls
