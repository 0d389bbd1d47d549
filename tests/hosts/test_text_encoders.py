"""The text encoder and checkpoint loaders, against the stock loaders on float twins."""

import io

import comfy.sd
import pytest
import sentencepiece
import torch
from comfy.ldm.wan.vae import WanVAE
from comfy_extras.nodes_model_merging import CLIPSave
from safetensors.torch import save_file

from quantloader import CheckpointError
from quantloader.loaders.hosts.comfyui.linear import packed_layers
from quantloader.loaders.hosts.comfyui.loading import load_checkpoint, load_text_encoder
from quantloader.loaders.options import Options
from support import models, reference
from support.native import sample
from support.probe_nodes.tiny_encoders import build_tiny
from support.reference import quantize_state, relative_error
from support.server import node
from support.wrapper import our_loader, stock_loader, wrapper_graph

PROMPT = "a cat on a mat"
T5_LAYERS = 24 * 7


def t5(vocabulary, own_bias_per_block):
    model = models.Builder()
    model.tensor("shared.weight", vocabulary, 64)
    for index in range(24):
        attention, feed_forward = (f"encoder.block.{index}.layer.{part}" for part in (0, 1))
        for part in "qkvo":
            model.linear(f"{attention}.SelfAttention.{part}", 64, 64, bias=False)
        model.state[f"{attention}.SelfAttention.q.weight"] /= 4  # T5 leaves attention's scaling to the weights.
        if own_bias_per_block or index == 0:
            model.tensor(f"{attention}.SelfAttention.relative_attention_bias.weight", 32, 4)
        for part, shape in (("wi_0", (10240, 64)), ("wi_1", (10240, 64)), ("wo", (64, 10240))):
            model.linear(f"{feed_forward}.DenseReluDense.{part}", *shape, bias=False)
        model.norm(f"{attention}.layer_norm.weight", 64)
        model.norm(f"{feed_forward}.layer_norm.weight", 64)
    model.norm("encoder.final_layer_norm.weight", 64)
    return model.state


def clip_l():
    model = models.Builder()
    model.tensor("text_model.embeddings.token_embedding.weight", 49408, 64)
    model.tensor("text_model.embeddings.position_embedding.weight", 77, 64)
    norms = ["text_model.final_layer_norm"]
    for index in range(12):
        layer = f"text_model.encoder.layers.{index}"
        for part in ("q", "k", "v", "out"):
            model.linear(f"{layer}.self_attn.{part}_proj", 64, 64)
        model.linear(f"{layer}.mlp.fc1", 128, 64)
        model.linear(f"{layer}.mlp.fc2", 64, 128)
        norms += [f"{layer}.layer_norm1", f"{layer}.layer_norm2"]
    for name in norms:
        model.norm(f"{name}.weight", 64)
        model.tensor(f"{name}.bias", 64, std=0.02)
    model.linear("text_projection", 64, 64, bias=False)
    return model.state


def legacy_scaled(weight):
    stored, value = reference.comfy_fp8(weight)
    return {"weight": stored["weight"], "scale_weight": stored["weight_scale"]}, value


def scaled(state):
    """As ComfyUI's own scaled text encoders are written, but with the embeddings scaled too."""
    layers = [key.removesuffix(".weight") for key, value in state.items() if value.dim() == 2 and "_bias" not in key]
    quantized, twin = quantize_state(state, [legacy_scaled], layers)
    return quantized | {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}, twin


@pytest.fixture(scope="module")
def umt5():
    tokenizer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROMPT]), model_writer=tokenizer, model_type="char", vocab_size=10, minloglevel=2
    )
    vocabulary = {"spiece_model": torch.tensor(list(tokenizer.getvalue()), dtype=torch.uint8)}
    return [state | vocabulary for state in scaled(t5(64, own_bias_per_block=True))]


@pytest.fixture
def tiny_encoders(monkeypatch, like_a_prompt):
    monkeypatch.setattr(comfy.sd.CLIP, "__init__", build_tiny)
    monkeypatch.setattr(comfy.sd.model_management.args, "fp32_text_enc", True)


def encode(clip):
    return clip.encode_from_tokens(clip.tokenize(PROMPT), return_pooled=True)


def saved(folder, **states):
    for name, state in states.items():
        save_file(state, folder / f"{name}.safetensors")
    return [str(folder / f"{name}.safetensors") for name in states]


def test_two_files_with_a_lora(tmp_path, tiny_encoders, route_calls):
    (clip, clip_twin), (text, text_twin) = scaled(clip_l()), scaled(t5(32128, own_bias_per_block=False))
    ours = load_text_encoder(saved(tmp_path, clip=clip, text=text), "flux", False, Options(matmul="exact"))
    twin = comfy.sd.load_clip(saved(tmp_path, a=clip_twin, b=text_twin), clip_type=comfy.sd.CLIPType.FLUX)
    plain, twin_plain = encode(ours), encode(twin)
    assert max(map(relative_error, plain, twin_plain)) < 1e-4
    assert route_calls() == {"exact": T5_LAYERS + 12 * 6 + 1}

    name = "lora_te1_text_model_encoder_layers_3_mlp_fc1"
    lora = {f"{name}.lora_down.weight": torch.randn(4, 64) / 30, f"{name}.lora_up.weight": torch.randn(128, 4) / 30}
    ours_pooled, twin_pooled = (
        encode(comfy.sd.load_lora_for_models(None, each, lora, 0, 1.0)[1])[1] for each in (ours, twin)
    )
    assert relative_error(ours_pooled - plain[1], twin_pooled - twin_plain[1]) < 0.01
    assert len(packed_layers(ours.patcher.clone(force_deepcopy=True).model)) == T5_LAYERS + 12 * 6 + 1


