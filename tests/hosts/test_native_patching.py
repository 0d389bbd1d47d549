"""Every patch has its effect: each way of patching, on each format, against the float twin, with no option set."""

from functools import partial
from itertools import product

import comfy.cldm.cldm
import comfy.controlnet
import comfy.hooks
import comfy.model_management
import comfy.ops
import comfy.sd
import pytest
import torch
from comfy_extras.nodes_hooks import SetClipHooks
from comfy_extras.nodes_model_merging import CLIPMergeSimple, ModelAdd, ModelMergeSimple, ModelSubtract
from safetensors.torch import load_file

from quantloader.hosts.comfyui.storage import quantized_modules
from support import dynamic_vram, models, narrow_encoders
from support.architectures import narrow
from support.encoder_table import ENCODERS
from support.lora_kinds import lora_file
from support.native import load, with_lora
from support.native_product import FORMATS, INTEGER_FORMATS, release_product, sampled_product, write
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


def bypass_of_kind(kind, strength, model, state, layers):
    return comfy.sd.load_bypass_lora_for_models(model, None, lora_file(kind, state, layers), strength, 0)[0], {}


def hook(model, state, layers):
    return model, {"hooks": comfy.hooks.create_hook_lora(models.lora(state, 0.3, layers=layers), 1.0, 0)}


def model_as_hook(model, state, layers):
    weights = {f"diffusion_model.{name}.weight": state[f"{name}.weight"].flip(0) for name in layers}
    return model, {"hooks": comfy.hooks.create_hook_model_as_lora(weights, None, 0.3, 0)}


