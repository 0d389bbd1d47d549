"""Nodes with the names and the widgets of KJNodes' two loaders, for the swap to replace. They never run."""

import folder_paths

_SWITCH = ("BOOLEAN", {"default": False})
_SETTINGS = {
    "weight_dtype": (["default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2", "fp16", "bf16", "fp32"],),
    "compute_dtype": (["default", "fp16", "bf16", "fp32"],),
    "patch_cublaslinear": _SWITCH,
    "sage_attention": (["disabled", "auto"],),
    "enable_fp16_accumulation": _SWITCH,
}


class DiffusionModelLoader:
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        file = {"model_name": (folder_paths.get_filename_list("diffusion_models"),)}
        return {"required": file | _SETTINGS, "optional": {"extra_state_dict": ("STRING", {"forceInput": True})}}


class CheckpointLoader:
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"ckpt_name": (folder_paths.get_filename_list("checkpoints"),)} | _SETTINGS}


NODE_CLASS_MAPPINGS = {"DiffusionModelLoaderKJ": DiffusionModelLoader, "CheckpointLoaderKJ": CheckpointLoader}
