"""A node's last run, for its panel. The record is ComfyUI's history, so it outlasts a reload of the page.

A loader's result is missing from it, because LoRAs and kernels are known only once a sampler has run the model. So
each use of a model leaves a report here, with the nodes that led to it, and counts for any prompt that has those nodes.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..hosts.comfyui.execution import running_node
from ..hosts.comfyui.history import Nodes, Prompt, executing, recent_prompts, settings_of, upstream
from . import folders
from .messages import error_fields, for_panel

if TYPE_CHECKING:
    import torch

    from ..hosts.model_reports import NoteUse
    from ..loaders.report import Report

_MOST_USES = 32  # For each part of each loader. ComfyUI's cache may bring back the result of an earlier prompt.
_PATCHED_DIRECTLY = "patched directly"
_FAILURE = "failure"


@dataclass(frozen=True)
class PanelNode:
    """The node that a panel is on. In a subgraph it has an id for each copy."""

    type: str
    workflow: str
    ids: Sequence[str]


@dataclass(frozen=True)
class LoaderResult:
    report: Report | None = None
    loras: Counter[str] = field(default_factory=Counter)  # The report's, and those on unquantized tensors.
    error: dict[str, str] | None = None


@dataclass(frozen=True)
class _Use:
    nodes: Nodes  # The node that loaded or ran the model, and all that fed it.
    files: list[str]  # The fingerprints of the files that those name.
    has_run: bool
    result: LoaderResult


# By a loader's id and its part: a checkpoint has a model and a text encoder.
_uses: defaultdict[tuple[str, str], deque[_Use]] = defaultdict(partial(deque, maxlen=_MOST_USES))


def _file_fingerprints(nodes: Nodes) -> list[str]:
    values = [value for node in nodes.values() for value in node["inputs"].values()]
    return sorted(folders.fingerprints(folders.paths_named_in(values)))


def files_of_this_run() -> list[str]:
    """For the `files` of a node's result, by which `last_run` tells that a model was replaced since."""
    if (now := executing()) is None:
        return []
    nodes, id = now
    return _file_fingerprints(upstream(nodes, [id]))


def _prompts_with(node: PanelNode) -> Iterator[tuple[Prompt, Nodes, list[str]]]:
    """Each prompt that needed the node, newest first, with all the nodes that it needed and the node's own ids."""
    for prompt in recent_prompts():
        ids = [id for id in node.ids if prompt.nodes.get(id, {}).get("class_type") == node.type]
        if prompt.workflow.get("id") != node.workflow or not ids:
            continue
        needed = upstream(prompt.nodes, prompt.output_ids)
        if ids := [id for id in ids if id in needed]:
            yield prompt, needed, ids


def _outcome(prompt: Prompt, id: str) -> dict[str, Any] | None:
    """None if the prompt took the node's result from an earlier one, or has none for it yet."""
    if prompt.is_running:
        return {"state": "running"} if id in prompt.output_ids else None
    if id in prompt.results:
        return {"state": "finished", "output": prompt.results[id]}
    if prompt.stop is None:
        return None
    if prompt.stop.node_id == id:
        return {"state": prompt.stop.state, "message": for_panel(prompt.stop.message)}
    if id in prompt.output_ids and id not in prompt.cached_ids:
        return {"state": f"{prompt.stop.state} before", "message": prompt.stop.node_type}
    return None


def last_run(node: PanelNode) -> dict[str, Any] | None:
    """Its `state`, its `output` or a `message`, and what was queued, so that the panel can tell what has changed."""
    for prompt, _, ids in _prompts_with(node):
        for id in ids:
            if (outcome := _outcome(prompt, id)) is None:
                continue
            feeding = upstream(prompt.nodes, [id])
            files = outcome.get("output", {}).get("files")
            return outcome | {
                "prompt": prompt.id,
                "id": id,
                "inputs": prompt.nodes[id]["inputs"],
                "upstream": list(feeding),
                "workflow": None if prompt.is_running else prompt.workflow,
                "files_changed": files is not None and files != _file_fingerprints(feeding),
            }
    return None


