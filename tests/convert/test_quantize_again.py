"""The `quantize` option on files that are quantized already, and on weights at the edge of their range."""

import pytest
import torch
from safetensors.torch import save_file

import quantloader
from quantloader.convert import convert
from support import models
from support.conversion import LOADABLE_FORMATS

WAN = models.wan(dim=64, ffn=64, blocks=1, text=8)
KEY = "blocks.0.ffn.0.weight"


def error(state, weight):
    return (state[KEY].dequantize().double() - weight).norm() / weight.double().norm()


@pytest.mark.parametrize("stored", ["nvfp4", "mixed", "mxfp8", "fp8-block", "int8-convrot", "w4a8"])
def test_every_format_loads_as_every_other(tmp_path, stored):
    save_file(WAN, source := tmp_path / "source.safetensors")
    path = convert(source, tmp_path / "small.safetensors", stored, search=False).path
    for format in ("none", *LOADABLE_FORMATS):
        assert error(quantloader.load_state_dict(path, torch.float32, quantize=format), WAN[KEY]) < 0.15, format


def test_int8_keeps_tiny_weights(tmp_path):
    weight = WAN[KEY] / WAN[KEY].abs().max() * 1e-36
    save_file(WAN | {KEY: weight}, path := tmp_path / "source.safetensors")
    assert error(quantloader.load_state_dict(path, torch.float32, quantize="int8-convrot"), weight) < 0.02


def test_int8_keeps_huge_weights_or_says_that_they_are_too_large(tmp_path):
    def load(weight):
        save_file(WAN | {KEY: weight}, path := tmp_path / f"{weight.max()}.safetensors")
        return quantloader.load_state_dict(path, torch.float32, quantize="int8-convrot")

    signs = WAN[KEY].sign().float()
    assert error(load(signs * 1e37), signs * 1e37) < 0.02
    with pytest.raises(quantloader.CheckpointError, match=r"3.38e\+38, which is too large"):
        load(signs * 3.38e38)
    with pytest.raises(quantloader.CheckpointError, match="NaN or infinite"):
        load(signs * torch.nan)
