"""Our layers under what newer ComfyUIs do, under code that goes round `forward`, and in a ComfyUI that has changed."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import comfy
import comfy.model_management
import comfy.model_prefetch
import comfy.ops
import comfy.sd
import pytest
import torch
import torch.nn.functional as F
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_kitchen.tensor import QuantizedTensor

from quantloader import hosts
from quantloader.hosts.comfyui import internals
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from support import dynamic_vram, models, newer_host, reference
from support.integer_layers import HOST_WRITERS, W6A8, kitchen_kernel_calls
from support.lora_kinds import lora_file
from support.native import STEPS, effect_error, load, load_pair, sample, with_lora
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LAYERS = 10
WRITERS = {"fp8": reference.comfy_fp8, "smoothed": reference.smoothed_nvfp4, "int8": HOST_WRITERS["int8"]}
BYPASSED = "used the stored weights of blocks.0.self_attn.o directly"
needs_newer_kitchen = pytest.mark.skipif(
    not hasattr(QuantizedTensor, "linear_input_act"), reason="needs a newer comfy-kitchen, such as 0.2.44"
)


def pair(folder, writer, **options):
    return load_pair(folder, models.wan(blocks=1), [WRITERS[writer]], **options)


def report(folder, **options):
    return latest_report(str(folder / "quantized.safetensors"), Options(**options))


def replace_call(model, multiply):
    """One layer's own `forward` no longer runs, as if the model or another pack did its work."""
    layer = model.model.diffusion_model.blocks[0].self_attn.o
    layer.forward = lambda x: multiply(layer, x)


def by_hand(layer, x):
    weight, bias, stream = comfy.ops.cast_bias_weight(layer, x, offloadable=True)
    y = F.linear(x, weight.dequantize() if isinstance(weight, QuantizedTensor) else weight, bias)
    comfy.ops.uncast_bias_weight(layer, weight, bias, stream)
    return y


def test_the_general_fused_path_fetches_our_weight_once_and_compiles_whole(tmp_path, monkeypatch, little_vram):
    newer_host.install(monkeypatch)
    ours, twin, state = pair(tmp_path, "smoothed")
    lora, fetched, cast = models.lora(state, 0.05), [], comfy.ops.cast_bias_weight
    expected = sample(with_lora(twin, lora))
    little_vram(0.1)
    with monkeypatch.context() as patch:
        patch.setattr(comfy.ops, "cast_bias_weight", lambda s, *a, **k: fetched.append(s) or cast(s, *a, **k))
        assert relative_error(sample(with_lora(ours, lora)), expected) < 1e-5
    assert fetched.count(ours.model.diffusion_model.blocks[0].ffn[2]) == STEPS

    torch._dynamo.reset()
    compiled = with_lora(ours, lora)
    set_torch_compile_wrapper(compiled, "aot_eager", fullgraph=True, keys=["diffusion_model.blocks.0"])
    assert relative_error(sample(compiled), expected) < 1e-5
    torch._dynamo.reset()


@needs_newer_kitchen
def test_the_general_fused_path_is_taken_by_an_integer_layer_without_a_lora_alone(tmp_path, monkeypatch):
    newer_host.install(monkeypatch)
    ours, twin, state = pair(tmp_path, "int8")
    for lora, fused in (({}, STEPS), (models.lora(state, 0.5), 0), ({}, STEPS)):
        with kitchen_kernel_calls(monkeypatch) as calls:
            result = sample(with_lora(ours, lora))
        assert (calls["fused"], calls.total()) == (fused, LAYERS * STEPS)
        assert relative_error(result, sample(with_lora(twin, lora))) < 0.01


@needs_newer_kitchen
@pytest.mark.parametrize("host_has_it", [False, True])
def test_w6a8_has_its_real_size_its_kernel_and_the_side_branch(tmp_path, monkeypatch, host_has_it):
    state = models.wan(dim=256, blocks=1)
    if host_has_it:
        newer_host.add_w6a8(monkeypatch)
    exact, twin, state = load_pair(tmp_path, state, [W6A8], matmul="exact")
    lora, ours = models.lora(state, 0.01), load(tmp_path / "quantized.safetensors")
    assert effect_error(exact, twin, lambda model: with_lora(model, lora)) < 1e-3
    with kitchen_kernel_calls(monkeypatch) as calls:
        assert relative_error(sample(with_lora(ours, lora)), sample(with_lora(twin, lora))) < 0.02
    layer = next(each for each in report(tmp_path).layers if each.lora)
    assert (calls.total(), layer.format, layer.shape) == (LAYERS * STEPS, "w6a8_int8", (256, 256))
    assert 0.75 < layer.nbytes / 256**2 < 0.85


