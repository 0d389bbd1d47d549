"""The text encoder and checkpoint loaders, against the stock loaders on float twins."""

import io
import os
import re

import comfy.model_management
import comfy.ops
import comfy.sd
import folder_paths
import pytest
import sentencepiece
import torch
from comfy.diffusers_convert import convert_text_enc_state_dict_v20
from comfy.ldm.wan.vae import WanVAE
from comfy.text_encoders import gpt_oss, hunyuan_video, llama
from comfy_extras.nodes_model_merging import CLIPSave
from safetensors.torch import save_file

from quantloader import CheckpointError
from quantloader.hosts.comfyui.linear import packed_layers
from quantloader.hosts.comfyui.loading import load_checkpoint, load_text_encoder
from quantloader.hosts.comfyui.operations import operations
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from quantloader.nodes.loaders import TextEncoderLoader
from quantloader.nodes.reports import preview
from quantloader.ops.tensor.layout import is_packed
from support import dynamic_vram, models, reference
from support.models import clip_l, t5
from support.native import sample
from support.probe_nodes.tiny_encoders import CONFIGS, build_tiny, detect_tiny
from support.reference import quantize_state, relative_error
from support.server import node
from support.wrapper import our_loader, stock_loader, wrapper_graph

PROMPT = "a cat on a mat"
T5_LAYERS = 3 * 7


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
    monkeypatch.setattr(comfy.sd, "detect_te_model", detect_tiny)
    monkeypatch.setattr(comfy.sd.model_management.args, "fp32_text_enc", True)


def encode(clip):
    return clip.encode_from_tokens(clip.tokenize(PROMPT), return_pooled=True)


def saved(folder, **states):
    for name, state in states.items():
        save_file(state, folder / f"{name}.safetensors")
    return [str(folder / f"{name}.safetensors") for name in states]


def test_two_files_with_a_lora(tmp_path, tiny_encoders, kernel_calls):
    (clip, clip_twin), (text, text_twin) = scaled(clip_l()), scaled(t5(32128, own_bias_per_block=False))
    ours = load_text_encoder(saved(tmp_path, clip=clip, text=text), "flux", False, Options(matmul="exact"))
    twin = comfy.sd.load_clip(saved(tmp_path, a=clip_twin, b=text_twin), clip_type=comfy.sd.CLIPType.FLUX)
    plain, twin_plain = encode(ours), encode(twin)
    assert max(map(relative_error, plain, twin_plain)) < 1e-4
    assert kernel_calls() == {"exact": T5_LAYERS + 12 * 6 + 1}

    name = "lora_te1_text_model_encoder_layers_3_mlp_fc1"
    lora = {f"{name}.lora_down.weight": torch.randn(4, 64) / 30, f"{name}.lora_up.weight": torch.randn(128, 4) / 30}
    ours_pooled, twin_pooled = (
        encode(comfy.sd.load_lora_for_models(None, each, lora, 0, 1.0)[1])[1] for each in (ours, twin)
    )
    assert relative_error(ours_pooled - plain[1], twin_pooled - twin_plain[1]) < 0.01
    assert len(packed_layers(ours.patcher.clone(force_deepcopy=True).model)) == T5_LAYERS + 12 * 6 + 1


@pytest.mark.parametrize("is_quantized", [True, False])
def test_a_diffusion_model_is_not_taken_for_a_text_encoder(tmp_path, tiny_encoders, is_quantized):
    state = quantize_state(models.wan())[0] if is_quantized else models.wan()
    with pytest.raises(CheckpointError, match="does not recognise it as a wan text encoder"):
        load_text_encoder(saved(tmp_path, wan=state), "wan", False, Options())


def test_stale_memory_in_an_empty_encoder_is_not_taken_for_the_file(tmp_path, tiny_encoders, monkeypatch):
    state, empty = models.wan(), torch.empty
    stale = state["head.head.weight"]  # It has the shape of the tiny CLIP-L's fc2.

    def recycled(*arguments, **options):
        tensor = empty(*arguments, **options)
        return tensor.copy_(stale) if tensor.shape == stale.shape else tensor

    monkeypatch.setattr(torch, "empty", recycled)
    with pytest.raises(CheckpointError, match="does not recognise it as a wan text encoder"):
        load_text_encoder(saved(tmp_path, wan=state), "wan", False, Options())


