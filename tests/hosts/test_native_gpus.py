"""The main job on each GPU, emulated: a Wan with a LoRA in ComfyUI's sampler, with no option set."""

from collections import Counter

import pytest
import torch

from quantloader.hosts.comfyui.linear import QuantizedLinear
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from quantloader.ops.select import selector
from support import models, reference
from support.emulator import H100, RTX_30, RTX_40, RTX_50, emulate
from support.integer_layers import HOST_WRITERS
from support.native import STEPS, load_pair, sample, with_lora
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LATENT = "1,16,2,12,12"
LENGTH_LIMITS = (4, 64)  # The video's 72 tokens are long and the text's 8 are medium, as in a real run.
GPUS = {"RTX 30": RTX_30, "RTX 40": RTX_40, "RTX 50": RTX_50, "H100": H100}
FP8, NVFP4, BLOCKS = reference.comfy_fp8, reference.comfy_nvfp4, reference.musubi_block
LAYERS = {
    "self_attn.q": "fp8",
    "self_attn.k": "nvfp4",
    "self_attn.v": "blocks",
    "self_attn.o": "fp8",
    "cross_attn.q": "nvfp4",
    "cross_attn.k": "blocks, text",
    "cross_attn.v": "fp8, text",
    "cross_attn.o": "nvfp4",
    "ffn.0": "blocks",
    "ffn.2": "fp8",
}
KERNELS = {
    "RTX 30": {"fp8": "int8", "nvfp4": "int8", "blocks": "int8", "fp8, text": "int8", "blocks, text": "int8"},
    "RTX 40": {"fp8": "int8", "nvfp4": "int8", "blocks": "int8", "fp8, text": "fp8-scaled", "blocks, text": "int8"},
    "RTX 50": {"fp8": "int8", "nvfp4": "nvfp4", "blocks": "int8", "fp8, text": "fp8-mx", "blocks, text": "int8"},
    "H100": {
        "fp8": "fp8-rowwise",
        "nvfp4": "exact",
        "blocks": "exact",
        "fp8, text": "fp8-rowwise",
        "blocks, text": "exact",
    },
}
# How the LoRA of a layer on the video's tokens arrives, with Triton and without. On the text's it runs beside.
LORA_WAYS = {
    "int8": ("folded", "folded"),
    "nvfp4": ("appended", "beside"),
    "fp8-rowwise": ("appended", "beside"),
    "exact": ("folded", "folded"),
}


def half_precision(model):
    model = model.clone()
    model.set_model_compute_dtype(torch.float16)
    model.force_cast_weights = False
    return model


def job(folder, writers):
    """Our model with a LoRA, and the float twin's latent with it and without."""
    ours, twin, state = load_pair(folder, models.wan(blocks=1), writers)
    lora = models.lora(state, 0.23, rank=8)
    latents = (sample(model, latent=LATENT) for model in (with_lora(twin, lora), twin))
    return half_precision(with_lora(ours, lora)), *latents


def sample_and_count(model, vendor, monkeypatch):
    """The latent, and for each layer a count of what each of its calls ran. Its first call has the checks too."""
    block, run = model.model.diffusion_model.blocks[0], QuantizedLinear.run
    names, calls = {layer: name for name, layer in block.named_modules()}, {}

    def totals():
        ran = {"GEMMs": len(vendor.calls), "Triton launches": len(vendor.triton_launches)}
        return selector.call_totals() + selector.lora_calls + Counter(vendor.fused_activations) + Counter(ran)

    def counting_run(layer, *args, **kwargs):
        before = totals()
        y = run(layer, *args, **kwargs)
        calls.setdefault(names[layer], []).append(totals() - before)
        return y

    with monkeypatch.context() as patch:
        patch.setattr(QuantizedLinear, "run", counting_run)
        latent = sample(model, latent=LATENT)
    assert {name: len(each) for name, each in calls.items()} == dict.fromkeys(LAYERS, STEPS)
    return latent, calls