def test_a_diffusion_model_is_not_taken_for_a_text_encoder(tmp_path, tiny_encoders):
    with pytest.raises(CheckpointError, match="does not recognise it as a wan text encoder"):
        load_text_encoder(saved(tmp_path, wan=quantize_state(models.wan())[0]), "wan", False, Options())


def test_a_full_checkpoint(tmp_path, tiny_encoders, route_calls, umt5):
    torch.manual_seed(0)
    vae = WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True]).state_dict()
    vae = {key: torch.randn(value.shape) / 5 for key, value in vae.items()}
    vaes = quantize_state(vae, [legacy_scaled], ["decoder.conv1"])

    def checkpoint(model, encoder, vae):
        parts = {"model.diffusion_model.": model, "text_encoders.umt5xxl.transformer.": encoder, "vae.": vae}
        state = {prefix + key: value for prefix, part in parts.items() for key, value in part.items()}
        state["text_encoders.spiece_model"] = state.pop("text_encoders.umt5xxl.transformer.spiece_model")
        return state

    quantized, twin = map(checkpoint, quantize_state(models.wan()), umt5, vaes)
    path, twin_path = saved(tmp_path, quantized=quantized, twin=twin)
    ours, stock = load_checkpoint(path, Options()), comfy.sd.load_checkpoint_guess_config(twin_path)
    assert relative_error(sample(ours[0]), sample(stock[0])) < 1e-4
    assert route_calls() == {"cpu": 40}
    assert relative_error(encode(ours[1])[0], encode(stock[1])[0]) < 1e-4
    assert route_calls() == {"exact": T5_LAYERS}
    latent = torch.randn(1, 16, 1, 4, 4)
    assert relative_error(ours[2].decode(latent), stock[2].decode(latent)) < 1e-4
    assert len(packed_layers(ours[0].clone(force_deepcopy=True).model)) == 20
    assert len(packed_layers(ours[1].patcher.clone(force_deepcopy=True).model)) == T5_LAYERS


def test_a_lone_model_in_the_checkpoint_loader_names_the_right_node(tmp_path, like_a_prompt):
    with pytest.raises(CheckpointError, match="use Load FP8/NVFP4 Model"):
        load_checkpoint(saved(tmp_path, wan=quantize_state(models.wan())[0])[0], Options())


def test_a_scaled_umt5_feeds_a_wrapper_graph(wrapper_server, umt5):
    wrapper_server.run({"tiny": node("ProbeTinyEncoders")})
    wan, wan_twin = quantize_state(models.wan(**models.WRAPPER_WAN))

    def run(model_loader, encoder_loader):
        graph = wrapper_graph(model_loader)
        graph |= {"encoder": encoder_loader, "prompt": node("CLIPTextEncode", clip=["encoder", 0], text=PROMPT)}
        (bridge,) = [each for each in graph.values() if each["class_type"] == "WanVideoTextEmbedBridge"]
        bridge["inputs"] = {"positive": ["prompt", 0], "negative": ["prompt", 0]}
        return wrapper_server.sample(graph)

    add = wrapper_server.add_model
    expected, _ = run(
        stock_loader(add("bridge-twin.safetensors", wan_twin)),
        node("CLIPLoader", clip_name=add("umt5-twin.safetensors", umt5[1], "text_encoders"), type="wan"),
    )
    latent, calls = run(
        our_loader(add("bridge.safetensors", wan)),
        node("QuantLoaderTextEncoder", clip_name=add("umt5.safetensors", umt5[0], "text_encoders"), type="wan"),
    )
    assert relative_error(latent, expected) < 1e-4
    assert calls == {"exact": T5_LAYERS, "cpu": 600}


def test_the_usual_clip_l_which_has_no_projection_beside_a_scaled_t5(tmp_path, tiny_encoders):
    clip = {key: value for key, value in clip_l().items() if key != "text_projection.weight"}
    text, text_twin = scaled(t5(32128, own_bias_per_block=False))
    clip_path, text_path, twin_path = saved(tmp_path, clip=clip, text=text, twin=text_twin)
    ours = load_text_encoder([clip_path, text_path], "flux", False, Options(matmul="exact"))
    twin = comfy.sd.load_clip([clip_path, twin_path], clip_type=comfy.sd.CLIPType.FLUX)
    assert max(map(relative_error, encode(ours), encode(twin))) < 1e-4


def test_clip_save_includes_the_lora(tmp_path, tiny_encoders):
    def load(paths):
        return load_text_encoder(paths, "stable_diffusion", False, Options(matmul="exact"))

    ours = load(saved(tmp_path, clip=scaled(clip_l())[0]))
    name = "lora_te1_text_model_encoder_layers_3_mlp_fc1"
    lora = {f"{name}.lora_down.weight": torch.ones(1, 64).tril(31) / 4, f"{name}.lora_up.weight": torch.ones(128, 1)}
    patched, saver = comfy.sd.load_lora_for_models(None, ours, lora, 0, 1.0)[1], CLIPSave()
    saver.output_dir = str(tmp_path / "output")
    saver.save(patched, "clip")
    reloaded = load([str(path) for path in (tmp_path / "output").iterdir()])
    assert relative_error(encode(reloaded)[0], encode(patched)[0]) < 0.05
    assert relative_error(encode(ours)[0], encode(patched)[0]) > 0.1
