"""The states of our patcher, and of the model that its clones share."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ...loaders.files.stamps import FileStamp
from . import internals
from .linear import LOADED_BY_US


class View(Enum):
    """What one patcher shows of itself."""

    WHOLE = auto()  # To nodes and clones: all of its patches, and sizes that count the LoRAs.
    HOST = auto()  # To ComfyUI, while it loads or offloads: only the patches that it should merge.
    # The same, until ComfyUI has restored the weights for new patches. It would move the whole model off the device
    # and back for that.
    HOST_RESTORING = auto()


class Weights(Enum):
    """What the last load had ComfyUI do to a model's weights."""

    UNTOUCHED = auto()  # Nothing: every patch runs beside a layer.
    PATCHED = auto()  # Merge the patches that do not.
    BAKED = auto()  # Merge them all, for a node that reads the weights afterwards.


@dataclass
class ModelState:
    weights: Weights = Weights.PATCHED
    patches_uuid: Any = None  # Of our last load. The model itself is marked LOADED_BY_US.
    stamps: tuple[FileStamp, ...] = ()  # Of the files that its weights are views of.

    @classmethod
    def of(cls, model: Any) -> ModelState:
        return vars(model).setdefault("quantloader_state", cls())

    def begin_load(self, model: Any, bake: bool) -> None:
        if bake == (self.weights is Weights.BAKED):
            return
        self.weights = Weights.BAKED if bake else Weights.PATCHED
        if internals.loaded_patches(model) is not None:
            internals.set_loaded_patches(model, uuid.uuid4())  # No clone's, so ComfyUI restores the weights.

    def forget_untouched(self) -> None:
        if self.weights is Weights.UNTOUCHED:
            self.weights = Weights.PATCHED

    def skip_reload_if_untouched(self, model: Any, patches_uuid: Any, host_patches: bool) -> None:
        """New patches make dynamic VRAM send every weight again, which is needless if all of them are ours."""
        if self.weights is Weights.BAKED:
            return
        loaded = internals.loaded_patches(model)
        still_ours = loaded is not None and loaded == self.patches_uuid
        if still_ours and self.weights is Weights.UNTOUCHED and not host_patches:
            internals.set_loaded_patches(model, patches_uuid)
        self.weights = Weights.PATCHED if host_patches else Weights.UNTOUCHED

    @contextmanager
    def lent_to_host(self, model: Any) -> Iterator[None]:
        """Another pack's clone can share our `patches_uuid`. Neither may take the other's load for its own."""
        loaded = internals.loaded_patches(model)
        if loaded == LOADED_BY_US:
            internals.set_loaded_patches(model, self.patches_uuid)
        elif loaded is not None:
            internals.set_loaded_patches(model, uuid.uuid4())
        try:
            yield
        finally:
            if (loaded := internals.loaded_patches(model)) is not None:
                self.patches_uuid = loaded
                internals.set_loaded_patches(model, LOADED_BY_US)
