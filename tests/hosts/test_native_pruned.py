"""A model that was pruned in depth, against the stock loader on a twin whose pruned blocks are all zeros."""

import re

import comfy.model_management
import comfy.sd
import pytest
import torch
from safetensors.torch import load_file, save_file

from quantloader import CheckpointError
from quantloader.hosts.comfyui import pruned_blocks
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from support import dynamic_vram, models
from support.architectures import narrow
from support.native import STEPS, load, sample, with_lora
from support.reference import quantize_state, relative_error
from support.wrapper import sweep

pytestmark = pytest.mark.usefixtures("like_a_prompt")

# An architecture's lists of blocks, each with the setting that gives its length.
STACKS = {
    "wan": {"blocks": "num_layers"},
    "flux": {"double_blocks": "depth", "single_blocks": "depth_single_blocks"},
    "qwen_image": {"transformer_blocks": "num_layers"},
    "z_image": {"layers": "n_layers"},
    "ltx2.3": {"transformer_blocks": "num_layers"},
    "minimax_h3": {"blocks": "num_layers"},
    "krea2": {"blocks": "layers"},
    "ideogram4": {"layers": "num_layers"},
    "boogu": {"double_stream_layers": "num_double_stream_layers", "single_stream_layers": "num_layers"},
    "ernie": {"layers": "num_layers"},
    "kandinsky5": {"visual_transformer_blocks": "num_visual_blocks"},
    "anima": {"blocks": "num_blocks"},
    "wan_humo": {"blocks": "num_layers"},
    "sd3.5": {"joint_blocks": "depth"},
    "ltxv": {"transformer_blocks": "num_layers"},
}
LTXV = {"attention_head_dim": 8, "cross_attention_dim": 256, "caption_channels": 64}
SD3_CONTEXT = {"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 3 * 64}}


def three_deep(name):
    ltxv = {"config": {"image_model": "ltxv"}, "header": LTXV, "latent": (1, 128, 2, 4, 4)}
    model = narrow.MODELS.get(name) or ltxv | {
        "context": narrow.noise(1, 8, 64),
        "extras": {"attention_mask": torch.ones(1, 8)},
    }
    sizes = dict.fromkeys(STACKS[name].values(), 3)
    if name == "sd3.5":  # Its width follows from its depth.
        sizes["context_embedder_config"] = SD3_CONTEXT
    return model | {part: model[part] | sizes for part in ("config", "fixed", "header") if part in model}


def pruned_and_zeroed(state, *blocks):
    names = tuple(f"{block}." for block in blocks)
    pruned = {key: value for key, value in state.items() if not key.startswith(names)}
    assert len(pruned) < len(state)
    return pruned, {key: value if key in pruned else torch.zeros_like(value) for key, value in state.items()}


@pytest.mark.parametrize("name", sweep(STACKS, "flux", "qwen_image", "z_image"))
def test_each_kind_of_block_hands_its_input_on(tmp_path, monkeypatch, name):
    monkeypatch.setitem(narrow.MODELS, name, three_deep(name))
    with narrow.narrowed(name):
        narrow.write(name, tmp_path / "whole.safetensors")
        whole = {key: value.float() for key, value in load_file(tmp_path / "whole.safetensors").items()}
        pruned, zeroed = pruned_and_zeroed(whole, *(f"{stack}.1" for stack in STACKS[name]))
        save_file(pruned, tmp_path / "pruned.safetensors", narrow.metadata(name))
        ours = narrow.sample(load(tmp_path / "pruned.safetensors"), name)
        twin, unpruned = (
            narrow.sample(comfy.sd.load_diffusion_model_state_dict(state, metadata=narrow.metadata(name)), name)
            for state in (zeroed, whole)
        )
    assert relative_error(ours, twin) < 1e-5 < 1e-3 < relative_error(unpruned, twin)


@pytest.mark.parametrize("memory", ["resident", "offloaded", "dynamic"])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_lora_finds_the_blocks_after_a_gap(tmp_path, monkeypatch, little_vram, kernel_calls, prefix, memory):
    stored, values = quantize_state(models.wan(blocks=5))
    pruned, _ = pruned_and_zeroed(stored, "blocks.1", "blocks.3")
    kept, zeroed = pruned_and_zeroed(values, "blocks.1", "blocks.3")
    expected = sample(with_lora(comfy.sd.load_diffusion_model_state_dict(zeroed), models.lora(kept, 0.2)))
    if memory == "dynamic":
        dynamic_vram.install(monkeypatch)
    elif memory == "offloaded":
        little_vram(0.1)
    save_file({prefix + key: value for key, value in pruned.items()}, path := tmp_path / "pruned.safetensors")
    ours = load(path)
    assert relative_error(sample(with_lora(ours, models.lora(kept, 0.2))), expected) < 1e-5
    assert kernel_calls() == {"cpu": 3 * 10 * STEPS}
    assert all(block.cross_attn for block in ours.model.diffusion_model.blocks)
    (warning,) = latest_report(str(path), Options()).warnings
    assert re.match(r"It lacks .*blocks\.1 and 1 more, .*pruned in depth", warning.message)

    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), ours)
    assert relative_error(sample(load(tmp_path / "saved.safetensors")), sample(ours)) < 1e-5
    comfy.model_management.unload_all_models()


def test_a_kind_of_block_that_is_not_known_is_refused(tmp_path, monkeypatch):
    monkeypatch.delitem(pruned_blocks._RETURNED_ARGUMENTS, "wan.model.WanAttentionBlock")
    save_file(pruned_and_zeroed(models.wan(blocks=3), "blocks.1")[0], tmp_path / "pruned.safetensors")
    with pytest.raises(CheckpointError, match=r"layer blocks\.1: The file lacks this block"):
        load(tmp_path / "pruned.safetensors")
