"""LoRAs in WanVideoWrapper graphs. The truth is a float32 twin in the wrapper's own loader."""

import pytest
import torch
from safetensors.torch import load_file

from support import models, reference, wan_variants
from support.dialect_writers import modelopt_svdquant
from support.lora_kinds import ON_THE_KERNEL, lora_file
from support.reference import WRITERS, relative_error
from support.server import PromptFailed, node
from support.wrapper import (
    I2V_EMBEDS,
    T2V_EMBEDS,
    add_pair,
    compile_settings,
    lora_select,
    our_loader,
    randn,
    sample_and_look,
    sampler,
    short_graph,
    stock_loader,
    sweep,
    value,
)

STATE = wan_variants.t2v()
CALLS = 40
MIXED_AND_SMOOTHED = (*reference.MIXED, reference.smoothed_nvfp4)
LORA = {"lora": ["lora", 0]}
SET_LORAS = node("WanVideoSetLoRAs", **LORA)


class Pair:
    """A quantized model and its twin on a server."""

    def __init__(self, server, name, writers):
        self.server = server
        self.name, self.twin = add_pair(server, name, STATE, writers)
        self.twin_base, _ = server.sample(short_graph(stock_loader(self.twin)))
        self.base, _ = server.sample(short_graph(our_loader(self.name)))

    def add_lora(self, name, tensors):
        return self.server.add_model(f"{name}.safetensors", tensors, "loras")

    def twin_with(self, nodes, **graph):
        return self.server.sample(short_graph(stock_loader(self.twin, **LORA), nodes=nodes, **graph))[0]

    def in_loader(self, nodes, options=None, **graph):
        loader = our_loader(self.name, **LORA, **options or {})
        return sample_and_look(self.server, short_graph(loader, nodes=nodes, **graph))

    def through_set_loras(self, nodes, options=None, **graph):
        loader = our_loader(self.name, **options or {})
        return sample_and_look(self.server, short_graph(loader, SET_LORAS, nodes=nodes, **graph))

    def effect_error(self, latent, expected):
        assert relative_error(expected, self.twin_base) > 1e-5
        return relative_error(latent - self.base, expected - self.twin_base)


@pytest.fixture(scope="module")
def pair(wrapper_server):
    return Pair(wrapper_server, "for-loras", MIXED_AND_SMOOTHED)


@pytest.mark.parametrize("format", sweep(WRITERS, "nvfp4"))
def test_full_effect_in_every_format_with_the_kernel_on(wrapper_server, format):
    pair = Pair(wrapper_server, f"effect-{format}", [WRITERS[format]])
    for share in (0.001, 0.01, 0.05):
        name = pair.add_lora(f"share-{format}-{share}", models.lora(STATE, share))
        expected = pair.twin_with({"lora": lora_select(name, merge=False)})
        latent, calls, state = pair.in_loader({"lora": lora_select(name)})
        assert pair.effect_error(latent, expected) < 0.01
        assert calls == CALLS and state["report"]["loras"] == {"side branch": 20}


@pytest.mark.parametrize("merge", sweep([True, False], True))
def test_several_loras_with_alpha_negative_and_zero_strength(pair, merge):
    names = [pair.add_lora(f"multi{n}", models.lora(STATE, 0.02, 2 + n, alpha=n or None, seed=n)) for n in range(3)]
    slots = zip([*names, "none", "none"], [1.0, -0.7, 0.0, 1.0, 1.0], strict=True)
    inputs = {
        key: x for n, slot in enumerate(slots) for key, x in zip((f"lora_{n}", f"strength_{n}"), slot, strict=True)
    }
    expected = pair.twin_with({"lora": node("WanVideoLoraSelectMulti", **inputs)})
    latent, calls, _ = pair.in_loader(
        {"lora": node("WanVideoLoraSelectMulti", **inputs, merge_loras=merge, low_mem_load=merge)}
    )
    assert pair.effect_error(latent, expected) < 0.01 and calls == CALLS


def test_biases_norms_unquantized_layers_and_the_head_are_patched_every_way_in(pair):
    name = pair.add_lora("distilled", wan_variants.distillation_lora(STATE))
    expected = pair.twin_with({"lora": lora_select(name)})
    unmerged = {"lora": lora_select(name, merge=False)}
    for latent, calls, _ in (
        pair.in_loader({"lora": lora_select(name)}),
        pair.in_loader(unmerged),
        pair.through_set_loras(unmerged),
    ):
        assert pair.effect_error(latent, expected) < 1e-3 and calls == CALLS
    stock, _ = pair.server.sample(short_graph(stock_loader(pair.twin), SET_LORAS, nodes=unmerged))
    assert pair.effect_error(stock, expected) > 0.1  # The wrapper's own unmerged mode drops much of this LoRA.


