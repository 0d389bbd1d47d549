"""Files and launch flags beyond a scaled Wan or Flux in float32."""

import comfy.model_management
import comfy.sd
import comfy.utils
import pytest
import torch
from comfy.ldm.modules.diffusionmodules.mmdit import OpenAISignatureMMDITWrapper
from comfy.ops import manual_cast
from safetensors.torch import save_file

from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from support import models, reference
from support.native import STEPS, load, load_pair, sample, with_lora
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LAYERS = 20


def diffusers_sd3():
    sizes = {"patch_size": 2, "in_channels": 16, "depth": 2, "adm_in_channels": 64, "num_patches": 64}
    context = {"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}}
    native = OpenAISignatureMMDITWrapper(
        input_size=None, pos_embed_max_size=8, context_embedder_config=context, operations=manual_cast, **sizes
    ).state_dict()
    model = models.Builder()
    for key, target in comfy.utils.mmdit_to_diffusers({"depth": 2, "num_blocks": 2}).items():
        name, offset = (target, None) if isinstance(target, str) else target[:2]
        if name in native:
            shape = (native[name] if offset is None else native[name].narrow(*offset)).shape
            model.tensor(key, *shape, std=0.08)
    return model.state


def test_weights_that_comfyui_fuses_or_reorders_in_place(tmp_path, kernel_calls):
    state = diffusers_sd3()
    layers = [key.removesuffix(".weight") for key, value in state.items() if value.dim() == 2]
    ours, twin, _ = load_pair(tmp_path, state, [reference.comfy_fp8, reference.smoothed_nvfp4], layers)
    inputs = {"text": 64, "pooled": 64, "latent": "1,16,8,8"}
    assert relative_error(sample(ours, **inputs), sample(twin, **inputs)) < 1e-3  # It fuses in BF16.
    unpacked = len(layers) - kernel_calls()["cpu"] // STEPS
    assert unpacked == 2 * 6  # Each q, k and v, since their formats differ.
    (warning,) = latest_report(str(tmp_path / "quantized.safetensors"), Options()).warnings
    assert "qkv and 3 more: loaded unquantized" in warning.message


def test_a_file_in_which_every_tensor_is_fp8(tmp_path, kernel_calls):
    state = {key: value.to(torch.float8_e4m3fn) for key, value in models.wan().items()}
    save_file(state, tmp_path / "plain.safetensors")
    twin = comfy.sd.load_diffusion_model_state_dict({key: value.float() for key, value in state.items()})
    assert relative_error(sample(load(tmp_path / "plain.safetensors")), sample(twin)) < 1e-5
    assert kernel_calls() == {"cpu": (LAYERS + 6) * STEPS}


@pytest.mark.parametrize("flag", ["bf16_unet", "fp16_unet", "fp8_e4m3fn_unet"])
def test_launch_flags_for_the_dtype_keep_the_kernel_and_the_lora(tmp_path, monkeypatch, kernel_calls, flag):
    _, twin, state = load_pair(tmp_path, writers=(*reference.MIXED, reference.smoothed_nvfp4))
    lora = models.lora(state, 0.5)
    expected = sample(with_lora(twin, lora))
    monkeypatch.setattr(comfy.model_management.args, flag, True)
    monkeypatch.setattr(comfy.utils, "DISABLE_MMAP", True)
    assert relative_error(sample(with_lora(load(tmp_path / "quantized.safetensors"), lora)), expected) < 0.05
    assert kernel_calls() == {"cpu": LAYERS * STEPS}
