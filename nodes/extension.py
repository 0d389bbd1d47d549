from importlib import import_module
from importlib.util import find_spec

from comfy_api.latest import ComfyAPI, ComfyExtension, io
from server import PromptServer

from .http_routes import add_routes
from .replacements import REPLACEMENTS


class QuantLoaderExtension(ComfyExtension):
    async def on_load(self) -> None:
        server = getattr(PromptServer, "instance", None)
        if server is None:  # A script that runs nodes without a server.
            return
        add_routes(server.routes)
        for replacement in REPLACEMENTS:
            await ComfyAPI().node_replacement.register(replacement)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        names = [f"{__package__}.{name}" for name in ("loaders", "wanvideo", "convert", "inspect", "replacements")]
        return [node for name in names if find_spec(name) for node in import_module(name).NODES]
