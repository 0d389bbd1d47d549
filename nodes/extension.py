from comfy_api.latest import ComfyAPI, ComfyExtension, io
from server import PromptServer

from . import convert, inspect, loaders, replacements, wanvideo
from .conversion_routes import add_conversion_routes
from .http_routes import add_routes


class QuantLoaderExtension(ComfyExtension):
    async def on_load(self) -> None:
        server = getattr(PromptServer, "instance", None)
        if server is None:  # A script that runs nodes without a server.
            return
        add_routes(server.routes)
        add_conversion_routes(server.routes)
        for replacement in replacements.REPLACEMENTS:
            await ComfyAPI().node_replacement.register(replacement)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [node for module in (loaders, wanvideo, inspect, convert, replacements) for node in module.NODES]
