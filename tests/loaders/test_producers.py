"""Files written by torchao, ModelOpt, compressed-tensors and SDNQ themselves, where they are installed."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import quantloader
from quantloader.loaders.reading.reader import read_checkpoint
from support import dialect_writers as writers
from support.reading import assert_reads, randn
from support.reference import relative_error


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
    checkpoint = assert_reads(tmp_path / "model.safetensors", expected)
    assert len(checkpoint.layers) == len(state) and checkpoint.producer == "torchao" and not checkpoint.metadata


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


def _tiny_wan():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    return diffusers.WanTransformer3DModel(num_attention_heads=1, ffn_dim=256, num_layers=1, text_dim=64).eval()


def _run(wan, seed):
    with torch.no_grad():
        return wan(randn(1, 16, 1, 8, 8, seed=seed), torch.tensor([500]), randn(1, 8, 64, seed=seed)).sample


@pytest.fixture(scope="module")
def svdquant(tmp_path_factory):
    """A Wan that ModelOpt calibrated and exported, with the output of ModelOpt's own model on unquantized inputs."""
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.unified_export_hf import _fuse_qkv_linears_diffusion
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def round_trip(values, block_size, amax, *_):
        """ModelOpt simulates NVFP4 only on CUDA, so its exporter's quantizer stands in for that one function."""
        outer = amax.float().amax() / (6 * 448)
        packed, scales, _ = NVFP4QTensor.quantize(values, block_size, weights_scaling_factor_2=outer)
        return packed.dequantize(values.dtype, scale=scales, double_scale=outer, block_sizes={-1: block_size})

    wan, folder = _tiny_wan(), tmp_path_factory.mktemp("svdquant")
    config = copy.deepcopy(quantization.NVFP4_SVDQUANT_DEFAULT_CFG)
    config["quant_cfg"].append({"quantizer_name": "*patch_embedding*", "cfg": {"num_bits": 8}, "enable": False})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("modelopt.torch.quantization.tensor_quant.dynamic_block_quantize_op", round_trip)
        quantization.quantize(wan, config, lambda model: _run(model, seed=1))
        # The export starts with this step, which factors q, k and v anew. It is moved up, to before the outputs.
        _fuse_qkv_linears_diffusion(wan)
        patch.setattr("modelopt.torch.export.unified_export_hf._fuse_qkv_linears_diffusion", lambda *_, **__: None)
        inputs = [module for name, module in wan.named_modules() if name.endswith("input_quantizer")]
        for quantizer in inputs:
            quantizer.disable_quant()
        with torch.no_grad():
            linears = {name: each for name, each in wan.named_modules() if isinstance(each, torch.nn.Linear)}
            outputs = {name: layer(randn(5, layer.in_features)) for name, layer in linears.items()}
        whole = _run(wan, seed=2)
        for quantizer in inputs:
            quantizer.enable_quant()
        export_hf_checkpoint(wan, export_dir=folder)
    return folder, outputs, whole


def test_modelopts_svdquant_layers(svdquant):
    folder, outputs, _ = svdquant
    state, checkpoint = quantloader.load_state_dict(folder, torch.float32, matmul="exact"), read_checkpoint(folder)
    assert checkpoint.producer == "NVIDIA ModelOpt" and not checkpoint.warnings and len(checkpoint.low_rank) >= 10
    for name, term in checkpoint.low_rank.items():
        x = randn(5, state[f"{name}.weight"].shape[1])
        smoothed = x * state[f"{name}.pre_quant_scale"]
        codes_only = F.linear(smoothed, state[f"{name}.weight"], state[f"{name}.bias"])
        by_keys = smoothed @ state[f"{name}.svdquant_lora_a"].T @ state[f"{name}.svdquant_lora_b"].T
        for low_rank in (by_keys, x @ term.load().delta().T):
            assert relative_error(codes_only + low_rank, outputs[name]) < 1e-5, name
        assert relative_error(codes_only, outputs[name]) > 0.1, name


def test_modelopts_svdquant_model(svdquant):
    folder, _, whole = svdquant
    quantloader.load_model(wan := _tiny_wan(), folder, matmul="exact")
    assert relative_error(_run(wan, seed=2), whole) < 1e-5


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP8"])
def test_compressed_tensors_presets(tmp_path, preset):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.ModuleDict({"a": (layer := torch.nn.Linear(384, 256, bias=False))})
    layer.weight.data = weight = randn(256, 384)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
    quantization.apply_quantization_config(model, config)
    for name, parameter in layer.named_parameters():
        if name.startswith("input_") and "scale" in name:
            parameter.data.fill_(2)
    arguments, outer = layer.quantization_scheme.weights, None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = outer = generate_gparam(weight.min(), weight.max())
    grid = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
    peaks = F.max_pool2d(weight.abs()[None], (256 // grid[0], 384 // grid[1]))[0].view(layer.weight_scale.shape)
    layer.weight_scale.data = calculate_qparams(-peaks, peaks, arguments, outer)[0].float()
    value = quantization.fake_quantize(weight, layer.weight_scale, None, arguments, global_scale=outer).detach()

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    compressor.update_config(tmp_path)
    assert "config_groups" in (tmp_path / "config.json").read_text()
    assert not assert_reads(tmp_path, {"a.weight": value}).warnings


@pytest.mark.parametrize(
    "settings",
    [{}, {"group_size": 64}, {"weights_dtype": "float8_e5m2"}, {"use_quantized_matmul": True}, {"use_hadamard": True}]
    + [{"weights_dtype": "int8"} | more for more in ({}, {"group_size": 64}, {"use_quantized_matmul": True})],
    ids=str,
)
@pytest.mark.parametrize("shape", [(128, 128), (64, 2048)])
def test_sdnq(tmp_path, shape, settings):
    sdnq = pytest.importorskip("sdnq")
    from sdnq.quantizer import sdnq_quantize_layer_weight

    settings = {"weights_dtype": "float8_e4m3fn"} | settings
    decoder, stored = sdnq_quantize_layer_weight(randn(*shape), "Linear", **settings)
    tensors = {f"a.{key}": tensor.contiguous() for key, tensor in stored.items() if tensor is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    config = sdnq.SDNQConfig(**settings).to_dict()
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}, default=str))
    if "use_hadamard" in settings:
        with pytest.raises(quantloader.CheckpointError, match="rotated"):
            read_checkpoint(tmp_path)
        return
    value = decoder(
        stored["weight"], stored["scale"], skip_quantized_matmul=decoder.use_quantized_matmul, skip_compile=True
    )
    checkpoint = assert_reads(tmp_path, {"a.weight": value})
    assert list(checkpoint.layers) == ["a"] and not checkpoint.warnings
