"""Every text encoder of ComfyUI, under each set of names that it accepts. `narrow_encoders.py` builds them."""

import re
from dataclasses import dataclass, field

import torch
from comfy.diffusers_convert import convert_text_enc_state_dict_v20

WIDTH = 256  # The least that every format takes.


def renamed(prefixes):
    def rename(key):
        return next((new + key.removeprefix(old) for old, new in prefixes.items() if key.startswith(old)), key)

    return lambda state: {rename(key): value for key, value in state.items()}


def with_copies(prefixes):
    """Adds parts that ComfyUI does not build, made from those under some prefixes."""
    return lambda state: renamed(prefixes)(state) | state


def without(pattern):
    return lambda state: {key: value for key, value in state.items() if not re.search(pattern, key)}


def open_clip(state):
    named = convert_text_enc_state_dict_v20({f"clip_g.transformer.{key}": each for key, each in state.items()})
    return {key.removeprefix("clip_g."): value for key, value in named.items()}


def old_projection(state):
    return without("^text_projection")(state) | {"text_projection": state["text_projection.weight"].t()}


BARE_HEAD = renamed({"model.lm_head.": "lm_head."})
SPARE_HEAD = with_copies({"model.embed_tokens.": "lm_head."})
NESTED = renamed({"model.lm_head.": "lm_head.", "model.": "model.language_model.", "visual.": "model.visual."})
NESTED_TOWER = renamed({"visual.": "model.visual."})
WITH_DECODER = with_copies({"encoder.": "decoder.", "shared.": "encoder.embed_tokens."})
WITH_TOWER = with_copies({"text_model.": "vision_model.", "text_projection.": "visual_projection."})
# Gemma 4's last blocks use the keys and values of earlier ones.
NO_SHARED_KV = without(r"^model\.layers\.[23]\.self_attn\.(k_proj|v_proj|k_norm)\.")

_SPIECE = {"spiece_model": torch.zeros(1, dtype=torch.uint8)}
_MUSIC = {"model.audio_decoder.projection.weight": torch.empty(0)}
_MERGED = {
    f"model.{stack}layers.0.{layer}.weight": torch.empty(0)
    for stack in ("", "audio_decoder.")
    for layer in ("self_attn.qkv_proj", "mlp.gate_up_proj")
}
_PROJECTION = {"text_embedding_projection.aggregate_embed.weight": torch.empty(WIDTH)}
_PROJECTIONS = {
    f"text_embedding_projection.{kind}_aggregate_embed.{suffix}": torch.empty(WIDTH)
    for kind in ("video", "audio")
    for suffix in ("weight", "bias")
}


@dataclass
class Encoder:
    kinds: str  # For each file, its member of `TEModel`, or "-" if it has none.
    family: str  # The loader's `type`.
    names: object = dict  # From ComfyUI's own names to those of the first file.
    signs: dict = field(default_factory=dict)  # What else in the last file decides which model ComfyUI builds.


