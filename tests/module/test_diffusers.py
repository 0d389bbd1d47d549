import copy
import sys

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import load_file, save_file
from torch import nn

from quantloader import CheckpointError, load_model
from quantloader.convert import convert
from quantloader.hosts.module.registering import register_with_diffusers
from quantloader.loaders.families.renaming import pieces_of
from quantloader.loaders.open import open_checkpoint
from quantloader.loaders.options import Options
from quantloader.ops.tensor.kitchen import parts_of
from support.diffusers_names import to_diffusers
from support.every_format import WRITERS
from support.int8_writers import awq
from support.reading import values_of
from support.reference import quantize_state, relative_error
from support.tiny_diffusers import build, run


def packed_layers(model):
    return [name for name, tensor in model.named_parameters() if isinstance(tensor, QuantizedTensor)]


def converted(tmp_path, family, format="nvfp4"):
    torch.manual_seed(0)
    original, model = build(family), build(family)
    original.save_pretrained(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "converted.safetensors", format=format)
    load_model(model, tmp_path / "converted.safetensors")
    return model, original


@pytest.mark.parametrize("family", ["Wan", "Flux"])
def test_a_converted_model_loads_into_its_own_class(tmp_path, family, kernel_calls):
    model, original = converted(tmp_path, family, "fp8-channel")
    assert 1e-5 < relative_error(run(model), run(original)) < 0.03
    assert kernel_calls().total() == len(packed_layers(model)) >= 10


@pytest.mark.parametrize("kind", [*WRITERS, "awq"])
def test_fused_layers_split_without_a_second_rounding(tmp_path, kind):
    sizes = {"num_attention_heads": 8 if kind in ("w4a4", "w4a8") else 2}
    twin, model = build("Flux", **sizes), build("Flux", **sizes)
    save_file(twin.state_dict(), tmp_path / "floats.safetensors")
    original = values_of(open_checkpoint(tmp_path / "floats.safetensors", Options(), rename=True))
    fused = ["double_blocks.0.img_attn.qkv", "single_blocks.0.linear1", "final_layer.adaLN_modulation.1"]
    stored, values = quantize_state(original, [WRITERS.get(kind, awq)], fused)
    save_file({f"model.diffusion_model.{key}": value for key, value in stored.items()}, tmp_path / "comfy.safetensors")
    twin.load_state_dict(to_diffusers(values))
    load_model(model, tmp_path / "comfy.safetensors", matmul="exact")
    assert len(packed_layers(model)) == 3 + 4 + 1
    assert relative_error(run(model), run(twin)) < 1e-5
    parts = [part for name in packed_layers(model) for part in parts_of(model.get_parameter(name))]
    assert len({part.data_ptr() for part in parts}) == len(parts)  # A shared one would stop a save, and spread a write.

    model.save_pretrained(tmp_path / "saved")  # And joined again, from diffusers' names.
    joined = open_checkpoint(tmp_path / "saved", Options(), rename=True)
    assert bool(joined.warnings) == (kind == "awq") == (len(joined.layers | joined.kitchen_layers) < len(fused))
    pieces = pieces_of(joined)
    assert all(
        relative_error(pieces[f"{name}.weight"].load_floats(), values[f"{name}.weight"]) < 1e-5 for name in fused
    )


@pytest.mark.parametrize(("family", "options"), [("Wan", {}), ("Flux", {"max_shard_size": "20KB"})])
def test_save_pretrained_reads_back_exactly(tmp_path, family, options):
    model, again = converted(tmp_path, family)[0], build(family)
    model.save_pretrained(tmp_path / "saved", **options)
    load_model(again, tmp_path / "saved")
    assert packed_layers(again) == packed_layers(model) and torch.equal(run(again), run(model))
    again.save_pretrained(tmp_path / "saved", **options)  # Over the files that it has mapped.
    load_model(model, tmp_path / "saved")
    assert torch.equal(run(again), run(model))


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20KB"}, {"variant": "fp8"}])
def test_from_pretrained_opens_what_save_pretrained_wrote(tmp_path, options, kernel_calls):
    model, _ = converted(tmp_path, "Wan", "mixed")
    expected, calls = run(model), kernel_calls()
    for folder in ("saved", "saved again"):
        model.save_pretrained(tmp_path / folder, **options)
        model, info = type(model).from_pretrained(
            tmp_path / folder, variant=options.get("variant"), output_loading_info=True
        )
        assert torch.equal(run(model), expected) and kernel_calls() == calls and not any(info.values())