def oft(model, state, layers, stages=()):
    """With `stages`, it is a BOFT."""
    generator = torch.Generator().manual_seed(0)
    shapes = {name: (*stages, len(state[f"{name}.weight"]) // 4, 4, 4) for name in layers}
    blocks = {name: torch.randn(shape, generator=generator) / 10 for name, shape in shapes.items()}
    file = {f"diffusion_model.{name}.oft_blocks": each for name, each in blocks.items()}
    return with_lora(model, file | {f"diffusion_model.{name}.alpha": torch.tensor(0.0) for name in layers}), {}


def set_weights(model, state, layers):
    weights = {f"diffusion_model.{name}.set_weight": state[f"{name}.weight"].flip(0) for name in layers}
    return with_lora(model, weights), {}


def merge(model, state, layers):
    return ModelMergeSimple().merge(model, lora(model, state, layers)[0], 0.3)[0], {}


def add_difference(model, state, layers):
    difference = ModelSubtract().merge(lora(model, state, layers)[0], model, 0.7)[0]
    return ModelAdd().merge(model, difference)[0], {}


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
RARER_WAYS = {
    "bypass LoKr": partial(bypass_of_kind, "LoKr", 30),
    "model as a hook": model_as_hook,
    "BOFT": partial(oft, stages=[2]),
    "GLoRA": partial(of_kind, "GLoRA", 10),
    "added difference": add_difference,
}


def effect_of(way, name, state, layers, monkeypatch, model):
    plain = narrow.sample(model, name)
    patched, extras = way(model, state, layers)
    with monkeypatch.context() as patch:
        patch.setitem(narrow.MODELS[name], "extras", narrow.MODELS[name].get("extras", {}) | extras)
        return narrow.sample(patched, name) - plain


def assert_same_effect_on_blocks(folder, monkeypatch, name, way, format):
    ours, twin, state, layers, _ = pair(folder, name, format, ("blocks.", "transformer_blocks."))
    layers = [each for each in layers if "adaln" not in each and "gate_logits" not in each]
    assert_same_effect(partial(effect_of, way, name, state, layers, monkeypatch), ours, twin, format)


# These three have ComfyUI's fused MLPs, with GELU and with SwiGLU.
@pytest.mark.parametrize(
    "name", ["minimax_h3", *(pytest.param(each, marks=pytest.mark.release) for each in ("wan", "ltx2.3"))]
)
@pytest.mark.parametrize(("way", "format"), sampled_product(WAYS, FORMATS, [(way, "int8-convrot") for way in WAYS]))
def test_on_the_layers_of_the_blocks(tmp_path, monkeypatch, name, way, format):
    assert_same_effect_on_blocks(tmp_path, monkeypatch, name, WAYS[way], format)


@pytest.mark.parametrize(
    ("way", "format"), release_product(RARER_WAYS, FORMATS, [(way, "int8-convrot") for way in RARER_WAYS])
)
def test_rarer_ways(tmp_path, monkeypatch, way, format):
    assert_same_effect_on_blocks(tmp_path, monkeypatch, "minimax_h3", RARER_WAYS[way], format)


@pytest.mark.parametrize(
    ("format", "memory"),
    [
        *product(["int8-convrot", "fp8-tensor"], ["resident", "offloaded", "dynamic"]),
        *(pytest.param(each, "resident", marks=pytest.mark.release) for each in ("int8", "fp8-channel", "gguf")),
    ],
)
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


def encoder_file(kind, state, layers):
    return lora_file(kind, state, layers, prefix="text_encoders.")


def encoder_lora(kind, strength, clip, state, layers):
    return comfy.sd.load_lora_for_models(None, clip, encoder_file(kind, state, layers), 0, strength)[1]


def encoder_bypass(clip, state, layers):
    layers = [name for name in layers if "embed" not in name]  # ComfyUI's bypass multiplies its input.
    return comfy.sd.load_bypass_lora_for_models(None, clip, encoder_file("LoRA", state, layers), 0, 1.0)[1]


def encoder_hook(clip, state, layers):
    hooks = comfy.hooks.create_hook_lora(encoder_file("LoRA", state, layers), 0, 1.0)
    return SetClipHooks().apply_hooks(clip, False, False, hooks)[0]


def encoder_merge(clip, state, layers):
    return CLIPMergeSimple().merge(clip, encoder_lora("LoRA", 1, clip, state, layers), 0.3)[0]


def encoder_weight_wrapper(clip, state, layers):
    clip = clip.clone()
    for name in (each for each in layers if "position" not in each):  # ComfyUI reads that table without its wrappers.
        change = state[f"{name}.weight"].flip(0) / 10
        clip.patcher.add_weight_wrapper(f"{name}.weight", lambda weight, change=change: weight + change)
    return clip


ENCODER_WAYS = {
    **{kind: partial(encoder_lora, kind, 1) for kind in ("LoKr", "LoHa", "DoRA", "full-size diff")},
    "bypass LoRA": encoder_bypass,
    "hook LoRA": encoder_hook,
    "merge": encoder_merge,
    "weight wrapper": encoder_weight_wrapper,
}
# CLIP reads its position table by hand, Qwen3 its embedding as a head, and MiniMax Music has fused MLPs.
PATCHED_ENCODERS = ("CLIP-L", "Qwen3 4B", "MiniMax Music, merged and pruned")


@pytest.mark.parametrize(
    ("name", "format"),
    release_product(PATCHED_ENCODERS[:2], [each for each in FORMATS if each != "gguf"], [("CLIP-L", "int8-convrot")])
    + release_product(PATCHED_ENCODERS[2:], ["int8-convrot", "nvfp4"]),
)
def test_on_every_matrix_of_a_text_encoder(tmp_path, monkeypatch, name, format):
    """Plain LoRAs are on every encoder in test_encoder_arrival.py."""
    narrow_encoders.narrow_all(monkeypatch)
    encoder = ENCODERS[name]
    paths, twin, _ = narrow_encoders.write_files(tmp_path, encoder, format)
    state = {key: each.clone() for key, each in twin.cond_stage_model.state_dict().items() if each.dim() == 2}
    layers = [key.removesuffix(".weight") for key in state if len(state[key]) % 4 == 0]

    def effects(clip):
        plain = narrow_encoders.run(clip)
        patched = {way: narrow_encoders.run(patch(clip, state, layers)) for way, patch in ENCODER_WAYS.items()}
        return {(way, part): patched[way][part] - plain[part] for way in patched for part in plain}

    narrow_encoders.assert_close(effects(narrow_encoders.load_ours(encoder, paths)), effects(twin), 1e-3)
