"""The loaders' panel and the inspector, in the real front end."""

import os
import re
import shutil

import pytest
import torch

from quantloader import inspect
from quantloader.convert import convert
from support import models, reference
from support.browser import MARKUP, expect, served_text

MIXED, FLOAT = "web-mixed.safetensors", "web-float.safetensors"
BYPASSED = 4  # A node's mode.


def legend(editor):
    rows = editor.panel.locator(".ql-group").all_inner_texts()
    return {format: int(count[1:]) for format, count, *_ in map(str.split, rows)}


def test_picking_a_file_shows_its_panel_before_anything_is_queued(editor):
    loader = editor.add("QuantLoaderModel", unet_name="web-float.safetensors")
    expect(editor.panel).to_contain_text("200% of BF16")
    editor.pick(loader, "unet_name", MIXED)
    expect(editor.panel).to_contain_text("nvfp4")
    assert legend(editor) == {"fp8-tensor": 7, "fp8-block": 7, "nvfp4": 6, "unquantized": 7}
    expect(editor.panel).to_contain_text(re.compile("ComfyUI.*Musubi|Musubi.*ComfyUI"))
    assert editor.panel.locator(".ql-bar > *").count() == 4

    before = editor.panel.locator(".ql-group").first.inner_text()
    editor.pick(loader, "matmul", "exact")
    expect(editor.panel.locator(".ql-group").first).not_to_have_text(before, use_inner_text=True)


def test_after_a_run_the_panel_shows_the_lora_and_then_its_removal(editor):
    loader = editor.add("QuantLoaderModel", unet_name=MIXED, activations="per-token" if editor.vue else "per-tensor")
    lora = editor.add("LoraLoaderModelOnly", (600, 200), lora_name="web-lora.safetensors")
    editor.connect(loader, 0, lora, "model")
    sampler = editor.add_sampler(lora)
    expect(editor.panel).to_contain_text("Preview")
    editor.queue()
    expect(editor.panel).to_contain_text("Last run")
    expect(editor.panel.locator(".ql-lora")).to_contain_text("20 layers")

    unwired = editor.add("QuantLoaderModel", (150, 650), **editor.prompt()[loader]["inputs"])
    expect(editor.panel).to_contain_text(["Last run", "Preview"])
    editor.js("app.graph.remove(node(id))", id=unwired)

    editor.connect(loader, 0, sampler, "model")
    editor.queue()  # The loader is cached, so only the end of the prompt can tell the panel.
    expect(editor.panel.locator(".ql-lora")).to_have_count(0)
    expect(editor.panel).to_contain_text("Last run")
    editor.command("Comfy.Memory.UnloadModels")
    expect(editor.panel).to_contain_text("Preview")


def test_a_last_run_ends_when_its_file_is_replaced_or_deleted(editor):
    folder = editor.server.base / "models/diffusion_models"
    file = shutil.copy(folder / MIXED, folder / f"web-fleeting-{editor.vue}.safetensors")
    editor.refresh_lists()
    editor.add_sampler(editor.add("QuantLoaderModel", unet_name=file.name))
    editor.queue()
    expect(editor.panel).to_contain_text("Last run")

    os.replace(shutil.copy(folder / FLOAT, folder / "web-new.tmp"), file)
    editor.queue()
    expect(editor.panel).not_to_contain_text("nvfp4")
    expect(editor.panel).to_contain_text("Last run")
    file.unlink()
    editor.command("Comfy.QueuePrompt")
    expect(editor.panel.locator(".ql-error")).to_contain_text("is not in ComfyUI's diffusion_models folder")
    editor.page.keyboard.press("Escape")


def test_a_file_that_is_no_diffusion_model_is_red_before_a_run(editor):
    files = {
        "lora": models.lora(models.wan()),
        "vae": {"decoder.conv_in.weight": torch.ones(8, 4, 3, 3), "decoder.mid.attn_1.q.weight": torch.ones(8, 8)},
        "unknown": {"some.weight": torch.ones(8, 8)},
    }
    for at, (kind, tensors) in enumerate(files.items()):
        name = editor.server.add_model(f"web-no-model-{kind}.safetensors", tensors)
        editor.add("QuantLoaderModel", (100 + 400 * at, 150), unet_name=name)
        editor.add("QuantLoaderWanVideoModel", (100 + 400 * at, 500), model=name)
    expect(editor.panel.locator(".ql-error .ql-remedy")).to_have_count(6)


