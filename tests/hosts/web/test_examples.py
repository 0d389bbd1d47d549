"""The example workflows, opened as a user opens them, and the swap of the wrapper's loader."""

import json
import re
from urllib.parse import quote

import pytest
import torch
from safetensors.torch import load_file

from support import models, paths, reference
from support.browser import RENDERERS, Editor, expect
from support.server import PromptFailed, node

NATIVE, WRAPPER, CONVERT = (
    "Wan 2.2 with two models and LoRAs",
    "WanVideoWrapper with block swap",
    "Calibrate then convert",
)


@pytest.fixture(scope="module", params=RENDERERS)
def editor(request, browser, wrapper_server):
    editor = Editor(browser, wrapper_server, request.param)
    yield editor
    editor.close()
    assert editor.errors == []


def open_example(editor, name, state, writers):
    """The example's prompt, once the server has accepted all of it, with tiny files under the names that it uses."""
    server = editor.server
    workflow = server.request(f"/api/workflow_templates/quantloader/{quote(name)}.json")
    files = {
        "diffusion_models": reference.quantize_state(state, writers)[0] if writers else state,
        "loras": models.lora(state),
    }
    # Only the files that it offers to download, and before the panels make the server list their folders.
    for each in workflow["nodes"]:
        for model in each["properties"].get("models", []):
            assert model["url"].endswith(f"/{model['name']}")
            server.add_model(model["name"], files.get(model["directory"], {}), model["directory"])
    editor.load(workflow)
    prompt = editor.prompt()

    # Validation cannot be had alone. The run then stops at once, since the text encoder and the VAE are empty.
    queued = server.request("/prompt", {"prompt": prompt})
    assert queued["node_errors"] == {}
    with pytest.raises(PromptFailed):
        server.finish(queued["prompt_id"])
    return prompt


def of_kind(prompt, *kinds):
    return [id for id, each in prompt.items() if each["class_type"] in kinds]


def model_path(prompt, text):
    """The prompt with random conditioning and a tiny latent, and without decoding."""
    tiny = {id: each for id, each in prompt.items() if id not in of_kind(prompt, "SaveVideo")}
    for id in of_kind(prompt, "CLIPTextEncode"):
        tiny[id] = node("ProbeInputs", text=text, pooled=0, latent="1")
    for id in of_kind(prompt, "EmptyHunyuanLatentVideo", "Wan22ImageToVideoLatent"):
        tiny[id] = node("EmptyHunyuanLatentVideo", width=64, height=64, length=5, batch_size=1)
    for id in of_kind(prompt, "WanVideoEmptyEmbeds"):
        tiny[id] = node("WanVideoEmptyEmbeds", width=64, height=64, num_frames=5)
    return tiny


def test_the_template_browser_lists_each_example_with_a_picture(editor):
    assert sorted(editor.server.request("/workflow_templates")["quantloader"]) == sorted([NATIVE, WRAPPER, CONVERT])
    editor.command("Comfy.BrowseTemplates")
    dialog = editor.page.get_by_role("dialog")
    dialog.get_by_text("quantloader", exact=True).first.click()
    for name in (NATIVE, WRAPPER, CONVERT):
        expect(dialog.locator(f'img[alt="{name}"]').first).to_have_js_property("naturalWidth", 400)
    dialog.get_by_text(NATIVE).first.click()
    just_open = dialog.get_by_text("Just open")  # Newer front ends first list the files that are missing.
    expect(just_open.or_(editor.panel).first).to_be_visible()
    if just_open.is_visible():
        just_open.click()
    expect(editor.page.locator(".ql-panel")).to_have_count(3)


@pytest.mark.parametrize(
    ("name", "sizes", "sampler"),
    [(NATIVE, {"blocks": 2, "text": 4096}, "KSamplerAdvanced"), (WRAPPER, models.WRAPPER_WAN, "WanVideoSampler")],
    ids=["native", "wrapper"],
)
def test_both_models_of_a_video_example_run_with_their_loras(editor, name, sizes, sampler):
    prompt = open_example(editor, name, models.wan(**sizes), reference.MIXED)
    editor.server.sample({"empty": node("EmptyLatentImage", width=16, height=16, batch_size=1)}, ("empty", 0))
    last_sampler = of_kind(prompt, sampler)[-1]
    latent, calls = editor.server.sample(model_path(prompt, sizes["text"]), (last_sampler, 0), editor.saved()["id"])
    layers = 10 * sizes["blocks"]
    assert latent.isfinite().all() and latent.std() > 0
    assert sum(calls.values()) == 4 * layers
    if name == WRAPPER:
        # The LoRAs were distilled for these steps. The wrapper's `euler` would take 1000, 910, 717 and 24.
        halves = re.findall(r"Using timesteps: tensor\((.*?)\)", editor.server.log)[-2:]
        assert [step for half in halves for step in json.loads(half)] == pytest.approx([1000, 937.5, 833.3, 625], abs=1)
    editor.refresh_lists()
    expect(editor.page.locator(".ql-lora")).to_contain_text([f"{layers} layers"] * 2)


