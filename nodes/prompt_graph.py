"""The way that a model takes through a prompt, from its loader to the nodes that run it.

Like ComfyUI's cache, this knows a node by what feeds it and not by its id. So a result that comes from the cache is
still traced to the run that made it.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..hosts.comfyui.execution import installed_nodes, is_link

# Results, which carry no model on.
_RESULT_TYPES = ("LATENT", "IMAGE", "MASK", "VIDEO", "AUDIO", "CONDITIONING", "SIGMAS")


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


class PromptGraph:
    def __init__(self, prompt: Mapping[str, Any]) -> None:
        self._prompt = prompt
        self._identities: dict[str, str] = {}

    def kind(self, id: str) -> str:
        return str(self._prompt[id]["class_type"])

    def settings(self, id: str) -> dict[str, Any]:
        return {name: value for name, value in self._prompt[id]["inputs"].items() if not is_link(value)}

    def _links(self, id: str) -> dict[str, tuple[str, int]]:
        inputs = self._prompt[id]["inputs"].items()
        return {name: tuple(value) for name, value in inputs if is_link(value) and value[0] in self._prompt}

    def _is_result(self, origin: str, slot: int) -> bool:
        types = getattr(installed_nodes().get(self.kind(origin)), "RETURN_TYPES", ())
        # `str`, because other packs' wildcard types are equal to everything.
        return slot < len(types) and str(types[int(slot)]) in _RESULT_TYPES

    def _model_links(self, id: str) -> dict[str, tuple[str, int]]:
        return {name: link for name, link in self._links(id).items() if not self._is_result(*link)}

    def feed(self, id: str) -> str:
        """Stands for the models that a node is given, with every LoRA and setting on their way."""
        links = {name: (self.identity(origin), slot) for name, (origin, slot) in self._model_links(id).items()}
        return _digest(self.kind(id), links)

    def identity(self, id: str) -> str:
        """Stands for the model that a node gives."""
        if id not in self._identities:
            self._identities[id] = _digest(self.feed(id), self.settings(id))
        return self._identities[id]

    def needed_for(self, outputs: Iterable[str]) -> PromptGraph:
        """Without the nodes that these outputs do not depend on, which ComfyUI never runs."""
        needed, waiting = {}, list(outputs)
        while waiting:
            id = waiting.pop()
            if id not in needed:
                needed[id] = self._prompt[id]
                waiting += [origin for origin, _ in self._links(id).values()]
        return PromptGraph(needed)

    def receivers(self, loader: str) -> set[str]:
        """Every node that the loader's model reaches."""
        origins = {id: {origin for origin, _ in self._model_links(id).values()} for id in self._prompt}
        reached = {loader}
        while further := {id for id in origins.keys() - reached if origins[id] & reached}:
            reached |= further
        return reached - {loader}

    def __contains__(self, id: object) -> bool:
        return id in self._prompt