def loader_result(node: PanelNode, inputs: Mapping[str, Any]) -> LoaderResult | None:
    """Of the node's last finished run, if its settings and the files are still the same."""
    finished = (each for each in _prompts_with(node) if not each[0].is_running)
    prompt, needed, ids = next(finished, (None, {}, []))
    ids = [id for id in ids if all(inputs.get(name, was) == was for name, was in settings_of(needed[id]).items())]
    by_part: dict[str, LoaderResult] = {}
    for (id, part), uses in list(_uses.items()):
        fitting = [use for use in list(uses) if id in ids and use.nodes.items() <= needed.items()]
        if fitting:
            latest = max(reversed(fitting), key=lambda use: use.has_run)
            if latest.files == _file_fingerprints(latest.nodes):
                by_part[part] = latest.result
    if _FAILURE in by_part:
        return by_part[_FAILURE]
    reports = [result.report for result in by_part.values() if result.report is not None]
    if not reports:
        return None
    if prompt is not None and prompt.stop is not None and prompt.stop.message.startswith(reports[0].path):
        return LoaderResult(error={"cause": for_panel(prompt.stop.message), "remedy": ""})  # A fault in the file.
    layers = [layer for report in reports for layer in report.layers]
    return LoaderResult(replace(reports[0], layers=layers), sum((each.loras for each in by_part.values()), Counter()))


def forget_loader_results() -> None:
    _uses.clear()


class Reporter:
    """Reports each use of what the running loader node loads. The model's callbacks keep it alive."""

    def __init__(self) -> None:
        now = executing()
        self._loader = None if now is None else now[0][now[1]]
        self._last_users: dict[str, object] = {}

    def _loader_ids(self, nodes: Nodes) -> list[str]:
        """ComfyUI's cache gives one model to every loader with the same settings, in any workflow."""
        if self._loader is None:
            return []
        wanted = self._loader["class_type"], settings_of(self._loader)
        return [id for id, node in nodes.items() if (node["class_type"], settings_of(node)) == wanted]

    def _add(self, part: str, has_run: bool, result: LoaderResult) -> None:
        if (now := executing()) is None:
            return
        nodes, user = now
        for id in self._loader_ids(upstream(nodes, [user], models_only=True) if has_run else nodes):
            feeding = upstream(nodes, [user if has_run else id])
            _uses[id, part].append(_Use(feeding, _file_fingerprints(feeding), has_run, result))
            if part != _FAILURE:
                _uses.pop((id, _FAILURE), None)

    def _report(self, part: str, has_run: bool, model: torch.nn.Module, patched: set[str]) -> None:
        from ..hosts.model_reports import current_report

        if (report := current_report(model)) is not None:
            directly = patched - {layer.name for layer in report.layers if layer.lora}
            loras = Counter(report.loras) + Counter({_PATCHED_DIRECTLY: len(directly)})
            self._add(part, has_run, LoaderResult(report, loras))

    def _is_new_user(self, part: str) -> bool:
        """Whether this is the first time that the running node asks."""
        before, self._last_users[part] = self._last_users.get(part), running_node()
        return before != self._last_users[part]

    def watch(self, part: str, model: torch.nn.Module, install: Callable[[Callable[[], bool], NoteUse], None]) -> None:
        """`install(is_new, note)` makes the host call `note` when the model runs."""
        if self._loader is not None:
            self._report(part, False, model, set())
            install(partial(self._is_new_user, part), partial(self._report, part, True))

    @contextmanager
    def loading(self) -> Iterator[None]:
        """If the load fails, the panel says why."""
        try:
            yield
        except Exception as error:
            self._add(_FAILURE, False, LoaderResult(error=error_fields(error)))
            raise