def test_the_conversion_example_writes_a_calibrated_file(editor):
    prompt = open_example(editor, CONVERT, models.wan(), None)
    (convert,) = of_kind(prompt, "QuantLoaderConvert")
    tiny = model_path(prompt, 4096)
    tiny[of_kind(prompt, "KSampler")[0]]["inputs"]["steps"] = 2
    assert tiny[convert]["inputs"]["wait_for_runs"] == 3
    tiny[convert]["inputs"]["wait_for_runs"] = 1
    blind = node("QuantLoaderConvert", **tiny[convert]["inputs"] | {"calibration": "", "output_name": "blind"})
    editor.server.run(tiny | {"blind": blind})
    written = editor.server.base / "output/diffusion_models"
    calibrated, plain = (load_file(written / f"{name}.safetensors") for name in ("wan2.2_ti2v_5B_fp16_nvfp4", "blind"))
    weights = [f"{name}.weight" for name in reference.block_layers(models.wan())]
    assert {calibrated[key].dtype for key in weights} == {torch.uint8}
    assert any(not torch.equal(calibrated[key].view(torch.uint8), plain[key].view(torch.uint8)) for key in weights)


@pytest.mark.parametrize("name", [NATIVE, WRAPPER, CONVERT])
def test_an_example_is_saved_with_todays_widgets(editor, name):
    """Values are saved by position, so a widget that is added in the middle would shift them."""
    workflow = json.loads((paths.ROOT / "example_workflows" / f"{name}.json").read_text(encoding="utf-8"))
    editor.load(workflow)
    saved, opened = (
        {each["id"]: each["widgets_values"] for each in graph["nodes"] if each["type"].startswith("QuantLoader")}
        for graph in (workflow, editor.saved())
    )
    assert saved == opened


FIRST_VIEW = """const { nodes } = app.rootGraph;
    const { pos, size } = nodes.find(({ title }) => title === "Prompt");
    const paragraphs = [...document.querySelectorAll("p")].filter((each) => each.offsetWidth);
    const note = paragraphs.find((each) => each.textContent.includes("Wan 2.2"));
    return {
        corners: [app.canvasPosToClientPos([...pos]), app.canvasPosToClientPos([pos[0] + size[0], pos[1] + size[1]])],
        font: (parseFloat(getComputedStyle(note).fontSize) * note.getBoundingClientRect().width) / note.offsetWidth,
        titles: nodes.map(({ title }) => title),
    };"""


@pytest.mark.parametrize("name", [NATIVE, WRAPPER, CONVERT])
def test_an_example_opens_readable_with_room_for_missing_files_and_amber_panels(editor, name):
    editor.server.add_model("web-amber.safetensors", reference.quantize_state(models.wan())[0])
    request = {"node": "QuantLoaderModel", "inputs": {"unet_name": "web-amber.safetensors"}}
    amber = editor.server.request("/quantloader/report", request)
    amber["report"]["loras"] = {"side branch": 400}
    amber["report"]["warnings"] = [{"message": "A warning of two lines. " * 4, "remedy": "Its remedy."}]
    text = (paths.ROOT / "example_workflows" / f"{name}.json").read_text(encoding="utf-8")
    missing = json.loads(text.replace(".safetensors", "-missing.safetensors"))
    editor.page.route("**/quantloader/report", lambda request: request.fulfill(json=amber))
    try:
        editor.js("await app.loadGraphData(workflow, true, true, null, { openSource: 'template' })", workflow=missing)
        expect(editor.panel.locator(".ql-warning").first).to_be_visible()
        assert editor.overlaps() == set()
    finally:
        editor.page.unroute("**/quantloader/report")
    view = editor.js(FIRST_VIEW)
    assert view["font"] >= 11.5
    assert all(60 < x < 1366 and 80 < y < 768 for x, y in view["corners"])  # Within a small laptop's window.
    assert len(set(view["titles"])) == len(view["titles"])
    assert "quantloader_view" not in editor.saved()["extra"]


def test_the_wrappers_loader_names_a_file_that_is_no_diffusion_model(editor):
    name = editor.server.add_model("web-no-model.safetensors", {"some.weight": torch.ones(8, 8)})
    editor.load()
    editor.refresh_lists()
    editor.connect(
        editor.add("QuantLoaderWanVideoModel", model=name), 0, editor.add("PreviewAny", (700, 200)), "source"
    )
    remedy = editor.panel.locator(".ql-error .ql-remedy")
    expect(remedy).to_contain_text("Pick")
    editor.fail("CheckpointError.*Pick")
    expect(remedy).to_contain_text("Pick")


def test_the_wrappers_loader_is_swapped_with_its_links_and_on_a_gguf(editor):
    editor.server.add_model("web-float.safetensors", models.wan())
    editor.load()
    settings = {"base_precision": "fp16", "load_device": "main_device", "rms_norm_function": "pytorch"}
    loader = editor.add("WanVideoModelLoader", model="web-float.safetensors", quantization="fp8_e4m3fn", **settings)
    gguf = editor.add("WanVideoModelLoader", (700, 200), model="Wan-Q4_K_M.gguf")
    links = {"block_swap_args": editor.add("WanVideoBlockSwap"), "lora": editor.add("WanVideoLoraSelect")}
    for name, source in links.items():
        editor.connect(source, 0, loader, name)
    before = editor.prompt()

    editor.command("quantloader.ReplaceAllLoaders")
    editor.expect_message("Replaced 2 loaders")
    prompt = editor.prompt()
    assert prompt[gguf]["class_type"] == "QuantLoaderWanVideoModel"
    assert (prompt[gguf]["inputs"]["model"], prompt[gguf]["inputs"]["quantize"]) == ("Wan-Q4_K_M.gguf", "none")
    assert prompt[loader]["class_type"] == "QuantLoaderWanVideoModel"
    assert before[loader]["inputs"].pop("quantization") == "fp8_e4m3fn"
    assert (before[loader]["inputs"] | {"quantize": "fp8-tensor"}).items() <= prompt[loader]["inputs"].items()
