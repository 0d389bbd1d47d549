"""Nodes that run WanVideoWrapper's model on a stand-in for a GPU, and count what it does there."""

import contextlib
import importlib
import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import comfy.model_management
import torch
from comfy.cli_args import args

from .wanvideo import OnModel, TorchWithCuda, pack_module, packed_layers, report_of, takes


def _pack_name():
    return pack_module("hosts.model_reports").__name__.removesuffix(".hosts.model_reports")


def _support(name):
    """A module of the tests' own package, which a server does not have on its path."""
    sys.path.append(str(Path(pack_module("hosts.model_reports").__file__).parents[1] / "tests"))
    try:
        return importlib.import_module(f"support.{name}")
    finally:
        sys.path.pop()


def _around_passes(model, around):
    pack_module("hosts.wanvideo.internals.passes").surround_passes(model.model.diffusion_model, around)


class ProbeWanEmulate(OnModel):
    """Runs the model as the emulator's GPU would, and counts each pass's calls. `settings` are `emulate`'s."""

    INPUT_TYPES = takes(settings="STRING", by_layer="BOOLEAN")

    def arrange(self, model, settings, by_layer):
        transformer = model.model.diffusion_model
        if not hasattr(transformer, "emulated_calls"):
            transformer.emulated_calls = []
            _around_passes(model, self._emulating)
        transformer.emulated = json.loads(settings), packed_layers(model) if by_layer else {"all": None}
        return (model,)

    @staticmethod
    @contextlib.contextmanager
    def _emulating(current):
        settings, layers = current.transformer.emulated
        settings = {name: tuple(each) if isinstance(each, list) else each for name, each in settings.items()}
        selector, calls = pack_module(f"{_pack_name()}.ops.select").selector, {name: Counter() for name in layers}

        def totals(name):
            counted = selector.call_totals() + selector.lora_calls
            if layers[name] is not None and layers[name].own_weight._layout_cls == "TensorWiseINT8Layout":
                counted["kitchen-int8"] = sum("int8" in str(call) for call in vendor.calls)  # The selector has no say.
            return counted

        def before(name, *_):
            calls[name].subtract(totals(name))

        def after(name, *_):
            calls[name].update(totals(name))

        with contextlib.ExitStack() as stack:
            vendor = stack.enter_context(_support("emulator").emulate(**settings, package=_pack_name()))
            for name, layer in layers.items():
                if layer is None:
                    before(name)
                    stack.callback(after, name)
                else:
                    stack.enter_context(layer.register_forward_pre_hook(partial(before, name)))
                    stack.enter_context(layer.register_forward_hook(partial(after, name)))
            yield
            current.transformer.emulated_report = report_of(current.transformer)
        current.transformer.emulated_calls.append({name: +counted for name, counted in calls.items()})


class ProbeWanStreams(OnModel):
    """Swaps blocks to the stand-in GPU of `strict_streams`, and keeps a record of each pass.

    `settings` is JSON: the bytes that the `driver`, the `host` and the `ram` allow to be pinned, `watch_ops`, and
    `overlap`, without which the wrapper moves the blocks itself.
    """

    INPUT_TYPES = takes(settings="STRING")

    def arrange(self, model, settings):
        transformer, stand_in = model.model.diffusion_model, _support("strict_streams")
        if not hasattr(transformer, "gpu"):
            transformer.gpu, transformer.passes = stand_in.StrictCuda(0, True), []
            transformer.main_device = stand_in.GPU
            torch.cuda.cudart = stand_in.cudart  # For good: ComfyUI unpins when a model is dropped, outside any pass.
            _around_passes(model, self._on_the_gpu)
        plenty = dict.fromkeys(("driver", "host", "ram"), 2**40)
        transformer.gpu_settings = plenty | {"watch_ops": True, "overlap": True} | json.loads(settings)
        return (model,)

    @staticmethod
    @contextlib.contextmanager
    def _on_the_gpu(current):
        transformer, pinning = current.transformer, pack_module("hosts.comfyui.pinning")
        gpu, settings = transformer.gpu, transformer.gpu_settings
        gpu.pinnable_bytes, gpu.watch_ops = settings["driver"], settings["watch_ops"]
        gpu.begin_afresh()
        counted_elsewhere = comfy.model_management.TOTAL_PINNED_MEMORY - sum(gpu.pinned.values())
        gpu.resident = {id(tensor) for name, tensor in transformer.named_parameters() if "blocks." not in name}

        def counted_by_comfyui():
            return {"counted": comfy.model_management.TOTAL_PINNED_MEMORY - counted_elsewhere}

        with contextlib.ExitStack() as stack:
            for owner, name, value in (
                (sys.modules[type(transformer).__module__], "torch", TorchWithCuda()),
                (comfy.model_management, "MAX_PINNED_MEMORY", counted_elsewhere + settings["host"]),
                (pinning, "_spare_ram", lambda: settings["ram"]),
                (args, "disable_async_offload", not settings["overlap"]),
            ):
                stack.enter_context(mock.patch.object(owner, name, value))
            for block in (*getattr(transformer, "vace_blocks", ()), *transformer.blocks) if gpu.watch_ops else ():
                # On the first layer, since the wrapper calls a VACE block's `forward` past its hooks.
                mark = block.self_attn.q.register_forward_pre_hook(lambda *_: gpu.mark("block"))
                stack.enter_context(mark)
            stack.callback(lambda: transformer.passes.append(gpu.summary() | counted_by_comfyui()))
            stack.enter_context(gpu.installed(_pack_name()))
            yield


class ProbeWanKitchenCalls(OnModel):
    """Counts the calls of comfy-kitchen's own linear kernels."""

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


NODE_CLASS_MAPPINGS = {probe.__name__: probe for probe in (ProbeWanEmulate, ProbeWanStreams, ProbeWanKitchenCalls)}
