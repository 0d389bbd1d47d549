import pytest
import torch

from support import models, reference
from support.browser import MARKUP, RENDERERS, Editor, chromium
from support.gguf_files import write_gguf


@pytest.fixture(scope="session")
def stocked(server):
    """The server, with the files that these tests pick."""
    quantized, twin = reference.quantize_state(models.wan())
    encoder = models.clip_l()
    linears = [key.removesuffix(".weight") for key in encoder if key.endswith(("fc1.weight", "fc2.weight"))]
    encoders = reference.quantize_state(encoder, layers=linears)
    for name, model, clip in zip(("web-mixed", "web-float"), (quantized, twin), encoders, strict=True):
        bundled = {f"model.diffusion_model.{key}": tensor for key, tensor in model.items()}
        for folder, tensors in (("diffusion_models", model), ("checkpoints", bundled), ("text_encoders", clip)):
            server.add_model(f"{name}.safetensors", tensors, folder)
    server.add_model("web-encoder.safetensors", encoders[0])
    server.add_model("web-model.safetensors", quantized, "text_encoders")
    server.add_model("web-model.safetensors", quantized, "checkpoints")
    write_gguf(server.base / "models/diffusion_models/web-q4.gguf", models.wan(dim=256, blocks=1), types=["Q4_K"])
    server.add_model("web-lora.safetensors", models.lora(twin), "loras")

    layer, _ = reference.comfy_fp8(torch.ones(32, 32))
    marked_up = {f"blocks.0.{MARKUP}.{suffix}": tensor for suffix, tensor in layer.items()}
    server.add_model("web-markup.safetensors", marked_up, metadata={MARKUP: MARKUP})
    misfit = {f"{MARKUP}.weight": layer["weight"], f"{MARKUP}.weight_scale": torch.ones(5, 7, 3)}
    server.add_model("web-markup-broken.safetensors", misfit)

    whole = (server.base / "models/diffusion_models/web-mixed.safetensors").read_bytes()
    (server.base / "models/diffusion_models/web-cut.safetensors").write_bytes(whole[: len(whole) // 2])
    return server


@pytest.fixture(scope="module")
def browser():
    # Not for the whole session: while Playwright runs, no other test can start an event loop.
    with chromium() as running:
        yield running


@pytest.fixture(scope="module", params=RENDERERS)
def open_editor(request, browser, stocked):
    editor = Editor(browser, stocked, request.param)
    yield editor
    editor.close()


@pytest.fixture
def editor(open_editor):
    """An empty workflow, in each renderer. The test fails if a script of ours throws."""
    open_editor.errors.clear()
    open_editor.load()
    yield open_editor
    assert open_editor.errors == []
