"""Loading and sampling in this process, through ComfyUI's own nodes."""

import comfy.sd
import nodes
import torch
from safetensors.torch import save_file

from quantloader.hosts.comfyui.loading import load_diffusion_model
from quantloader.loaders.options import Options

from . import models
from .probe_nodes import ProbeInputs
from .reference import MIXED, quantize_state, relative_error

TEXT = 4096
STEPS = 2


def load(path, **options):
    return load_diffusion_model(str(path), Options(**options))


def load_pair(folder, state=None, writers=MIXED, layers=None, **options):
    """A quantized model through our loader, its float twin through the stock one, and the twin's state dict."""
    quantized, twin = quantize_state(state or models.wan(), writers, layers)
    save_file(quantized, folder / "quantized.safetensors")
    save_file(twin, folder / "twin.safetensors")
    stock = comfy.sd.load_diffusion_model(str(folder / "twin.safetensors"))
    return load(folder / "quantized.safetensors", **options), stock, twin


def sample(model, text=TEXT, pooled=0, latent="1,16,2,8,8", hooks=None, negative_hooks=None, cfg=1.0, seed=1):
    conditioning, empty = ProbeInputs().make(text, pooled, latent)
    positive, negative = (
        [[context, extras | ({"hooks": each} if each else {})] for context, extras in conditioning]
        for each in (hooks, negative_hooks)
    )
    with torch.inference_mode():
        return nodes.common_ksampler(model, seed, STEPS, cfg, "euler", "simple", positive, negative, empty)[0][
            "samples"
        ]


def with_lora(model, lora, strength=1.0):
    return comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0]


def effect_error(ours, twin, patch, **inputs):
    """How far the change that `patch` makes to our model's latent is from the change that it makes to the twin's."""
    ours_effect, twin_effect = (sample(patch(model), **inputs) - sample(model, **inputs) for model in (ours, twin))
    assert twin_effect.norm() > 0
    return relative_error(ours_effect, twin_effect)
