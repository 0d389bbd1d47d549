"""What became of a node the last time that it was queued. It is from ComfyUI's history, so it outlasts a reload."""

from itertools import product
from typing import Any

from server import PromptServer

from .wording import for_panel

_MOST_PROMPTS = 1000
_ENDINGS = {"execution_error": "failed", "execution_interrupted": "cancelled"}

QueueItem = Any  # ComfyUI's tuple: number, prompt id, nodes, extra data, the ids of the outputs to run.


def _is_about(item: QueueItem, workflow: str, node_id: str, node_type: str) -> bool:
    nodes, extra = item[2], item[3]
    try:
        return bool(extra["extra_pnginfo"]["workflow"]["id"] == workflow and nodes[node_id]["class_type"] == node_type)
    except (KeyError, TypeError):  # Another node's prompt, or one that a script sent.
        return False


def _outcome(entry: dict[str, Any], node_id: str) -> dict[str, Any] | None:
    """None if the run was not for this node, or took its result from an earlier one."""
    messages = dict((entry.get("status") or {}).get("messages", ()))
    if node_id in entry["outputs"]:
        return {"state": "finished", "output": entry["outputs"][node_id]}
    for event, state in _ENDINGS.items():
        if (details := messages.get(event)) is None:
            continue
        if details["node_id"] == node_id:
            return {"state": state, "message": for_panel(details.get("exception_message", "").strip())}
        if node_id in entry["prompt"][4] and node_id not in messages.get("execution_cached", {}).get("nodes", ()):
            return {"state": f"{state} before", "message": details["node_type"]}
    return None


def last_run(workflow: str, node_ids: list[str], node_type: str) -> dict[str, Any] | None:
    """Its `state`, its `id` and `inputs` at the time, and its `output` or a `message`.

    A node in a subgraph has an id for each copy of that.
    """
    queue = PromptServer.instance.prompt_queue
    for item, node_id in product(queue.get_current_queue_volatile()[0], node_ids):
        if _is_about(item, workflow, node_id, node_type) and node_id in item[4]:
            return {"state": "running", "prompt": item[1], "id": node_id, "inputs": item[2][node_id]["inputs"]}
    for entry, node_id in product(reversed(queue.get_history(max_items=_MOST_PROMPTS).values()), node_ids):
        if _is_about(entry["prompt"], workflow, node_id, node_type) and (outcome := _outcome(entry, node_id)):
            return outcome | {"id": node_id, "inputs": entry["prompt"][2][node_id]["inputs"]}
    return None
