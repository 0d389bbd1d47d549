"""Each kind of Wan model, through our loader, against its float twin in the wrapper's own loader."""

import pytest
import torch

from support import models, reference, wan_variants
from support.reference import WRITERS, quantize_state, relative_error
from support.server import PromptFailed, node
from support.wan_variants import matrices
from support.wrapper import (
    I2V_EMBEDS,
    VACE_EMBEDS,
    add_pair,
    our_loader,
    randn,
    sample_and_look,
    sampler,
    short_graph,
    stock_loader,
    sweep,
    value,
    wrapper_graph,
)

TOLERANCE = 1e-4


def check_against_twin(server, files, expected_calls, ours=None, theirs=None, **graph):
    expected, _ = server.sample(short_graph(stock_loader(files[1], **theirs or {}), **graph))
    latent, calls, state = sample_and_look(server, short_graph(our_loader(files[0], **ours or {}), **graph))
    assert relative_error(latent, expected) < TOLERANCE
    assert calls == expected_calls
    return latent, state


def test_a_whole_mixed_model_beside_the_stock_loader(wrapper_server):
    quantized, twin = add_pair(wrapper_server, "whole", models.wan(**models.WRAPPER_WAN))
    before, _ = wrapper_server.sample(wrapper_graph(stock_loader(twin)))
    logged = len(wrapper_server.log)

    both = wrapper_graph(our_loader(quantized))
    ours, calls = wrapper_server.sample(both)
    assert relative_error(ours, before) < TOLERANCE
    assert sum(calls.values()) == 30 * 10 * 2
    assert wrapper_server.log[logged:].count("quantloader: whole.safetensors") == 1

    # Naming a default makes the stock loader run again, now that ours has.
    both |= {"stock": stock_loader(twin, attention_mode="sdpa"), "second": sampler("stock")}
    after, calls = wrapper_server.sample(both, latent=("second", 0))
    assert torch.equal(after, before) and not calls


@pytest.mark.parametrize(
    "writer", sweep([*WRITERS.values(), reference.plain_fp8, reference.smoothed_nvfp4], reference.plain_fp8)
)
def test_every_layer_in_one_format(wrapper_server, writer):
    state = wan_variants.t2v()
    files = add_pair(wrapper_server, f"all-{writer.__name__}", state, [writer], matrices(state))
    check_against_twin(wrapper_server, files, 2 * len(matrices(state)))


@pytest.mark.parametrize("writer", sweep([reference.comfy_nvfp4, reference.comfy_mxfp8], reference.comfy_nvfp4))
def test_padded_weights_do_not_size_the_model(wrapper_server, writer):
    files = add_pair(wrapper_server, f"padded-{writer.__name__}", wan_variants.t2v(dim=72, ffn=40), [writer])
    _, state = check_against_twin(wrapper_server, files, 40)
    shapes = {layer["name"]: layer["shape"] for layer in state["report"]["layers"]}
    assert shapes["blocks.1.self_attn.k"] == [72, 72] and shapes["blocks.1.ffn.2"] == [72, 40]


@pytest.mark.parametrize("precision", sweep(["bf16", "fp16", "fp16_fast"], "bf16"))
def test_16_bit_base_precision_is_as_close_to_float32_as_the_twin_is(wrapper_server, precision):
    limit = 2e-2 if precision == "bf16" else 3e-3
    quantized, twin = add_pair(wrapper_server, "precision", wan_variants.t2v())
    exact, _ = wrapper_server.sample(short_graph(stock_loader(twin)))
    stock, _ = wrapper_server.sample(short_graph(stock_loader(twin, base_precision=precision)))
    ours, calls = wrapper_server.sample(short_graph(our_loader(quantized, base_precision=precision)))
    assert 1e-5 < relative_error(ours, exact) < min(limit, 1.5 * relative_error(stock, exact))
    assert sum(calls.values()) == 40


def test_i2v_on_the_main_device(wrapper_server):
    state = wan_variants.i2v()
    files = add_pair(wrapper_server, "i2v", state, layers=matrices(state))
    on_main = {"load_device": "main_device"}
    check_against_twin(wrapper_server, files, 2 * len(matrices(state)), on_main, embeds=I2V_EMBEDS)


