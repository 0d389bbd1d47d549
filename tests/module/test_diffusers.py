import copy

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import save_file
from torch import nn

from quantloader import load_model
from quantloader.convert import convert
from quantloader.loaders.open import open_checkpoint
from quantloader.loaders.options import Options
from quantloader.loaders.state_dict import materialize
from quantloader.ops.tensor.parts import parts_of
from support.diffusers_names import to_diffusers
from support.every_format import WRITERS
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


@pytest.mark.parametrize("kind", WRITERS)
def test_fused_layers_split_without_a_second_rounding(tmp_path, kind):
    sizes = {"num_attention_heads": 8 if kind in ("w4a4", "w4a8") else 2}
    twin, model = build("Flux", **sizes), build("Flux", **sizes)
    save_file(twin.state_dict(), tmp_path / "floats.safetensors")
    checkpoint = open_checkpoint(tmp_path / "floats.safetensors", Options(), rename=True)
    original = materialize(checkpoint, torch.float32, Options())
    fused = ["double_blocks.0.img_attn.qkv", "single_blocks.0.linear1", "final_layer.adaLN_modulation.1"]
    stored, values = quantize_state(original, [WRITERS[kind]], fused)
    save_file({f"model.diffusion_model.{key}": value for key, value in stored.items()}, tmp_path / "comfy.safetensors")
    twin.load_state_dict(to_diffusers(values))
    load_model(model, tmp_path / "comfy.safetensors", matmul="exact")
    assert len(packed_layers(model)) == 3 + 4 + 1
    assert relative_error(run(model), run(twin)) < 1e-5
    parts = [part for name in packed_layers(model) for part in parts_of(model.get_parameter(name))]
    assert len({part.data_ptr() for part in parts}) == len(parts)  # A shared one would stop a save, and spread a write.


@pytest.mark.parametrize(("family", "options"), [("Wan", {}), ("Flux", {"max_shard_size": "20KB"})])
def test_save_pretrained_reads_back_exactly(tmp_path, family, options):
    model, again = converted(tmp_path, family)[0], build(family)
    model.save_pretrained(tmp_path / "saved", **options)
    load_model(again, tmp_path / "saved")
    assert packed_layers(again) == packed_layers(model) and torch.equal(run(again), run(model))
    again.save_pretrained(tmp_path / "saved", **options)  # Over the files that it has mapped.
    load_model(model, tmp_path / "saved")
    assert torch.equal(run(again), run(model))


def test_from_pretrained_refuses_codes_but_takes_floats(tmp_path):
    model, original = converted(tmp_path, "Wan", "fp8-tensor")
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="Unknown quantization type, got quantloader"):
        type(model).from_pretrained(tmp_path / "saved")

    again = type(model).from_config(type(model).load_config(tmp_path / "saved")).eval()
    assert not load_model(again, tmp_path / "saved").warnings and torch.equal(run(again), run(model))
    load_model(again, tmp_path / "source")
    again.save_pretrained(tmp_path / "floats")
    assert relative_error(run(type(model).from_pretrained(tmp_path / "floats")), run(original)) < 1e-5


def test_transformers_saves_tied_weights(tmp_path):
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


def test_a_lora_runs_unfused_and_fusing_says_what_to_do(tmp_path, kernel_calls):
    peft = pytest.importorskip("peft")
    model, _ = converted(tmp_path, "Flux")
    before = run(model)
    calls = kernel_calls()
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    adapted = run(model)
    assert not torch.equal(adapted, before) and kernel_calls() == calls
    for safe_fusing in (False, True):
        with pytest.raises(RuntimeError, match=r"Leave a LoRA unfused.*quantloader convert --lora"):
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
    accelerate.cpu_offload(model, "cpu", offload_buffers=True)
    assert torch.equal(run(again), run(model))
    with pytest.raises(ValueError, match="Save the model before you offload"):
        model.save_pretrained(tmp_path / "empty")
