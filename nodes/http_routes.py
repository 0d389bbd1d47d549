"""The pack's one HTTP route, which feeds the cards and the inspector."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from .previews import preview

# Off the event loop, and one at a time: a slow disk must not use up the threads that ComfyUI's own routes share.
_worker = ThreadPoolExecutor(1, thread_name_prefix="quantloader")


def _preview_json(node: str, inputs: dict[str, Any]) -> str:
    return json.dumps(preview(node, inputs))


async def report(request: web.Request) -> web.Response:
    """Takes `{"node": its type, "inputs": its widgets' values by name}`."""
    try:
        body = await request.json()
        if not (isinstance(body, dict) and isinstance(body.get("node"), str) and isinstance(body.get("inputs"), dict)):
            raise ValueError('Send {"node": a node type, "inputs": {its widgets\' values}}.')
        text = await asyncio.get_running_loop().run_in_executor(_worker, _preview_json, body["node"], body["inputs"])
    except ValueError as error:
        return web.json_response({"error": {"cause": str(error), "remedy": ""}}, status=400)
    return web.json_response(text=text)


def add_routes(routes: web.RouteTableDef) -> None:
    routes.post("/quantloader/report")(report)