def test_an_encoder_may_lack_its_last_block_only_if_nothing_reads_it(tmp_path, tiny_encoders, clip_g):
    whole_l, whole_g = saved(tmp_path, l=clip_l(), g=clip_g)

    def load(blocks, *others):
        absent = tuple(f"text_model.encoder.layers.{index}." for index in range(blocks, 12))
        state = {key: value for key, value in clip_l().items() if not key.startswith(absent)}
        paths = [*saved(tmp_path, **{f"clip{blocks}": state}), *others]
        return load_text_encoder(paths, "sdxl" if others else "stable_diffusion", False, Options())

    assert max(map(relative_error, encode(load(11, whole_g)), encode(comfy.sd.load_clip([whole_l, whole_g])))) < 1e-5
    with pytest.raises(CheckpointError, match=r"not found: .*layers\.6\..* and 47 more"):
        load(6)
    with pytest.raises(CheckpointError, match=r"not found: .*layers\.11\..* and 7 more"):
        load(11)


def test_a_full_checkpoint(tmp_path, tiny_encoders, kernel_calls, umt5):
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
    assert kernel_calls() == {"cpu": 40}
    assert relative_error(encode(ours[1])[0], encode(stock[1])[0]) < 1e-4
    assert kernel_calls() == {"exact": T5_LAYERS}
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


def test_a_file_that_is_written_over_while_it_encodes_stops_the_run(tmp_path, tiny_encoders):
    (path,) = saved(tmp_path, clip=scaled(clip_l())[0])
    ours = load_text_encoder([path], "stable_diffusion", False, Options())
    ours.cond_stage_model.clip_l.transformer.register_forward_pre_hook(lambda *_: os.utime(path, (1, 1)))
    with pytest.raises(CheckpointError, match="written over"):
        encode(ours)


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


