"""The HTTP routes that feed the panels of Calibrate, Convert and Compare. Each takes and gives a JSON object."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from . import calibrations
from .convert_preview import convert_preview
from .node_history import last_run
from .wording import for_panel

Body = dict[str, Any]

_worker = ThreadPoolExecutor(1, thread_name_prefix="quantloader-conversion")


def _field(body: Body, name: str, kind: type) -> Any:
    if not isinstance(body.get(name), kind):
        raise ValueError(f"The request needs {name}, as a {kind.__name__}.")
    return body[name]


def _last_run(body: Body) -> Body:
    ids = [str(each) for each in _field(body, "ids", list)]
    return {"run": last_run(_field(body, "workflow", str), ids, _field(body, "node", str))}


def _preview(body: Body) -> Body:
    return convert_preview(_field(body, "inputs", dict))


def _calibrations(body: Body) -> Body:
    """Those of a name, or all."""
    files = calibrations.files_named(_field(body, "name", str)) if "name" in body else calibrations.all_files()
    return {"files": [calibrations.summary(path) for path in files]}


def _reset(body: Body) -> Body:
    calibrations.reset(_field(body, "name", str))
    return {}


def _route(answer: Callable[[Body], Body]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            # A form on another site cannot send this type.
            body = await request.json() if request.content_type == "application/json" else None
            if not isinstance(body, dict):
                raise ValueError("Send a JSON object.")
            return web.json_response(await asyncio.get_running_loop().run_in_executor(_worker, answer, body))
        except (ValueError, OSError) as error:
            return web.json_response({"error": for_panel(str(error))}, status=400)

    return handle


def add_conversion_routes(routes: web.RouteTableDef) -> None:
    routes.post("/quantloader/last_run")(_route(_last_run))
    routes.post("/quantloader/convert_preview")(_route(_preview))
    routes.post("/quantloader/calibrations")(_route(_calibrations))
    routes.post("/quantloader/reset_calibration")(_route(_reset))
