"""The `quantize` option, and the rules that choose its layers."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import quantloader
from quantloader.loaders.families import family_of
from quantloader.loaders.families.family import fused_parts
from quantloader.loaders.options import QUANTIZE_FORMATS
from quantloader.loaders.quantize.integer import LABELS
from quantloader.loaders.quantize.plan import quantized
from quantloader.loaders.quantize.rules import chosen_layers
from quantloader.loaders.reading.reader import read_checkpoint
from quantloader.ops.tensor.layout import is_packed, unwrap
from support import models, reference
from support.conversion import decibels, float_state, saved, small_wan


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("wan") / "wan.safetensors", small_wan())


@pytest.mark.parametrize("format", [name for name in QUANTIZE_FORMATS[1:] if name not in LABELS])
def test_block_layers_are_quantized_and_the_header_foretells_how(wan, format):
    state, blocks = small_wan(), reference.block_layers(small_wan())
    loaded = quantloader.load_state_dict(wan, torch.float32, quantize=format)
    foretold = {layer.name: layer for layer in quantloader.inspect(wan, quantize=format, device="cpu").layers}
    assert set(loaded) == set(state)
    for key, tensor in loaded.items():
        name = key.removesuffix(".weight")
        if name in blocks:
            packed = unwrap(tensor)
            assert (packed.scheme.variant, packed.nbytes) == (foretold[name].format, foretold[name].nbytes)
            assert decibels(tensor.dequantize(), state[key]) > (21.4 if packed.scheme.format_name == "nvfp4" else 31)
        else:
            assert not is_packed(tensor) and torch.equal(tensor, state[key])
    expected = {"mixed": {"nvfp4", "fp8-tensor"}}.get(format, {"fp8-tensor" if "w8a8" in format else format})
    assert {foretold[name].format for name in blocks} == expected


def test_each_layer_reads_only_its_own_weight_and_only_when_loaded(wan):
    checkpoint, loads = read_checkpoint(wan), []
    for key, spec in checkpoint.tensors.items():
        checkpoint.tensors[key] = replace(spec, load=lambda key=key, spec=spec: loads.append(key) or spec.load())
    planned = quantized(checkpoint, "mixed")
    assert not loads and not checkpoint.layers
    planned.layers["blocks.1.ffn.0"].load()
    assert loads == ["blocks.1.ffn.0.weight"]


def test_load_model_quantizes_a_plain_module(tmp_path, kernel_calls):
    def build():
        return nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.Linear(96, 32))

    torch.manual_seed(0)
    twin, model, x = build(), build(), torch.randn(9, 64)
    report = quantloader.load_model(model, saved(tmp_path / "m.safetensors", twin.state_dict()), quantize="fp8-block")
    assert report.formats == {"fp8-block": 1, "fp8-channel": 1}  # 96 columns are no whole number of blocks.
    with torch.no_grad():
        assert 25 < decibels(model(x), twin(x)) < 40
    assert sum(kernel_calls().values()) == 2


def test_a_quantized_source_keeps_its_scales_and_gets_a_warning(tmp_path):
    stored, twin = reference.quantize_state(models.wan(text=64), (*reference.MIXED, reference.smoothed_nvfp4))
    path = saved(tmp_path / "mixed.safetensors", stored)
    loaded = float_state(path, quantize="nvfp4")
    for index, name in enumerate(reference.block_layers(twin)):
        assert decibels(loaded[f"{name}.weight"], twin[f"{name}.weight"]) > (21 if index % 4 < 2 else 120)
    assert "quantized before" in quantloader.inspect(path, quantize="nvfp4").warnings[0].message


def test_nan_is_refused_by_layer(tmp_path):
    state = small_wan()
    state["blocks.1.ffn.2.weight"][3, 3] = float("nan")
    with pytest.raises(quantloader.CheckpointError, match=r"bad\.safetensors, layer blocks\.1\.ffn\.2: .*NaN"):
        quantloader.load_state_dict(saved(tmp_path / "bad.safetensors", state), quantize="mxfp8")


def test_each_part_of_a_fused_weight_gets_one_scale(tmp_path):
    state = models.flux()
    state["double_blocks.0.img_attn.qkv.weight"][128:256] *= 1e-5
    loaded = quantloader.load_state_dict(saved(tmp_path / "f.safetensors", state), torch.float32, quantize="fp8w8a8-pt")
    qkv = loaded["double_blocks.0.img_attn.qkv.weight"]
    assert [part.unique().numel() for part in unwrap(qkv).scale.split(128)] == [1, 1, 1]
    assert decibels(qkv.dequantize()[128:256], state["double_blocks.0.img_attn.qkv.weight"][128:256]) > 31
    assert unwrap(loaded["double_blocks.0.img_attn.proj.weight"]).scale.numel() == 1
    assert {unwrap(tensor).scheme.activations for tensor in loaded.values() if is_packed(tensor)} == {"per-tensor"}


@pytest.mark.parametrize(
    ("name", "rows", "parts"),
    [
        ("layers.0.self_attn.qkv_proj", 192, (128, 32, 32)),
        ("blocks.0.attn.qkv", 192, (64, 64, 64)),
        ("layers.0.mlp.gate_up_proj", 200, (100, 100)),
        ("single_blocks.3.linear1", 448, (64, 64, 64, 256)),
        ("blocks.0.attn.q", 192, (192,)),
    ],
)
def test_fused_parts(name, rows, parts):
    assert fused_parts(name, {name: (rows, 64), "layers.0.self_attn.o_proj": (64, 128)}, family_of([name])) == parts


# A leading + marks the layers to quantize.
MODELS = {
    "wan": """text_embedding.0 time_embedding.2 time_projection.1 head.head img_emb.proj.1 +blocks.0.cross_attn.o
        +blocks.39.ffn.2 +vace_blocks.0.self_attn.q vace_blocks.0.before_proj vace_blocks.0.after_proj
        +face_adapter.fuser_blocks.1.linear1_kv motion_encoder.enc.fc.0 face_encoder.out_proj""",
    "flux": """img_in txt_in time_in.in_layer final_layer.linear final_layer.adaLN_modulation.1
        double_blocks.0.img_mod.lin +double_blocks.0.txt_attn.qkv single_blocks.0.modulation.lin
        +single_blocks.0.linear1 distilled_guidance_layer.layers.0.in_layer
        txt_in.individual_token_refiner.blocks.0.mlp.0""",
    "flux 2": "double_stream_modulation_img.lin txt_in +single_blocks.0.linear1",
    "another family's words": "+blocks.0.head +blocks.0.before_proj +blocks.0.txt_in +blocks.0.visual.fc1",
    "diffusers' vace": """condition_embedder.time_proj vace_blocks.0.proj_in vace_blocks.0.proj_out
        +vace_blocks.0.attn1.to_q patch_embedding +blocks.0.attn1.to_q""",
    "s2v": "+blocks.0.cross_attn.o +audio_injector.injector.0.q audio_injector.injector_adain_layers.0.linear",
    "ltx": "patchify_proj +transformer_blocks.0.attn1.to_q transformer_blocks.0.attn1.to_gate_logits",
    "encoders with towers": """+model.layers.0.self_attn.o_proj visual.blocks.0.attn.qkv
        vision_model.encoder.layers.0.mlp.fc1 audio_model.layers.0.feed_forward1.ffw_layer_1""",
    "a vision model by itself": "+vision_model.encoder.layers.0.self_attn.out_proj",
    "qwen-image": """img_in txt_in time_text_embed.timestep_embedder.linear_1 norm_out.linear proj_out
        transformer_blocks.0.img_mod.1 transformer_blocks.0.txt_mod.1 +transformer_blocks.0.attn.to_add_out
        +transformer_blocks.59.img_mlp.net.0.proj""",
    "diffusers": "x_embedder transformer_blocks.0.norm1.linear +single_transformer_blocks.0.proj_out proj_out",
    "t5": """shared encoder.embed_tokens +encoder.block.0.layer.0.SelfAttention.q lm_head
        encoder.block.0.layer.0.SelfAttention.relative_attention_bias""",
    "wan's t5": "token_embedding +blocks.0.ffn.gate.0 blocks.0.pos_embedding.embedding",
    "checkpoint": """+model.diffusion_model.input_blocks.4.1.transformer_blocks.0.attn1.to_q
        model.diffusion_model.input_blocks.1.0.emb_layers.1 first_stage_model.decoder.up_blocks.0.attn.q
        conditioner.embedders.1.model.transformer.resblocks.0.mlp.c_fc""",
    "lone block layers": "+blocks.0.self_attn.q +blocks.0.ffn.0",
    "lone sublayers": "+attn.out +attention.output.dense +mlp.fc_in +block_3.out out txt_in.mlp.0 output.mlp.0",
    "no blocks": "+fc1 +attn.to_q embed_tokens lm_head img_in vae.decoder.blocks.0.q",
}


@pytest.mark.parametrize("model", MODELS)
def test_rules(model):
    names = MODELS[model].split()
    shapes = {name.lstrip("+"): (64, 64) for name in names}
    assert chosen_layers(shapes, ()) == {name[1:] for name in names if name[0] == "+"}


def test_a_vae_and_narrow_gates_are_left_alone():
    assert not chosen_layers({"decoder.up_blocks.0.attentions.0.to_q": (64, 64)}, ["decoder.conv_in.weight"])
    assert not chosen_layers({"layers.0.mlp.gate": (8, 64)}, ())
