from importlib import import_module
from importlib.util import find_spec

from comfy_api.latest import ComfyExtension, io


class QuantLoaderExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        names = [f"{__package__}.{name}" for name in ("loaders", "wanvideo", "convert", "inspect")]
        return [node for name in names if find_spec(name) for node in import_module(name).NODES]