def test_a_file_that_is_no_text_encoder_is_red_before_a_run(editor):
    vae = editor.server.add_model("web-vae.safetensors", {"conv_in.weight": torch.ones(8, 4, 3, 3)}, "text_encoders")
    loader = editor.add("QuantLoaderTextEncoder", clip_name=MIXED)
    expect(editor.panel).to_contain_text("Preview")
    editor.set(loader, "clip_name2", vae)
    expect(editor.panel.locator(".ql-error")).to_contain_text(f"{vae}: It is not a text encoder.Pick")


def test_each_value_of_quantize_and_activations_is_explained(editor):
    loader = editor.add("QuantLoaderModel", unet_name=FLOAT)
    inputs = editor.js("return node(id).constructor.nodeData.input.optional", id=loader)
    help_page = served_text(editor.server, "/extensions/quantloader/docs/QuantLoaderModel.md")
    for name in ("quantize", "activations"):
        details = inputs[name][1]
        lines = dict(line.split(": ", 1) for line in details["tooltip"].splitlines()[1:])
        assert set(details["options"]) <= set(lines)
        assert all(f"`{value}`" in help_page for value in details["options"])
        value = details["options"][-1]
        editor.set(loader, name, value)
        expect(editor.panel).to_contain_text(f"{value}: {lines[value]}")
    expect(editor.panel).to_contain_text("On cpu, quantizing mainly saves memory: pick")
    editor.set(loader, "matmul", "exact")  # The text encoder's default.
    expect(editor.panel).to_contain_text("no format is faster than 16 bits")


def test_the_heading_names_the_format_that_ran_and_a_size_over_bf16_is_explained(editor):
    state = {key: tensor.bfloat16() for key, tensor in models.wan().items()}
    loader = editor.add("QuantLoaderModel", unet_name=editor.server.add_model("web-bf16.safetensors", state))
    editor.refresh_lists()
    editor.add_sampler(loader)
    for format in ("none", "nvfp4", "int8-convrot"):
        editor.set(loader, "quantize", format)
        expect(editor.panel).to_contain_text("Preview")
        editor.queue()
        expect(editor.panel).to_contain_text("Last run")
        if format == "none":
            expect(editor.panel).to_contain_text(re.compile("200% of BF16.*runs this model in 32 bits on cpu"))
        else:
            expect(editor.panel.locator("b").first).to_have_text(f"{format}, quantized on load")
            assert legend(editor)[format] == 20


def test_a_file_that_quantize_leaves_as_it_is_keeps_its_producer_and_one_that_stops_the_run_turns_red(editor):
    state = reference.quantize_state(models.wan(), [reference.comfy_nvfp4])[0]
    del state["head.head.bias"]
    file = editor.server.add_model("web-no-bias.safetensors", state)
    editor.refresh_lists()
    editor.add_sampler(editor.add("QuantLoaderModel", unet_name=file, quantize="nvfp4"))
    expect(editor.panel.locator("b").first).to_have_text("ComfyUI")
    editor.fail("has no bias")
    expect(editor.panel.locator(".ql-error")).to_contain_text("web-no-bias.safetensors, layer head.head")
    assert "Last run" not in editor.panel.inner_text()


def test_a_loader_in_a_subgraph_shows_its_last_run(editor):
    loader = editor.add("QuantLoaderModel", unet_name=MIXED)
    editor.add_sampler(loader)
    host = editor.into_subgraph([loader], promote={})
    editor.queue()
    editor.js("app.canvas.openSubgraph(node(host).subgraph, node(host))", host=host)
    expect(editor.panel).to_contain_text("Last run")


def test_the_panel_notices_a_download_that_finishes(editor):
    folder = editor.server.base / "models/diffusion_models"
    growing = folder / "web-growing.safetensors"
    growing.write_bytes((folder / "web-cut.safetensors").read_bytes())
    editor.add("QuantLoaderModel", unet_name=growing.name)
    expect(editor.panel.locator(".ql-remedy")).to_contain_text("again")
    growing.write_bytes((folder / MIXED).read_bytes())
    expect(editor.panel).to_contain_text("nvfp4")


def test_a_right_click_on_the_panel_opens_the_nodes_menu(editor):
    loader = editor.add("QuantLoaderModel", unet_name=MIXED)
    editor.panel.locator(".ql-bar").click(button="right")
    # A menu that is still fading in ignores Escape and clicks beside it, and would cover the next tests' nodes.
    bypass = editor.page.get_by_text("Bypass", exact=True).last
    bypass.click()
    expect(bypass).to_be_hidden()
    assert editor.js("return node(id).mode", id=loader) == BYPASSED