def test_a_modulation_diff_applies(pair):
    """The wrapper's merge skips these, so the twin has it added beforehand."""
    key, diff = "blocks.1.modulation", torch.full((1, 6, 192), 0.05)
    _, twin = add_pair(pair.server, "modulated", STATE | {key: STATE[key] + diff}, MIXED_AND_SMOOTHED)
    expected, _ = pair.server.sample(short_graph(stock_loader(twin)))
    latent, _, _ = pair.in_loader(
        {"lora": lora_select(pair.add_lora("modulated", {f"diffusion_model.{key}.diff": diff}))}
    )
    assert pair.effect_error(latent, expected) < 1e-3


LAYERS = ["blocks.0.self_attn.o", "blocks.1.ffn.2", "text_embedding.2"]


def after_a_plain_lora(pair, kind, strength=0.8):
    name = pair.add_lora(kind, lora_file(kind, STATE, LAYERS))
    plain = lora_select(pair.add_lora(f"beside {kind}", models.lora(STATE, 0.01)))
    return {"plain": plain, "lora": lora_select(name, strength, prev_lora=["plain", 0])}


@pytest.mark.parametrize("kind", sweep(ON_THE_KERNEL, "LoRA", "LoHa with DoRA by columns"))
def test_every_kind_of_lora_keeps_the_kernel(pair, kind):
    nodes = after_a_plain_lora(pair, kind)
    expected = pair.twin_with(nodes)
    latent, calls, state = pair.in_loader(nodes)
    assert relative_error(latent, expected) < 1e-5 and pair.effect_error(latent, expected) < 1e-3 and calls == CALLS
    assert not state["report"]["warnings"] and sum(state["report"]["loras"].values()) == (21 if kind == "LoRA" else 20)
    assert all(note.startswith("side branch") for note in state["report"]["loras"])


@pytest.mark.parametrize("kind", sweep(["LoHa of high rank", "full-size diff"], "full-size diff"))
def test_patches_with_no_side_branch_are_right_and_reported(pair, kind):
    nodes = after_a_plain_lora(pair, kind)
    expected = pair.twin_with(nodes)
    logged = len(pair.server.log)
    for _ in range(2):
        latent, calls, state = pair.in_loader(nodes)
        assert pair.effect_error(latent, expected) < 1e-3 and calls == CALLS - 4
    assert state["report"]["loras"] == {"side branch": 18, f"patched on the fly ({kind})": 2}
    assert [layer["name"] for layer in state["report"]["layers"] if layer["route"] == "patched"] == LAYERS[:2]
    assert pair.server.log[logged:].count("2 layers left their fast kernel") == 1


def test_schedules_reach_every_kind_of_patch(pair):
    kinds = {
        **{"blocks.1.ffn.0": "LoKr", "blocks.0.ffn.0": "LoHa", "time_embedding.2": "LoKr"},
        **{"blocks.0.ffn.2": "DoRA", "blocks.1.ffn.2": "LoHa with DoRA by columns"},
        "blocks.0.self_attn.v": "full-size diff",  # The only one to leave its kernel.
    }
    tensors = wan_variants.distillation_lora(STATE)
    tensors = {key: t for key, t in tensors.items() if not any(f"{layer}.lora" in key for layer in kinds)}
    for layer, kind in kinds.items():
        tensors |= lora_file(kind, STATE, [layer])
    name = pair.add_lora("scheduled", tensors)
    # The twin samples in two parts, with the LoRA merged at each part's strength.
    rest = {
        "lora": lora_select(name, 2.0),
        "later": lora_select(name, -1.0),
        "later_loader": stock_loader(pair.twin, lora=["later", 0]),
        "later_model": node("ProbeWanFirstBlocks", model=["later_loader", 0], blocks=2),
        "finish": sampler("later_model", steps=3, start_step=1, samples=["sampler", 0]),
    }
    graph = short_graph(stock_loader(pair.twin, **LORA), nodes=rest, steps=3, end_step=1)
    expected, _ = pair.server.sample(graph, latent=("finish", 0))

    nodes = {"schedule": value([2.0, -1.0]), "lora": lora_select(name, ["schedule", 0], merge=False)}
    for sample in (pair.in_loader, pair.through_set_loras):
        for force_offload in (False, True):
            latent, calls, _ = sample(nodes, steps=3, force_offload=force_offload)
            assert relative_error(latent, expected) < 1e-5 and calls == 3 * 19


