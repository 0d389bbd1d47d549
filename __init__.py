"""Quantized checkpoints for ComfyUI, WanVideoWrapper and plain PyTorch.

The names below load on first use, so importing the pack costs ComfyUI's start nothing and needs no host.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .hosts.module.loading import load_model
    from .hosts.module.saving import checkpoint_tensors
    from .loaders.errors import CheckpointError
    from .loaders.report import Report, inspect
    from .loaders.state_dict import load_state_dict

__version__ = "0.3.0"
__all__ = ["CheckpointError", "Report", "checkpoint_tensors", "inspect", "load_model", "load_state_dict"]

WEB_DIRECTORY = "./web"

_HOMES = {
    "CheckpointError": ".loaders.errors",
    "Report": ".loaders.report",
    "checkpoint_tensors": ".hosts.module.saving",
    "inspect": ".loaders.report",
    "load_model": ".hosts.module.loading",
    "load_state_dict": ".loaders.state_dict",
}

if __name__ == "quantloader":  # ComfyUI imports a pack under its path, and gets no import hook from us.
    from .hosts.module.registering import register_with_diffusers

    register_with_diffusers()


def __getattr__(name: str) -> Any:
    if name == "NODE_CLASS_MAPPINGS":
        # Every ComfyUI asks for this first, and only recent ones go on to `comfy_entrypoint` if it is None.
        from .nodes.host_version import update_notice

        globals()[name] = update_notice()
        return globals()[name]
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def comfy_entrypoint() -> Any:
    from .nodes.extension import QuantLoaderExtension

    return QuantLoaderExtension()
