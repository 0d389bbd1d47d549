import pytest
import torch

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


@pytest.fixture
def like_a_prompt():
    """Runs the test as ComfyUI runs nodes, and unloads its models afterwards."""
    import comfy.model_management

    with torch.inference_mode():
        yield
        comfy.model_management.unload_all_models()


@pytest.fixture
def little_vram(monkeypatch):
    """A function that caps the bytes of weights that ComfyUI keeps loaded. On a CPU it has no cap of its own."""
    from comfy.model_management import LoadedModel

    load = LoadedModel.model_load

    def cap(budget):
        def capped(self, lowvram_model_memory=0, **options):
            return load(self, budget - self.model.loaded_size() or 0.1, **options)

        monkeypatch.setattr(LoadedModel, "model_load", capped)

    return cap
