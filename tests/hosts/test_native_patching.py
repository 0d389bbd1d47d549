"""Every patch has its effect: each way of patching, on each format, against the float twin, with no option set."""

from functools import partial

import comfy.cldm.cldm
import comfy.controlnet
import comfy.hooks
import comfy.model_management
import comfy.ops
import comfy.sd
import pytest
import torch
from comfy_extras.nodes_model_merging import ModelMergeSimple
from safetensors.torch import load_file

from quantloader.hosts.comfyui.storage import quantized_modules
from support import dynamic_vram, models
from support.architectures import narrow
from support.lora_kinds import lora_file
from support.native import load, with_lora
from support.native_product import FORMATS, INTEGER_FORMATS, sampled_product, write
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")


def pair(folder, name, format, under=""):
    """Our model, its float twin, the twin's state dict, the quantized layers' names, and our loader."""
    with narrow.narrowed(name):
        narrow.write(name, folder / "source.safetensors")
        state, metadata = load_file(folder / "source.safetensors"), narrow.metadata(name)
        path, state, keys = write(folder / "model", state, format, metadata, under)
        twin = comfy.sd.load_diffusion_model_state_dict(dict(state), metadata=metadata)
        # W4A4's kernel is too noisy to show a patch's effect.
        make = partial(load, path, matmul="exact" if format == "w4a4" else "auto")
        return make(), twin, state, [key.removesuffix(".weight") for key in keys], make


def assert_same_effect(effect, ours, twin, format):
    expected = effect(twin)
    assert expected.norm() > 0
    assert relative_error(effect(ours), expected) < (0.08 if format in INTEGER_FORMATS else 0.005)


def lora(model, state, layers):
    return with_lora(model, models.lora(state, 0.3, layers=layers)), {}


def of_kind(kind, strength, model, state, layers):
    return with_lora(model, lora_file(kind, state, layers), strength), {}


def bypass(model, state, layers):
    return comfy.sd.load_bypass_lora_for_models(model, None, models.lora(state, 0.3, layers=layers), 1.0, 0)[0], {}


def hook(model, state, layers):
    return model, {"hooks": comfy.hooks.create_hook_lora(models.lora(state, 0.3, layers=layers), 1.0, 0)}