@pytest.mark.parametrize("writer", ["fp8", "int8-convrot"])
def test_siblings_that_a_newer_host_would_join_keep_their_loras(tmp_path, monkeypatch, writer):
    write = WRITERS.get(writer) or HOST_WRITERS[writer]
    _, twin, state = load_pair(tmp_path, models.wan(blocks=1), [write])
    lora = models.lora(state, 0.5, layers=["blocks.0.self_attn.k", "blocks.0.self_attn.v"])
    plain, expected = sample(twin), sample(with_lora(twin, lora))
    joined_calls = newer_host.add_combined_linear(monkeypatch)
    assert relative_error(sample(comfy.sd.load_diffusion_model(str(tmp_path / "twin.safetensors"))), plain) < 1e-5
    assert len(joined_calls) == STEPS - 1  # It joins from the second call on.

    ours = load(tmp_path / "quantized.safetensors")
    assert relative_error(-sample(ours) + sample(with_lora(ours, lora)), expected - plain) < 0.2
    assert len(joined_calls) == STEPS - 1

    monkeypatch.setattr(internals, "keep_apart", lambda group: None)  # The control: joined, the LoRA is lost.
    ours = load(tmp_path / "quantized.safetensors")
    assert relative_error(-sample(ours) + sample(with_lora(ours, lora)), expected - plain) > 0.9


def test_a_weight_that_was_joined_behind_our_back_raises(tmp_path):
    ours, _, _ = pair(tmp_path, "fp8")
    attention = ours.model.diffusion_model.blocks[0].self_attn
    k, v = attention.k.weight, attention.v.weight
    joined = QuantizedTensor(torch.cat([k._qdata, v._qdata]), k._layout_cls, replace(k._params, orig_shape=(256, 128)))
    with pytest.raises(RuntimeError, match="joined or cut"):
        F.linear(torch.ones(2, 128), joined)


def test_a_format_that_the_device_lacks_runs_without_its_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(comfy.ops, "get_disabled_quant_formats", lambda device: {"int8_tensorwise"}, raising=False)
    ours, twin, _ = pair(tmp_path, "int8")
    with kitchen_kernel_calls(monkeypatch) as calls:
        assert relative_error(sample(ours), sample(twin)) < 1e-5
    assert not calls
    assert report(tmp_path).groups[0].reason == "this device has no kernel for it"


def test_writing_text_leaves_exact_exact_and_says_that_it_is_slow(tmp_path, caplog):
    ours, twin, _ = pair(tmp_path, "int8", matmul="exact")
    sample(ours)
    with newer_host.generating(ours.model):
        assert relative_error(sample(ours), sample(twin)) < 1e-5
    assert caplog.text.count("Set matmul to auto") == 1


def test_layers_keep_nothing_that_they_allocate_during_a_call(tmp_path):
    """Dynamic VRAM replays a block's allocations, so whatever outlives one has to exist before it."""
    ours, _, state = pair(tmp_path, "smoothed")
    patched = with_lora(with_lora(ours, lora_file("LoKr", state)), lora_file("DoRA", state))
    held = []

    def tensors(value, depth=0):
        if isinstance(value, torch.Tensor):
            return [value]
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else None
        parts = getattr(value, "__dict__", {}).values() if parts is None else parts
        return [tensor for part in parts for tensor in tensors(part, depth + 1)] if depth < 6 else []

    block = ours.model.diffusion_model.blocks[0]
    for register in (block.register_forward_pre_hook, block.register_forward_hook):
        register(lambda *_: held.append(tensors([block.self_attn.q, block.ffn[2]])))
    sample(patched)
    assert len(held[0]) > 10 and all(list(map(id, each)) == list(map(id, held[0])) for each in held)


