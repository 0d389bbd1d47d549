"""Models at their published sizes, from ComfyUI's own classes on the meta device. Import this after ComfyUI."""

from pathlib import Path

import comfy.model_detection
import torch

from quantloader.convert.plan import FilePlan
from quantloader.convert.recipe import Recipe
from quantloader.loaders.checkpoint import Checkpoint, TensorSpec

_WAN = {"image_model": "wan2.1", "dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40, "out_dim": 16}
_FLUX = {
    **{"hidden_size": 3072, "num_heads": 24, "mlp_ratio": 4.0, "axes_dim": [16, 56, 56], "qkv_bias": True},
    **{"in_channels": 16, "out_channels": 16, "context_in_dim": 4096, "vec_in_dim": 768, "guidance_embed": True},
}
CONFIGS = {
    "Qwen-Image": {"image_model": "qwen_image", "in_channels": 64, "num_layers": 60},
    "MiniMax H3": {"image_model": "minimax_h3"},
    "Flux 1": _FLUX
    | {"image_model": "flux", "depth": 19, "depth_single_blocks": 38, "patch_size": 2, "theta": 10000}
    | {"txt_ids_dims": []},
    "HunyuanVideo": _FLUX
    | {"image_model": "hunyuan_video", "depth": 20, "depth_single_blocks": 40, "patch_size": [1, 2, 2], "theta": 256}
    | {"byt5": False, "meanflow": False, "use_cond_type_embedding": False, "vision_in_dim": None}
    | {"meanflow_sum": False},
    "SD3.5 Large": {
        **{"in_channels": 16, "patch_size": 2, "depth": 38, "adm_in_channels": 2048, "qk_norm": "rms"},
        **{"input_size": None, "num_patches": 36864, "pos_embed_max_size": 192, "pos_embed_scaling_factor": None},
        "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 2432}},
    },
    "Wan 14B": _WAN | {"model_type": "t2v", "in_dim": 16},
    "Wan S2V": _WAN | {"model_type": "s2v", "in_dim": 16},
}


def checkpoint(name):
    """The model as a BF16 checkpoint that has no values."""
    config = comfy.model_detection.model_config_from_unet_config(dict(CONFIGS[name]))
    config.set_inference_dtype(torch.bfloat16, None)
    state = config.get_model({}, device=torch.device("meta")).diffusion_model.state_dict()
    tensors = {
        key: TensorSpec(tuple(each.shape), torch.bfloat16, 2 * each.numel(), None) for key, each in state.items()
    }
    return Checkpoint(Path(name), sum(spec.nbytes for spec in tensors.values()), {}, "unquantized", {}, {}, tensors)


def plan(source, format, **options):
    return FilePlan(source, Recipe(format, **options), {}, {}, torch.device("cpu"))


def file_bytes(source, format):
    planned = plan(source, format)
    return planned.output(planned.targets()).most_bytes
