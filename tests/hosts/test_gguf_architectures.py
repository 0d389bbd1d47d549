"""Each architecture from a GGUF file in which every matrix and convolution that can be is quantized."""

import comfy.sd
import pytest
from safetensors.torch import load_file

from quantloader.hosts.comfyui.linear import packed_layers
from support.architectures import narrow
from support.gguf_files import write_gguf
from support.native import load
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

QUICK = ("z_image", "ltx2.3", "minimax_h3", "sdxl")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.release) for name in narrow.MODELS]
)
def test_it_equals_stock_on_the_same_values(tmp_path, kernel_calls, name):
    source, path = tmp_path / "source.safetensors", tmp_path / "model.gguf"
    with narrow.narrowed(name):
        narrow.write(name, source)
        state = load_file(source)
        keys = [key for key, value in state.items() if value.dim() >= 2 and value.numel() % 256 == 0]
        keys = [key for key in keys if state[key].is_floating_point()]
        state = write_gguf(path, state, ["Q4_K", "Q8_0"], keys=keys, architecture="pig", metadata=narrow.metadata(name))
        ours = load(path, matmul="exact")
        twin = comfy.sd.load_diffusion_model_state_dict(state, metadata=narrow.metadata(name))
        assert relative_error(narrow.sample(ours, name), narrow.sample(twin, name)) < 1e-4
    assert packed_layers(ours.model) and kernel_calls()["exact"]
    for file in (source, path):
        file.unlink()