@pytest.mark.release
def test_5b(wrapper_server):
    """The wrapper knows it by its width of 3072. One block, widened from a small one, keeps it cheap."""
    state = {}
    for key, tensor in wan_variants.t2v(blocks=1, channels=48, out_channels=48).items():
        repeats = [16 if size in (192, 6 * 192) else 1 for size in tensor.shape]
        if key.startswith("head.head"):  # Its 192 outputs are 4 x 48 channels.
            repeats[0] = 1
        wide = tensor.repeat(repeats) / (repeats[1] if tensor.dim() == 2 else 1)
        state[key] = wide.bfloat16()
    layers = ["blocks.0.self_attn.k", "blocks.0.self_attn.o", "blocks.0.ffn.2"]
    state |= {f"{name}.weight": state[f"{name}.weight"].float() for name in layers}
    files = add_pair(wrapper_server, "5b", state, [reference.comfy_nvfp4, reference.musubi_block], layers)
    del state
    latent, _ = check_against_twin(wrapper_server, files, 6, blocks=1)
    assert latent.shape[1] == 48


def test_animate_with_renamed_fusers_and_weights_that_are_not_linear_layers(wrapper_server):
    state = wan_variants.animate()
    encoder = [name for name in matrices(state) if name.startswith("motion_encoder")]
    writers = [reference.smoothed_nvfp4, reference.comfy_fp8]
    quantized, twin = quantize_state(state, writers, [name for name in matrices(state) if "direction" not in name])
    # The stock loader misses the fusers of a file with this prefix.
    prefixed = {f"model.diffusion_model.{key}": tensor for key, tensor in quantized.items()}
    files = [wrapper_server.add_model(f"animate-{n}.safetensors", s) for n, s in (("ours", prefixed), ("twin", twin))]
    embeds = I2V_EMBEDS | {"pose_latents": randn(1, 16, 1, 8, 8), "face_pixels": randn(1, 3, 1, 512, 512)}

    _, seen = check_against_twin(
        wrapper_server, files, 2 * (len(matrices(state)) - len(encoder)), blocks=6, embeds=embeds
    )

    formats = {layer["name"]: layer["format"] for layer in seen["report"]["layers"]}
    assert {formats[f"blocks.5.fuser_block.{name}"] for name in ("linear1_kv", "linear1_q")} == {"nvfp4", "fp8-tensor"}
    assert formats["motion_encoder.enc.fc.4"] == "unquantized"
    (warning,) = seen["report"]["warnings"]
    assert "5 of the quantized weights" in warning["message"] and "motion_encoder.enc.fc.0" in warning["message"]


@pytest.mark.parametrize("main_is_quantized", sweep([True, False], False))
def test_vace_in_another_format_than_the_main_model(wrapper_server, main_is_quantized):
    main = add_pair(wrapper_server, "vace-main", wan_variants.t2v(), [reference.musubi_block])
    extra = add_pair(wrapper_server, "vace", wan_variants.vace(), [reference.smoothed_nvfp4])
    nodes = {f"extra{n}": node("WanVideoExtraModelSelect", extra_model=name) for n, name in enumerate(extra)}
    ours, theirs = ({"extra_model": [name, 0]} for name in nodes)
    files, calls = (main, 2 * 32) if main_is_quantized else ((main[1], main[1]), 2 * 12)
    _, state = check_against_twin(wrapper_server, files, calls, ours, theirs, embeds=VACE_EMBEDS, nodes=nodes)
    assert state["report"]["formats"]["nvfp4"] == 12


def test_quantized_multitalk_leaves_its_shared_module_to_the_stock_loader(wrapper_server):
    main, main_twin = add_pair(wrapper_server, "talk-main", wan_variants.i2v())
    state = wan_variants.multitalk()
    talk, talk_twin = add_pair(wrapper_server, "talk", state, [reference.comfy_mxfp8], matrices(state))
    audio = {"audio": value({"audio_features": [randn(5, 12, 768)], "audio_stride": 1})}

    def graph(loader, name, module):
        nodes = audio | {"talk": node("MultiTalkModelLoader", model=module)}
        loading = loader(name, multitalk_model=["talk", 0])
        return short_graph(loading, embeds=I2V_EMBEDS, nodes=nodes, multitalk_embeds=["audio", 0])

    expected, _ = wrapper_server.sample(graph(stock_loader, main_twin, talk_twin))
    latent, calls = wrapper_server.sample(graph(our_loader, main, talk))
    assert relative_error(latent, expected) < TOLERANCE
    assert sum(calls.values()) == 2 * (24 + len(matrices(state)))
    # One MultiTalk node feeds ours and then the stock loader.
    wrapper_server.sample(graph(our_loader, main, talk_twin))
    assert torch.equal(wrapper_server.sample(graph(stock_loader, main_twin, talk_twin))[0], expected)


