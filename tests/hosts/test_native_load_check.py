"""A load in which a layer goes astray fails and names it. What is merely spare is reported."""

import comfy.sd
import pytest
import torch
from safetensors.torch import save_file

from quantloader import CheckpointError
from quantloader.hosts.comfyui import file_kinds
from quantloader.hosts.comfyui.files import read_file
from quantloader.hosts.comfyui.loading import load_text_encoder
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from support import models, reference
from support.diffusers_names import to_diffusers
from support.gguf_files import write_gguf
from support.integer_layers import HOST_WRITERS
from support.native import load, sample
from support.probe_nodes.tiny_encoders import build_tiny, detect_tiny
from support.reference import block_layers, quantize_state

pytestmark = pytest.mark.usefixtures("like_a_prompt")

each_kind = pytest.mark.parametrize("writer", [reference.comfy_fp8, HOST_WRITERS["int8"]], ids=["fp8", "int8"])


@pytest.fixture
def saved(tmp_path):
    def save(state):
        save_file(state, tmp_path / "q.safetensors")
        return tmp_path / "q.safetensors"

    return save


def warnings(path, **options):
    return [notice.message for notice in latest_report(str(path), Options(**options)).warnings]


@each_kind
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("name", ["blocks.0.self_attn.gate", "adapter.proj"])
def test_a_quantized_layer_that_the_model_has_no_place_for(saved, writer, prefix, name):
    state = models.wan(blocks=1)
    stored, _ = quantize_state(state | {f"{name}.weight": torch.randn(16, 16)}, [writer], [*block_layers(state), name])
    with pytest.raises(CheckpointError, match=rf"q\.safetensors, layer {prefix}{name}: .*no place for"):
        load(saved({prefix + key: value for key, value in stored.items()}))


def test_a_gguf_layer_that_the_model_has_no_place_for(tmp_path):
    state = models.wan(blocks=1) | {"blocks.0.cam_encoder.weight": torch.randn(32, 32)}
    write_gguf(tmp_path / "q.gguf", state, ["Q8_0"], keys=["blocks.0.ffn.0.weight", "blocks.0.cam_encoder.weight"])
    with pytest.raises(CheckpointError, match=r"layer blocks\.0\.cam_encoder: .*no place for"):
        load(tmp_path / "q.gguf")


@each_kind
def test_a_tensor_beside_codes_that_the_model_has_no_place_for(saved, writer):
    stored, _ = quantize_state(models.wan(blocks=1), [writer])
    with pytest.raises(CheckpointError, match=r"layer blocks\.0\.ffn\.0: .*no place for blocks\.0\.ffn\.0\.gain"):
        load(saved(stored | {"blocks.0.ffn.0.gain": torch.ones(256)}))