def test_changing_or_removing_a_lora_reloads_nothing(pair):
    name = pair.add_lora("changing", wan_variants.distillation_lora(STATE))
    options = {"matmul": "exact"}
    logged = len(pair.server.log)
    runs = [
        pair.through_set_loras({"lora": lora_select(name, strength, merge=False)}, options, force_offload=False)
        for strength in (1.0, 0.5, 1.0)
    ]
    without = sample_and_look(pair.server, short_graph(our_loader(pair.name, **options), force_offload=False))

    assert torch.equal(runs[0][0], runs[2][0]) and relative_error(runs[1][0], runs[0][0]) > 1e-3
    assert torch.equal(without[0], pair.base)
    assert without[2]["lora_bytes"] == 0 and not without[2]["report"]["loras"]
    assert without[2]["weight_ages"] == [4]
    assert len({state["file_digest"] for _, _, state in (*runs, without)}) == 1
    assert pair.server.log[logged:].count(f"quantloader: {pair.name}") == 1


def test_a_lora_stays_on_the_device_between_runs(pair):
    nodes = {"lora": lora_select(pair.add_lora("staying", models.lora(STATE)), merge=False)}
    ages = [pair.through_set_loras(nodes, force_offload=False)[2]["branch_ages"] for _ in range(2)]
    assert ages == [[1], [2]]


def test_clones_with_different_loras_in_one_graph(pair):
    first = pair.add_lora("clone-a", wan_variants.distillation_lora(STATE))
    second = pair.add_lora("clone-b", models.lora(STATE, 0.05, layers=["blocks.0.ffn.0"], seed=9))
    expected = [pair.twin_with({"lora": lora_select(name)}) for name in (first, second)]
    graph = short_graph(our_loader(pair.name), force_offload=False)
    for index, name in enumerate((first, second)):
        graph[f"lora{index}"] = lora_select(name, merge=False)
        graph[f"clone{index}"] = node("WanVideoSetLoRAs", model=["model", 0], lora=[f"lora{index}", 0])
        graph[f"sampler{index}"] = sampler(f"clone{index}", force_offload=False)
    ends = {f"end{name}": node("ProbeResult", latent=[f"sampler{name}", 0]) for name in (0, 1, "")}
    for _ in range(2):
        outputs = pair.server.run(graph | ends)
        latents = [load_file(outputs[name]["path"][0])["samples"] for name in ends]
        assert all(pair.effect_error(*both) < 0.01 for both in zip(latents, expected, strict=False))
        assert torch.equal(latents[2], pair.base)


def test_merge_mode_needs_no_branch_and_can_be_undone(wrapper_server):
    pair = Pair(wrapper_server, "merging", [reference.comfy_fp8, reference.musubi_block])
    name = pair.add_lora("merging", models.lora(STATE, 0.3))
    expected = pair.twin_with({"lora": lora_select(name)})
    nodes, options = {"lora": lora_select(name, merge=False)}, {"lora_mode": "merge"}
    runs = [pair.through_set_loras(nodes, options, force_offload=False) for _ in range(2)]
    for age, (latent, calls, state) in enumerate(runs, 1):
        assert 1e-3 < pair.effect_error(latent, expected) < 0.3
        assert calls == CALLS and state["lora_bytes"] == 0 and state["weight_ages"] == [age]
        assert state["report"]["loras"] == {"merged and re-quantized": 20}
    assert torch.equal(wrapper_server.sample(short_graph(our_loader(pair.name, **options)))[0], pair.base)


@pytest.mark.release
def test_merge_mode_allows_for_pre_quant_scale(wrapper_server):
    pair = Pair(wrapper_server, "merging-smoothed", [reference.smoothed_nvfp4])
    nodes = {"lora": lora_select(pair.add_lora("merging-smoothed", models.lora(STATE, 1.0)))}
    expected = pair.twin_with(nodes)
    assert pair.effect_error(pair.in_loader(nodes, {"lora_mode": "merge"})[0], expected) < 0.3


def test_stand_in_lora(pair):
    tensors = models.Builder(8)
    for name in (f"diffusion_model.blocks.{index}.self_attn.{part}_loras" for index in range(30) for part in "qkv"):
        tensors.linear(f"{name}.down", 128, 192, bias=False)
        tensors.linear(f"{name}.up", 192, 128, bias=False)
    nodes = {"lora": lora_select(pair.add_lora("stand-in", tensors.state), merge=False)}
    embeds = T2V_EMBEDS | {"standin_input": {"ip_image_latent": randn(1, 16, 1, 8, 8), "freq_offset": 1}}
    expected = pair.twin_with(nodes, embeds=embeds)
    for _ in range(2):
        assert pair.effect_error(pair.in_loader(nodes, embeds=embeds)[0], expected) < 0.01


