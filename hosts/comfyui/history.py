"""The prompts that ComfyUI's server is running or has run, out of its tuples and dicts."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context
from nodes import NODE_CLASS_MAPPINGS
from server import PromptServer

Nodes = Mapping[str, Mapping[str, Any]]  # In the API's format: each id's `class_type` and `inputs`.

_MOST_PROMPTS = 1000
_STOPS = {"execution_error": "failed", "execution_interrupted": "cancelled"}
_RESULT_TYPES = ("LATENT", "IMAGE", "MASK", "VIDEO", "AUDIO", "CONDITIONING", "SIGMAS")  # They carry no model on.


@dataclass(frozen=True)
class Stop:
    """Where a prompt ended early."""

    state: str  # "failed" or "cancelled"
    node_id: str
    node_type: str
    message: str


@dataclass(frozen=True)
class Prompt:
    id: str
    workflow: Mapping[str, Any]  # As the browser saved it. Empty if a script sent the prompt.
    nodes: Nodes
    output_ids: Collection[str]  # The nodes that it was queued for.
    is_running: bool = True
    results: Mapping[str, Any] = field(default_factory=dict)  # What each node sent to the browser.
    cached_ids: Collection[str] = ()
    stop: Stop | None = None


def _queued(item: tuple[Any, ...]) -> Prompt:
    _, id, nodes, extra, output_ids, *_ = item
    match extra:
        case {"extra_pnginfo": {"workflow": dict(workflow)}}:
            return Prompt(id, workflow, nodes, output_ids)
    return Prompt(id, {}, nodes, output_ids)


def _stop(messages: Mapping[str, Any]) -> Stop | None:
    for event, state in _STOPS.items():
        if (details := messages.get(event)) is not None:
            return Stop(state, details["node_id"], details["node_type"], details.get("exception_message", "").strip())
    return None


def recent_prompts() -> Iterator[Prompt]:
    """The newest first."""
    queue = PromptServer.instance.prompt_queue
    running, _ = queue.get_current_queue_volatile()
    yield from map(_queued, running)
    for entry in reversed(queue.get_history(max_items=_MOST_PROMPTS).values()):
        messages = dict((entry.get("status") or {}).get("messages", ()))
        yield replace(
            _queued(entry["prompt"]),
            is_running=False,
            results=entry["outputs"],
            cached_ids=messages.get("execution_cached", {}).get("nodes", ()),
            stop=_stop(messages),
        )


def executing() -> tuple[Nodes, str] | None:
    """The running prompt's nodes, and the id of the one that is running or expanded into it. None in a script."""
    context = get_executing_context()
    if context is None:
        return None
    prompt = get_progress_state().dynprompt
    nodes, id = prompt.get_original_prompt(), prompt.get_real_node_id(context.node_id)
    return (nodes, id) if id in nodes else None


def settings_of(node: Mapping[str, Any]) -> dict[str, Any]:
    """Its inputs that are not links."""
    return {name: value for name, value in node["inputs"].items() if not is_link(value)}


def _is_result(origin: Mapping[str, Any], slot: int) -> bool:
    types = getattr(NODE_CLASS_MAPPINGS.get(origin["class_type"]), "RETURN_TYPES", ())
    return slot < len(types) and str(types[int(slot)]) in _RESULT_TYPES  # A wildcard type is equal to everything.


def upstream(nodes: Nodes, ids: Iterable[str], models_only: bool = False) -> Nodes:
    """These nodes and all that feed them. With `models_only`, links that carry latents or images are not followed."""
    found, waiting = {}, list(ids)
    while waiting:
        if (id := waiting.pop()) in found:
            continue
        found[id] = {"class_type": nodes[id]["class_type"], "inputs": nodes[id]["inputs"]}
        for origin, slot in filter(is_link, nodes[id]["inputs"].values()):
            if origin in nodes and not (models_only and _is_result(nodes[origin], slot)):
                waiting.append(origin)
    return found
