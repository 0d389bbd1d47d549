"""What ComfyUI's own loaders make of a file that we write."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from ..loaders.evidence.blocks import pruned_blocks
from ..loaders.families.renaming import find_diffusers_model
from ..loaders.quantize.rules import block_place, is_in_block, is_model_input
from ..ops.formats import VARIANTS

# ComfyUI reads the model's sizes off these layers' stored widths, which packing two codes in a byte halves.
_MEASURED_IN_BLOCK = re.compile(
    r"(?:^|\.)(?:transformer_blocks\.0\.attn2\.to_k|layers\.0\.self_attn\.to_qkv|blocks\.0\.norm1\.linear"
    r"|down_blocks\.1\.0\.channelwise\.0)$"
)
# It loads these models without their scales and without an error. Each is known by one of its keys.
_SCALES_DROPPED = {
    "joint_transformer_blocks.0.attn.add_k_proj.weight": "an AuraFlow with diffusers' names",
    "pos_embed.proj.weight": "an SD3 or PixArt with diffusers' names",
    "noise_refiner.0.attention.norm_k.weight": "a Z-Image with diffusers' names",
    "down_blocks.0.resnets.0.conv1.weight": "a UNet with diffusers' names",
}
_CLIP_KEYS = ("text_model.encoder.layers.0.mlp.fc1.weight", "transformer.resblocks.0.mlp.c_fc.weight")
_CONTROLNET = re.compile(r"controlnet_|control_model\.|zero_convs\.|input_hint_block\.")

# Only the loaders of whole diffusion models and of some text encoders look for scales. Each model is known by modules
# that its add-ons lack: a ControlNet or a model patch has a model's blocks, but not its output layer.
_DIFFUSION_PREFIXES = ("", "model.diffusion_model.", "model.model.", "model.", "net.")
_DIFFUSION_MODELS = {
    "Wan": ("head.head", "patch_embedding", "blocks.0.ffn.0"),
    "Flux, Chroma, HunyuanVideo": ("final_layer.linear", "double_blocks.0"),
    "Qwen-Image": ("proj_out", "txt_norm", "img_in"),
    "MiniMax H3": ("final_layer.video_out", "video_patch_proj"),
    "LTX": ("proj_out", "patchify_proj", "adaln_single.emb"),
    "SD3": ("final_layer.linear", "joint_blocks.0.context_block.attn.qkv"),
    "Stable Diffusion": ("out.2", "input_blocks.0.0"),
    "Z-Image, Lumina 2": ("final_layer.linear", "cap_embedder.1", "noise_refiner.0.attention.k_norm"),
    "OmniGen 2, Boogu": ("norm_out.linear_2", "time_caption_embed.timestep_embedder"),
    "Krea 2": ("last.linear", "txtfusion.projector"),
    "Ideogram 4": ("final_layer.linear", "embed_image_indicator"),
    "ERNIE-Image": ("final_linear", "layers.0.mlp.linear_fc2"),
    "Kandinsky 5": ("out_layer.out_layer", "visual_transformer_blocks.0.cross_attention"),
    "HiDream": ("final_layer.linear", "caption_projection.0.linear"),
    "ACE-Step 1.5": ("decoder.layers.0", "encoder.lyric_encoder.layers.0"),
    "Cosmos Predict 2, Anima": ("final_layer.linear", "blocks.0.mlp.layer1"),
    "AuraFlow": ("final_linear", "double_layers.0.attn.w1q"),
    "Mochi": ("final_layer.linear", "t5_yproj"),
    "PixArt": ("final_layer.linear", "t_block.1"),
    "JoyImage": ("proj_out", "double_blocks.0.attn.img_attn_qkv"),
    "Stable Cascade": ("clf.1", "embedding.1"),
    "Hunyuan3D 2": ("final_layer.linear", "latent_in", "cond_in"),
    "Hunyuan3D 2.1": ("final_layer.linear", "t_embedder.mlp.2", "blocks.0.attn1.k_norm"),
    "HunyuanDiT": ("final_layer.linear", "mlp_t5.0"),
    "CogVideoX": ("proj_out", "norm_final", "blocks.0.norm1.linear"),
    "Cosmos 1": ("final_layer.linear", "blocks.block0"),
    "ACE-Step 1": ("final_layer.linear", "genre_embedder"),
}
_ENCODER_PREFIX = re.compile(r"text_encoders\.\w+\.transformer\.")  # In an all-in-one checkpoint.
_TEXT_ENCODERS = {
    "T5-XXL, umT5": ("encoder.block.23.layer.1.DenseReluDense", "encoder.final_layer_norm"),
    "Llama, Qwen, Gemma, Mistral": ("model.layers.0.self_attn.k_proj", "model.layers.0.post_attention_layernorm"),
    "Qwen 3.5": ("model.language_model.layers.0.linear_attn.in_proj_a",),
    "Qwen3-VL": ("model.language_model.layers.0.self_attn.k_proj", "model.visual.deepstack_merger_list"),
    "GPT-OSS": ("layers.0.self_attn.sinks", "layers.0.mlp.experts.gate_up_proj"),
}


def width_is_measured(name: str) -> bool:
    """Whether stock ComfyUI might misjudge the model if this layer were stored as NVFP4."""
    return bool(_MEASURED_IN_BLOCK.search(name)) if is_in_block(name) else is_model_input(name)


def padding_may_mislead(name: str, rows: int, format: str) -> bool:
    """Stock ComfyUI also sizes a model by stored heights, up to its first block's, and would count padded rows."""
    return block_place(name).depth == 0 and rows % (VARIANTS[format].group if format in VARIANTS else 1) != 0