def test_unianimate_lora(pair):
    extra = models.Builder(9)
    for index in range(7):
        shape = (192, 4, 1, 2, 2) if index == 6 else (4, 4 if index else 3, 3, 3, 3)
        extra.tensor(f"dwpose_embedding.{2 * index}.weight", *shape, std=0.2)
        extra.tensor(f"dwpose_embedding.{2 * index}.bias", shape[0])
        extra.tensor(f"randomref_embedding_pose.{2 * index}.weight", 1, 1, 3, 3)
        extra.tensor(f"randomref_embedding_pose.{2 * index}.bias", 1)
    poses = {"pose": randn(1, 3, 5, 64, 64), "strength": 1.0, "start_percent": 0.0, "end_percent": 1.0}
    name = pair.add_lora("unianimate", extra.state | models.lora(STATE, 0.05))
    graph = {"nodes": {"lora": lora_select(name, merge=False), "poses": value(poses)}, "unianimate_poses": ["poses", 0]}
    expected = pair.twin_with(**graph)
    assert relative_error(pair.in_loader(**graph)[0], expected) < 1e-4


def test_loras_that_cannot_apply_say_so(pair):
    other_size = pair.add_lora("other-size", models.lora(wan_variants.t2v(dim=96)))
    with pytest.raises(PromptFailed, match=r"does not fit layer blocks\.0\..*another model"):
        pair.through_set_loras({"lora": lora_select(other_size, merge=False)})
    assert torch.equal(pair.server.sample(short_graph(our_loader(pair.name)))[0], pair.base)

    for_i2v = {"patch_embedding.diff": torch.ones(192, 36, 1, 2, 2)}
    factors = {
        "patch_embedding.lora_up.weight": torch.ones(192, 4),
        "patch_embedding.lora_down.weight": torch.ones(4, 144),
    }
    for index, tensors in enumerate((for_i2v, factors)):
        name = pair.add_lora(f"for-i2v-{index}", {f"diffusion_model.{key}": each for key, each in tensors.items()})
        latent, _, state = pair.in_loader({"lora": lora_select(name)})
        (warning,) = state["report"]["warnings"]
        assert "patch_embedding.weight has another shape" in warning["message"] and torch.equal(latent, pair.base)


def test_a_control_lora_has_its_effect(pair):
    tensors = models.Builder(10)
    tensors.tensor("diffusion_model.patch_embedding.lora_A.weight", 4, 32, 1, 2, 2, std=0.1)
    tensors.tensor("diffusion_model.patch_embedding.lora_B.weight", 192, 4, 1, 1, 1, std=0.1)
    reshape = {"diffusion_model.patch_embedding.reshape_weight": torch.tensor([192, 32, 1, 2, 2])}
    nodes = {"lora": lora_select(pair.add_lora("control", tensors.state | reshape | models.lora(STATE, 0.1)))}
    control = {"control_images": randn(16, 2, 8, 8)}
    embeds = T2V_EMBEDS | {"control_embeds": control}
    with pytest.raises(PromptFailed, match="control LoRA has to stay on for every step"):
        pair.in_loader(nodes, embeds=T2V_EMBEDS | {"control_embeds": control | {"end_percent": 0.1}})
    expected = pair.twin_with(nodes, embeds=embeds)
    latent, calls, _ = pair.in_loader(nodes, embeds=embeds)
    assert pair.effect_error(latent, expected) < 1e-3 and calls == CALLS


@pytest.mark.release
def test_a_lora_under_animates_own_names_for_its_face_fusers(wrapper_server):
    state = wan_variants.animate()
    name, _ = add_pair(wrapper_server, "animate-lora", state, [reference.comfy_fp8])
    original = models.lora(state, 0.5, layers=["face_adapter.fuser_blocks.1.linear2"])
    renamed = {key.replace("face_adapter.fuser_blocks.1", "blocks.5.fuser_block"): t for key, t in original.items()}
    embeds = I2V_EMBEDS | {"pose_latents": randn(1, 16, 1, 8, 8), "face_pixels": randn(1, 3, 1, 512, 512)}

    def run(lora_name, tensors, *loaders):
        nodes = {"lora": lora_select(wrapper_server.add_model(lora_name, tensors, "loras"), 1.0, False)}
        latent, _, seen = sample_and_look(wrapper_server, short_graph(*loaders, nodes=nodes, blocks=6, embeds=embeds))
        assert [layer["name"] for layer in seen["report"]["layers"] if layer["lora"]] == [
            "blocks.5.fuser_block.linear2"
        ]
        return latent

    expected = run("fuser-renamed.safetensors", renamed, our_loader(name), SET_LORAS)
    assert torch.equal(run("fuser-set.safetensors", original, our_loader(name), SET_LORAS), expected)
    assert torch.equal(run("fuser-loader.safetensors", original, our_loader(name, **LORA)), expected)


