"""Registers the quantizer as soon as the program has imported diffusers, which takes seconds. Imports nothing heavy."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_QUANTIZERS = "diffusers.quantizers.auto"


def _register(auto: Any) -> None:
    try:
        from .quantizer import register

        register(auto)
    except (ImportError, AttributeError):
        pass  # A diffusers with other internals must still import. It then refuses our folders as an unknown type.


class _AfterImport:
    """A finder for that one module, whose loader it follows with `_register`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _QUANTIZERS else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: Any) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec


def register_with_diffusers() -> None:
    if _QUANTIZERS in sys.modules:
        _register(sys.modules[_QUANTIZERS])
    else:
        sys.meta_path.insert(0, _AfterImport())