@pytest.mark.parametrize("triton", [True, False], ids=["Triton", "no Triton"])
@pytest.mark.parametrize("gpu", GPUS)
def test_a_mixed_wan_with_a_lora(tmp_path, monkeypatch, little_vram, gpu, triton):
    ours, truth, without_lora = job(tmp_path, [FP8, NVFP4, BLOCKS])
    if gpu == "RTX 30":
        little_vram(0.1)
    with emulate(GPUS[gpu], triton=triton, windows=gpu != "H100", length_limits=LENGTH_LIMITS) as vendor:
        latent, calls = sample_and_count(ours, vendor, monkeypatch)
        report = latest_report(str(tmp_path / "quantized.safetensors"), Options())

    for name, kind in LAYERS.items():
        kernel, last = KERNELS[gpu][kind], calls[name][-1]
        way = "beside" if "text" in kind else LORA_WAYS[kernel][not triton]
        fused = int(kernel == "int8" and name == "ffn.2")
        assert bool(last.pop("Triton launches", 0)) == triton, name
        assert last == +Counter({kernel: 1, way: 1, "GEMMs": int(kernel != "exact"), "gelu_tanh": fused}), name
        assert calls[name][0][kernel] == 1, name
    reported = {layer.name.removeprefix("blocks.0."): layer.route for layer in report.layers}
    assert all(reported[name] == KERNELS[gpu][kind] for name, kind in LAYERS.items() if "text" not in kind)
    assert report.loras == {"side branch": len(LAYERS)} and not report.warnings
    assert relative_error(latent - without_lora, truth - without_lora) < (0.3 if gpu == "RTX 50" else 0.1)


@pytest.mark.parametrize("triton", [True, False], ids=["Triton", "no Triton"])
@pytest.mark.parametrize("gpu", GPUS)
def test_an_int8_wan_with_a_lora(tmp_path, monkeypatch, gpu, triton):
    ours, truth, without_lora = job(tmp_path, [HOST_WRITERS["int8-convrot"]])
    with emulate(GPUS[gpu], triton=triton, windows=gpu != "H100", length_limits=LENGTH_LIMITS) as vendor:
        latent, calls = sample_and_count(ours, vendor, monkeypatch)

    assert set(vendor.calls) == {"int8"}
    for name, kind in LAYERS.items():
        # Without Triton, 72 tokens repay a pass over the codes only where that keeps the activation fused.
        is_folded = "text" not in kind and (triton or name == "ffn.2")
        expected = {"GEMMs": 1, "folded" if is_folded else "beside": 1, "gelu_tanh": int(name == "ffn.2")}
        assert bool(calls[name][-1].pop("Triton launches", 0)) == (triton and is_folded), name
        assert calls[name][-1] == +Counter(expected), name
    assert relative_error(latent - without_lora, truth - without_lora) < 0.05


@pytest.mark.parametrize("gpu", [RTX_40, RTX_50, H100], ids=str)
def test_a_seed_gives_the_same_latent_whether_or_not_comfyui_batches_its_prompts(tmp_path, gpu, monkeypatch):
    ours, batches = job(tmp_path, [FP8, NVFP4, BLOCKS])[0], []
    # Torch's own 16-bit convolution rounds a batch differently in the last bit, and any later rounding amplifies that.
    convolution = ours.model.diffusion_model.patch_embedding
    whole = convolution.forward
    monkeypatch.setattr(convolution, "forward", lambda x: torch.cat([whole(each) for each in x.split(1)]))
    hook = ours.model.diffusion_model.blocks[0].register_forward_pre_hook(lambda _, args: batches.append(len(args[0])))
    with emulate(gpu, triton=False, length_limits=(4, 100)):  # Two samples together would count as long.
        together = sample(ours, latent=LATENT, cfg=3.0)
        monkeypatch.setattr(ours.model, "memory_required", lambda shape, **_: 1e30 if shape[0] > 1 else 0)
        apart = sample(ours, latent=LATENT, cfg=3.0)
    hook.remove()
    assert batches == [2] * STEPS + [1] * 2 * STEPS
    assert relative_error(together, apart) < 1e-3
