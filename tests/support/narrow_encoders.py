"""The encoders of `encoder_table.py`, narrowed: their files, their float twins, and a run through each part."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import comfy.ops
import comfy.sd
import pytest
import torch
from comfy import clip_model, sd1_clip
from comfy.ldm.minimax_music import ar
from comfy.text_encoders import ace15, bert, gemma4, gpt_oss, jina_clip_2, llama, lt, qwen35, qwen_vl, sa3, t5

from quantloader.hosts.comfyui.loading import load_text_encoder
from quantloader.loaders.options import Options

from .encoder_table import WIDTH
from .models import Builder
from .native_product import write
from .reference import relative_error

TOKENS = list(range(10, 42))
WEIGHTED_TOKENS = [[(token, 1.0) for token in TOKENS]]

_WIDTHS = (
    "hidden_size intermediate_size vocab_size projection_dim d_model d_ff output_proj_dims mm_embed_dim "
    "position_embedding_size num_position_embeddings global_head_dim decoder_intermediate_size audio_vocab_size"
)
_SIZES = dict.fromkeys(_WIDTHS.split(), WIDTH) | {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "depth", "num_attention_heads", "num_heads"), 2),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads"), 2),
    **{"d_kv": 128, "head_dim": 128, "num_local_experts": 4, "deepstack_visual_indexes": [0], "suppress_tokens": []},
    **{"image_size": 28, "mm_tokens_per_image": 4, "decoder_num_layers": 1, "audio_num_codebooks": 3},
}
# The classes that take a config, with the sizes that are particular to each.
_CONFIGURED = {
    clip_model.CLIPTextModel: {"num_hidden_layers": 3, "max_position_embeddings": len(TOKENS)},
    t5.T5: {},
    bert.BertModel: {},
    jina_clip_2.XLMRobertaModel_: {},
    sa3.T5GemmaBody: {},
    llama.Llama2_: {},
    gpt_oss.GptOssModel: {},
    gemma4.Gemma4Transformer: {"sliding_attention": [512, False], "hidden_size_per_layer_input": 64},
    qwen35.Qwen35Transformer: {"layer_types": ["linear_attention", "full_attention"], "head_dim": 256},
    qwen35.Qwen35VisionModel: {},
    ar.RVQDepthDecoder: {},
}


def _narrow(config, sizes):
    """In place, since the model's other parts read it too."""
    if isinstance(config, dict):
        config.update({key: size for key, size in sizes.items() if key in config})
        return
    if isinstance(config, llama.Qwen3_06B_ACE15_Config):  # ComfyUI tells it from its partner by its width.
        sizes = sizes | {"hidden_size": config.hidden_size}
    if getattr(config, "num_kv_shared_layers", 0):
        sizes = sizes | {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    for key, size in sizes.items():
        if getattr(config, key, None):
            setattr(config, key, size)
    for key in ("vision_config", "audio_config"):
        if tower := getattr(config, key, None):
            setattr(config, key, dict(tower))
            _narrow(getattr(config, key), _SIZES | {"num_hidden_layers": 1})


def narrow_all(patch):
    """From now on, ComfyUI builds every text encoder narrow and shallow, in float32."""

    def narrowing(build, sizes):
        def narrowed(self, config, *args, **kwargs):
            _narrow(config, _SIZES | sizes)
            build(self, config, *args, **kwargs)

        return narrowed

    patch.setattr(comfy.sd.model_management.args, "fp32_text_enc", True)  # Or stock rounds a twin's weights.
    for built, sizes in _CONFIGURED.items():
        patch.setattr(built, "__init__", narrowing(built.__init__, sizes))
    patch.setattr(clip_model, "CLIPEmbeddings", partial(clip_model.CLIPEmbeddings, vocab_size=WIDTH))
    tower, build_tower = qwen_vl.Qwen2VLVisionTransformer, qwen_vl.Qwen2VLVisionTransformer.__init__
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_heads": 2, "num_layers": 1}
    patch.setattr(tower, "__init__", lambda self, **options: build_tower(self, **options | sizes))

    build_music = narrowing(ar.MiniMaxMusic3AR.__init__, {})

    def music(self, config, dtype, *args):  # Its own dtype is bfloat16, which would round the twin's weights.
        build_music(self, config, torch.float32, *args)

    patch.setattr(ar.MiniMaxMusic3AR, "__init__", music)
    patch.setattr(ar, "AUDIO_CODE_OFFSET", 128)
    patch.setattr(ar, "C0_VOCAB_SIZE", 127)
    patch.setattr(ar, "SPECIAL_TOKEN_IDS", {"<|audio_cfg|>": 8, "<|audio_end|>": 9})


@contextmanager
def detected_as(encoder):
    """ComfyUI knows a file by its published sizes. It also gets no tokenizer, since many are not in its tree."""
    kinds = [comfy.sd.TEModel.__members__.get(kind) for kind in encoder.kinds.split()]
    load, build = comfy.sd.load_text_encoder_state_dicts, comfy.sd.CLIP.__init__

    def load_as_kinds(states, **options):
        patch.setattr(comfy.sd, "detect_te_model", lambda state: kinds[list(map(id, states)).index(id(state))])
        return load(states, **options)

    def build_without_tokenizer(self, target=None, *args, **options):
        if target is not None:
            target.tokenizer = lambda **_: None
        build(self, target, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comfy.sd, "detect_te_model", lambda _: kinds[0])
        patch.setattr(comfy.sd, "load_text_encoder_state_dicts", load_as_kinds)
        patch.setattr(comfy.sd.CLIP, "__init__", build_without_tokenizer)
        yield


def load_stock(encoder, states):
    family = comfy.sd.CLIPType[encoder.family.upper()]
    return comfy.sd.load_text_encoder_state_dicts([dict(state) for state in states], clip_type=family)


def _parts(model):
    return [each for each in model.modules() if isinstance(each, sd1_clip.SDClipModel | gpt_oss.LensGptOssClipModel)]


def _empty_state(module):
    shapes = {
        f"{name}.weight": each._orig_shape for name, each in module.named_modules() if hasattr(each, "_orig_shape")
    }
    state = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    state |= {key: value for key, value in module.named_buffers() if key.endswith("layer_scalar")}
    return state | dict(module.named_parameters())


def clip_target(encoder):
    """What ComfyUI's `CLIP` builds the encoder from."""
    signs = [{} for _ in encoder.kinds.split()[1:]] + [encoder.signs]
    with detected_as(encoder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(comfy.sd, "CLIP", lambda target, **_: SimpleNamespace(target=target))
        return load_stock(encoder, signs).target


def empty_files(encoder):
    """The state dict of each file, under ComfyUI's own names and with no values."""
    target = clip_target(encoder)
    options = {"custom_operations": comfy.ops.mixed_precision_ops()}
    with torch.device("meta"):
        model = target.clip(device="meta", dtype=torch.float32, model_options=options, **target.params)
    states = [_empty_state(part.transformer) for part in _parts(model)] or [_empty_state(model)]
    states += [{} for _ in encoder.kinds.split()[len(states) :]]
    if isinstance(model, lt.LTXAVTEModel):
        for key, like in _empty_state(model).items():
            if key.startswith("text_embedding_projection."):
                states[-1][key.replace("projection.weight", "projection.aggregate_embed.weight")] = like
    return states


def named(encoder, states):
    states = [encoder.names(states[0]), *states[1:]]
    return [*states[:-1], encoder.signs | states[-1]]


def filled(empty, seed=0):
    file = Builder(seed)
    for key, like in empty.items():
        if like.dim() > 1:
            file.tensor(key, *like.shape, std=0.5 * like[0].numel() ** -0.5)
        else:
            file.tensor(key, like.shape, std=0.05, mean=0.5 * key.endswith(("weight", "scalar")))
    return file.state


def files(encoder):
    """The state dict of each file, with seeded values."""
    return named(encoder, [filled(empty, seed) for seed, empty in enumerate(empty_files(encoder))])


def load_ours(encoder, paths):
    with detected_as(encoder):
        return load_text_encoder(list(map(str, paths)), encoder.family, False, Options(matmul="exact"))


def write_files(folder, encoder, format):
    """Gives their paths, their float twin, and the keys of its linear layers that they have quantized."""
    written = [write(folder / str(index), state, format) for index, state in enumerate(files(encoder))]
    with detected_as(encoder):
        twin = load_stock(encoder, [values for _, values, _ in written])
    rows = {tuple(values[key][0].tolist()) for _, values, keys in written for key in keys}
    layers = {name: each for name, each in twin.cond_stage_model.named_modules() if hasattr(each, "in_features")}
    keys = {f"{name}.weight" for name, each in layers.items() if tuple(each.weight[0].flatten().tolist()) in rows}
    return [path for path, _, _ in written], twin, keys


def lora_for(twin):
    """A file with a LoRA on every matrix, about a tenth of it in size."""
    lora = Builder()
    for key, weight in twin.cond_stage_model.state_dict().items():
        if key.endswith(".weight") and weight.dim() == 2:
            name = f"text_encoders.{key.removesuffix('.weight')}"
            lora.tensor(f"{name}.lora_up.weight", len(weight), 2, std=weight.shape[1] ** -0.5 / 28)
            lora.tensor(f"{name}.lora_down.weight", 2, weight.shape[1])
    return lora.state


def _run_towers(transformer):
    noise = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    inputs = {"image": noise(1, 48, 48, 3)}
    if hasattr(transformer, "audio_projector"):
        inputs["audio"] = noise(1, 16, 128 if hasattr(transformer, "audio_model") else WIDTH)
    for kind, data in inputs.items():
        embedded, extra = transformer.preprocess_embed({"type": kind, "data": data}, "cpu")
        yield kind, embedded
        if isinstance(extra, dict):
            yield "deepstack", torch.cat(extra["deepstack"])


def _run_part(part, prompt_only):
    if isinstance(part, gpt_oss.LensGptOssClipModel):
        yield "text", part.transformer(torch.tensor([TOKENS]), capture_layers=[1])["hidden_states"][0]
        return
    layer, part.layer = part.layer, "last"  # The blocks that it taps are not there.
    text, pooled, *_ = part([TOKENS])
    part.layer, transformer = layer, part.transformer
    yield "text", text
    if pooled is not None and pooled.any():
        yield "pooled", pooled
    if prompt_only:
        return
    if isinstance(transformer, llama.Qwen3_2B_ACE15_lm):
        yield "audio logits", torch.cat(ace15._audio_logits(transformer.model, text, 64, 200, 9), dim=1)
    if hasattr(transformer, "logits"):
        yield "logits", transformer.logits(text)
    if hasattr(transformer, "preprocess_embed"):
        yield from _run_towers(transformer)


def run(clip, prompt_only=False):
    """By name, what each part gives for a prompt, a picture and a sound, and its logits for the next token."""
    clip.load_model(dict.fromkeys(("gemma3_12b", "gemma4"), WEIGHTED_TOKENS))  # LTX reckons its memory from these.
    model, results = clip.cond_stage_model, {}
    for index, part in enumerate(_parts(model)):
        results |= {f"{kind} {index}": result for kind, result in _run_part(part, prompt_only)}
    if isinstance(model, lt.LTXAVTEModel):
        results["projected"] = clip.encode_from_tokens({model.text_encoder_key: WEIGHTED_TOKENS})
    if isinstance(model, ar.MiniMaxMusic3AR):
        settings = {"seed": 0, "max_audio_frames": 1, "cfg_scale": 1.5, "top_k": 1}
        results["frames"] = clip.encode_from_tokens({"minimax_music3": WEIGHTED_TOKENS} | settings)
    return results


def assert_close(results, expected, tolerance):
    assert results.keys() == expected.keys()
    errors = {name: relative_error(results[name], expected[name]) for name in expected}
    assert all(error < tolerance for error in errors.values()), errors
