"""Nodes that let a test feed a server's graph and see what ran in it."""

import importlib
import os
import pkgutil
import sys
import uuid
from collections import Counter
from typing import ClassVar

import folder_paths
import torch
from safetensors.torch import save_file


class ProbeInputs:
    RETURN_TYPES = ("CONDITIONING", "LATENT")
    FUNCTION = "make"

    @classmethod
    def INPUT_TYPES(cls):
        width = ("INT", {"max": 1 << 16})
        return {"required": {"text": width, "pooled": width, "latent": ("STRING", {})}}

    def make(self, text, pooled, latent):
        generator = torch.Generator().manual_seed(0)
        context = torch.randn(1, 8, text, generator=generator)
        extras = {"pooled_output": torch.randn(1, pooled, generator=generator)} if pooled else {}
        return [[context, extras]], {"samples": torch.zeros([int(size) for size in latent.split(",")])}


class ProbeResult:
    RETURN_TYPES = ()
    FUNCTION = "keep"
    OUTPUT_NODE = True
    seen: ClassVar = Counter()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",)}}

    @classmethod
    def IS_CHANGED(cls, **_):
        return float("nan")

    def keep(self, latent):
        path = os.path.join(folder_paths.get_output_directory(), f"{uuid.uuid4().hex}.safetensors")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        save_file({"samples": latent["samples"].contiguous()}, path)
        names = [name for name in list(sys.modules) if name.endswith("quantloader.ops.select")]
        # Importing waits for a panel's thread that is still importing it.
        totals = importlib.import_module(names[0]).selector.call_totals() if names else Counter()
        calls, ProbeResult.seen = totals - self.seen, totals
        return {"ui": {"path": [path], "calls": [dict(calls)]}}


NODE_CLASS_MAPPINGS = {"ProbeInputs": ProbeInputs, "ProbeResult": ProbeResult}
for _module in pkgutil.iter_modules([os.path.dirname(__file__)]):
    NODE_CLASS_MAPPINGS |= importlib.import_module(f".{_module.name}", __name__).NODE_CLASS_MAPPINGS
