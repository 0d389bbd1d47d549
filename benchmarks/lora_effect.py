"""The error in a LoRA's effect on a tiny Wan's latent, ours beside stock ComfyUI's. Run it with ComfyUI's Python."""

import tempfile
from pathlib import Path

import checkout  # noqa: F401
import torch

import support.comfy_host  # noqa: F401
from support import models, reference
from support.integer_layers import HOST_WRITERS
from support.native import comfy, effect_error, load, load_pair, with_lora

FORMATS = {
    "FP8": [reference.comfy_fp8],
    "NVFP4": [reference.comfy_nvfp4],
    "NVFP4 and FP8": [reference.comfy_nvfp4, reference.comfy_fp8],
    "INT8 ConvRot": [HOST_WRITERS["int8-convrot"]],
}


@torch.inference_mode()
def main():
    print("| Format | LoRA's size | Side branch | `lora_mode=merge` | Stock ComfyUI |\n|---|---|---|---|---|")
    for name, writers in FORMATS.items():
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            ours, twin, state = load_pair(Path(folder), writers=writers, matmul="exact")
            path = str(Path(folder) / "quantized.safetensors")
            loaders = (ours, load(path, matmul="exact", lora_mode="merge"), comfy.sd.load_diffusion_model(path))
            for share in (0.001, 0.01, 0.05):
                lora = models.lora(state, share)
                errors = [effect_error(each, twin, lambda model, x=lora: with_lora(model, x)) for each in loaders]
                print(
                    f"| {name} | {share:.1%} | " + " | ".join(f"{float(f'{error:.2g}'):g}" for error in errors) + " |"
                )


if __name__ == "__main__":
    main()
