"""The HTTP endpoints that feed the panels. Each takes a JSON object, and gives one or `{"error": {cause, remedy}}`."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from aiohttp import web

from . import calibrate, runs
from .convert_request import convert_preview
from .messages import error_fields
from .reports import preview

Body = dict[str, Any]

# Off the event loop, and one at a time: a slow disk must not use up the threads that ComfyUI's own endpoints share.
_worker = ThreadPoolExecutor(1, thread_name_prefix="quantloader")


def _field(body: Body, name: str, kind: type) -> Any:
    if not isinstance(body.get(name), kind):
        raise ValueError(f"The request needs {name}, as a {kind.__name__}.")
    return body[name]


def _panel_node(type: str, place: Body) -> runs.PanelNode:
    ids = _field(place, "ids", list)
    if not all(isinstance(id, str | int) for id in ids):
        raise ValueError("ids must list the node's ids in a prompt.")
    return runs.PanelNode(type, _field(place, "workflow", str), [str(id) for id in ids])


def _report(body: Body) -> Body:
    type, inputs = _field(body, "node", str), _field(body, "inputs", dict)
    node = None if body.get("place") is None else _panel_node(type, _field(body, "place", dict))
    return preview(type, inputs, node)


def _forget(_: Body) -> Body:
    runs.forget_loader_results()
    return {}


def _last_run(body: Body) -> Body:
    return {"run": runs.last_run(_panel_node(_field(body, "node", str), body))}


def _convert_preview(body: Body) -> Body:
    return convert_preview(_field(body, "inputs", dict))


def _calibrations(body: Body) -> Body:
    """Those of a name, or all."""
    files = calibrate.files_named(_field(body, "name", str)) if "name" in body else calibrate.all_files()
    return {"files": [calibrate.summary(path) for path in files]}


def _reset_calibration(body: Body) -> Body:
    calibrate.reset(_field(body, "name", str))
    return {}


_ENDPOINTS = {
    "report": _report,
    "forget": _forget,
    "last_run": _last_run,
    "convert_preview": _convert_preview,
    "calibrations": _calibrations,
    "reset_calibration": _reset_calibration,
}


async def _read_body(request: web.Request) -> Body:
    if not request.can_read_body:
        return {}
    if request.content_type == "application/json":  # A form on another site cannot send this type.
        body = await request.json()
        if isinstance(body, dict):
            return body
    raise ValueError("Send a JSON object, with the content type application/json.")


async def handle(answer: Callable[[Body], Body], request: web.Request) -> web.Response:
    try:
        body = await _read_body(request)
        text = await asyncio.get_running_loop().run_in_executor(_worker, lambda: json.dumps(answer(body)))
    except (ValueError, OSError) as error:
        return web.json_response({"error": error_fields(error)}, status=400)
    return web.json_response(text=text)


def add_endpoints(table: web.RouteTableDef) -> None:
    for name, answer in _ENDPOINTS.items():
        table.post(f"/quantloader/{name}")(partial(handle, answer))
