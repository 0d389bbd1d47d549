"""Nodes that feed WanVideoWrapper's sampler, disturb it, and look at the model afterwards."""

import contextlib
import gc
import hashlib
import importlib
import json
import sys
from collections import Counter
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import nodes
import torch

MODEL = ("WANVIDEOMODEL",)


class _EveryTime:
    @classmethod
    def IS_CHANGED(cls, **_):
        return float("nan")


@cache
def _skip_imports_in_collections():
    """The wrapper collects garbage several times a run, which would take most of each test's time."""
    gc.freeze()


class ProbeWanValue:
    """Any JSON value. `{"randn": shape}` stands for a seeded tensor."""

    RETURN_TYPES = ("*",)
    FUNCTION = "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("STRING", {})}}

    def make(self, value):
        _skip_imports_in_collections()
        generator = torch.Generator().manual_seed(0)

        def tensors(entry):
            return torch.randn(entry["randn"], generator=generator) if "randn" in entry else entry

        return (json.loads(value, object_hook=tensors),)


class ProbeWanFreshValue(_EveryTime, ProbeWanValue):
    """Makes the nodes after it run again each time."""


class ProbeWanFirstBlocks:
    """The wrapper takes the number of blocks from the width alone. This lets a file hold only the first few."""

    RETURN_TYPES = MODEL
    FUNCTION = "cut"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": MODEL, "blocks": ("INT", {})}}

    def cut(self, model, blocks):
        transformer = model.model.diffusion_model
        transformer.blocks = transformer.blocks[:blocks]
        if transformer.vace_layers is not None:
            transformer.vace_blocks = transformer.vace_blocks[: (blocks + 1) // 2]
        return (model,)


class _TorchWithCuda:
    """What the wrapper's block loop asks of CUDA before it agrees to swap."""

    cuda = SimpleNamespace(
        is_available=lambda: True,
        stream=lambda _: contextlib.nullcontext(),
        Event=lambda: SimpleNamespace(record=lambda _: None, query=lambda: True),
    )

    def __getattr__(self, name):
        return getattr(torch, name)


def _pack_module(name):
    return next(module for full_name, module in list(sys.modules.items()) if full_name.endswith(name))


def _pack_name():
    return _pack_module("loaders.hosts.model_reports").__name__.removesuffix(".loaders.hosts.model_reports")


def _support(name):
    """A module of the tests' own package, which a server does not have on its path."""
    sys.path.append(str(Path(_pack_module("loaders.hosts.model_reports").__file__).parents[2] / "tests"))
    try:
        return importlib.import_module(f"support.{name}")
    finally:
        sys.path.pop()


def _report(transformer):
    reports = _pack_module("loaders.hosts.model_reports")
    loaded, options = reports._loaded[transformer]
    return reports.latest_report(loaded.path, options).to_dict()


def _around_passes(model, around):
    _pack_module("hosts.wanvideo.passes").surround_passes(model.model.diffusion_model, around)


def _parts(weight):
    return [part for part in weight.layout_cls.get_plain_tensors(weight) if part is not None]


def _packed_layers(model):
    modules = model.model.diffusion_model.named_modules()
    return {name.replace("_orig_mod.", ""): m for name, m in modules if hasattr(getattr(m, "weight", None), "_qdata")}


class ProbeWanRealSwap:
    """Makes block swap copy tensors: torch copies on every move to "cpu:0". Keeps what each layer ran with."""

    RETURN_TYPES = MODEL
    FUNCTION = "arrange"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": MODEL, "record": ("BOOLEAN", {})}}

    def arrange(self, model, record):
        transformer = model.model.diffusion_model
        if not hasattr(transformer, "seen"):
            transformer.main_device = transformer.offload_device = torch.device("cpu:0")
            scope = sys.modules[type(transformer).__module__]
            transformer.register_forward_pre_hook(lambda *_: setattr(scope, "torch", _TorchWithCuda()))
            transformer.register_forward_hook(lambda *_: setattr(scope, "torch", torch), always_call=True)
            transformer.seen = {}
            for name, layer in _packed_layers(model).items() if record else ():
                calls = transformer.seen[name] = []
                layer.register_forward_pre_hook(
                    lambda m, _, calls=calls: calls.append((_parts(m.weight), m.side_branch and m.side_branch.up))
                )
        return (model,)


class ProbeWanCancel:
    """Presses Cancel while the given block runs, the first time only."""

    RETURN_TYPES = MODEL
    FUNCTION = "arrange"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": MODEL, "block": ("INT", {})}}

    def arrange(self, model, block):
        def cancel(*_):
            handle.remove()
            nodes.interrupt_processing()

        handle = model.model.diffusion_model.blocks[block].register_forward_pre_hook(cancel)
        return (model,)


class ProbeWanReload:
    """Between steps, does what the MultiTalk and Animate loops do between windows: offload, then load again."""

    RETURN_TYPES = MODEL
    FUNCTION = "arrange"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": MODEL}}

    def arrange(self, model):
        wrapper = nodes.NODE_CLASS_MAPPINGS["WanVideoSampler"].process.__globals__
        dtype = model.model["base_dtype"]

        def reload(transformer, *_):
            wrapper["offload_transformer"](transformer, remove_lora=False)
            wrapper["load_weights"](transformer, model.model["sd"], dtype, dtype, wrapper["device"])

        model.model.diffusion_model.register_forward_hook(reload)
        return (model,)


class ProbeWanEmulate:
    """Runs the model as the emulator's card would, and counts each pass's calls. `settings` are `emulate`'s."""

    RETURN_TYPES = MODEL
    FUNCTION = "arrange"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": MODEL, "settings": ("STRING", {}), "by_layer": ("BOOLEAN", {})}}

    def arrange(self, model, settings, by_layer):
        transformer = model.model.diffusion_model
        if not hasattr(transformer, "emulated_calls"):
            transformer.emulated_calls = []
            _around_passes(model, self._emulating)
        transformer.emulated = json.loads(settings), _packed_layers(model) if by_layer else {"all": None}
        return (model,)

    @staticmethod
    @contextlib.contextmanager
    def _emulating(current):
        settings, layers = current.transformer.emulated
        settings = {name: tuple(each) if isinstance(each, list) else each for name, each in settings.items()}
        routes, calls = _pack_module(f"{_pack_name()}.ops.routing").routes, {name: Counter() for name in layers}

        def before(name, *_):
            calls[name].subtract(routes.call_totals() + routes.lora_calls)

        def after(name, *_):
            calls[name].update(routes.call_totals() + routes.lora_calls)

        with contextlib.ExitStack() as stack:
            stack.enter_context(_support("emulator").emulate(**settings, package=_pack_name()))
            for name, layer in layers.items():
                if layer is None:
                    before(name)
                    stack.callback(after, name)
                else:
                    stack.enter_context(layer.register_forward_pre_hook(partial(before, name)))
                    stack.enter_context(layer.register_forward_hook(partial(after, name)))
            yield
            current.transformer.emulated_report = _report(current.transformer)
        current.transformer.emulated_calls.append({name: +counted for name, counted in calls.items()})


class ProbeWanStreams:
    """Swaps blocks to the stand-in card of `strict_streams`, and keeps a record of each pass.

    `settings` is JSON: the bytes that the `driver`, the `host` and the `ram` allow to be pinned, `watch_ops`, and
    `overlap`, without which the wrapper moves the blocks itself.
    """

    RETURN_TYPES = MODEL
    FUNCTION = "arrange"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": MODEL, "settings": ("STRING", {})}}

    def arrange(self, model, settings):
        transformer, stand_in = model.model.diffusion_model, _support("strict_streams")
        if not hasattr(transformer, "card"):
            transformer.card, transformer.passes = stand_in.Card(0, True), []
            transformer.main_device = stand_in.CARD
            _around_passes(model, self._on_the_card)
        plenty = dict.fromkeys(("driver", "host", "ram"), 2**40)
        transformer.card_settings = plenty | {"watch_ops": True, "overlap": True} | json.loads(settings)
        return (model,)

    @staticmethod
    @contextlib.contextmanager
    def _on_the_card(current):
        transformer, pinning = current.transformer, _pack_module("hosts.wanvideo.pinning")
        card, settings = transformer.card, transformer.card_settings
        card.pinnable_bytes, card.watch_ops = settings["driver"], settings["watch_ops"]
        card.begin_afresh()
        card.resident = {id(tensor) for name, tensor in transformer.named_parameters() if "blocks." not in name}
        with contextlib.ExitStack() as stack:
            for owner, name, value in (
                (sys.modules[type(transformer).__module__], "torch", _TorchWithCuda()),
                (pinning, "_host_limit", lambda: settings["host"]),
                (pinning, "_spare_ram", lambda: settings["ram"]),
                (_pack_module("hosts.wanvideo.block_swap"), "_is_switched_off", lambda: not settings["overlap"]),
            ):
                stack.enter_context(mock.patch.object(owner, name, value))
            for block in (*getattr(transformer, "vace_blocks", ()), *transformer.blocks) if card.watch_ops else ():
                # On the first layer, since the wrapper calls a VACE block's `forward` past its hooks.
                mark = block.self_attn.q.register_forward_pre_hook(lambda *_: card.mark("block"))
                stack.enter_context(mark)
            stack.callback(lambda: transformer.passes.append(card.summary()))
            stack.enter_context(card.installed(_pack_name()))
            yield


class ProbeWanByHand:
    """Does what a speed-up pack might: multiplies by a layer's weight without calling the layer."""

    RETURN_TYPES = MODEL
    FUNCTION = "arrange"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": MODEL, "layer": ("STRING", {})}}

    def arrange(self, model, layer):
        module = model.model.diffusion_model.get_submodule(layer)
        module.forward = lambda x: torch.nn.functional.linear(x, module.weight, module.bias)
        return (model,)


class ProbeWanKitchenCalls:
    """Counts the calls of comfy-kitchen's own linear kernels."""

    RETURN_TYPES = MODEL
    FUNCTION = "arrange"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": MODEL}}

    def arrange(self, model):
        if not hasattr(model.model.diffusion_model, "kitchen_calls"):
            model.model.diffusion_model.kitchen_calls = Counter()
            _around_passes(model, self._counting)
        return (model,)

    @staticmethod
    @contextlib.contextmanager
    def _counting(current):
        import pytest

        with _support("integer_layers").kitchen_kernel_calls(pytest.MonkeyPatch()) as calls:
            yield
        current.transformer.kitchen_calls += calls


def _distinct(tensors):
    return len({tensor.data_ptr() for tensor in tensors if tensor is not None})


class ProbeWanState(_EveryTime):
    RETURN_TYPES = ()
    FUNCTION = "look"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": MODEL, "after": ("LATENT",)}}

    def look(self, model, after):
        transformer = model.model.diffusion_model
        layers = _packed_layers(model)
        digest = hashlib.sha256()
        for tensor in model.model["sd"].values():
            for part in _parts(tensor) if hasattr(tensor, "_qdata") else [tensor]:
                digest.update(part.reshape(-1).view(torch.uint8).numpy().tobytes())
        branches = {name: layer.side_branch for name, layer in layers.items() if layer.side_branch is not None}
        for branch in branches.values():
            branch.runs_seen = getattr(branch, "runs_seen", 0) + 1
        for layer in layers.values():
            layer.weight._qdata.runs_seen = getattr(layer.weight._qdata, "runs_seen", 0) + 1
        counters = torch._dynamo.utils.counters
        state = {
            "report": getattr(transformer, "emulated_report", None) or _report(transformer),
            "file_digest": digest.hexdigest(),
            "packed": len(layers),
            "offloaded": sum(layer.weight.is_meta for layer in layers.values()),
            "lora_bytes": sum(getattr(module, "lora_bytes", 0) for module in transformer.modules()),
            "branch_ages": sorted({branch.runs_seen for branch in branches.values()}),
            "weight_ages": sorted({layer.weight._qdata.runs_seen for layer in layers.values()}),
            "copies": {
                name: {
                    "weight": [_distinct(part) for part in zip(*(parts for parts, _ in calls), strict=True)],
                    "lora": _distinct(up for _, up in calls),
                }
                for name, calls in getattr(transformer, "seen", {}).items()
            },
            "graphs": counters["stats"]["unique_graphs"],
            "passes": list(getattr(transformer, "passes", ())),
            "emulated_calls": list(getattr(transformer, "emulated_calls", ())),
            "kitchen_calls": getattr(transformer, "kitchen_calls", Counter()).total(),
        }
        for record in ("passes", "emulated_calls", "kitchen_calls"):
            getattr(transformer, record, []).clear()
        return {"ui": {"state": [state]}}


NODE_CLASS_MAPPINGS = {
    probe.__name__: probe
    for probe in (
        ProbeWanValue,
        ProbeWanFreshValue,
        ProbeWanFirstBlocks,
        ProbeWanRealSwap,
        ProbeWanCancel,
        ProbeWanReload,
        ProbeWanEmulate,
        ProbeWanStreams,
        ProbeWanByHand,
        ProbeWanKitchenCalls,
        ProbeWanState,
    )
}