def test_fantasy_talking_and_portrait_add_their_layers(wrapper_server):
    files = add_pair(wrapper_server, "fantasy", wan_variants.i2v())
    parts = [f"blocks.{index}.cross_attn.{{}}{part}_proj.weight" for index in range(2) for part in "kv"]
    talking = {key.format(""): randn(192, 16) for key in parts} | {"proj_model.proj.weight": randn(16, 8)}
    portrait = {"ip_adapter." + key.format("ip_adapter_single_stream_"): randn(192, 16) for key in parts}
    nodes = {
        "talking": value({"sd": talking}),
        "portrait": value({"sd": portrait}),
        "audio": value({"audio_proj": randn(1, 2, 4, 16), "audio_scale": 0.2, "audio_cfg_scale": 1.0}),
    }
    face = {"adapter_proj": randn(1, 2, 4, 16), "strength": 0.2, "start_percent": 0.0, "end_percent": 1.0}
    addons = {"fantasytalking_model": ["talking", 0], "fantasyportrait_model": ["portrait", 0]}
    graph = {"embeds": I2V_EMBEDS | {"portrait_embeds": face}, "nodes": nodes, "fantasytalking_embeds": ["audio", 0]}
    latent, _ = check_against_twin(wrapper_server, files, 2 * 24, addons, addons, **graph)
    plain, _ = wrapper_server.sample(short_graph(our_loader(files[0]), embeds=I2V_EMBEDS))
    assert relative_error(latent, plain) > 0.01


@pytest.mark.release
def test_high_and_low_noise_models_in_one_graph(wrapper_server):
    high = add_pair(wrapper_server, "high", wan_variants.t2v(), [reference.comfy_nvfp4])
    low = add_pair(wrapper_server, "low", wan_variants.t2v(seed=7), [reference.deepseek_tiles])

    def sample(loader, index):
        second = {
            "low": loader(low[index]),
            "low_model": node("ProbeWanFirstBlocks", model=["low", 0], blocks=2),
            "finish": sampler("low_model", steps=4, start_step=2, samples=["sampler", 0], force_offload=False),
        }
        graph = short_graph(loader(high[index]), nodes=second, steps=4, end_step=2, force_offload=False)
        return wrapper_server.sample(graph, latent=("finish", 0))

    expected, _ = sample(stock_loader, 1)
    for _ in range(2):
        latent, calls = sample(our_loader, 0)
        assert relative_error(latent, expected) < TOLERANCE
        assert sum(calls.values()) == 4 * 20


def test_an_unquantized_file_runs_as_in_the_stock_loader(wrapper_server):
    state = wan_variants.t2v()
    name = wrapper_server.add_model("float.safetensors", state)
    lora = wrapper_server.add_model("float-lora.safetensors", models.lora(state, 0.05), "loras")
    nodes = {"lora": node("WanVideoLoraSelect", lora=lora, strength=1.0, merge_loras=False)}
    stock, ours = (
        wrapper_server.sample(short_graph(loader(name, lora=["lora", 0], base_precision="bf16"), nodes=nodes))
        for loader in (stock_loader, our_loader)
    )
    assert torch.equal(ours[0], stock[0]) and not ours[1]


def int8(weight):
    scale = weight.abs().max() / 127
    codes = (weight / scale).round().to(torch.int8)
    declaration = reference.comfy_quant(format="int8_tensorwise")
    return {"weight": codes, "weight_scale": scale, "comfy_quant": declaration}, codes * scale