@pytest.mark.parametrize("memory", ["resident", "offloaded", "dynamic"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_weight_that_is_multiplied_by_hand_is_whole(tmp_path, monkeypatch, little_vram, writer, memory):
    ours, twin, state = pair(tmp_path, writer, matmul="exact")
    patched = (lora_file(kind, state, ["blocks.0.self_attn.o"]) for kind in ("LoKr with DoRA", "DoRA by columns"))
    loras = [{}, *patched, {}]
    expected = [sample(with_lora(twin, lora)) for lora in loras]
    if memory == "dynamic":
        dynamic_vram.install(monkeypatch)
        ours = load(tmp_path / "quantized.safetensors", matmul="exact")
    elif memory == "offloaded":
        little_vram(0.1)
    replace_call(ours, by_hand)
    for lora, truth in zip(loras, expected, strict=True):
        assert relative_error(sample(with_lora(ours, lora)), truth) < 1e-5
        if lora:
            slow = [layer.name for layer in report(tmp_path, matmul="exact").layers if layer.fallback]
            assert slow == ["blocks.0.self_attn.o"]
    comfy.model_management.unload_all_models()


def through_a_copy(layer, x):
    """As ComfyUI's `cast_to` moves a weight to another device."""
    moved = torch.empty_like(layer.weight)
    moved.copy_(layer.weight)
    return F.linear(x, moved.to(x.dtype), layer.bias)


def moved_and_assigned(layer, x):
    """As other packs' block swapping does."""
    layer.weight = torch.nn.Parameter(layer.weight.to(copy=True), requires_grad=False)
    layer.weight.data = layer.weight.data.to(copy=True)
    return type(layer).forward(layer, x)


DIRECT_USES = {
    "linear": lambda layer, x: F.linear(x, layer.weight, layer.bias),
    "dequantize": lambda layer, x: x @ layer.weight.dequantize().t() + layer.bias,
    "slices": lambda layer, x: torch.cat([x @ each.t() for each in layer.weight.chunk(2)], -1) + layer.bias,
    "moved": lambda layer, x: F.linear(x, layer.weight.to(x.device, x.dtype, copy=True), layer.bias),
    "copied": through_a_copy,
    "after a call": lambda layer, x: 0 * type(layer).forward(layer, x) + F.linear(x, layer.weight, layer.bias),
    "swapped": moved_and_assigned,
}


def use_codes(layer, x):
    return x * layer.weight._qdata.numel()


@pytest.mark.parametrize("writer", WRITERS)
def test_code_that_computes_with_the_weight_itself_gets_it_whole(tmp_path, writer):
    ours, twin, state = pair(tmp_path, writer, matmul="exact")
    lora = models.lora(state, 0.5)
    expected, patched = sample(with_lora(twin, lora)), with_lora(ours, lora)
    for name, use in DIRECT_USES.items():
        replace_call(ours, use)
        assert relative_error(sample(patched), expected) < 1e-5, name
    found = report(tmp_path, matmul="exact")
    assert not found.warnings and [layer.name for layer in found.layers if layer.fallback] == ["blocks.0.self_attn.o"]


def test_so_does_code_in_a_class_that_another_pack_gave_the_model(tmp_path):
    ours, twin, state = pair(tmp_path, "fp8", matmul="exact")
    lora = models.lora(state, 0.5)
    replace_call(ours, DIRECT_USES["linear"])
    sample(with_lora(ours, lora))
    ours.model.diffusion_model.__class__ = type("Theirs", (type(twin.model.diffusion_model),), {})
    assert relative_error(sample(with_lora(ours, lora)), sample(with_lora(twin, lora))) < 1e-5


@pytest.mark.parametrize("writer", ["fp8", "int8"])
def test_a_run_that_used_the_raw_codes_without_their_lora_stops(tmp_path, writer):
    ours, _, state = pair(tmp_path, writer)
    replace_call(ours, use_codes)
    plain = sample(ours)
    with pytest.raises(RuntimeError, match=f"{BYPASSED}.* set lora_mode to merge"):
        sample(with_lora(ours, models.lora(state)))
    assert torch.equal(sample(ours), plain)
    merging = load(tmp_path / "quantized.safetensors", lora_mode="merge")
    replace_call(merging, use_codes)
    assert not torch.equal(sample(with_lora(merging, models.lora(state))), plain)


@pytest.mark.parametrize("use", [DIRECT_USES["linear"], by_hand], ids=["read", "fetched"])
@pytest.mark.parametrize("writer", [pytest.param("fp8", marks=pytest.mark.release), "smoothed", "int8"])
@pytest.mark.parametrize("part", [pytest.param("", marks=pytest.mark.release), ".blocks.0.self_attn"])
def test_compiled_code_gets_the_whole_weight_too(tmp_path, use, writer, part):
    torch._dynamo.reset()
    ours, twin, state = pair(tmp_path, writer, matmul="exact")
    replace_call(ours, use)
    lora = models.lora(state, 0.5)
    compiled = with_lora(ours, lora)
    set_torch_compile_wrapper(compiled, "eager", fullgraph=bool(part), keys=[f"diffusion_model{part}"])
    assert relative_error(sample(compiled), sample(with_lora(twin, lora))) < 1e-5
    torch._dynamo.reset()


def test_a_layer_that_is_skipped_or_only_measured_is_no_bypass(tmp_path):
    ours, _, state = pair(tmp_path, "smoothed")
    replace_call(ours, lambda layer, x: x.new_zeros(*x.shape[:-1], layer.weight.shape[0], dtype=layer.weight.dtype))
    sample(with_lora(ours, models.lora(state)))
    assert not report(tmp_path).warnings


def test_a_fetch_that_breaks_out_of_a_compiled_graph_is_no_bypass(tmp_path, monkeypatch):
    torch._dynamo.reset()
    ours, twin, state = pair(tmp_path, "fp8")
    lora = models.lora(state, 0.05)
    expected, compiled = sample(with_lora(twin, lora)), with_lora(ours, lora)
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", torch.compiler.disable(comfy.ops.cast_bias_weight))
    set_torch_compile_wrapper(compiled, "eager", keys=["diffusion_model.blocks.0.self_attn.o"])
    assert relative_error(sample(compiled), expected) < 1e-5
    assert not report(tmp_path).warnings
    torch._dynamo.reset()


@pytest.mark.parametrize("budget", [1e9, 0.1])
def test_another_nodes_weight_function_is_not_smoothed(tmp_path, little_vram, budget):
    ours, twin, state = pair(tmp_path, "smoothed")
    lora, key = models.lora(state, 0.05), "blocks.0.self_attn.o.weight"
    change = state[key].flip(0) / 10

    def wrapped(model):
        model = with_lora(model, lora)
        model.add_weight_wrapper(f"diffusion_model.{key}", lambda weight: weight + change)
        return model

    expected = sample(wrapped(twin))
    little_vram(budget)
    assert relative_error(sample(wrapped(ours)), expected) < 1e-5
    sample(ours)
    assert not report(tmp_path).warnings and not any(layer.fallback for layer in report(tmp_path).layers)


def test_prefetching_a_layer_that_then_does_not_run_is_no_bypass(tmp_path, monkeypatch):
    _, twin, state = pair(tmp_path, "fp8")
    expected = sample(with_lora(twin, models.lora(state)))
    dynamic_vram.install(monkeypatch)
    ours, sent = load(tmp_path / "quantized.safetensors"), []

    def prefetch_alone(layer, x):
        before = dynamic_vram.AddressSpace.transfers
        comfy.ops.cast_modules_with_vbar([layer], None, dynamic_vram.GPU, None, False)
        comfy.model_prefetch.cleanup_prefetched_modules(layer, [layer])
        sent.append(dynamic_vram.AddressSpace.transfers - before)
        return x

    replace_call(ours, prefetch_alone)
    sample(with_lora(ours, models.lora(state)))
    assert any(sent) and not report(tmp_path).warnings
    replace_call(ours, DIRECT_USES["linear"])
    assert relative_error(sample(with_lora(ours, models.lora(state))), expected) < 1e-5
    comfy.model_management.unload_all_models()


def changed_host(**operations):
    return SimpleNamespace(**vars(comfy) | {"ops": SimpleNamespace(**vars(comfy.ops) | operations)})


def test_a_host_that_lacks_something_is_refused_and_one_that_adds_is_not():
    def newer(quant_config, compute_dtype, full_precision_mm=False, disabled=(), disabled_storage=()): ...

    internals.check_host(changed_host(mixed_precision_ops=newer, cast_bias_weight=lambda *args, **kwargs: None))
    with pytest.raises(internals.HostError, match=r"it has no comfy\.ops\.uncast_bias_weight\. Update"):
        internals.check_host(changed_host(uncast_bias_weight=None))
    with pytest.raises(internals.HostError, match="cast_bias_weight takes no dtype"):
        internals.check_host(changed_host(cast_bias_weight=lambda layer, input: None))
    with pytest.raises(internals.HostError, match="its model patcher has no patches"):
        internals.check_patcher(SimpleNamespace())


def test_comfyuis_notes_on_models_and_layers_are_named_in_one_file():
    notes = re.compile(
        r"comfy_patched_weights|comfy_force_|prev_comfy_cast|current_weight_patches_uuid|model_lowvram|"
        r"model_loaded_weight_memory|_full_precision_mm\b|\.weight_function\b|\.cast_bias_weight|\"_v\""
    )
    sources = [file for file in Path(hosts.__file__).parent.rglob("*.py") if "wanvideo" not in file.parts]
    assert [file.name for file in sources if notes.search(file.read_text(encoding="utf-8"))] == ["internals.py"]