def test_the_search_finds_our_loaders_by_the_stock_ones_names_and_by_format(editor):
    editor.page.mouse.dblclick(700, 500, delay=20)
    dialog = editor.page.get_by_role("dialog")
    searches = {"load diffusion": "Model", "load clip": "Text Encoder", "GGUF": "Model", "INT8": "Checkpoint"}
    for words, kind in searches.items():
        dialog.get_by_role("combobox").first.fill(words)
        expect(dialog.get_by_text(f"Load FP8/NVFP4 {kind}", exact=True).first).to_be_visible()
    editor.page.keyboard.press("Escape")
    expect(dialog).to_be_hidden()


def test_loaders_saved_by_the_first_release_open_and_run(editor):
    released = {
        editor.add("QuantLoaderModel"): [MIXED, "exact", "auto", "merge", "auto", "none"],
        editor.add("QuantLoaderTextEncoder"): [MIXED, "wan", "none", "cpu", "exact", "auto", "merge", "auto", "none"],
    }
    model, encoder = released
    editor.add_sampler(model)
    workflow = editor.saved()
    for saved in workflow["nodes"]:
        if values := released.get(str(saved["id"])):
            saved.update(widgets_values=values, inputs=[])
            saved.pop("widgets_values_named", None)
    editor.load(workflow)
    prompt = editor.prompt()
    assert list(prompt[model]["inputs"].values()) == [*released[model], 0.2, "refuse"]
    assert list(prompt[encoder]["inputs"].values()) == [*released[encoder], "none", "none", "none", "refuse"]
    assert editor.queue()


@pytest.mark.parametrize(
    ("name", "cause", "remedy"),
    [("web-cut.safetensors", "web-cut.safetensors", "again"), ("gone.safetensors", "is not in", "Put it there")],
)
def test_a_bad_file_shows_its_remedy(editor, name, cause, remedy):
    editor.add(
        "QuantLoaderCheckpoint" if name.startswith("gone") else "QuantLoaderModel", unet_name=name, ckpt_name=name
    )
    expect(editor.panel.locator(".ql-error")).to_contain_text(cause)
    expect(editor.panel.locator(".ql-remedy")).to_contain_text(remedy)


def test_warnings_and_fallbacks_show_with_their_remedies(editor):
    def on_a_gpu_without_triton(request):
        answer = request.fetch().json()
        answer["report"]["groups"][0] |= {"fallback": True, "reason": "Triton is missing", "remedy": "Install it."}
        answer["report"]["warnings"] = [{"message": f"Fault {n}.", "remedy": f"Remedy {n}."} for n in range(5)]
        request.fulfill(json=answer)

    editor.page.route("**/quantloader/report", on_a_gpu_without_triton, times=1)
    editor.add("QuantLoaderModel", unet_name=MIXED)
    warnings = editor.panel.locator(".ql-warning:visible")
    expect(warnings).to_contain_text(["Triton is missing.Install it.", "Fault 0.Remedy 0.", "Fault 1", "Fault 2"])
    editor.panel.get_by_text("2 more").click()
    expect(warnings.last).to_contain_text("Fault 4.Remedy 4.")


def test_the_panel_adds_nothing_to_the_workflow_and_comes_back_with_it(editor):
    loader = editor.add("QuantLoaderModel", unet_name=MIXED)
    before = editor.saved()
    expect(editor.panel).to_contain_text("nvfp4")
    editor.page.wait_for_function(
        "([id, was]) => app.graph.getNodeById(id).size[1] !== was", arg=[loader, before["nodes"][0]["size"][1]]
    )
    saved = editor.saved()
    assert saved["nodes"] == before["nodes"]
    assert saved["nodes"][0]["widgets_values"] == [MIXED, "auto", "auto", "side-branch", "auto", "none", 0.2, "refuse"]
    assert list(editor.prompt()[loader]["inputs"]) == [
        "unet_name",
        "matmul",
        "activations",
        "lora_mode",
        "dialect",
        "quantize",
        "precise_steps",
        "spare_layers",
    ]

    name = f"panel-{'vue' if editor.vue else 'classic'}"
    editor.save_as(name)
    editor.load()
    editor.load(editor.server.request(f"/userdata/workflows%2F{name}.json"))
    expect(editor.panel).to_contain_text("nvfp4")
    assert editor.saved()["nodes"] == saved["nodes"]


def test_the_panel_follows_a_file_that_is_chosen_on_a_subgraph(editor):
    loader = editor.add("QuantLoaderModel", unet_name="web-float.safetensors")
    host = editor.into_subgraph([loader], promote={loader: "unet_name"})
    editor.set(host, "unet_name", MIXED)
    editor.js("app.canvas.openSubgraph(node(host).subgraph, node(host))", host=host)
    expect(editor.panel).to_contain_text("nvfp4")