@pytest.mark.release
def test_int8_layers_keep_kitchens_kernel_and_take_loras(wrapper_server):
    state = wan_variants.t2v()
    name, twin = add_pair(wrapper_server, "with-int8", state, [reference.comfy_fp8, int8])
    lora = wrapper_server.add_model("with-int8.safetensors", models.lora(state, 0.3), "loras")
    nodes = {"lora": node("WanVideoLoraSelect", lora=lora, strength=1.0, merge_loras=False)}
    expected, _ = wrapper_server.sample(short_graph(stock_loader(twin, lora=["lora", 0]), nodes=nodes))
    for lora_mode in ("side-branch", "side-branch", "merge"):
        graph = short_graph(our_loader(name, lora=["lora", 0], lora_mode=lora_mode), nodes=nodes)
        latent, calls, seen = sample_and_look(wrapper_server, graph)
        assert relative_error(latent, expected) < (0.03 if lora_mode == "merge" else 0.01)
        assert calls == 20 and seen["packed"] == 20


def test_quantizing_while_loading(wrapper_server):
    name = wrapper_server.add_model("to-quantize.safetensors", wan_variants.t2v())
    vace = wrapper_server.add_model("to-quantize-vace.safetensors", wan_variants.vace())
    graph = {"embeds": VACE_EMBEDS, "nodes": {"vace": node("WanVideoVACEModelSelect", vace_model=vace)}}
    expected, _ = wrapper_server.sample(short_graph(stock_loader(name, extra_model=["vace", 0]), **graph))
    loader = our_loader(name, extra_model=["vace", 0], quantize="fp8-channel")
    latent, calls, seen = sample_and_look(wrapper_server, short_graph(loader, **graph))
    assert any(
        layer["name"].startswith("vace") and layer["format"] == "fp8-channel" for layer in seen["report"]["layers"]
    )
    assert 1e-4 < relative_error(latent, expected) < 0.05
    assert calls == 2 * seen["report"]["formats"]["fp8-channel"] > 0


def test_inputs_are_the_stock_loaders_in_its_order(wrapper_server):
    stock, ours = (
        wrapper_server.request(f"/object_info/{name}")[name]
        for name in ("WanVideoModelLoader", "QuantLoaderWanVideoModel")
    )
    assert ours["output"] == stock["output"]
    for group in ("required", "optional"):
        names = [name for name in stock["input_order"][group] if name != "quantization"]
        assert ours["input_order"][group][: len(names)] == names
        for name in set(names) - {"model"}:
            kind, *settings = stock["input"][group][name]
            our_kind, our_settings = ours["input"][group][name]
            assert our_settings.get("options", our_kind) == kind
            assert our_settings.get("default") == (settings[0].get("default") if settings else None)


def test_refusals_give_the_reason(wrapper_server):
    state = wan_variants.t2v()
    quantized, _ = add_pair(wrapper_server, "refused", state)
    nodes = {"vram": node("WanVideoVRAMManagement", offload_percent=1.0)}
    with pytest.raises(PromptFailed, match="Disconnect vram_management_args and use WanVideo Block Swap"):
        wrapper_server.sample(short_graph(our_loader(quantized, vram_management_args=["vram", 0]), nodes=nodes))
    scaled = {"proj_model.proj.weight": randn(8, 8), "blocks.0.cross_attn.k_proj.scale_weight": randn(1)}
    loader = our_loader(quantized, fantasytalking_model=["addon", 0])
    with pytest.raises(PromptFailed, match=r"add-on .* scaled FP8 weights .*k_proj"):
        wrapper_server.sample(short_graph(loader, nodes={"addon": value({"sd": scaled})}))
    with pytest.raises(PromptFailed, match=r"refused\.safetensors.*needs the tensor blocks\.2\."):
        wrapper_server.sample(short_graph(our_loader(quantized), blocks=3))


def test_a_file_that_is_written_over_during_the_run_stops_it(wrapper_server):
    name = wrapper_server.add_model("touched.safetensors", quantize_state(wan_variants.t2v(1))[0])
    with pytest.raises(PromptFailed, match="written over"):
        wrapper_server.sample(short_graph(our_loader(name), node("ProbeWanTouchFile"), blocks=1, steps=1))


