"""What a GPU user gets: a tiny Wan's latent against the float model's with the same LoRA, for us and for stock ComfyUI.

Both sides quantize their activations as on the GPU, which is emulated. Run it with ComfyUI's Python.
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from unittest import mock

import checkout  # noqa: F401
import torch
from safetensors.torch import save_file

import support.comfy_host  # noqa: F401
from quantloader.ops.select import selector
from support import models, reference
from support.emulator import RTX_30, RTX_40, RTX_50, emulate
from support.native import comfy, load, sample, with_lora

CASES = (
    ("FP8", reference.comfy_fp8, "RTX 30", RTX_30),
    ("FP8", reference.comfy_fp8, "RTX 40", RTX_40),
    ("NVFP4", reference.comfy_nvfp4, "RTX 40", RTX_40),
    ("NVFP4", reference.comfy_nvfp4, "RTX 50", RTX_50),
)
SEEDS = range(3)
LORA_SHARE = 0.01
LATENT = "1,16,2,16,16"  # 128 tokens, which take the kernels of a video's.
SIZE_LIMITS = (4, 64)


def as_on_gpu(stack, gpu):
    """Makes ComfyUI and comfy-kitchen take the GEMMs that the GPU has."""
    has = {"fp8": gpu >= RTX_40, "nvfp4": gpu >= RTX_50, "mxfp8": gpu >= RTX_50}
    for format, has_gemm in has.items():
        stack.enter_context(
            mock.patch.object(comfy.model_management, f"supports_{format}_compute", lambda *_, x=has_gemm: x)
        )
    stack.enter_context(mock.patch.object(comfy.model_management, "unet_dtype", lambda *_, **__: torch.float16))
    stack.enter_context(mock.patch.object(comfy.model_management, "unet_manual_cast", lambda *_, **__: torch.float16))


def errors(folder, writer, gpu, seed):
    state = models.wan(dim=256, ffn=512, seed=seed)
    lora = models.lora(state, LORA_SHARE, rank=16, seed=seed)
    save_file(state, folder / "float.safetensors")
    save_file(reference.quantize_state(state, [writer])[0], path := folder / "quantized.safetensors")
    truth = sample(with_lora(comfy.sd.load_diffusion_model(str(folder / "float.safetensors")), lora), latent=LATENT)

    with ExitStack() as stack:
        vendor = stack.enter_context(emulate(gpu, triton=False, windows=True, length_limits=SIZE_LIMITS))
        as_on_gpu(stack, gpu)
        with mock.patch("support.cuda_rules.require"):  # Its weights stay in the file here, and are not aligned.
            stock = sample(with_lora(comfy.sd.load_diffusion_model(str(path)), lora), latent=LATENT)
        stock_gemms = sorted(set(vendor.calls)) or ["16-bit"]
        before = selector.call_totals()
        ours = sample(with_lora(load(path), lora), latent=LATENT)
        ((our_kernel, _),) = (selector.call_totals() - before).most_common(1)
    comfy.model_management.unload_all_models()
    return reference.relative_error(ours, truth), reference.relative_error(stock, truth), our_kernel, stock_gemms[0]


@torch.inference_mode()
def main():
    print("| Format | GPU | quantloader | Our kernel | Stock ComfyUI | Its GEMM |\n|---|---|---|---|---|---|")
    for format, writer, name, gpu in CASES:
        found = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                found.append(errors(Path(folder), writer, gpu, seed))
        ours, stock, kernel, gemm = zip(*found, strict=True)
        print(f"| {format} | {name} | {mean(ours):.2%} | `{kernel[0]}` | {mean(stock):.2%} | {gemm[0]} |", flush=True)


if __name__ == "__main__":
    main()
