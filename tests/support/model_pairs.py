"""Each model that both ComfyUI and diffusers have, narrow, with an independent way to tell that two of them are one.

That is diffusers' own converter where it has one that works at this size, and otherwise a call of both models.
Import this after ComfyUI.
"""

import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import comfy.ops
import torch
from torch import nn


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@dataclass(frozen=True)
class Pair:
    comfy_class: str  # Under `comfy.ldm`.
    comfy_sizes: dict
    diffusers_class: str
    diffusers_sizes: dict
    truth: str | Callable  # The converter's name, or a function that gives both models' outputs.
    prefix: str = ""  # What ComfyUI's files have before the class's keys.
    only_comfy: str = "(?!)"  # Keys that diffusers has no place for, and that ComfyUI does not read.
    beside: dict = field(default_factory=dict)  # Further tensors of the file.
    header: dict | None = None
    resize: Callable = lambda model, linear: None  # Gives ComfyUI's model a size that diffusers hard-codes.
    tolerance: float = 1e-4

    def build_comfy(self, operations=comfy.ops.disable_weight_init, fill=True):
        path, _, name = self.comfy_class.rpartition(".")
        module = importlib.import_module(f"comfy.ldm.{path}")
        settings = {"dtype": torch.float32, "device": "cpu", "operations": operations}
        # Music 3 has no setting for its depth.
        with mock.patch.dict(vars(module), {"range": lambda _: [0]} if "music" in path else {}):
            model = getattr(module, name)(**self.comfy_sizes, **settings).eval()
        self.resize(model, operations.Linear)
        if not fill:
            return model
        generator = torch.Generator().manual_seed(0)
        for key, tensor in model.state_dict().items():
            values = torch.randn(tensor.shape, generator=generator)
            if key.endswith("inv_freq"):
                tensor.copy_(10000.0 ** -(torch.arange(len(tensor)) / len(tensor)))
            elif tensor.dim() >= 2:
                tensor.copy_(values / tensor[0].numel() ** 0.5)
            else:
                tensor.copy_(1 + values / 4 if re.search("(weight|scale|gamma)$", key) else values / 4)
        return model

    def build_diffusers(self):
        return getattr(importlib.import_module("diffusers"), self.diffusers_class)(**self.diffusers_sizes).eval()


T, STEP, TEXT, MASK = torch.tensor([0.5]), torch.tensor([500.0]), noise(1, 8, 64), torch.ones(1, 8, dtype=torch.long)
IMAGE, VIDEO, POOLED, BYT5 = noise(1, 16, 8, 8), noise(1, 16, 2, 8, 8), noise(1, 64), noise(1, 4, 1472)
ONE_HEAD = {"num_attention_heads": 1, "num_layers": 1}


def call_flux(text_axes=(), pooled=False, **extras):
    def call(ours, theirs):
        grid = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
        text_ids = torch.zeros(8, 3)
        text_ids[:, list(text_axes)] = torch.arange(8.0)[:, None]
        patches = nn.functional.pixel_unshuffle(IMAGE, 2).flatten(2).mT
        inputs = {"pooled_projections": POOLED, "guidance": T} if pooled else {}
        result = theirs(patches, TEXT, timestep=T, img_ids=grid, txt_ids=text_ids, **inputs)[0]
        own = ours(IMAGE, T, TEXT, **({"y": POOLED, "guidance": T} if pooled else extras))
        return own, nn.functional.pixel_shuffle(result.mT.unflatten(2, (4, 4)), 2)

    return call


def call_chroma(ours, theirs):
    """ComfyUI's final layer takes the last two of 344 modulations at any depth."""
    from diffusers.models.embeddings import get_timestep_embedding

    last = get_timestep_embedding(torch.tensor([342, 343]) * 1000, 32, flip_sin_to_cos=True, downscale_freq_shift=0)
    theirs.time_text_embed.mod_proj[-2:] = last
    return call_flux(guidance=torch.zeros(1))(ours, theirs)