def test_from_pretrained_takes_a_dtype_and_a_device_map(tmp_path):
    model, _ = converted(tmp_path, "Wan", "int8-convrot")
    model.save_pretrained(tmp_path / "saved")
    again = type(model).from_pretrained(tmp_path / "saved", torch_dtype=torch.bfloat16, device_map="cpu")
    floats = type(model).from_pretrained(tmp_path / "source", torch_dtype=torch.bfloat16)
    assert packed_layers(again) == packed_layers(model)
    dtypes = [{key: tensor.dtype for key, tensor in each.state_dict().items()} for each in (again, floats)]
    assert dtypes[0] == dtypes[1] and set(dtypes[0].values()) == {torch.bfloat16, torch.float32}
    with pytest.raises(ValueError, match="cannot be offloaded to disk"):
        type(model).from_pretrained(tmp_path / "saved", device_map={"": "disk"}, offload_folder=tmp_path)


def test_a_folder_is_refused_without_the_quantizer_and_holds_floats_again_later(tmp_path, monkeypatch):
    model, original = converted(tmp_path, "Wan", "fp8-tensor")
    model.save_pretrained(tmp_path / "saved")
    monkeypatch.delitem(sys.modules["diffusers.quantizers.auto"].AUTO_QUANTIZATION_CONFIG_MAPPING, "quantloader")
    with pytest.raises(ValueError, match="Unknown quantization type, got quantloader"):
        type(model).from_pretrained(tmp_path / "saved")

    again = type(model).from_config(type(model).load_config(tmp_path / "saved")).eval()
    assert not load_model(again, tmp_path / "saved").warnings and torch.equal(run(again), run(model))
    load_model(again, tmp_path / "source")
    again.save_pretrained(tmp_path / "floats")
    assert relative_error(run(type(model).from_pretrained(tmp_path / "floats")), run(original)) < 1e-5


def test_the_quantizer_is_registered_if_diffusers_came_first(monkeypatch):
    """The other order is this session's own."""
    auto = pytest.importorskip("diffusers.quantizers.auto")
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "quantloader")
    register_with_diffusers()
    assert "quantloader" in auto.AUTO_QUANTIZER_MAPPING


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20KB"}])
def test_a_variant_never_changes_the_model_beside_it(tmp_path, options):
    quantized, original = converted(tmp_path, "Wan", "fp8-tensor")
    load_model(floats := build("Wan"), tmp_path / "source")
    original.save_pretrained(tmp_path / "floats", **options)
    original.save_pretrained(tmp_path / "fp16", variant="fp16", **options)
    quantized.save_pretrained(tmp_path / "codes", **options)
    for model, folder, variant in ((quantized, "floats", "fp8"), (quantized, "fp16", None), (floats, "codes", "fp32")):
        before = {file: file.read_bytes() for file in (tmp_path / folder).iterdir()}
        with pytest.raises(ValueError, match="variants share one config"):
            model.save_pretrained(tmp_path / folder, variant=variant)
        assert {file: file.read_bytes() for file in (tmp_path / folder).iterdir()} == before
    quantized.save_pretrained(tmp_path / "codes", variant="copy")
    floats.save_pretrained(tmp_path / "floats", variant="copy")
    quantized.save_pretrained(tmp_path / "fp16", variant="fp16", **options)  # It replaces the only model there.
    assert torch.equal(run(type(floats).from_pretrained(tmp_path / "fp16", variant="fp16")), run(quantized))


def test_the_names_of_diffusers_first_attention_blocks(tmp_path):
    """As in google/ddpm-cifar10-32. The truth is diffusers' own reading of the same folder."""
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("AttnUpBlock2D",)}
    model = diffusers.UNet2DModel(block_out_channels=(32,), layers_per_block=1, **blocks)
    model.save_config(tmp_path)
    state = model.state_dict()
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        state = {key.replace(new, old): torch.randn_like(tensor) for key, tensor in state.items()}
    save_file(state, tmp_path / "diffusion_pytorch_model.safetensors")
    truth = diffusers.UNet2DModel.from_pretrained(tmp_path).state_dict()
    load_model(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), truth, rtol=0, atol=0)
    load_model(model, tmp_path, quantize="fp8-channel")
    weight = model.down_blocks[0].attentions[0].to_k.weight
    assert 0 < relative_error(weight.dequantize(), truth["down_blocks.0.attentions.0.to_k.weight"]) < 0.04


def test_keys_that_diffusers_has_retired_are_no_fault(tmp_path):
    model = build("Wan")
    save_file(model.state_dict() | {"blocks.0.attn2.norm_added_q.weight": torch.ones(64)}, tmp_path / "old.safetensors")
    assert not load_model(model, tmp_path / "old.safetensors").warnings


def test_a_checkpoints_other_models_are_named_and_left_out(tmp_path):
    model, original = converted(tmp_path, "Wan", "bf16")
    state = {
        f"model.diffusion_model.{key}": value for key, value in load_file(tmp_path / "converted.safetensors").items()
    }
    save_file(state | {"vae.decoder.conv1.weight": torch.ones(4, 4, 1)}, tmp_path / "whole.safetensors")
    report = load_model(model, tmp_path / "whole.safetensors")
    assert "without vae.decoder.conv1.weight" in report.evidence[-1]
    assert relative_error(run(model), run(original)) < 0.01


