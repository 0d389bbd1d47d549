"""Files written by torchao and ModelOpt themselves, where they are installed."""

import pytest
import torch
from safetensors.torch import save_file

from support import dialect_writers as writers
from support.reading import assert_reads, randn


def torchao_tensors():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

    for granularity in (PerTensor(), PerRow(), PerBlock([128, 128]), PerBlock([1, 128])):
        yield Float8Tensor.from_hp(randn(256, 384), granularity=granularity)
    yield Float8Tensor.from_hp(randn(24, 40), torch.float8_e5m2)
    for weight in (randn(256, 128), randn(200, 96), randn(32, 256)):
        for swizzled in (False, True):
            for codes in (torch.float8_e4m3fn, torch.float8_e5m2):
                yield MXTensor.to_mx(weight, codes, 32, is_swizzled_scales=swizzled)
            for scale in (None, per_tensor_amax_to_scale(weight.abs().max())):
                yield NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale, is_swizzled_scales=swizzled)


@pytest.mark.parametrize("with_header", [True, False])
def test_torchaos_export(tmp_path, with_header):
    export = pytest.importorskip("torchao.prototype.safetensors.safetensors_support")
    state = {f"layers.{index}.weight": tensor for index, tensor in enumerate(torchao_tensors())}
    tensors, metadata = export.flatten_tensor_state_dict(state | {"layers.0.bias": randn(256)})
    save_file(tensors, tmp_path / "model.safetensors", metadata if with_header else None)
    expected = {key: tensor.dequantize(torch.float32) for key, tensor in state.items()}
    reading = assert_reads(tmp_path / "model.safetensors", expected)
    assert len(reading.layers) == len(state) and reading.producer == "torchao" and not reading.metadata


@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("padding", [None, "row", "row_col"])
@pytest.mark.parametrize("shape", [(128, 64), (120, 208), (250, 320)])
def test_modelopts_nvfp4_padding_and_swizzle(tmp_path, shape, padding, swizzle):
    export = pytest.importorskip("modelopt.torch.export.diffusers_utils")
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def write(weight):
        packed, scales, outer = NVFP4QTensor.quantize(weight, 16)
        value = packed.dequantize(torch.float32, scale=scales, double_scale=outer, block_sizes={-1: 16})
        stored = {"a.weight": packed._quantized_data, "a.weight_scale": scales, "a.weight_scale_2": outer}
        stored = export.pad_nvfp4_weights(stored, padding) if padding else stored
        stored = export.swizzle_nvfp4_scales(stored) if swizzle else stored
        return {key.removeprefix("a."): tensor.contiguous() for key, tensor in stored.items()}, value

    state, config = {"blocks.0.weight": randn(*shape)}, writers.modelopt_config("NVFP4")
    assert not assert_reads(*writers.write(state, tmp_path, writers=[write], config=config, labels="modelopt")).warnings