ENCODERS = {
    "CLIP-L": Encoder("CLIP_L", "stable_diffusion"),
    "CLIP-L, OpenCLIP's names": Encoder("CLIP_L", "stable_diffusion", open_clip),
    "CLIP-L, with its vision tower": Encoder("CLIP_L", "sd3", WITH_TOWER),
    "CLIP-H": Encoder("CLIP_H", "stable_diffusion"),
    "CLIP-H, OpenCLIP's names": Encoder("CLIP_H", "stable_diffusion", open_clip),
    "CLIP-G": Encoder("CLIP_G", "stable_cascade"),
    "CLIP-G, OpenCLIP's names": Encoder("CLIP_G", "stable_diffusion", open_clip),
    "CLIP-G, as CLIPSave once wrote it": Encoder("CLIP_G", "stable_diffusion", old_projection),
    "T5 XXL": Encoder("T5_XXL", "ltxv"),
    "T5 XXL, with its decoder": Encoder("T5_XXL", "chroma", WITH_DECODER),
    "T5 XXL 1.0": Encoder("T5_XXL_OLD", "cosmos"),
    "umT5 XXL": Encoder("T5_XXL", "wan", signs=_SPIECE),
    "Pile T5 XL": Encoder("T5_XL", "stable_diffusion"),
    "T5 base": Encoder("T5_BASE", "stable_audio"),
    "umT5 base": Encoder("T5_BASE", "ace", signs=_SPIECE),
    "T5Gemma": Encoder("T5_GEMMA", "stable_audio"),
    "Jina CLIP 2": Encoder("JINA_CLIP_2", "newbie"),
    "Llama 3": Encoder("LLAMA3_8", "hidream", SPARE_HEAD),
    "Mistral 3": Encoder("MISTRAL3_24B", "flux2", SPARE_HEAD),
    "Mistral 3, pruned": Encoder("MISTRAL3_24B_PRUNED_FLUX2", "flux2"),
    "Ministral 3": Encoder("MINISTRAL_3_3B", "flux2"),
    "GPT-OSS": Encoder("GPT_OSS_20B", "lens"),
    "Gemma 2": Encoder("GEMMA_2_2B", "lumina2"),
    "Gemma 3 4B": Encoder("GEMMA_3_4B", "lumina2"),
    "Gemma 3 4B with vision": Encoder("GEMMA_3_4B_VISION", "lumina2"),
    "Gemma 3 12B": Encoder("GEMMA_3_12B", "ltxv"),
    "Gemma 4 E2B": Encoder("GEMMA_4_E2B", "stable_diffusion"),
    "Gemma 4 E4B": Encoder("GEMMA_4_E4B", "stable_diffusion"),
    "Gemma 4 E4B, without its idle layers": Encoder("GEMMA_4_E4B", "stable_diffusion", NO_SHARED_KV),
    "Gemma 4 12B": Encoder("GEMMA_4_12B", "stable_diffusion"),
    "Gemma 4 12B, with LTX's projections": Encoder("GEMMA_4_12B", "ltxv", signs=_PROJECTIONS),
    "Gemma 4 31B": Encoder("GEMMA_4_31B", "stable_diffusion"),
    "Qwen2.5 3B": Encoder("QWEN25_3B", "omnigen2"),
    "Qwen2.5-VL 7B": Encoder("QWEN25_7B", "qwen_image", SPARE_HEAD),
    "Qwen3 0.6B": Encoder("QWEN3_06B", "stable_diffusion", SPARE_HEAD),
    "Qwen3 2B": Encoder("QWEN3_2B", "ovis"),
    "Qwen3 4B": Encoder("QWEN3_4B", "lumina2"),
    "Qwen3 8B": Encoder("QWEN3_8B", "ideogram4"),
    "Qwen3 8B, transformers' names": Encoder("QWEN3_8B", "flux2", BARE_HEAD),
    "Qwen3-VL 4B": Encoder("QWEN3VL_4B", "krea2", NESTED_TOWER),
    "Qwen3-VL 4B, transformers' names": Encoder("QWEN3VL_4B", "stable_diffusion", NESTED),
    "Qwen3-VL 8B": Encoder("QWEN3VL_8B", "joyimage", NESTED_TOWER),
    "Qwen3-VL 8B, transformers' names": Encoder("QWEN3VL_8B", "boogu", NESTED),
    "Qwen3-VL 32B": Encoder("QWEN3VL_32B", "minimax"),
    **{f"Qwen3.5 {size}": Encoder(f"QWEN35_{size}", "stable_diffusion", NESTED) for size in ("08B", "2B", "4B", "9B")},
    "Qwen3.5 27B": Encoder("QWEN35_27B", "stable_diffusion", NESTED),
    "MiniMax Music": Encoder("QWEN3_8B", "minimax", without("_pruned|_prefill|tokens_audio"), _MUSIC),
    "MiniMax Music, merged and pruned": Encoder(
        "QWEN3_8B", "minimax", without(r"(lm_head|embed_tokens)\."), _MUSIC | _MERGED
    ),
    "Flux's two": Encoder("CLIP_L T5_XXL", "flux", without("^text_projection")),
    "HunyuanDiT's two": Encoder("- T5_XL", "hunyuan_dit"),
    "HunyuanVideo's two": Encoder("CLIP_L LLAMA3_8", "hunyuan_video"),
    "HunyuanImage's two": Encoder("QWEN25_7B BYT5_SMALL_GLYPH", "hunyuan_image"),
    "Kandinsky's two": Encoder("QWEN25_7B CLIP_L", "kandinsky5"),
    "NewBie's two": Encoder("GEMMA_3_4B JINA_CLIP_2", "newbie"),
    "ACE-Step's two": Encoder("QWEN3_06B QWEN3_2B", "ace"),
    "LTX 2's two": Encoder("GEMMA_3_12B -", "ltxv", signs=_PROJECTION),
    "LTX 2.3's two": Encoder("GEMMA_3_12B -", "ltxv", signs=_PROJECTIONS),
}