@each_kind
def test_a_layer_of_the_wrong_shape(saved, writer):
    state = models.wan() | {"blocks.1.ffn.2.weight": torch.randn(128, 320)}
    with pytest.raises(CheckpointError, match=r"layer blocks\.1\.ffn\.2: .*128x320.*128x256"):
        load(saved(quantize_state(state, [writer])[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("key", ["adapter.proj.weight", "blocks.0.gate", "vace_blocks.0.ffn.weight", "head.head.gain"])
def test_a_float_layer_that_the_model_has_no_place_for(saved, key, prefix, dtype):
    state = quantize_state(models.wan(blocks=1))[0] | {key: (torch.randn(16, 16) / 9).to(dtype)}
    with pytest.raises(CheckpointError, match=f"layer .*{key.rpartition('.')[0]}: .*no place for"):
        load(saved({prefix + key: value for key, value in state.items()}))


@pytest.mark.parametrize("quantize", ["none", "fp8-tensor"])
def test_a_16_bit_files_spare_layer_fails_too_unless_it_is_to_be_left_out(saved, quantize):
    path = saved(models.wan(blocks=1) | {"blocks.0.cam_encoder.weight": torch.randn(32, 32)})
    with pytest.raises(CheckpointError, match=r"layer blocks\.0\.cam_encoder: .*no place for.*set spare_layers"):
        load(path, quantize=quantize)
    model = load(path, quantize=quantize, spare_layers="leave-out")
    (warning,) = warnings(path, quantize=quantize, spare_layers="leave-out")
    assert "no place for blocks.0.cam_encoder.weight, which is left out" in warning and sample(model).isfinite().all()


def test_a_quantized_layer_outside_the_models_prefix(saved):
    state = {f"model.diffusion_model.{key}": value for key, value in models.wan(blocks=1).items()}
    state["vace_blocks.0.ffn.weight"] = torch.randn(16, 16)
    layers = [key.removesuffix(".weight") for key in state if key.endswith("ffn.weight")]
    with pytest.raises(CheckpointError, match=r"layer vace_blocks\.0\.ffn: .*no place for"):
        load(saved(quantize_state(state, [reference.comfy_fp8], layers)[0]))


@pytest.mark.parametrize("key", ["model.diffusion_model.table", "merge_leftover.lora_up.weight"])
def test_a_lone_tensor_and_what_lies_beside_the_model_are_reported(saved, key):
    stored, twin = quantize_state(models.wan(blocks=1))
    path = saved({f"model.diffusion_model.{key}": value for key, value in stored.items()} | {key: torch.ones(4, 4)})
    model = load(path)
    (warning,) = warnings(path)
    assert f"no place for {key.removeprefix('model.diffusion_model.')}, which is left out" in warning
    assert reference.relative_error(sample(model), sample(comfy.sd.load_diffusion_model_state_dict(twin))) < 1e-5


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_the_other_parts_of_a_checkpoint_and_parts_that_never_run_are_no_fault(saved, prefix):
    state = models.wan(blocks=1) | {"fps_projection.0.weight": torch.randn(16, 16), "pos_embedder.seq": torch.ones(8)}
    state["last.up.weight"] = torch.randn(16, 16)
    state["blocks.0.self_attn.hint.config"] = torch.tensor(list(b"{}"), dtype=torch.uint8)
    state = {prefix + key: value for key, value in state.items()} | {"vae.a.weight": torch.ones(8, 8)}
    layers = [key.removesuffix(".weight") for key, value in state.items() if value.dim() == 2]
    path = saved(quantize_state(state, [reference.comfy_fp8], layers)[0])
    model = load(path)
    assert warnings(path) == [] and sample(model).isfinite().all()


def test_a_block_that_lacks_a_layer_is_refused(saved):
    state = {key: value for key, value in models.wan().items() if key != "blocks.1.cross_attn.o.weight"}
    with pytest.raises(CheckpointError, match=r"not found: .*blocks\.1\.cross_attn\.o\.weight"):
        load(saved(quantize_state(state)[0]))


@pytest.mark.parametrize("key", ["blocks.0.norm3.weight", "blocks.0.modulation", "blocks.0.ffn.2.bias"])
@pytest.mark.parametrize("is_quantized", [True, False])
def test_so_is_a_tensor_that_every_block_lacks(saved, key, is_quantized):
    state = {name: value for name, value in models.wan(blocks=1).items() if name != key}
    with pytest.raises(CheckpointError, match=f"not found: {key}"):
        load(saved(quantize_state(state)[0] if is_quantized else state))


def test_a_16_bit_file_with_a_misnamed_layer_stops_its_run(saved):
    state = {key.replace("time_embedding.2", "time_embedding.3"): each for key, each in models.wan(blocks=1).items()}
    with pytest.raises(CheckpointError, match=r"layer time_embedding\.2: The model runs this layer"):
        sample(load(saved(state), spare_layers="leave-out"))


@pytest.mark.parametrize("key", ["time_embedding.2.weight", "head.head.bias"])
@pytest.mark.parametrize("is_quantized", [True, False])
def test_anything_else_that_the_file_lacks_is_reported_and_stops_the_run(saved, key, is_quantized):
    state = {name: value for name, value in models.wan(blocks=1).items() if name != key}
    path = saved(quantize_state(state)[0] if is_quantized else state)
    model = load(path)
    assert warnings(path) == [f"{key}: in the model that ComfyUI built, but not in the file."]
    name, _, attribute = key.rpartition(".")
    with pytest.raises(CheckpointError, match=f"layer {name}: The model runs this layer.* no {attribute}"):
        sample(model)


@each_kind
def test_a_text_encoders_stray_layer_fails_and_its_unused_parts_do_not(saved, monkeypatch, writer):
    def load_with(name):
        state = models.clip_l() | {f"{name}.weight": torch.randn(16, 16)}
        layers = [name, "text_model.encoder.layers.0.mlp.fc1"]
        path = str(saved(quantize_state(state, [writer], layers)[0]))
        return load_text_encoder([path], "stable_diffusion", False, Options()), latest_report(path, Options())

    monkeypatch.setattr(comfy.sd.CLIP, "__init__", build_tiny)
    with pytest.raises(CheckpointError, match=r"layer text_model\.encoder\.layers\.0\.mlp\.fc3: .*no place for"):
        load_with("text_model.encoder.layers.0.mlp.fc3")
    _, report = load_with("vision_model.encoder.layers.0.mlp.fc1")
    assert any(line.startswith("vision_model.encoder.layers.0.mlp.fc1: no part of") for line in report.evidence)


def test_a_float_tensor_of_a_text_encoders_block_that_has_no_place(saved, monkeypatch):
    monkeypatch.setattr(comfy.sd.CLIP, "__init__", build_tiny)
    state = models.clip_l() | {"text_model.encoder.layers.1.self_attn.q_norm.weight": torch.ones(64)}
    path = saved(quantize_state(state, [reference.comfy_fp8], ["text_model.encoder.layers.0.mlp.fc1"])[0])
    with pytest.raises(CheckpointError, match=r"layer text_model\.encoder\.layers\.1\.self_attn\.q_norm: .*no place"):
        load_text_encoder([str(path)], "stable_diffusion", False, Options())


@pytest.mark.parametrize(
    "lacks",
    [
        "encoder.final_layer_norm.",
        "encoder.block.2.",
        "encoder.block.2.layer.1.DenseReluDense.wo.",
        "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.",
    ],
)
@pytest.mark.parametrize("layers", [["encoder.block.0.layer.1.DenseReluDense.wo"], []], ids=["quantized", "16-bit"])
def test_a_t5_that_lacks_anything_never_encodes(saved, monkeypatch, lacks, layers):
    monkeypatch.setattr(comfy.sd.CLIP, "__init__", build_tiny)
    monkeypatch.setattr(comfy.sd, "detect_te_model", detect_tiny)
    state = {key: value for key, value in models.t5(32128, False).items() if not key.startswith(lacks)}
    path = saved(quantize_state(state, [reference.comfy_fp8], layers)[0] if layers else state)
    with pytest.raises(CheckpointError, match=lacks.rstrip(".")):
        clip = load_text_encoder([str(path)], "mochi", False, Options())
        clip.encode_from_tokens(clip.tokenize("a fox"))


def test_the_header_alone_tells_a_diffusion_model_from_any_other_file(saved):
    for state in (models.wan(blocks=1), to_diffusers(models.flux())):
        file_kinds.check_diffusion_model(read_file(str(saved(state)), Options()))
    with pytest.raises(CheckpointError, match=r"does not recognise a diffusion model in it\. Pick"):
        file_kinds.check_diffusion_model(read_file(str(saved({"body.0.weight": torch.ones(4, 4)})), Options()))
