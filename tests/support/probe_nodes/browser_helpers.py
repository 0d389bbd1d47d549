"""Nodes that only the browser tests need."""

import os
import time
from typing import ClassVar


class ProbeGate:
    """Holds its prompt until a file exists, and then passes a text on."""

    RETURN_TYPES = ("STRING",)
    FUNCTION = "wait"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"path": ("STRING", {}), "text": ("STRING", {})}}

    def wait(self, path, text):
        deadline = time.monotonic() + 120
        while not os.path.exists(path) and time.monotonic() < deadline:
            time.sleep(0.05)
        return (text,)


class GgufLoader:
    """It has the name and the widgets of ComfyUI-GGUF's loader, for the swap to replace. It never runs."""

    RETURN_TYPES = ("MODEL",)
    SETTINGS: ClassVar = {}

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"unet_name": (["web-q4.gguf"],)} | cls.SETTINGS}


class AdvancedGgufLoader(GgufLoader):
    SETTINGS: ClassVar = {
        "dequant_dtype": (["default", "target", "float32", "float16", "bfloat16"],),
        "patch_dtype": (["default", "target", "float32", "float16", "bfloat16"],),
        "patch_on_device": ("BOOLEAN", {"default": False}),
    }


NODE_CLASS_MAPPINGS = {
    "ProbeGate": ProbeGate,
    "UnetLoaderGGUF": GgufLoader,
    "UnetLoaderGGUFAdvanced": AdvancedGgufLoader,
}
