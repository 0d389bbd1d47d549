"""What became of a node the last time that it was queued. It is from ComfyUI's history, so it outlasts a reload."""

from itertools import product
from typing import Any

from ..hosts.comfyui.execution import FinishedPrompt, Prompt, finished_prompts, running_prompts
from .wording import for_panel

_MOST_PROMPTS = 1000


def _is_about(prompt: Prompt, workflow: str, node_id: str, node_type: str) -> bool:
    return prompt.workflow == workflow and prompt.nodes.get(node_id, {}).get("class_type") == node_type


def _outcome(finished: FinishedPrompt, node_id: str) -> dict[str, Any] | None:
    """None if the run was not for this node, or took its result from an earlier one."""
    if node_id in finished.results:
        return {"state": "finished", "output": finished.results[node_id]}
    if (stop := finished.stop) is None:
        return None
    if stop.node_id == node_id:
        return {"state": stop.state, "message": for_panel(stop.message)}
    if node_id in finished.prompt.output_ids and node_id not in finished.cached_ids:
        return {"state": f"{stop.state} before", "message": stop.node_type}
    return None


def last_run(workflow: str, node_ids: list[str], node_type: str) -> dict[str, Any] | None:
    """Its `state`, its `id` and `inputs` at the time, and its `output` or a `message`.

    A node in a subgraph has an id for each copy of that.
    """
    for prompt, node_id in product(running_prompts(), node_ids):
        if _is_about(prompt, workflow, node_id, node_type) and node_id in prompt.output_ids:
            return {"state": "running", "prompt": prompt.id, "id": node_id, "inputs": prompt.nodes[node_id]["inputs"]}
    for finished, node_id in product(finished_prompts(_MOST_PROMPTS), node_ids):
        if _is_about(finished.prompt, workflow, node_id, node_type) and (outcome := _outcome(finished, node_id)):
            return outcome | {"id": node_id, "inputs": finished.prompt.nodes[node_id]["inputs"]}
    return None