def is_controlnet(keys: Collection[str]) -> bool:
    return any(_CONTROLNET.search(key) for key in keys)


def is_clip(keys: Collection[str]) -> bool:
    return any(key in keys for key in _CLIP_KEYS)


def is_pruned(keys: Collection[str]) -> bool:
    """Stock counts blocks up to the first gap, and would run that shorter model."""
    return any(pruned_blocks(key.removeprefix(prefix) for key in keys) for prefix in _DIFFUSION_PREFIXES)


def misread_by_stock(keys: Collection[str]) -> str | None:
    """What kind of model this is, if it is one whose scales stock ComfyUI is known to drop."""
    if is_controlnet(keys):
        return "a ControlNet"
    return next((kind for key, kind in _SCALES_DROPPED.items() if key in keys), None)


def missing_for_stock(keys: Collection[str]) -> str | None:
    """Why ComfyUI cannot run this model, if it is one of diffusers' that is only a part of ComfyUI's."""
    match = find_diffusers_model(keys)
    if match is None or not match.model.needs:
        return None
    model = match.model
    place = f"the pipeline's {model.folder} folder, which is not beside this one" if model.folder else "other models"
    return f"ComfyUI's {model.name} also needs {model.needs[0]}, which diffusers keeps in {place}."


def _prefixes_of(models: Mapping[str, tuple[str, ...]], prefixes: Collection[str], keys: list[str]) -> Iterator[str]:
    def has(module: str) -> bool:
        return any(key == module or key.startswith(f"{module}.") for key in keys)

    for prefix in prefixes:
        if any(all(has(prefix + module) for module in modules) for modules in models.values()):
            yield prefix


def scales_are_read(layer_names: Collection[str], keys: Collection[str]) -> bool:
    """Whether each of these quantized layers is in a model whose stock loader is known to look for scales."""
    encoder_prefixes = {"", *(found[0] for key in keys if (found := _ENCODER_PREFIX.match(key)))}
    known = (
        *_prefixes_of(_DIFFUSION_MODELS, _DIFFUSION_PREFIXES, list(keys)),
        *_prefixes_of(_TEXT_ENCODERS, encoder_prefixes, list(keys)),
    )
    return all(name.startswith(known) for name in layer_names)