def test_transformers_saves_tied_weights_and_refuses_to_load_codes(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, tie_word_embeddings=True, **sizes)
    model, again = (transformers.LlamaForCausalLM(config).eval() for _ in range(2))
    state = {key: value for key, value in model.state_dict().items() if key != "lm_head.weight"}
    layers = [name for name, layer in model.model.named_modules() if isinstance(layer, (nn.Linear, nn.Embedding))]
    save_file(quantize_state(state, layers=[f"model.{name}" for name in layers])[0], tmp_path / "model.safetensors")
    load_model(model, tmp_path / "model.safetensors")
    model.save_pretrained(tmp_path / "saved")
    load_model(again, tmp_path / "saved")
    tokens = torch.tensor([[1, 5, 7]])
    assert torch.equal(again(tokens).logits, model(tokens).logits)
    with pytest.raises(ValueError, match="quantization config"):  # It would take the codes for weights.
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "saved")
    assert not hasattr(model.config, "quantization_config")

    again = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tmp_path / "saved")).eval()
    save_file(state, tmp_path / "model.safetensors")
    load_model(again, tmp_path / "model.safetensors")
    again.save_pretrained(tmp_path / "saved")
    floats = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "saved")
    assert relative_error(floats(tokens).logits, again(tokens).logits) < 1e-5


def test_a_lora_runs_unfused_and_fusing_says_what_to_do(tmp_path, kernel_calls):
    peft = pytest.importorskip("peft")
    model, _ = converted(tmp_path, "Flux")
    before = run(model)
    calls = kernel_calls()
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    adapted = run(model)
    assert not torch.equal(adapted, before) and kernel_calls() == calls
    for safe_fusing in (False, True):
        with pytest.raises(RuntimeError, match=r"Cannot edit a quantized weight.*quantloader convert --lora"):
            model.fuse_lora(safe_fusing=safe_fusing)
    assert torch.equal(run(model), adapted)


def test_fusing_projections_warns_and_keeps_the_output(tmp_path):
    model, _ = converted(tmp_path, "Flux")
    before = run(model)
    with pytest.warns(UserWarning, match="lose their quantized kernels"):
        model.fuse_qkv_projections()
    assert model.transformer_blocks[0].attn.fused_projections
    assert relative_error(run(model), before) < 1e-5


@pytest.mark.parametrize(("kind", "lost"), [("smoothed", "pre_quant_scale"), ("svdquant", "pre_quant_scale|svdquant")])
def test_fusing_projections_is_refused_before_it_drops_anything(tmp_path, kind, lost):
    model = build("Flux")
    stored, _ = quantize_state(model.state_dict(), [WRITERS[kind]], ["single_transformer_blocks.0.attn.to_q"])
    save_file(stored, tmp_path / "model.safetensors")
    load_model(model, tmp_path / "model.safetensors")
    before, copied = run(model), copy.deepcopy(model)
    for fuse in (copied.fuse_qkv_projections, copied.single_transformer_blocks[0].attn.fuse_projections):
        with pytest.raises(RuntimeError, match=rf"would drop .*to_q\.({lost})"):
            fuse()
    assert not copied.transformer_blocks[0].attn.fused_projections and torch.equal(run(copied), before)


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_group_offloading_moves_the_codes(tmp_path, level):
    model, _ = converted(tmp_path, "Wan")
    expected, cpu = run(model), torch.device("cpu")
    model.enable_group_offload(cpu, cpu, offload_type=level, num_blocks_per_group=1)
    assert torch.equal(run(model), expected)
    weight = model.blocks[0].attn1.to_q.weight
    weight.data = weight.data.to(torch.bfloat16)
    assert weight.dtype == weight.dequantize().dtype == torch.bfloat16


def test_a_pipeline_saves_its_transformer_but_not_once_offloaded(tmp_path):
    diffusers, accelerate = pytest.importorskip("diffusers"), pytest.importorskip("accelerate")
    model, again = converted(tmp_path, "Wan")[0], build("Wan")
    parts = dict.fromkeys(("tokenizer", "text_encoder", "vae", "scheduler"))
    diffusers.WanPipeline(**parts, transformer=model).save_pretrained(tmp_path / "pipeline")
    load_model(again, tmp_path / "pipeline" / "transformer")
    assert torch.equal(
        run(diffusers.WanPipeline.from_pretrained(tmp_path / "pipeline", **parts).transformer), run(again)
    )
    with pytest.raises(CheckpointError, match=r"whole pipeline, with models in its subfolders transformer\. Name one"):
        load_model(again, tmp_path / "pipeline")
    accelerate.cpu_offload(model, "cpu", offload_buffers=True)
    assert torch.equal(run(again), run(model))
    with pytest.raises(ValueError, match="Save the model before you offload"):
        model.save_pretrained(tmp_path / "empty")
