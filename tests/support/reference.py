"""Layers as their producers write them. Each writer returns the stored tensors, by suffix, and their float32 value."""

import json

import comfy_kitchen as ck
import torch


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def comfy_quant(**declaration):
    return torch.tensor(list(json.dumps(declaration).encode()), dtype=torch.uint8)


def _fp8(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def plain_fp8(weight):
    codes = _fp8(weight)
    return {"weight": codes}, codes.float()


def comfy_fp8(weight):
    scale = weight.abs().max() / 448
    codes = _fp8(weight / scale)
    stored = {"weight": codes, "weight_scale": scale, "comfy_quant": comfy_quant(format="float8_e4m3fn")}
    return stored, codes.float() * scale


def musubi_channel(weight):
    scale = (weight.abs().amax(1, keepdim=True) / 448).bfloat16()
    codes = _fp8(weight / scale.float())
    return {"weight": codes, "scale_weight": scale}, codes.float() * scale.float()


def musubi_block(weight):
    if weight.shape[1] % 64:
        return musubi_channel(weight)
    blocks = weight.view(weight.shape[0], -1, 64)
    scale = (blocks.abs().amax(2, keepdim=True) / 448).bfloat16()
    codes = _fp8(blocks / scale.float())
    return {"weight": codes.flatten(1), "scale_weight": scale}, (codes.float() * scale.float()).flatten(1)


def deepseek_tiles(weight):
    rows, columns = weight.shape
    scale = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    codes = _fp8(weight / spread)
    return {"weight": codes, "weight_scale_inv": scale}, codes.float() * spread


def comfy_mxfp8(weight):
    codes, scales = ck.quantize_mxfp8(weight, pad_32x=True)
    value = ck.dequantize_mxfp8(codes, scales, torch.float32)[: weight.shape[0], : weight.shape[1]]
    stored = {"weight": codes, "weight_scale": scales.view(torch.uint8), "comfy_quant": comfy_quant(format="mxfp8")}
    return stored, value.contiguous()


def comfy_nvfp4(weight):
    scale = weight.abs().max() / (448 * 6)
    codes, scales = ck.quantize_nvfp4(weight, scale, pad_16x=True)
    value = ck.dequantize_nvfp4(codes, scale, scales, torch.float32)[: weight.shape[0], : weight.shape[1]]
    stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": scale}
    return stored | {"comfy_quant": comfy_quant(format="nvfp4")}, value.contiguous()


def smoothed_nvfp4(weight):
    """The value includes `pre_quant_scale`, as a float twin's weight must."""
    smoothing = torch.linspace(0.5, 2, weight.shape[1])
    stored, value = comfy_nvfp4(weight / smoothing)
    return stored | {"pre_quant_scale": smoothing}, value * smoothing


WRITERS = {
    "fp8-tensor": comfy_fp8,
    "fp8-channel": musubi_channel,
    "fp8-block": musubi_block,
    "fp8-tile": deepseek_tiles,
    "mxfp8": comfy_mxfp8,
    "nvfp4": comfy_nvfp4,
}
MIXED = (comfy_fp8, musubi_block, comfy_nvfp4)


def block_layers(state):
    return [
        key.removesuffix(".weight")
        for key, tensor in state.items()
        if "blocks." in key and key.endswith(".weight") and tensor.dim() == 2
    ]


def quantize_state(state, writers=MIXED, layers=None):
    """A checkpoint whose layers take the writers in turn, and its float twin."""
    quantized, twin = dict(state), dict(state)
    for index, name in enumerate(block_layers(state) if layers is None else layers):
        stored, twin[f"{name}.weight"] = writers[index % len(writers)](quantized.pop(f"{name}.weight"))
        quantized.update({f"{name}.{suffix}": tensor for suffix, tensor in stored.items()})
    return quantized, twin
