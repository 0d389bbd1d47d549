import pytest

from support import paths
from support.server import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """ComfyUI with this pack and without the wrapper."""
    with Server(tmp_path_factory.mktemp("comfyui")) as running:
        yield running


@pytest.fixture(scope="session")
def wrapper_server(tmp_path_factory):
    if paths.WRAPPER is None:
        pytest.skip("no WanVideoWrapper: put it in ComfyUI's custom_nodes, or set WANVIDEOWRAPPER_PATH")
    with Server(tmp_path_factory.mktemp("comfyui-wrapper"), wrapper=True) as running:
        yield running