def oft(model, state, layers):
    generator = torch.Generator().manual_seed(0)
    shapes = {name: (len(state[f"{name}.weight"]) // 4, 4, 4) for name in layers}
    blocks = {name: torch.randn(shape, generator=generator) / 10 for name, shape in shapes.items()}
    return with_lora(model, {f"diffusion_model.{name}.oft_blocks": each for name, each in blocks.items()}), {}


def set_weights(model, state, layers):
    weights = {f"diffusion_model.{name}.set_weight": state[f"{name}.weight"].flip(0) for name in layers}
    return with_lora(model, weights), {}


def merge(model, state, layers):
    return ModelMergeSimple().merge(model, lora(model, state, layers)[0], 0.3)[0], {}


def weight_wrapper(model, state, layers):
    model = model.clone()
    for name in layers:
        change = state[f"{name}.weight"].flip(0) / 3
        model.add_weight_wrapper(f"diffusion_model.{name}.weight", lambda weight, change=change: weight + change)
    return model, {}


def object_patch(model, state, layers):
    model = model.clone()
    for name in layers:
        forward = model.get_model_object(f"diffusion_model.{name}").forward
        model.add_object_patch(f"diffusion_model.{name}.forward", lambda x, forward=forward: 1.3 * forward(x))
    return model, {}


WAYS = {
    "LoRA": lora,
    "bypass LoRA": bypass,
    "hook LoRA": hook,
    "LoKr": partial(of_kind, "LoKr", 30),
    "LoHa": partial(of_kind, "LoHa", 20),
    "DoRA": partial(of_kind, "DoRA", 1),
    "OFT": oft,
    "full-size diff": partial(of_kind, "full-size diff", 10),
    "set weight": set_weights,
    "model merge": merge,
    "weight wrapper": weight_wrapper,
    "object patch": object_patch,
}


def effect_of(way, name, state, layers, monkeypatch, model):
    plain = narrow.sample(model, name)
    patched, extras = way(model, state, layers)
    with monkeypatch.context() as patch:
        patch.setitem(narrow.MODELS[name], "extras", narrow.MODELS[name].get("extras", {}) | extras)
        return narrow.sample(patched, name) - plain


# These three have ComfyUI's fused MLPs, with GELU and with SwiGLU.
@pytest.mark.parametrize(
    "name", ["minimax_h3", *(pytest.param(each, marks=pytest.mark.release) for each in ("wan", "ltx2.3"))]
)
@pytest.mark.parametrize(("way", "format"), sampled_product(WAYS, FORMATS, [(way, "int8-convrot") for way in WAYS]))
def test_on_the_layers_of_the_blocks(tmp_path, monkeypatch, name, way, format):
    ours, twin, state, layers, _ = pair(tmp_path, name, format, ("blocks.", "transformer_blocks."))
    layers = [each for each in layers if "adaln" not in each and "gate_logits" not in each]
    assert_same_effect(partial(effect_of, WAYS[way], name, state, layers, monkeypatch), ours, twin, format)


@pytest.mark.parametrize("memory", ["resident", "offloaded", "dynamic"])
@pytest.mark.parametrize("format", ["int8-convrot", "fp8-tensor"])
def test_on_an_embedding(tmp_path, monkeypatch, little_vram, format, memory):
    name, layers = "ideogram4", ["embed_image_indicator"]
    _, twin, state, _, make = pair(tmp_path, name, format)
    outer = {"lokr_w1": torch.tensor([[1.0, 2.0], [-1.0, 0.5]]), "lokr_w2": state[f"{layers[0]}.weight"][:1, ::2] / 50}
    lokr = {f"diffusion_model.{layers[0]}.{suffix}": tensor for suffix, tensor in outer.items()}
    small = models.lora(state, 0.01, layers=layers)  # Rounding would bury it.
    ways = [lambda model, *_, each=each: (with_lora(model, each), {}) for each in (small, lokr)]
    ways += [hook, partial(of_kind, "full-size diff", 0.3), partial(of_kind, "DoRA", 0.1)]
    expected = [effect_of(way, name, state, layers, monkeypatch, twin) for way in ways]
    if memory == "dynamic":
        dynamic_vram.install(monkeypatch)
    elif memory == "offloaded":
        little_vram(0.1)
    with narrow.narrowed(name):
        ours = make(matmul="exact")
        assert f"diffusion_model.{layers[0]}.weight" in quantized_modules(ours.model)
        for way, truth in zip(ways, expected, strict=True):
            assert relative_error(effect_of(way, name, state, layers, monkeypatch, ours), truth) < 0.01
    comfy.model_management.unload_all_models()


def control_lora(twin):
    """As Stability's have it: the layers that a ControlNet adds, and a LoRA on each linear layer that it copies."""
    config = {key: value for key, value in twin.model.model_config.unet_config.items() if key != "out_channels"}
    built = comfy.cldm.cldm.ControlNet(**config, hint_channels=3, operations=comfy.ops.disable_weight_init)
    weights = models.Builder()
    for key, like in built.state_dict().items():
        if key.startswith(("input_hint", "zero_convs", "middle_block_out")):
            weights.tensor(key, *like.shape, std=0.5 * like[0].numel() ** -0.5)
        elif like.dim() == 2 and ".attn1." in key:
            weights.tensor(key.removesuffix("weight") + "up", len(like), 2, std=0.05)
            weights.tensor(key.removesuffix("weight") + "down", 2, like.shape[1], std=0.05)
    return comfy.controlnet.ControlLora(weights.state).set_cond_hint(torch.full((1, 3, 128, 128), 0.5), 1.0)


@pytest.mark.parametrize(
    "format",
    [pytest.param(each, marks=() if each in ("smoothed", "int8") else pytest.mark.release) for each in FORMATS],
)
def test_an_sdxl_control_lora_beside_a_lora(tmp_path, monkeypatch, format):
    ours, twin, state, layers, _ = pair(tmp_path, "sdxl", format)
    control, plain_lora = control_lora(twin), models.lora(state, 0.3, layers=layers[::2])

    def effect(model):
        def controlled(model, *_):
            return model, {"control": control.copy()}

        return effect_of(controlled, "sdxl", state, layers, monkeypatch, with_lora(model, plain_lora))

    assert_same_effect(effect, ours, twin, format)
    assert any(key.endswith("comfy_quant") for key in ours.model.state_dict())  # As for saving, once the run is over.