FLUX = {
    **{"in_channels": 16, "out_channels": 16, "patch_size": 2, "hidden_size": 128, "num_heads": 1, "mlp_ratio": 4.0},
    **{"depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True},
    **{"context_in_dim": 64, "vec_in_dim": None, "guidance_embed": False, "txt_ids_dims": []},
}
DIFFUSERS_FLUX = ONE_HEAD | {"num_single_layers": 1, "joint_attention_dim": 64}
CHROMA = {key: value for key, value in FLUX.items() if key != "guidance_embed"}
CHROMA |= {"in_channels": 64, "out_channels": 64, "in_dim": 64, "out_dim": 128, "hidden_dim": 128, "n_layers": 2}
FLUX2 = FLUX | {"axes_dim": [32] * 4, "mlp_ratio": 3.0, "patch_size": 1, "in_channels": 128, "out_channels": 128}
FLUX2 |= {"global_modulation": True, "mlp_silu_act": True, "qkv_bias": False, "ops_bias": False, "guidance_embed": True}
HUNYUAN = {key: value for key, value in FLUX.items() if key != "txt_ids_dims"}
HUNYUAN |= {"theta": 256, "byt5": False, "meanflow": False, "meanflow_sum": False}
HUNYUAN |= {"use_cond_type_embedding": False, "vision_in_dim": None}
DIFFUSERS_HUNYUAN = ONE_HEAD | {"in_channels": 16, "out_channels": 16, "text_embed_dim": 64}
SIGMAS = {"sigmas": T, "sample_sigmas": torch.tensor([0.5, 0.25, 0.0])}


def call_hunyuan_video(ours, theirs):
    return ours(VIDEO, STEP, TEXT, y=POOLED, guidance=T), theirs(VIDEO, STEP, TEXT, MASK, POOLED, STEP)[0]


def call_hunyuan_video_15(ours, theirs):
    picture = noise(1, 4, 64)
    own = ours(VIDEO, STEP, TEXT, txt_byt5=BYT5, clip_fea=picture, transformer_options=dict(SIGMAS))
    return own, theirs(VIDEO, STEP, TEXT, MASK, STEP / 2, BYT5, MASK[:, :4], picture)[0]


def call_hunyuan_image(ours, theirs):
    own = ours(IMAGE, STEP, TEXT, txt_byt5=BYT5, guidance=T, transformer_options=dict(SIGMAS))
    return own, theirs(IMAGE, STEP, TEXT, MASK, STEP / 2, BYT5, MASK[:, :4], STEP)[0]


def call_lumina(ours, theirs):
    return ours(IMAGE, T, TEXT, 8), -theirs(IMAGE, 1 - T, TEXT, MASK.bool())[0]


def call_ideogram(ours, theirs):
    tokens, text = noise(1, 12, 128), noise(1, 12, 64)
    positions = torch.arange(12).view(1, 12, 1).expand(1, 12, 3)
    roles = torch.tensor([[3] * 8 + [2] * 4])
    own = ours._backbone(text[:, :8], tokens, T, positions, None, roles)
    return own[:, 8:], theirs(tokens, T, text, positions, torch.ones_like(roles), roles)[0][:, 8:]


def call_pixart(ours, theirs):
    x, size, ratio = noise(1, 4, 64, 64), torch.tensor([[64.0, 64.0]]), torch.ones(1, 1)
    result = theirs(x, TEXT, STEP, {"resolution": size, "aspect_ratio": ratio})[0]
    return ours(x, STEP, TEXT, size, ratio), result[:, :4]


def call_hunyuan_dit(ours, theirs):
    from comfy.ldm.hydit.models import calc_rope

    inputs = IMAGE[:, :4], STEP, TEXT, MASK, TEXT / 2, MASK, torch.ones(1, 6), torch.zeros(1, dtype=torch.long)
    return ours(*(each.clone() for each in inputs)), theirs(*inputs, calc_rope(IMAGE, 2, 32))[0][:, :4]


def call_cogvideo(ours, theirs):
    from diffusers.models.embeddings import get_3d_rotary_pos_embed

    rope = get_3d_rotary_pos_embed(64, None, (4, 4), 2, grid_type="slice", max_size=(4, 4))
    result = theirs(VIDEO.transpose(1, 2), TEXT, STEP, ofs=T, image_rotary_emb=rope)[0]
    return ours(VIDEO, STEP, TEXT, ofs=T), result.transpose(1, 2)


def call_cosmos(ours, theirs):
    """Diffusers' converter takes Cosmos 1 for Predict 2."""
    mask = torch.zeros(1, 1, 8, 8)
    return ours(VIDEO, T, TEXT, padding_mask=mask), theirs(VIDEO, T, TEXT, padding_mask=mask)[0]


def resize_z_image(model, linear):
    model.t_embedder.mlp[0], model.t_embedder.mlp[2] = linear(256, 1024), linear(1024, 256)


def resize_mochi(model, linear):
    for name, mlp in model.named_modules():
        if name.endswith(("mlp_x", "mlp_y")):
            width = mlp.w2.out_features
            mlp.w1, mlp.w2 = linear(width, width * 16 // 3, False), linear(width * 8 // 3, width, False)


def call_kandinsky(ours, theirs):
    positions = [torch.arange(2), torch.arange(4), torch.arange(4)]
    result = theirs(VIDEO.movedim(1, -1), TEXT, STEP, POOLED, positions, torch.arange(8), (1, 2, 2))[0]
    return ours(VIDEO, STEP, TEXT, POOLED), result.movedim(-1, 1)


def call_svd(ours, theirs):
    frames, time_ids = noise(2, 8, 8, 8), torch.tensor([[6.0, 127.0, 0.1]])
    y = theirs.add_time_proj(time_ids.flatten()).reshape(1, -1).repeat(2, 1)
    extras = {"num_video_frames": 2, "image_only_indicator": torch.zeros(1, 2)}
    own = ours(frames, STEP.repeat(2), TEXT[:, :1].repeat(2, 1, 1), y, transformer_options={}, **extras)
    return own, theirs(frames[None], STEP, TEXT[:, :1], time_ids)[0][0]


def call_ltx2(ours, theirs):
    """ComfyUI's audio reads the video after that has read the audio, and diffusers' before. So it is called apart."""
    video, audio, text = noise(1, 128, 2, 4, 4), noise(1, 8, 6, 16), noise(1, 8, 384)
    tokens = video.flatten(2).mT, audio.transpose(1, 2).flatten(2)
    sizes = {"num_frames": 2, "height": 4, "width": 4, "audio_num_frames": 6, "use_cross_timestep": True}

    def call_theirs():
        return theirs(*tokens, text[..., :256], text[..., 256:], STEP, sigma=STEP, **sizes)

    own_video, their_video = ours([video, audio], (T, T), text, frame_rate=24)[0], call_theirs()[0]
    own_audio = ours([video, audio], (T, T), text, frame_rate=24, transformer_options={"a2v_cross_attn": False})[1]
    with theirs.transformer_blocks[0].audio_to_video_attn.register_forward_hook(lambda *call: call[-1] * 0):
        their_audio = call_theirs()[1]
    own = own_video.flatten(2).mT, own_audio.transpose(1, 2).flatten(2)
    return torch.cat(own, 1), torch.cat((their_video, their_audio), 1)


def call_ace_step(ours, theirs):
    x, context = noise(1, 8, 64), noise(1, 8, 128)
    return ours(x, T, T / 2, None, TEXT, None, context), theirs(x, T, T / 2, TEXT, context)[0]


def call_stable_audio(ours, theirs):
    from diffusers.models.embeddings import get_1d_rotary_pos_embed

    x, rope = noise(1, 16, 8), get_1d_rotary_pos_embed(32, 9, use_real=True, repeat_interleave_real=False)
    return ours(x, T, TEXT, global_embed=POOLED), theirs(x, T, TEXT, POOLED[None], rope)[0]


def call_stable_audio_3(ours, theirs):
    x, local = noise(1, 16, 8), noise(1, 17, 8)
    return ours(x, T, TEXT, global_embed=POOLED, local_add_cond=local), theirs(x, T, TEXT, POOLED, None, local)[0]


def call_music(ours, theirs):
    x, condition = noise(1, 128, 4), noise(1, 2048, 4)
    return ours.diffusion_transformer(x, T, condition), theirs(x, T, condition.mT)[0]


WAN = {"dim": 128, "num_heads": 1, "ffn_dim": 128, "num_layers": 1, "text_dim": 64}
UNET = {"image_size": 8, "in_channels": 4, "out_channels": 4, "model_channels": 32, "num_head_channels": 32}
UNET |= {"use_spatial_transformer": True, "legacy": False, "context_dim": 64, "transformer_depth_middle": 1}
UNET |= {"num_res_blocks": [2, 2, 2], "channel_mult": [1, 2, 2]}
FIRST_TWO_LEVELS = {"transformer_depth": [1, 1, 1, 1, 0, 0], "transformer_depth_output": [1] * 6 + [0] * 3}
DIFFUSERS_UNET = {"block_out_channels": (32, 64, 64), "cross_attention_dim": 64, "attention_head_dim": (1, 2, 2)}
COSMOS = {"max_img_h": 16, "max_img_w": 16, "max_frames": 4, "in_channels": 16, "out_channels": 16, "num_heads": 1}
COSMOS |= {"patch_spatial": 2, "patch_temporal": 1, "model_channels": 128, "num_blocks": 2, "pos_emb_cls": "rope3d"}
COSMOS |= {"crossattn_emb_channels": 64, "use_adaln_lora": True, "adaln_lora_dim": 32}
DIFFUSERS_COSMOS = ONE_HEAD | {"num_layers": 2, "text_embed_dim": 64, "adaln_lora_dim": 32, "max_size": (4, 16, 16)}
LTX2 = {"num_attention_heads": 4, "attention_head_dim": 64, "cross_attention_dim": 256, "num_layers": 1}
LTX2 |= {"audio_num_attention_heads": 4, "audio_attention_head_dim": 32, "audio_cross_attention_dim": 128}
LTX2 |= {"rope_type": "split"}
LTX2_CONNECTORS = {"audio_connector_num_attention_heads": 4, "audio_connector_attention_head_dim": 32}
MOCHI = {"in_channels": 12, "hidden_size_x": 48, "hidden_size_y": 24, "num_heads": 1, "mlp_ratio_x": 256.0}
MOCHI |= {"learn_sigma": False, "qk_norm": True, "qkv_bias": False, "out_bias": True, "use_t5": True, "t5_feat_dim": 64}
KANDINSKY = {"in_visual_dim": 16, "out_visual_dim": 16, "in_text_dim": 64, "in_text_dim2": 64, "time_dim": 64}
KANDINSKY |= {"model_dim": 64, "ff_dim": 64, "num_text_blocks": 1, "num_visual_blocks": 1}
COGVIDEO = ONE_HEAD | {"time_embed_dim": 32, "ofs_embed_dim": 32, "text_embed_dim": 64, "max_text_seq_length": 8}
COGVIDEO |= {
    "sample_width": 8,
    "sample_height": 8,
    "spatial_interpolation_scale": 1.0,
    "use_rotary_positional_embeddings": True,
}
IDEOGRAM = ONE_HEAD | {"intermediate_size": 64, "adaln_dim": 64, "llm_features_dim": 64}
JOY = ONE_HEAD | {"hidden_size": 128, "text_dim": 64}
HIDREAM = ONE_HEAD | {"num_single_layers": 1, "caption_channels": [64, 64], "llama_layers": [0, 1], "patch_size": 2}
HIDREAM |= {"in_channels": 16, "text_emb_dim": 64}
ERNIE = ONE_HEAD | {"hidden_size": 128, "ffn_hidden_size": 128, "text_in_dim": 64}
CASCADE = {"c_cond": 32, "c_hidden": [32, 32], "nhead": [1, 1], "blocks": [[1, 2], [2, 1]]}
DIFFUSERS_CASCADE = {"conditioning_dim": 32, "block_out_channels": (32, 32), "num_attention_heads": (1, 1)}
DIFFUSERS_CASCADE |= {"down_num_layers_per_block": (1, 2), "up_num_layers_per_block": (2, 1)}
ACE = {"in_channels": 192, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "patch_size": 2}
ACE |= {"audio_acoustic_hidden_dim": 64, "layer_types": ["full_attention"]}
AUDIO = {"io_channels": 16, "embed_dim": 128, "depth": 1, "num_heads": 2, "cond_token_dim": 64, "global_cond_dim": 64}

PAIRS = {
    "Wan": Pair(
        "wan.model.WanModel",
        WAN | {"model_type": "i2v"},
        "WanTransformer3DModel",
        ONE_HEAD | {"ffn_dim": 128, "text_dim": 64, "image_dim": 1280, "added_kv_proj_dim": 128},
        "convert_wan_transformer_to_diffusers",
    ),
    "Wan Animate 2": Pair(
        "wan.model_animate2.WanAnimate2Model",
        WAN | {"in_dim": 36},
        "WanAnimate2Transformer3DModel",
        WAN,
        "convert_wan_animate_2_transformer_to_diffusers",
        header={"model_type": "animate2"},
    ),
    "Flux": Pair(
        "flux.model.Flux",
        FLUX | {"vec_in_dim": 64, "guidance_embed": True},
        "FluxTransformer2DModel",
        DIFFUSERS_FLUX | {"pooled_projection_dim": 64, "guidance_embeds": True},
        call_flux(pooled=True),
    ),
    "Chroma": Pair(
        "chroma.model.Chroma",
        CHROMA,
        "ChromaTransformer2DModel",
        DIFFUSERS_FLUX | {"approximator_hidden_dim": 128, "approximator_layers": 2},
        call_chroma,
    ),
    "LongCat-Image": Pair(
        "flux.model.Flux",
        FLUX | {"txt_ids_dims": [1, 2]},
        "LongCatImageTransformer2DModel",
        DIFFUSERS_FLUX,
        call_flux((1, 2)),
    ),
    "Ovis-Image": Pair(
        "flux.model.Flux",
        FLUX | {"txt_ids_dims": [1, 2], "yak_mlp": True, "txt_norm": True},
        "OvisImageTransformer2DModel",
        DIFFUSERS_FLUX,
        call_flux((1, 2)),
    ),
    "Flux 2": Pair(
        "flux.model.Flux",
        FLUX2,
        "Flux2Transformer2DModel",
        DIFFUSERS_FLUX,
        "convert_flux2_transformer_checkpoint_to_diffusers",
    ),
    "HunyuanVideo": Pair(
        "hunyuan_video.model.HunyuanVideo",
        HUNYUAN | {"patch_size": [1, 2, 2], "vec_in_dim": 64, "guidance_embed": True},
        "HunyuanVideoTransformer3DModel",
        DIFFUSERS_HUNYUAN | {"num_single_layers": 1, "pooled_projection_dim": 64},
        call_hunyuan_video,
    ),
    "HunyuanVideo 1.5": Pair(
        "hunyuan_video.model.HunyuanVideo",
        HUNYUAN
        | {"patch_size": [1, 1, 1], "depth_single_blocks": 0, "byt5": True, "use_cond_type_embedding": True}
        | {"vision_in_dim": 64, "meanflow": True, "meanflow_sum": True},
        "HunyuanVideo15Transformer3DModel",
        DIFFUSERS_HUNYUAN | {"image_embed_dim": 64, "use_meanflow": True},
        call_hunyuan_video_15,
    ),
    "HunyuanImage": Pair(
        "hunyuan_video.model.HunyuanVideo",
        HUNYUAN | {"patch_size": [1, 1], "axes_dim": [64, 64], "byt5": True, "meanflow": True, "guidance_embed": True},
        "HunyuanImageTransformer2DModel",
        DIFFUSERS_HUNYUAN
        | {"num_single_layers": 1, "text_embed_2_dim": 1472, "use_meanflow": True, "guidance_embeds": True},
        call_hunyuan_image,
    ),
    "SD3": Pair(
        "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper",
        {"input_size": None, "in_channels": 16, "depth": 2, "adm_in_channels": 64, "num_patches": 64, "qk_norm": "rms"}
        | {"pos_embed_max_size": 8, "x_block_self_attn_layers": [0]}
        | {
            "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}}
        },
        "SD3Transformer2DModel",
        {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 64, "caption_projection_dim": 128}
        | {"pooled_projection_dim": 64, "pos_embed_max_size": 8, "dual_attention_layers": (0,), "qk_norm": "rms_norm"},
        lambda ours, theirs: (ours(IMAGE, STEP, context=TEXT, y=POOLED), theirs(IMAGE, TEXT, POOLED, STEP)[0]),
    ),
    "SD 1.5": Pair(
        "modules.diffusionmodules.openaimodel.UNetModel",
        UNET | FIRST_TWO_LEVELS,
        "UNet2DConditionModel",
        DIFFUSERS_UNET
        | {"down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D")}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D")},
        "convert_ldm_unet_checkpoint",
        prefix="model.diffusion_model.",
    ),
    "SDXL": Pair(
        "modules.diffusionmodules.openaimodel.UNetModel",
        UNET
        | {"transformer_depth": [0, 0, 1, 1, 1, 1], "transformer_depth_output": [0] * 3 + [1] * 6}
        | {"num_classes": "sequential", "adm_in_channels": 64, "use_linear_in_transformer": True},
        "UNet2DConditionModel",
        DIFFUSERS_UNET
        | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D")}
        | {"up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"), "use_linear_projection": True}
        | {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 64,
        },
        "convert_ldm_unet_checkpoint",
        prefix="model.diffusion_model.",
    ),
    "Stable Video Diffusion": Pair(
        "modules.diffusionmodules.openaimodel.UNetModel",
        UNET
        | FIRST_TWO_LEVELS
        | {"in_channels": 8, "num_classes": "sequential", "adm_in_channels": 24}
        | {"use_linear_in_transformer": True, "extra_ff_mix_layer": True, "use_spatial_context": True}
        | {"merge_strategy": "learned_with_images", "video_kernel_size": [3, 1, 1]}
        | {"use_temporal_resblock": True, "use_temporal_attention": True},
        "UNetSpatioTemporalConditionModel",
        {"block_out_channels": (32, 64, 64), "cross_attention_dim": 64, "num_attention_heads": (1, 2, 2)}
        | {"down_block_types": ("CrossAttnDownBlockSpatioTemporal",) * 2 + ("DownBlockSpatioTemporal",)}
        | {"up_block_types": ("UpBlockSpatioTemporal",) + ("CrossAttnUpBlockSpatioTemporal",) * 2}
        | {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 24},
        call_svd,
    ),
    "Stable Cascade": Pair(
        "cascade.stage_c.StageC",
        CASCADE,
        "StableCascadeUNet",
        DIFFUSERS_CASCADE | {"clip_text_in_channels": 1280, "clip_image_in_channels": 768, "switch_level": [False]},
        "convert_stable_cascade_unet_single_file_to_diffusers",
    ),
    "Z-Image": Pair(
        "lumina.model.NextDiT",
        {"in_channels": 16, "dim": 384, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3}
        | {"cap_feat_dim": 64, "qk_norm": True, "axes_dims": [32, 48, 48], "ffn_dim_multiplier": 8 / 3}
        | {"z_image_modulation": True, "pad_tokens_multiple": 32},
        "ZImageTransformer2DModel",
        {"dim": 384, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 64},
        "convert_z_image_transformer_checkpoint_to_diffusers",
        resize=resize_z_image,
    ),
    "Lumina 2": Pair(
        "lumina.model.NextDiT",
        {"in_channels": 16, "dim": 192, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 1}
        | {"cap_feat_dim": 64, "qk_norm": True, "axes_dims": [32, 32, 32]},
        "Lumina2Transformer2DModel",
        {"hidden_size": 192, "num_layers": 1, "num_refiner_layers": 1, "num_attention_heads": 2, "num_kv_heads": 1}
        | {"cap_feat_dim": 64},
        call_lumina,
        only_comfy="^norm_final",
    ),
    "Qwen-Image": Pair(
        "qwen_image.model.QwenImageTransformer2DModel",
        ONE_HEAD | {"joint_attention_dim": 64, "default_ref_method": "index_timestep_zero"},
        "QwenImageTransformer2DModel",
        ONE_HEAD | {"joint_attention_dim": 64, "zero_cond_t": True},
        lambda ours, theirs: (
            ours(IMAGE[:, :, None], T, TEXT)[:, :, 0],
            nn.functional.pixel_shuffle(
                theirs(
                    nn.functional.pixel_unshuffle(IMAGE, 2).flatten(2).mT, TEXT, timestep=T, img_shapes=[[(1, 4, 4)]]
                )[0].mT.unflatten(2, (4, 4)),
                2,
            ),
        ),
    ),
    "Krea 2": Pair(
        "krea2.model.SingleStreamDiT",
        {"features": 256, "heads": 2, "kvheads": 1, "layers": 1, "txtdim": 128, "txtheads": 1, "txtkvheads": 1},
        "Krea2Transformer2DModel",
        {"num_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 768}
        | {"text_hidden_dim": 128, "text_num_attention_heads": 1, "text_num_key_value_heads": 1}
        | {"text_intermediate_size": 384},
        "convert_krea2_transformer_checkpoint_to_diffusers",
    ),
    "Ideogram 4": Pair(
        "ideogram4.model.Ideogram4Transformer2DModel",
        IDEOGRAM,
        "Ideogram4Transformer2DModel",
        IDEOGRAM,
        call_ideogram,
    ),
    "AuraFlow": Pair(
        "aura.mmdit.MMDiT",
        {"dim": 64, "n_layers": 3, "n_double_layers": 2, "n_heads": 1, "global_conddim": 64, "cond_seq_dim": 64},
        "AuraFlowTransformer2DModel",
        {"num_mmdit_layers": 2, "num_single_dit_layers": 1, "attention_head_dim": 64, "num_attention_heads": 1}
        | {"joint_attention_dim": 64, "caption_projection_dim": 64},
        "convert_auraflow_transformer_checkpoint_to_diffusers",
    ),
    "PixArt": Pair(
        "pixart.pixartms.PixArtMS",
        {
            "input_size": 64,
            "hidden_size": 96,
            "depth": 1,
            "num_heads": 2,
            "caption_channels": 64,
            "pe_interpolation": 1,
        },
        "PixArtTransformer2DModel",
        {"sample_size": 64, "num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 48, "caption_channels": 64}
        | {"cross_attention_dim": 96, "use_additional_conditions": True},
        call_pixart,
        only_comfy="y_embedding$",
    ),
    "HunyuanDiT": Pair(
        "hydit.models.HunYuanDiT",
        {"hidden_size": 64, "depth": 4, "num_heads": 2, "text_states_dim": 64, "text_states_dim_t5": 64}
        | {"text_len": 8, "text_len_t5": 8, "size_cond": True, "use_style_cond": True},
        "HunyuanDiT2DModel",
        {"hidden_size": 64, "num_layers": 4, "num_attention_heads": 2, "attention_head_dim": 32, "in_channels": 4}
        | {"patch_size": 2, "cross_attention_dim": 64, "cross_attention_dim_t5": 64, "text_len": 8, "text_len_t5": 8},
        call_hunyuan_dit,
    ),
    "HiDream": Pair(
        "hidream.model.HiDreamImageTransformer2DModel",
        HIDREAM,
        "HiDreamImageTransformer2DModel",
        HIDREAM,
        "convert_hidream_transformer_to_diffusers",
    ),
    "ERNIE-Image": Pair(
        "ernie.model.ErnieImageModel",
        ERNIE,
        "ErnieImageTransformer2DModel",
        ERNIE,
        "convert_ernie_image_transformer_checkpoint_to_diffusers",
    ),
    "JoyImage": Pair(
        "joyimage.model.JoyImageTransformer3DModel",
        JOY,
        "JoyImageEditTransformer3DModel",
        JOY,
        lambda ours, theirs: (ours(VIDEO[:, :, :1], STEP, TEXT), theirs(VIDEO[:, :, :1], STEP, TEXT)[0]),
    ),
    "LTX-Video": Pair(
        "lightricks.model.LTXVModel",
        ONE_HEAD | {"cross_attention_dim": 64, "caption_channels": 64},
        "LTXVideoTransformer3DModel",
        ONE_HEAD | {"cross_attention_dim": 64, "caption_channels": 64},
        "convert_ltx_transformer_checkpoint_to_diffusers",
    ),
    "LTX-2": Pair(
        "lightricks.av_model.LTXAVModel",
        LTX2
        | LTX2_CONNECTORS
        | {"connector_num_attention_heads": 4, "connector_attention_head_dim": 64}
        | {"connector_num_layers": 1, "apply_gated_attention": True, "cross_attention_adaln": True}
        | {"caption_proj_before_connector": True, "caption_projection_first_linear": False}
        | {"causal_temporal_positioning": True, "use_middle_indices_grid": True, "frequencies_precision": "float64"}
        | {"av_ca_timestep_scale_multiplier": 1000},
        "LTX2VideoTransformer3DModel",
        LTX2
        | {"gated_attn": True, "audio_gated_attn": True, "cross_attn_mod": True, "audio_cross_attn_mod": True}
        | {"use_prompt_embeddings": False},
        call_ltx2,
    ),
    "MiniMax H3": Pair(
        "minimax.model.MiniMaxH3Model",
        ONE_HEAD
        | {"hidden_size": 64, "token_refiner_num_layers": 1, "ffn_hidden_size": 64, "text_dim": 64}
        | {"time_embed_hidden_size": 64, "time_embed_dim": 64},
        "MiniMaxH3Transformer3DModel",
        ONE_HEAD
        | {"hidden_size": 64, "num_refiner_layers": 1, "ffn_dim": 64, "text_dim": 64}
        | {"time_embed_hidden_dim": 64, "time_embed_dim": 64},
        "convert_minimax_h3_transformer_checkpoint_to_diffusers",
    ),
    "Cosmos 1": Pair(
        "cosmos.model.GeneralDIT",
        COSMOS
        | {"affline_emb_norm": True, "block_x_format": "THWBD", "extra_per_block_abs_pos_emb": True}
        | {"extra_per_block_abs_pos_emb_type": "learnable"},
        "CosmosTransformer3DModel",
        DIFFUSERS_COSMOS | {"rope_scale": (1.0, 1.0, 1.0)},
        call_cosmos,
        prefix="net.",
    ),
    "Cosmos Predict 2": Pair(
        "cosmos.predict2.MiniTrainDIT",
        COSMOS,
        "CosmosTransformer3DModel",
        DIFFUSERS_COSMOS | {"extra_pos_embed_type": None},
        "convert_cosmos_transformer_checkpoint_to_diffusers",
        prefix="net.",
    ),
    "Mochi": Pair(
        "genmo.joint_model.asymm_models_joint.AsymmDiTJoint",
        MOCHI,
        "MochiTransformer3DModel",
        {"num_attention_heads": 1, "attention_head_dim": 48, "pooled_projection_dim": 24, "text_embed_dim": 64},
        "convert_mochi_transformer_checkpoint_to_diffusers",
        resize=resize_mochi,
    ),
    "CogVideoX": Pair(
        "cogvideo.model.CogVideoXTransformer3DModel",
        COGVIDEO,
        "CogVideoXTransformer3DModel",
        COGVIDEO,
        call_cogvideo,
    ),
    "Kandinsky 5": Pair(
        "kandinsky5.model.Kandinsky5",
        KANDINSKY | {"visual_embed_dim": 64},
        "Kandinsky5Transformer3DModel",
        KANDINSKY,
        call_kandinsky,
        tolerance=2e-3,  # Diffusers rounds its rotated q and k to bfloat16.
    ),
    "ACE-Step 1.5": Pair(
        "ace.ace_step15.AceStepDiTModel",
        ACE | {"num_layers": 1, "num_heads": 2, "num_kv_heads": 1, "condition_dim": 64},
        "AceStepTransformer1DModel",
        ACE | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "encoder_hidden_size": 64},
        call_ace_step,
        prefix="decoder.",
        beside={"encoder.text_projector.weight": noise(64, 64)},
    ),
    "Stable Audio": Pair(
        "audio.dit.AudioDiffusionTransformer",
        AUDIO,
        "StableAudioDiTModel",
        {"in_channels": 16, "out_channels": 16, "num_layers": 1, "num_attention_heads": 2}
        | {"num_key_value_attention_heads": 1, "cross_attention_dim": 64, "cross_attention_input_dim": 64}
        | {"global_states_input_dim": 64},
        call_stable_audio,
        prefix="model.model.",
        beside={
            f"model.model.transformer.layers.0.{norm}_norm.beta": torch.zeros(128)
            for norm in ("pre", "cross_attend", "ff")
        },
    ),
    "Stable Audio 3": Pair(
        "audio.dit.AudioDiffusionTransformer",
        AUDIO
        | {"project_cond_tokens": True, "global_cond_shared_embed": True, "global_cond_type": "adaLN"}
        | {"num_memory_tokens": 4, "attn_kwargs": {"qk_norm": "rms", "differential": True}, "norm_type": "rms_norm"}
        | {"timestep_features_type": "expo", "local_add_cond_dim": 17},
        "StableAudio3DiTModel",
        AUDIO | {"num_memory_tokens": 4, "local_add_cond_dim": 17},
        call_stable_audio_3,
        prefix="model.model.",
        beside={"conditioner.conditioners.prompt.padding_embedding": noise(64)},
    ),
    "MiniMax Music 3": Pair(
        "minimax_music.dit.MiniMaxMusic3DiT",
        {},
        "MiniMaxMusic3Transformer1DModel",
        {"num_layers": 1},
        call_music,
    ),
}
