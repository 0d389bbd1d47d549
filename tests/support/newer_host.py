"""Gives an older ComfyUI the behaviours of newer ones that our layers must cope with. A newer one is left as it is.

These are stand-ins for what newer hosts do around a layer, so they test our side of each contract and not a host.
"""

from contextlib import contextmanager

import comfy.ops
import comfy.quant_ops
import torch
import torch.nn.functional as F
from comfy.ldm.wan.model import WanSelfAttention
from comfy_kitchen.tensor import QuantizedTensor

from .reference import comfy_quant


def _linear_input_act(layer, x, activation):
    """Any quantized weight is fetched and offered to its layout, unless the layer asks for its `forward`."""
    skips_forward = not (layer.comfy_force_forward or getattr(layer, "_full_precision_mm", False))
    if skips_forward and isinstance(layer.weight, QuantizedTensor):
        with comfy.ops.CastBiasWeightContext(layer, x, offloadable=True, want_requant=True) as (weight, bias):
            fused = getattr(weight, "linear_input_act", None)
            result = NotImplemented if fused is None else fused(x, bias, input_act=activation)
        if result is not NotImplemented:
            return result
    return layer(comfy.ops.INPUT_ACT_EAGER[activation](x))


def install(monkeypatch):
    if not hasattr(comfy.ops.CastWeightBiasOp, "comfy_force_forward"):
        monkeypatch.setattr(comfy.ops.CastWeightBiasOp, "comfy_force_forward", False, raising=False)
        monkeypatch.setattr(comfy.ops, "linear_input_act", _linear_input_act)


@contextmanager
def generating(model):
    """While a text encoder writes text, each layer that agrees has its full-precision flag turned off."""
    agreeing = [each for each in model.modules() if getattr(each, "can_use_quantized_matmul", lambda _: False)(set())]
    for layer in agreeing:
        layer._full_precision_mm = False
    yield


def add_w6a8(monkeypatch):
    """It shares W4A8's layout and tensors. Kitchen tells the two apart by the width of the codes."""
    formats, load = comfy.quant_ops.QUANT_ALGOS, comfy.ops._load_quantized_module
    if "w6a8_int8" in formats:
        return

    def load_as_w4a8(module, load_rest, state, prefix, *args, **kwargs):
        is_w6a8 = f"{prefix}comfy_quant" in state and b"w6a8" in state[f"{prefix}comfy_quant"].numpy().tobytes()
        if is_w6a8:
            state[f"{prefix}comfy_quant"] = comfy_quant(format="asym_w4a8_int8")
        load(module, load_rest, state, prefix, *args, **kwargs)
        if is_w6a8:
            module.quant_format = "w6a8_int8"

    monkeypatch.setitem(formats, "w6a8_int8", formats["asym_w4a8_int8"])
    monkeypatch.setattr(comfy.ops, "_load_quantized_module", load_as_w4a8)


class _CombinedLinear:
    """Siblings that share an input. From its second call on, it runs one GEMM on their stored weights, joined."""

    def __init__(self, linears, joined_calls):
        self.linears, self.joined_calls = linears, joined_calls
        self.weight, self.is_resident = None, False

    def prepare(self, device):
        if self.is_resident:
            self.weight = torch.cat([each._parameters["weight"].dequantize() for each in self.linears])
        self.is_resident = True

    def forward(self, x):
        if self.weight is None:
            return NotImplemented
        self.joined_calls.append(self)
        return F.linear(x, self.weight, torch.cat([each.bias for each in self.linears]))


def add_combined_linear(monkeypatch):
    """Wans that are built from now on join their self-attention's k and v. Gives the list of joined calls."""
    joined_calls, build, run = [], WanSelfAttention.__init__, WanSelfAttention.forward

    def build_with_group(attention, *args, **kwargs):
        build(attention, *args, **kwargs)
        attention.combined_kv = _CombinedLinear((attention.k, attention.v), joined_calls)

    def run_with_group(attention, x, *args, **kwargs):
        attention.combined_kv.prepare(x.device)
        both = attention.combined_kv.forward(x)
        if both is NotImplemented:
            return run(attention, x, *args, **kwargs)
        with monkeypatch.context() as patch:  # Wan's own code goes on from the joined result.
            for layer, result in zip(attention.combined_kv.linears, both.chunk(2, -1), strict=True):
                patch.setitem(vars(layer), "forward", lambda _, result=result: result)
            return run(attention, x, *args, **kwargs)

    monkeypatch.setattr(comfy.ops, "CombinedLinear", _CombinedLinear, raising=False)
    monkeypatch.setattr(WanSelfAttention, "__init__", build_with_group)
    monkeypatch.setattr(WanSelfAttention, "forward", run_with_group)
    return joined_calls
