"""The nodes that ComfyUI knows, and the one that it is running.

The prompts that ComfyUI's server is running or has run, out of its tuples and dicts.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import nodes
from comfy_execution import graph_utils
from comfy_execution.progress import ProgressHandler, add_progress_handler, get_progress_state
from comfy_execution.utils import get_executing_context
from server import PromptServer


class RunningNode(NamedTuple):
    prompt_id: str
    node_id: str
    list_index: int | None  # A node that is given a list runs once for each item.


def installed_nodes() -> Mapping[str, Any]:
    """Their classes, by type."""
    return nodes.NODE_CLASS_MAPPINGS


def is_link(value: Any) -> bool:
    """Whether an input in a prompt is another node's output, as its id and slot."""
    return bool(graph_utils.is_link(value))


def running_node() -> RunningNode | None:
    """None in a script, or on a thread other than the prompt's."""
    context = get_executing_context()
    return None if context is None else RunningNode(context.prompt_id, context.node_id, context.list_index)


def as_queued(node: RunningNode) -> tuple[Mapping[str, Any], str]:
    """The running prompt's nodes as they were sent, and the id of the one that is this node or expanded into it."""
    prompt = get_progress_state().dynprompt
    return prompt.get_original_prompt(), prompt.get_real_node_id(node.node_id)


class _WhenTheNodeEnds(ProgressHandler):
    def __init__(self, node_id: str, callback: Callable[[], None]) -> None:
        super().__init__(f"quantloader.{id(self)}")
        self._node_id, self._callback = node_id, callback

    def finish_handler(self, node_id: str, *_: Any) -> None:
        if node_id == self._node_id:
            self.disable()
            self._callback()


def when_finished(node: RunningNode, callback: Callable[[], None]) -> None:
    """Calls back once, unless the node fails. An exception from `callback` would stop ComfyUI's queue for good."""
    add_progress_handler(_WhenTheNodeEnds(node.node_id, callback))


_STOPS = {"execution_error": "failed", "execution_interrupted": "cancelled"}


@dataclass(frozen=True)
class Prompt:
    id: str
    workflow: str | None  # None if a script sent it.
    nodes: Mapping[str, Any]  # In the API's format, by id.
    output_ids: Collection[str]  # The nodes that it was queued for.


@dataclass(frozen=True)
class Stop:
    """Where a prompt ended early."""

    state: str  # "failed" or "cancelled"
    node_id: str
    node_type: str
    message: str


@dataclass(frozen=True)
class FinishedPrompt:
    prompt: Prompt
    results: Mapping[str, Any]  # What each node sent to the browser.
    cached_ids: Collection[str]
    stop: Stop | None


def _prompt(item: tuple[Any, ...]) -> Prompt:
    _, id, nodes, extra, output_ids, *_ = item
    try:
        workflow = extra["extra_pnginfo"]["workflow"]["id"]
    except (KeyError, TypeError):
        workflow = None
    return Prompt(id, workflow, nodes, output_ids)


def _stop(messages: Mapping[str, Any]) -> Stop | None:
    for event, state in _STOPS.items():
        if (details := messages.get(event)) is not None:
            return Stop(state, details["node_id"], details["node_type"], details.get("exception_message", "").strip())
    return None


def _finished(entry: Mapping[str, Any]) -> FinishedPrompt:
    messages = dict((entry.get("status") or {}).get("messages", ()))
    cached_ids = messages.get("execution_cached", {}).get("nodes", ())
    return FinishedPrompt(_prompt(entry["prompt"]), entry["outputs"], cached_ids, _stop(messages))


def running_prompts() -> list[Prompt]:
    running, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    return [_prompt(item) for item in running]


def finished_prompts(most: int) -> list[FinishedPrompt]:
    """The newest first."""
    entries = PromptServer.instance.prompt_queue.get_history(max_items=most)
    return [_finished(entry) for entry in reversed(entries.values())]