def test_what_finds_no_place_in_the_model_fails_the_load_or_is_named(wrapper_server):
    state, square = wan_variants.t2v(1), torch.eye(192)

    def sample(name, added, layers=(), **options):
        quantized, _ = quantize_state(state | added, [reference.comfy_fp8], [*reference.block_layers(state), *layers])
        loader = our_loader(wrapper_server.add_model(f"{name}.safetensors", quantized), **options)
        return sample_and_look(wrapper_server, short_graph(loader, blocks=1, steps=1))

    for name in ("second_head.proj", "blocks.0.self_attn.gate"):
        with pytest.raises(PromptFailed, match=f"layer {name}: .* no place for {name}.weight"):
            sample(name, {f"{name}.weight": square}, [name])
    with pytest.raises(PromptFailed, match=r"layer adapter: .* no place for adapter\.weight"):
        sample("float-layer", {"adapter.weight": square})
    with pytest.raises(PromptFailed, match=r"layer head\.head: .* no place for head\.head\.rotation"):
        sample("beside-a-layer", {"head.head.rotation": square})

    markers = {"model_type.Wan2_1": torch.zeros(1), "vae.conv1.weight": square.clone()}
    latent, _, seen = sample("with-more", markers | {"img_emb.emb_pos": square})
    (warning,) = seen["report"]["warnings"]
    assert "no place for img_emb.emb_pos, which" in warning["message"]
    assert relative_error(latent, sample("bare", {})[0]) < 1e-5


def test_an_extra_model_replaces_a_layer_with_all_its_corrections(wrapper_server):
    built_in = wan_variants.t2v() | wan_variants.vace()
    files = add_pair(wrapper_server, "with-vace", built_in, [reference.smoothed_nvfp4])
    extra = add_pair(wrapper_server, "other-vace", wan_variants.vace(), [reference.comfy_fp8])
    nodes = {f"extra{n}": node("WanVideoExtraModelSelect", extra_model=name) for n, name in enumerate(extra)}
    ours, theirs = ({"extra_model": [name, 0]} for name in nodes)
    check_against_twin(wrapper_server, files, 2 * 32, ours, theirs, embeds=VACE_EMBEDS, nodes=nodes)


PRUNED = {key: value for key, value in wan_variants.t2v(3).items() if not key.startswith("blocks.1.")}


@pytest.mark.parametrize(
    ("kind", "tensors", "message"),
    [
        ("lora", models.lora(wan_variants.t2v(1)), "It is a LoRA.* Move it to the loras folder"),
        ("vae", {"decoder.conv_in.weight": torch.ones(4, 4, 3, 3)}, "Pick a diffusion model, not a LoRA, VAE"),
        ("encoder", models.clip_l(), "It is a text encoder.* goes in text_encoders"),
        ("pruned", PRUNED, "lacks blocks.1, .* use Load FP8/NVFP4 Model"),
        ("flux", models.flux(), "not a Wan model.* use Load FP8/NVFP4 Model"),
        ("vace", wan_variants.vace(), "an add-on such as VACE.* connect this file to extra_model"),
    ],
    ids=lambda each: each if isinstance(each, str) and " " not in each else "",
)
def test_a_file_that_is_no_wan_model_is_refused_with_a_remedy(wrapper_server, kind, tensors, message):
    name = wrapper_server.add_model(f"no-wan-{kind}.safetensors", tensors)
    with pytest.raises(PromptFailed, match=f"{name}: .*{message}"):
        wrapper_server.sample(short_graph(our_loader(name)))


def test_a_file_that_is_written_over_is_loaded_again(wrapper_server):
    name, _ = add_pair(wrapper_server, "written-over", wan_variants.t2v(1))
    other, twin = add_pair(wrapper_server, "written-instead", wan_variants.t2v(1, seed=1))
    expected, _ = wrapper_server.sample(short_graph(stock_loader(twin), blocks=1))
    graph, folder = short_graph(our_loader(name), blocks=1), wrapper_server.base / "models" / "diffusion_models"
    assert relative_error(wrapper_server.sample(graph)[0], expected) > 0.01
    with open(folder / name, "r+b") as file:
        file.write((folder / other).read_bytes())
    assert relative_error(wrapper_server.sample(graph)[0], expected) < 1e-4