@pytest.fixture
def model_folders(tmp_path, monkeypatch):
    """ComfyUI lists `tmp_path`'s subfolders, and no others."""
    for name in ("text_encoders", "checkpoints", "custom_nodes"):
        (tmp_path / name).mkdir()
        monkeypatch.setitem(folder_paths.folder_names_and_paths, name, ([str(tmp_path / name)], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    return tmp_path


def wans_own_name(key):
    for ours, wans in {
        "shared": "token_embedding",
        "encoder.final_layer_norm": "norm",
        "encoder.block": "blocks",
        "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
        "layer.0.SelfAttention": "attn",
        "layer.0.layer_norm": "norm1",
        "layer.1.layer_norm": "norm2",
        "layer.1.DenseReluDense.wi_0": "ffn.gate.0",
        "layer.1.DenseReluDense.wi_1": "ffn.fc1",
        "layer.1.DenseReluDense.wo": "ffn.fc2",
    }.items():
        key = key.replace(ours, wans)
    return key


def test_wans_original_umt5_loads_with_a_tokenizer_from_elsewhere(model_folders, tiny_encoders, umt5):
    folder, tokenizer = model_folders / "text_encoders", umt5[1]["spiece_model"]
    floats = {key: value.bfloat16() for key, value in umt5[1].items() if key != "spiece_model"}
    (path,) = saved(folder, original={wans_own_name(key): value for key, value in floats.items()})
    (folder / "spiece.model").write_text("version 1 of a pointer, and no tokenizer")
    with pytest.raises(CheckpointError, match=r"umT5 without its tokenizer.*Put spiece\.model"):
        load_text_encoder([path], "wan", False, Options())

    twin_paths = saved(folder, repackaged=floats | {"spiece_model": tokenizer})
    expected = encode(comfy.sd.load_clip(twin_paths, clip_type=comfy.sd.CLIPType.WAN))[0]
    folder_paths.filename_list_cache.clear()
    assert torch.equal(encode(load_text_encoder([path], "wan", False, Options()))[0], expected)

    (folder / "spiece.model").write_bytes(tokenizer.numpy().tobytes())
    beside = load_text_encoder([path], "wan", False, Options()).tokenizer.state_dict()["spiece_model"]
    assert torch.equal(beside, tokenizer)


@pytest.mark.parametrize("memory", ["resident", "offloaded", "dynamic"])
@pytest.mark.parametrize("writer", [legacy_scaled, reference.musubi_channel], ids=["per-tensor", "per-row"])
def test_embeddings_stay_packed_and_the_report_gives_the_memory_held(
    tmp_path, tiny_encoders, monkeypatch, little_vram, writer, memory
):
    names = [f"text_model.embeddings.{kind}_embedding" for kind in ("token", "position")]
    path, twin_path = saved(tmp_path, **dict(zip("ab", quantize_state(clip_l(), [writer], names), strict=True)))
    expected = encode(comfy.sd.load_clip([twin_path]))
    if memory == "dynamic":
        dynamic_vram.install(monkeypatch)
    elif memory == "offloaded":
        little_vram(0.1)
    ours = load_text_encoder([path], "stable_diffusion", False, Options())
    model = ours.cond_stage_model
    assert max(map(relative_error, encode(ours), expected)) < 1e-5
    with torch.inference_mode(False):  # As Unload Models runs.
        comfy.model_management.unload_all_models()
    assert max(map(relative_error, encode(ours), expected)) < 1e-5
    assert is_packed(model.clip_l.transformer.text_model.embeddings.token_embedding.weight)

    held = 0
    for weight in model.parameters():
        parts = weight.layout_cls.get_plain_tensors(weight) if is_packed(weight) else [weight]
        held += sum(part.nbytes for part in parts)
    assert latest_report(path, Options()).loaded_bytes == held < 49408 * 64 + 2_000_000
    comfy.model_management.unload_all_models()


def test_a_patch_on_a_packed_embedding_is_not_rounded_away(tmp_path, tiny_encoders):
    path, twin_path = saved(tmp_path, **dict(zip("ab", scaled(clip_l()), strict=True)))
    ours, twin = load_text_encoder([path], "stable_diffusion", False, Options()), comfy.sd.load_clip([twin_path])
    patch = {"clip_l.transformer.text_model.embeddings.token_embedding.weight": (torch.randn(49408, 64) / 100,)}

    def effect(clip):
        patched = clip.clone()
        assert patched.add_patches(patch)
        return encode(patched)[0] - encode(clip)[0]

    assert relative_error(effect(ours), effect(twin)) < 0.01


@pytest.fixture
def clip_g(monkeypatch):
    narrow = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "projection_dim": 64}
    monkeypatch.setitem(CONFIGS, "clip_g_model_config", narrow)
    state = clip_l()
    for key, value in clip_l().items():  # It is told from CLIP-L by its 32 layers.
        if found := re.search(r"layers\.(\d+)\.", key):
            indices = range(int(found[1]), 32, 12)
            state |= {key.replace(found[0], f"layers.{index}."): value.clone() for index in indices}
    return state


def test_three_encoders_on_the_node(model_folders, tiny_encoders, clip_g, kernel_calls):
    text, text_twin = scaled(t5(32128, own_bias_per_block=False))
    paths = saved(model_folders / "text_encoders", l=clip_l(), g=clip_g, text=text, twin=text_twin)
    inputs = {"clip_name": "l.safetensors", "clip_name2": "g.safetensors", "clip_name3": "text.safetensors"}
    (ours,) = TextEncoderLoader.execute(type="sd3", clip_name4="none", **inputs).result
    twin = comfy.sd.load_clip([*paths[:2], paths[3]])

    def each_encoders_result(clip):  # SD3 joins them only at their real widths.
        clip.load_model()
        tokens, model = clip.tokenize(PROMPT), clip.cond_stage_model
        parts = {"l": model.clip_l, "g": model.clip_g, "t5xxl": model.t5xxl}
        return [part.encode_token_weights(tokens[key])[0] for key, part in parts.items()]

    assert max(map(relative_error, each_encoders_result(ours), each_encoders_result(twin))) < 1e-4
    assert kernel_calls() == {"exact": T5_LAYERS}
    assert sum(preview("QuantLoaderTextEncoder", inputs)["report"]["formats"].values()) > T5_LAYERS


def test_a_clip_g_with_openclips_names_is_whole_beside_a_clip_l(tmp_path, tiny_encoders, clip_g):
    named = convert_text_enc_state_dict_v20({f"clip_g.transformer.{key}": value for key, value in clip_g.items()})
    named = {key.removeprefix("clip_g."): value for key, value in named.items()}
    assert "transformer.resblocks.31.ln_1.weight" in named
    paths = saved(tmp_path, l=clip_l(), named=named, g=clip_g)
    ours = load_text_encoder(paths[:2], "sdxl", False, Options())
    assert max(map(relative_error, encode(ours), encode(comfy.sd.load_clip(paths[::2])))) < 1e-5


def test_four_encoders_on_the_node(model_folders, tiny_encoders, clip_g, monkeypatch, kernel_calls):
    config = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    config |= {"vocab_size": 128256, "num_hidden_layers": 3}
    monkeypatch.setitem(CONFIGS, "llama_model_config", config)
    # HiDream tells its T5 from its Llama by the last block.
    monkeypatch.setitem(CONFIGS, "t5xxl_model_config", CONFIGS["t5xxl_model_config"] | {"num_layers": 24})
    # Llama's vocabulary is a large file that some copies of ComfyUI lack. The tokens below are given by hand.
    monkeypatch.setattr(hunyuan_video, "LLAMA3Tokenizer", lambda **_: None)
    built = llama.Llama2(config, torch.float32, "cpu", comfy.ops.manual_cast).state_dict()
    fourth, fourth_twin = scaled({key: torch.randn(value.shape) / 4 for key, value in built.items()})
    folder = model_folders / "text_encoders"
    paths = saved(folder, l=clip_l(), g=clip_g, text=t5(32128, False, blocks=24), twin=fourth_twin, fourth=fourth)
    inputs = {"clip_name": "l", "clip_name2": "g", "clip_name3": "text", "clip_name4": "fourth"}
    inputs = {name: f"{file}.safetensors" for name, file in inputs.items()}
    (ours,) = TextEncoderLoader.execute(type="hidream", **inputs).result
    twin = comfy.sd.load_clip(paths[:4])

    tokens = {part: [[(token, 1.0) for token in (2, 5, 7, 3)]] for part in ("t5xxl", "llama")}
    tokens |= {part: [[(token, 1.0) for token in (49406, *[5] * 75, 49407)]] for part in ("l", "g")}
    result, expected = (clip.encode_from_tokens(tokens, return_dict=True) for clip in (ours, twin))
    for output in ("cond", "pooled_output", "conditioning_llama3"):
        assert relative_error(result[output], expected[output]) < 1e-4
    assert kernel_calls() == {"exact": 3 * 7}
    formats = preview("QuantLoaderTextEncoder", inputs)["report"]["formats"]
    assert formats["fp8-tensor"] == 3 * 7 + 1  # With the embedding.


@pytest.fixture
def gemma(tiny_encoders, monkeypatch, umt5):
    config = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config |= {"num_key_value_heads": 1}
    vision = llama.GEMMA3_VISION_CONFIG | {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    monkeypatch.setattr(llama.Gemma3_12B_Config, "vision_config", vision)
    monkeypatch.setitem(CONFIGS, "_model_config", config)
    built = llama.Gemma3_12B(config, torch.float32, "cpu", comfy.ops.manual_cast).state_dict()
    state = {key: torch.randn(value.shape) / 8 for key, value in built.items()}
    return state | {"spiece_model": umt5[1]["spiece_model"]}


def test_a_vision_tower_under_another_name_stops_only_a_run_that_needs_it(model_folders, gemma):
    state = {key.replace("vision_model.", "vision_tower.vision_model."): value for key, value in gemma.items()}
    layers = [key.removesuffix(".weight") for key in state if key.endswith("q_proj.weight")]
    quantized, twin = quantize_state(state, [reference.comfy_fp8], layers)
    projection = {"text_embedding_projection.aggregate_embed.weight": torch.randn(32, 16 * 49) / 28}
    paths = saved(model_folders / "text_encoders", ours=quantized, twin=twin, projection=projection)
    ours = load_text_encoder([paths[0], paths[2]], "ltxv", False, Options("exact"))
    stock = comfy.sd.load_clip(paths[1:], clip_type=comfy.sd.CLIPType.LTXV)
    tokens = {"gemma3_12b": [[(token, 1.0) for token in (2, 5, 7, 3)]]}
    assert relative_error(ours.encode_from_tokens(tokens), stock.encode_from_tokens(tokens)) < 1e-4
    with pytest.raises(CheckpointError, match=r"layer .*vision_model.*: The model runs this layer"):
        ours.cond_stage_model.gemma3_12b.transformer.preprocess_embed(
            {"type": "image", "data": torch.rand(1, 8, 8, 3)}, "cpu"
        )


def test_gemma_with_the_end_of_its_encoder_in_an_fp8_ltx_checkpoint(model_folders, gemma):
    projection = {"text_embedding_projection.aggregate_embed.weight": torch.randn(32, 16 * 49) / 28}
    model = {f"model.diffusion_model.{key}": value for key, value in quantize_state(models.wan())[0].items()}
    paths = saved(model_folders / "text_encoders", gemma=gemma)
    paths += saved(model_folders / "checkpoints", ltx=model | projection)

    inputs = {"clip_name": "gemma.safetensors", "type": "ltxv", "ckpt_name": "ltx.safetensors"}
    planned = preview("QuantLoaderTextEncoder", inputs)["report"]
    (ours,) = TextEncoderLoader.execute(**inputs).result
    stock = comfy.sd.load_clip(paths, clip_type=comfy.sd.CLIPType.LTXV)
    tokens = {"gemma3_12b": [[(token, 1.0) for token in (2, 5, 7, 3)]]}
    assert relative_error(ours.encode_from_tokens(tokens), stock.encode_from_tokens(tokens)) < 1e-5
    assert set(planned["formats"]) == {"unquantized"}  # The diffusion model's layers are no part of it.


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_gpt_oss_banks_of_nvfp4_experts_run_in_the_encoders_dtype(like_a_prompt, dtype):
    config = gpt_oss.GptOss20BConfig(hidden_size=128, intermediate_size=128, num_local_experts=2)
    quantized, twin = {}, {}
    for name, outputs in (("gate_up_proj", 256), ("down_proj", 128)):
        stored, values = zip(*(reference.comfy_nvfp4(torch.randn(outputs, 128) / 11) for _ in range(2)), strict=True)
        parts = ("weight", "weight_scale", "weight_scale_2")
        quantized |= {f"{name}.{part}": torch.stack([each[part] for each in stored]) for part in parts}
        quantized[f"{name}.comfy_quant"] = reference.comfy_quant(format="nvfp4", num_experts=2)
        twin[f"{name}.weight"] = torch.stack(values)
        quantized[f"{name}.bias"] = twin[f"{name}.bias"] = torch.randn(2, outputs) / 10
    ours = gpt_oss.GptOssExperts(config, dtype=dtype, ops=operations(Options("exact"), torch.device("cpu")))
    stock = gpt_oss.GptOssExperts(config, ops=comfy.ops.mixed_precision_ops({}, torch.float32))
    ours.load_state_dict(quantized, strict=False)
    stock.load_state_dict(twin, strict=False)
    x, routing = torch.randn(3, 128), (torch.tensor([[0, 1]] * 3), torch.full((3, 2), 0.5))
    assert relative_error(ours(x.to(dtype), *routing), stock(x, *routing)) < 10 * torch.finfo(dtype).eps