def test_the_inspector_maps_and_filters_layers(editor):
    editor.add("QuantLoaderInspect", file=f"diffusion_models/{MIXED}")
    cells, rows = editor.panel.locator(".ql-cell"), editor.panel.locator("tbody tr")
    expect(cells).to_have_count(27)
    assert rows.count() == 27

    def box(name):
        return editor.panel.locator(f'.ql-cell[title^="{name}"]').bounding_box()

    first, next_block, next_layer = box("blocks.0.ffn.0"), box("blocks.1.ffn.0"), box("blocks.0.ffn.2")
    assert next_block["y"] == first["y"] and next_block["x"] > first["x"]
    assert next_layer["x"] == first["x"] and next_layer["y"] > first["y"]
    colours = cells.evaluate_all("all => all.map((c) => [c.dataset.format, getComputedStyle(c).backgroundColor])")
    assert len(dict(colours)) == len(set(dict(colours).values())) == 4

    editor.panel.get_by_label("Filter layers").press_sequentially("NVFP4 ffn 256x128")
    expect(rows).to_contain_text(["blocks.0.ffn.0"])
    assert (rows.count(), editor.panel.locator(".ql-cell:not(.ql-faded)").count()) == (1, 1)
    editor.panel.locator('.ql-cell[title^="head.head"]').click()
    expect(rows).to_contain_text(["head.head"])


def test_the_inspector_tells_types_apart_and_a_square_lists_one_layer(editor):
    types = {"blocks.1.q": torch.float8_e4m3fn, "blocks.1.q_img": torch.float8_e5m2}
    types |= {"vace_blocks.1.q": torch.bfloat16, "blocks.1.q.up": torch.float32}
    tensors = {f"{name}.weight": torch.ones(32, 32).to(dtype) for name, dtype in types.items()}
    editor.add(
        "QuantLoaderInspect", file=f"diffusion_models/{editor.server.add_model('web-types.safetensors', tensors)}"
    )
    rows = editor.panel.locator("tbody tr")
    expect(rows).to_contain_text(["e4m3", "e5m2", "fp32", "bf16"])
    editor.panel.locator(".ql-cell").first.click()
    expect(rows).to_have_count(1)
    editor.panel.get_by_label("Filter layers").fill("bf16")
    expect(rows).to_contain_text(["vace_blocks.1.q"])


def test_the_inspector_says_how_our_converter_made_a_file(editor):
    folder = editor.server.base / "models/diffusion_models"
    made = folder / f"web-made-{editor.vue}.safetensors"
    convert(folder / "web-float.safetensors", made, "int8-convrot")
    editor.add("QuantLoaderInspect", file=f"diffusion_models/{made.name}")
    lines = inspect(made).provenance.lines()
    expect(editor.panel.locator(".ql-provenance")).to_have_text("\n".join(lines))
    expect(editor.panel.locator(".ql-group").first).to_contain_text("int8")


def test_text_from_a_file_stays_text(editor):
    editor.add("QuantLoaderInspect", file="diffusion_models/web-markup.safetensors")
    editor.add("QuantLoaderModel", (900, 200), unet_name="web-markup-broken.safetensors")
    for place in (".ql-stack", "tbody", "details:last-child", ".ql-error"):
        expect(editor.panel.locator(place)).to_contain_text(MARKUP)
    assert editor.panel.locator("img").count() == 0
    assert editor.js("return window.parsed") is None


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_panel_is_legible_and_inside_its_node(editor, theme):
    editor.js("await app.extensionManager.setting.set('Comfy.ColorPalette', theme)", theme=theme)
    loader = editor.add("QuantLoaderModel", unet_name=MIXED)
    expect(editor.panel).to_contain_text("nvfp4")
    text, background = editor.panel.evaluate(
        """(panel) => ["color", "backgroundColor"].map((name) => {
            const pixel = new OffscreenCanvas(1, 1).getContext("2d");
            pixel.fillStyle = getComputedStyle(panel)[name];
            pixel.fillRect(0, 0, 1, 1);
            return pixel.getImageData(0, 0, 1, 1).data[1];
        })"""
    )
    assert (background - text if theme == "light" else text - background) > 150
    editor.page.wait_for_function(
        """(id) => {
            const { pos, size } = app.graph.getNodeById(id);
            const [x, y] = app.canvasPosToClientPos([pos[0] + size[0], pos[1] + size[1]]);
            const drawn = document.querySelector(".lg-node")?.getBoundingClientRect();
            const { right, bottom } = drawn ?? { right: x, bottom: y };
            const box = document.querySelector(".ql-panel").getBoundingClientRect();
            return box.right < right && box.bottom < bottom && box.bottom > bottom - 120;
        }""",
        arg=loader,
    )
