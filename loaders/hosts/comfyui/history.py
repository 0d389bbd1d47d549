"""The prompts that ComfyUI's server is running or has run, out of its tuples and dicts."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from server import PromptServer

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
