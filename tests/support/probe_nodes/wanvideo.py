"""Nodes that feed WanVideoWrapper's sampler, disturb it, and look at the model afterwards."""

import contextlib
import gc
import hashlib
import json
import os
import sys
from collections import Counter
from functools import cache
from types import SimpleNamespace

import nodes
import torch

MODEL = ("WANVIDEOMODEL",)


def takes(**kinds):
    return classmethod(lambda _: {"required": {"model": MODEL} | {name: (kind, {}) for name, kind in kinds.items()}})


class OnModel:
    """A node that a model passes through."""

    RETURN_TYPES = MODEL
    FUNCTION = "arrange"
    INPUT_TYPES = takes()


class _EveryTime:
    @classmethod
    def IS_CHANGED(cls, **_):
        return float("nan")


@cache
def _skip_imports_in_collections(hundreds_of_modules):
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
        _skip_imports_in_collections(len(sys.modules) // 100)  # Again after a compiler or Triton has been imported.
        generator = torch.Generator().manual_seed(0)

        def tensors(entry):
            return torch.randn(entry["randn"], generator=generator) if "randn" in entry else entry

        return (json.loads(value, object_hook=tensors),)


class ProbeWanFreshValue(_EveryTime, ProbeWanValue):
    """Makes the nodes after it run again each time."""


class ProbeWanFirstBlocks(OnModel):
    """The wrapper takes the number of blocks from the width alone. This lets a file hold only the first few."""

    INPUT_TYPES = takes(blocks="INT")

    def arrange(self, model, blocks):
        transformer = model.model.diffusion_model
        transformer.blocks = transformer.blocks[:blocks]
        if transformer.vace_layers is not None:
            transformer.vace_blocks = transformer.vace_blocks[: (blocks + 1) // 2]
        return (model,)


class TorchWithCuda:
    """What the wrapper's block loop asks of CUDA before it agrees to swap."""

    cuda = SimpleNamespace(
        is_available=lambda: True,
        stream=lambda _: contextlib.nullcontext(),
        Event=lambda: SimpleNamespace(record=lambda _: None, query=lambda: True),
    )

    def __getattr__(self, name):
        return getattr(torch, name)


def pack_module(name):
    return next(module for full_name, module in list(sys.modules.items()) if full_name.endswith(name))


def report_of(transformer):
    reports = pack_module("hosts.model_reports")
    loaded, options = reports._loaded[transformer]
    return reports.latest_report(loaded.path, options).to_dict()


def _parts(weight):
    return [part for part in weight.layout_cls.get_plain_tensors(weight) if part is not None]


def packed_layers(model):
    modules = model.model.diffusion_model.named_modules()
    return {name.replace("_orig_mod.", ""): m for name, m in modules if hasattr(getattr(m, "weight", None), "_qdata")}


class ProbeWanRealSwap(OnModel):
    """Makes block swap copy tensors: torch copies on every move to "cpu:0". Keeps what each layer ran with."""

    INPUT_TYPES = takes(record="BOOLEAN")

    def arrange(self, model, record):
        transformer = model.model.diffusion_model
        if not hasattr(transformer, "seen"):
            transformer.main_device = transformer.offload_device = torch.device("cpu:0")
            scope = sys.modules[type(transformer).__module__]
            transformer.register_forward_pre_hook(lambda *_: setattr(scope, "torch", TorchWithCuda()))
            transformer.register_forward_hook(lambda *_: setattr(scope, "torch", torch), always_call=True)
            transformer.seen = {}
            for name, layer in packed_layers(model).items() if record else ():
                calls = transformer.seen[name] = []
                layer.register_forward_pre_hook(
                    lambda m, _, calls=calls: calls.append((_parts(m.own_weight), m.side_branch and m.side_branch.up))
                )
        return (model,)


class ProbeWanCancel(OnModel):
    """Presses Cancel while the given block runs, the first time only."""

    INPUT_TYPES = takes(block="INT")

    def arrange(self, model, block):
        def cancel(*_):
            handle.remove()
            nodes.interrupt_processing()

        handle = model.model.diffusion_model.blocks[block].register_forward_pre_hook(cancel)
        return (model,)


class ProbeWanTouchFile(OnModel):
    """Changes the model's file while the model runs."""

    def arrange(self, model):
        path = model.model["base_path"]
        model.model.diffusion_model.head.register_forward_pre_hook(lambda *_: os.utime(path, (1, 1)))
        return (model,)


class ProbeWanReload(OnModel):
    """Between steps, does what the MultiTalk and Animate loops do between windows: offload, then load again."""

    def arrange(self, model):
        wrapper = nodes.NODE_CLASS_MAPPINGS["WanVideoSampler"].process.__globals__
        dtype = model.model["base_dtype"]

        def reload(transformer, *_):
            wrapper["offload_transformer"](transformer, remove_lora=False)
            wrapper["load_weights"](transformer, model.model["sd"], dtype, dtype, wrapper["device"])

        model.model.diffusion_model.register_forward_hook(reload)
        return (model,)


class ProbeWanByHand(OnModel):
    """Does what a speed-up pack might: multiplies by a layer's weight without calling the layer."""

    INPUT_TYPES = takes(layer="STRING")

    def arrange(self, model, layer):
        module = model.model.diffusion_model.get_submodule(layer)
        module.forward = lambda x: torch.nn.functional.linear(x, module.weight, module.bias)
        return (model,)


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
        layers = packed_layers(model)
        digest = hashlib.sha256()
        for tensor in model.model["sd"].values():
            for part in _parts(tensor) if hasattr(tensor, "_qdata") else [tensor]:
                digest.update(part.reshape(-1).view(torch.uint8).numpy().tobytes())
        branches = {name: layer.side_branch.up for name, layer in layers.items() if layer.side_branch is not None}
        for branch in branches.values():
            branch.runs_seen = getattr(branch, "runs_seen", 0) + 1
        for layer in layers.values():
            layer.weight._qdata.runs_seen = getattr(layer.weight._qdata, "runs_seen", 0) + 1
        counters = torch._dynamo.utils.counters
        state = {
            "report": getattr(transformer, "emulated_report", None) or report_of(transformer),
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
        ProbeWanTouchFile,
        ProbeWanByHand,
        ProbeWanState,
    )
}
