"""What ComfyUI registers: the nodes, the HTTP endpoints and the replacements for other packs' nodes."""

from comfy_api.latest import ComfyAPI, ComfyExtension, io
from server import PromptServer

from . import calibrate, compare, convert, inspect, loaders, replacements, wanvideo
from .server import add_endpoints


class QuantLoaderExtension(ComfyExtension):
    async def on_load(self) -> None:
        server = getattr(PromptServer, "instance", None)
        if server is None:  # A script that runs nodes without a server.
            return
        add_endpoints(server.routes)
        for replacement in replacements.REPLACEMENTS:
            await ComfyAPI().node_replacement.register(replacement)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        modules = (loaders, wanvideo, inspect, convert, calibrate, compare, replacements)
        return [node for module in modules for node in module.NODES]
