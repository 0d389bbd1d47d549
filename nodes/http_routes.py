"""The HTTP routes that feed the cards and the inspector."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from .last_runs import Place, forget_runs
from .previews import preview

# Off the event loop, and one at a time: a slow disk must not use up the threads that ComfyUI's own routes share.
_worker = ThreadPoolExecutor(1, thread_name_prefix="quantloader")


def _place(fields: Any) -> Place | None:
    match fields:
        case None:
            return None
        case {"workflow": str(workflow), "ids": list(ids)} if all(isinstance(id, str) for id in ids):
            return Place(workflow, ids)
    raise ValueError('place must be {"workflow": its id, "ids": [the node\'s ids in a prompt]}.')


def _preview_json(body: dict[str, Any]) -> str:
    return json.dumps(preview(body["node"], body["inputs"], _place(body.get("place"))))


async def report(request: web.Request) -> web.Response:
    """Takes `{"node": its type, "inputs": its widgets' values by name}`, and for a last run `"place"`."""
    try:
        body = await request.json()
        if not (isinstance(body, dict) and isinstance(body.get("node"), str) and isinstance(body.get("inputs"), dict)):
            raise ValueError('Send {"node": a node type, "inputs": {its widgets\' values}}.')
        text = await asyncio.get_running_loop().run_in_executor(_worker, _preview_json, body)
    except ValueError as error:
        return web.json_response({"error": {"cause": str(error), "remedy": ""}}, status=400)
    return web.json_response(text=text)


async def forget(_: web.Request) -> web.Response:
    """Turns every card back into a preview."""
    forget_runs()
    return web.json_response({})


def add_routes(routes: web.RouteTableDef) -> None:
    routes.post("/quantloader/report")(report)
    routes.post("/quantloader/forget")(forget)