@pytest.mark.parametrize("compiled", sweep([{}, {"compile_args": ["compile", 0]}], {}), ids=["eager", "compiled"])
def test_a_node_that_multiplies_by_the_weight_itself_gets_the_loras_and_the_smoothing(pair, compiled):
    kinds = {"blocks.0.self_attn.o": "LoRA", "blocks.0.ffn.0": "DoRA", "text_embedding.2": "LoRA"}
    tensors = {key: t for layer, kind in kinds.items() for key, t in lora_file(kind, STATE, [layer]).items()}
    nodes = {"lora": lora_select(pair.add_lora(f"bypassed-{len(compiled)}", tensors))}
    by_hand = [node("ProbeWanByHand", layer=layer) for layer in kinds]
    graph = {"nodes": nodes | {"compile": compile_settings("cudagraphs")}, "blocks": 1}
    expected, _ = pair.server.sample(short_graph(stock_loader(pair.twin, **LORA), **graph))
    latent, calls, state = sample_and_look(
        pair.server, short_graph(our_loader(pair.name, **LORA, **compiled), *by_hand, **graph)
    )
    assert relative_error(latent, expected) < 1e-5 and calls == 2 * 8
    off_kernel = {layer["name"] for layer in state["report"]["layers"] if layer["route"] == "patched"}
    assert off_kernel == (set() if compiled else {"blocks.0.self_attn.o", "blocks.0.ffn.0"})


def test_a_weight_that_the_wrapper_multiplies_by_hand_has_its_smoothing_and_its_lora(wrapper_server):
    state, layers = wan_variants.animate(), ["motion_encoder.enc.fc.0"]
    name, twin = add_pair(wrapper_server, "by-hand", state, [reference.smoothed_nvfp4], layers)
    lora = wrapper_server.add_model("by-hand.safetensors", models.lora(state, 1.0, layers=layers), "loras")
    embeds = I2V_EMBEDS | {"pose_latents": randn(1, 16, 1, 8, 8), "face_pixels": randn(1, 3, 1, 512, 512)}
    graph = {"nodes": {"lora": lora_select(lora, merge=False)}, "blocks": 1, "embeds": embeds, "steps": 1}
    (up,), (down,) = (
        [t for key, t in models.lora(state, 1.0, layers=layers).items() if part in key] for part in ("up", "down")
    )
    merged = load_file(wrapper_server.base / "models" / "diffusion_models" / twin)
    merged[f"{layers[0]}.weight"] = merged[f"{layers[0]}.weight"] + up @ down
    expected, _ = wrapper_server.sample(
        short_graph(stock_loader(wrapper_server.add_model("by-hand-merged.safetensors", merged)), **graph)
    )
    without, _ = wrapper_server.sample(short_graph(our_loader(name), **graph))
    latent, _ = wrapper_server.sample(short_graph(our_loader(name), SET_LORAS, **graph))
    assert relative_error(latent, expected) < relative_error(without, expected) / 100


@pytest.mark.parametrize("kind", sweep(["LoRA", "DoRA", "full-size diff", "merged"], "DoRA"))
def test_svdquants_term_is_always_there(wrapper_server, kind):
    pair = Pair(wrapper_server, f"svdquant {kind}", [modelopt_svdquant])
    assert relative_error(pair.base, pair.twin_base) < 1e-5
    if kind == "merged":
        nodes = {"lora": lora_select(pair.add_lora("svdquant merged", models.lora(STATE, 1.0)))}
        assert pair.effect_error(pair.in_loader(nodes, {"lora_mode": "merge"})[0], pair.twin_with(nodes)) < 0.3
        return
    nodes = {"lora": lora_select(pair.add_lora(f"svdquant {kind}", lora_file(kind, STATE)))}
    latent, calls, _ = pair.in_loader(nodes)
    assert relative_error(latent, pair.twin_with(nodes)) < 1e-5 and calls == (0 if kind == "full-size diff" else CALLS)
