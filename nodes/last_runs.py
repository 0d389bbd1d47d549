"""What each loader node's model did when it last ran, for that node's card.

Loaders with the same settings may share one model, and each sampler gives it other LoRAs. So a report is taken
whenever a node runs the model, and a card picks among them by the wiring of its workflow's latest prompt.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..hosts.comfyui.execution import as_queued, finished_prompts, running_node, running_prompts
from .browser_text import error_fields
from .loaded_files import loaded_files
from .loader_inputs import file_fingerprints, file_paths
from .prompt_graph import PromptGraph

if TYPE_CHECKING:
    import torch

    from ..hosts.model_reports import NoteUse
    from ..loaders.report import Report

_MOST_KEPT = 32
_NEWEST_PROMPTS = 200  # Of ComfyUI's history, searched for a workflow's latest.
_PATCHED_DIRECTLY = "patched directly"

_LoaderKey = tuple[str, tuple[str, ...]]  # A loader's identity, and its files' fingerprints.


@dataclass(frozen=True)
class Place:
    """Which node a card is on. In a subgraph it has an id for each copy."""

    workflow: str
    ids: Sequence[str]


@dataclass(frozen=True)
class LastRun:
    report: Report
    loras: Counter[str]  # The report's, and those on unquantized tensors.


@dataclass(frozen=True)
class _Use:
    part: str  # A checkpoint has a model and a text encoder.
    feed: str | None  # None for the model as it was loaded.
    order: int
    run: LastRun


_order = itertools.count()
_records: weakref.WeakSet[Record] = weakref.WeakSet()
_failures: deque[tuple[_LoaderKey, dict[str, str]]] = deque(maxlen=_MOST_KEPT)


def _executing() -> tuple[PromptGraph, str] | None:
    node = running_node()
    if node is None:
        return None
    prompt, id = as_queued(node)
    graph = PromptGraph(prompt)
    return (graph, id) if id in graph else None


class Record:
    """The uses of one loaded model. That model's callbacks hold it, so it ends when ComfyUI drops the model."""

    def __init__(self, key: _LoaderKey | None) -> None:
        self.key = key
        self.uses: dict[tuple[str, str | None], _Use] = {}
        self._seen: dict[str, object] = {}

    def watch(self, part: str, model: torch.nn.Module, install: Callable[[Callable[[], bool], NoteUse], None]) -> None:
        """`install(is_new, note)` makes the host call `note` when the model runs."""
        if self.key is not None:
            self._keep(part, None, model, set())
            install(partial(self._is_new, part), partial(self._note, part))
            _records.add(self)

    def _is_new(self, part: str) -> bool:
        """Whether this is the first time that the executing node asks."""
        before, self._seen[part] = self._seen.get(part), running_node()
        return before != self._seen[part]

    def _note(self, part: str, model: torch.nn.Module, patched: set[str]) -> None:
        if executing := _executing():
            graph, id = executing
            self._keep(part, graph.feed(id), model, patched)

    def _keep(self, part: str, feed: str | None, model: torch.nn.Module, patched: set[str]) -> None:
        from ..hosts.model_reports import current_report

        report = current_report(model)
        if report is None:
            return
        with_note = {layer.name for layer in report.layers if layer.lora}
        loras = Counter(report.loras) + Counter({_PATCHED_DIRECTLY: len(patched - with_note)})
        uses = {**self.uses, (part, feed): _Use(part, feed, next(_order), LastRun(report, loras))}
        newest = sorted(uses.values(), key=lambda use: (use.feed is None, use.order))[-_MOST_KEPT:]
        self.uses = {(use.part, use.feed): use for use in newest}  # A new dict, since the route's thread reads it.


@contextmanager
def recording(node: str, inputs: Mapping[str, Any]) -> Iterator[Record]:
    """Around a loader's work. If that fails, the card says why."""
    loaded_files.add(file_paths(node, inputs))
    executing = _executing()
    key = executing and (executing[0].identity(executing[1]), tuple(file_fingerprints(node, inputs)))
    for failure in [failure for failure in _failures if failure[0] == key]:
        _failures.remove(failure)
    try:
        yield Record(key)
    except Exception as error:
        if key is not None:
            _failures.append((key, error_fields(error)))
        raise


def forget_runs() -> None:
    for record in list(_records):
        record.uses = {}


def _latest_prompt(workflow: str) -> PromptGraph | None:
    for prompt in (*running_prompts(), *(finished.prompt for finished in finished_prompts(_NEWEST_PROMPTS))):
        if prompt.workflow == workflow:
            return PromptGraph(prompt.nodes).needed_for(prompt.output_ids)
    return None


def _joined(uses: Sequence[_Use]) -> LastRun:
    """The latest use of each part, or else that part as it was loaded."""
    latest = {use.part: use.run for use in sorted(uses, key=lambda use: (use.feed is not None, use.order))}
    runs = list(latest.values())
    layers = [layer for run in runs for layer in run.report.layers]
    return LastRun(replace(runs[-1].report, layers=layers), sum((run.loras for run in runs), Counter()))


def last_run(node: str, inputs: Mapping[str, Any], place: Place) -> LastRun | dict[str, str] | None:
    """The run or the failure of that node, if its settings and its files are still the same."""
    graph = _latest_prompt(place.workflow)
    if graph is None:
        return None
    uses = []
    for id in place.ids:
        if id not in graph or graph.kind(id) != node:
            continue
        if any(inputs.get(name, value) != value for name, value in graph.settings(id).items()):
            continue
        key = graph.identity(id), tuple(file_fingerprints(node, inputs))
        if failure := dict(_failures).get(key):
            return failure
        feeds = {None, *map(graph.feed, graph.receivers(id))}
        for record in list(_records):
            if record.key == key:
                uses += [use for use in record.uses.values() if use.feed in feeds]
    return _joined(uses) if uses else None
