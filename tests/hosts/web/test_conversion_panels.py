"""Calibrating, converting and comparing, as a user does them in the browser."""

import json
import uuid

import pytest
import torch
from safetensors.torch import load_file

from quantloader.convert import convert as convert_file
from quantloader.convert import save_calibration
from quantloader.loaders.quantize.layer import LayerStatistics
from support import models
from support.browser import MARKUP, expect
from support.conversion import metadata_of
from support.server import node

FLOAT = "web-float.safetensors"
CONVERT_AT = (560, 120)


@pytest.fixture
def name():
    return f"web-{uuid.uuid4().hex[:8]}"


def written(editor, name):
    return editor.server.base / "output/diffusion_models" / f"{name}.safetensors"


def runs_in_model(editor, name):
    return json.loads(metadata_of(written(editor, name))["quantloader"])["calibration_runs"]


def add_model(editor, name, blocks=12, width=32):
    state = {f"blocks.{n}.q.weight": torch.randn(32, width) for n in range(blocks)}
    file = editor.server.add_model(f"{name}.safetensors", state)
    editor.refresh_lists()
    return file


def add_convert(editor, model_name=FLOAT, **values):
    return editor.add("QuantLoaderConvert", CONVERT_AT, model_name=model_name, **values)


def add_calibration(editor, name):
    """A Calibrate node between a loader and a sampler. Returns it and the sampler."""
    calibrate = editor.add("QuantLoaderCalibrate", (110, 330), filename_prefix=f"calibration/{name}", rank_layers=False)
    editor.connect(editor.add("UNETLoader", (110, 150), unet_name=FLOAT), 0, calibrate, "model")
    sampler = editor.add_sampler(calibrate)
    editor.js("app.canvas.graph.findNodesByType('ProbeInputs')[0].pos = [110, 750]")
    return calibrate, sampler


def run_prompt(editor, sampler, seed):
    editor.set(sampler, "seed", seed)
    editor.queue()


def click(editor, label):
    editor.panel.get_by_role("button", name=label, exact=True).click()


@pytest.fixture(params=["reopened", pytest.param("reloaded", marks=pytest.mark.release)])
def reload(request, editor, name):
    """Both give the workflow new nodes. A new page takes long."""

    def load_again():
        if request.param == "reopened":
            editor.notice_changes()
            editor.save_as(name)
            editor.reopen(name)
        else:
            workflow = editor.saved()
            editor.open()
            editor.load(workflow)

    return load_again


def add_calibrated_conversion(editor, name, **values):
    """Returns Calibrate, the sampler and Convert."""
    calibrate, sampler = add_calibration(editor, name)
    convert = add_convert(editor, output_name=name, **values)
    editor.connect(calibrate, 1, convert, "calibration")
    editor.connect(sampler, 0, convert, "after")
    return calibrate, sampler, convert


def test_three_prompts_give_one_model_and_the_calibration_grows_until_it_is_reset(editor, name):
    _, sampler, convert = add_calibrated_conversion(editor, name)
    recording, converting = editor.panel.filter(has_text="Pick a calibration"), editor.panel.last
    expect(recording).to_contain_text("Nothing is recorded")
    for seed, count in ((1, "1 run"), (2, "2 runs")):
        run_prompt(editor, sampler, seed)
        expect(recording).to_contain_text(f"calibration/{name}_00001{count}")
        expect(converting).to_contain_text("Waiting until the calibration has 3 runs")
    assert not written(editor, name).exists()
    run_prompt(editor, sampler, 3)
    expect(converting).to_contain_text("layers to 3 runs.")

    run_prompt(editor, sampler, 4)
    expect(converting).to_contain_text("The calibration has changed")
    assert runs_in_model(editor, name) == 3
    before = editor.prompt()
    click(editor, "Convert again")
    expect(converting).to_contain_text("layers to 4 runs.")
    assert runs_in_model(editor, name) == 4 and editor.prompt() == before

    click(editor, "Reset")
    click(editor, "Keep")
    expect(recording).to_contain_text("4 runs")
    click(editor, "Reset")
    click(editor, "Delete")
    expect(recording).to_contain_text("Nothing is recorded")
    editor.set(convert, "output_name", f"{name}-early")
    editor.queue()  # The same prompt as before, which ComfyUI would have cached.
    expect(recording).to_contain_text("1 run")
    click(editor, "Convert now")
    expect(converting).to_contain_text("layers to 1 run.")
    assert runs_in_model(editor, f"{name}-early") == 1


@pytest.mark.release
def test_convert_follows_its_calibrate_node_and_recovers_from_a_refused_button(editor, name):
    calibrate, sampler, convert = add_calibrated_conversion(editor, name)
    editor.queue()
    converting = editor.panel.last
    muted, active = 2, 0
    for mode, buttons in ((active, 1), (muted, 0), (active, 1)):
        editor.js("node(id).mode = mode", id=convert, mode=mode)
        editor.notice_changes()
        expect(converting.get_by_text("Convert now")).to_have_count(buttons)
    editor.page.route("**/prompt", lambda request: request.abort(), times=1)
    click(editor, "Convert now")
    expect(converting.locator(".ql-error")).to_be_visible()
    run_prompt(editor, sampler, 2)
    expect(converting.locator(".ql-lora")).to_contain_text("2 runs")
    expect(converting.locator(".ql-error")).to_have_count(0)

    editor.set(calibrate, "filename_prefix", f"calibration/{name}-other")
    editor.notice_changes()
    expect(converting.locator(".ql-lora")).to_have_count(0)
    editor.js("node(id).disconnectInput(node(id).findInputSlot('calibration'))", id=convert)
    expect(converting).not_to_contain_text("Waiting")


def test_a_bypassed_calibrate_node_shows_no_calibration_and_replacing_its_file_is_asked_about(editor, name):
    calibrate, _, _ = add_calibrated_conversion(editor, name, wait_for_runs=1, overwrite=True)
    converting = editor.panel.filter(has_text=f"{name}.safetensors")
    editor.queue()
    expect(converting.locator(".ql-lora")).to_contain_text("1 run")
    editor.toggle_bypass(calibrate)
    expect(converting).to_contain_text("It is tuned to 1 run, and this conversion has no calibration")
    assert converting.locator(".ql-lora").count() == 0

    editor.fail("is tuned to 1 run")
    expect(converting).to_contain_text("Replace it with a file that has no calibration?")
    assert runs_in_model(editor, name) == 1
    for questions in (0, 1):
        editor.toggle_bypass(calibrate)
        expect(converting.get_by_text("Replace it without a calibration")).to_have_count(questions)
    click(editor, "Replace it without a calibration")
    expect(converting).to_contain_text("Wrote")
    assert runs_in_model(editor, name) == 0 and "Tuned" not in converting.inner_text()


@pytest.mark.parametrize("format", ["bf16", "same"])
def test_so_is_replacing_it_in_a_format_that_the_calibration_cannot_tune(editor, name, format):
    _, _, convert = add_calibrated_conversion(editor, name, wait_for_runs=1, overwrite=True)
    editor.queue()
    editor.set(convert, "format", format)
    editor.fail("is tuned to 1 run")
    expect(editor.panel.last).to_contain_text("Replace it with a file that has no calibration?")
    assert runs_in_model(editor, name) == 1


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_a_conversion_that_tunes_no_weight_says_so(editor, name, format):
    folder = editor.server.base / "models/diffusion_models"
    convert_file(folder / FLOAT, folder / f"{name}-source.safetensors", "nvfp4", search=False)
    editor.refresh_lists()
    add_calibrated_conversion(editor, name, model_name=f"{name}-source.safetensors", format=format, wait_for_runs=1)
    editor.queue()
    expect(editor.panel.last).to_contain_text("No weight was tuned")
    assert "Tuned" not in editor.panel.last.inner_text() and runs_in_model(editor, name) == 0


def test_a_finetune_gets_a_calibration_of_its_own(editor, name):
    base = load_file(editor.server.base / "models/diffusion_models" / FLOAT)
    # As when a LoRA is merged: the matrices move a little, and the biases and norms not at all.
    moved = {key: base[key] + 0.05 * base[key].flip(0) for key in base if "blocks" in key and base[key].dim() == 2}
    finetune = editor.server.add_model(f"{name}-finetune.safetensors", base | moved)
    editor.refresh_lists()
    calibrate, _, convert = add_calibrated_conversion(editor, name, wait_for_runs=2)
    editor.queue()
    expect(editor.panel.first).to_contain_text("Each new prompt or seed adds a run")
    editor.set(editor.prompt()[calibrate]["inputs"]["model"][0], "unet_name", finetune)
    editor.notice_changes()
    expect(editor.panel.first).to_contain_text("A run adds to its model's own, or starts one")
    editor.set(convert, "model_name", finetune)
    editor.queue()
    expect(editor.panel.first).to_contain_text(f"{name}_000021 run")
    expect(editor.panel.first).to_contain_text(f"{name}_000011 run")
    expect(editor.panel.last).to_contain_text("Waiting")


def test_a_run_is_a_prompt_that_was_not_recorded_before(editor, name):
    calibrate, sampler, _ = add_calibrated_conversion(editor, name, wait_for_runs=2)
    editor.set(editor.add_sampler(calibrate), "seed", 100)
    editor.queue()
    expect(editor.panel.last).to_contain_text("Waiting")
    expect(editor.panel.first).to_contain_text("_000011 run")

    editor.server.request("/free", {"free_memory": True})  # As after a restart, ComfyUI samples again.
    editor.server.sample({"empty": node("EmptyLatentImage", width=16, height=16, batch_size=1)}, ("empty", 0))
    assert "It has 1." in str(editor.queue())
    run_prompt(editor, sampler, 2)
    expect(editor.panel.last).to_contain_text("layers to 2 runs.")


def test_a_result_that_came_while_another_tab_was_open_shows_with_its_warnings(editor, name, tmp_path):
    convert = add_convert(editor, format="mixed")
    editor.connect(editor.add("ProbeGate", path=str(tmp_path / "open"), text=name), 0, convert, "output_name")
    prompt_id = editor.start()
    expect(editor.panel).to_contain_text("The workflow is running")
    with editor.in_another_tab():
        (tmp_path / "open").touch()
        editor.server.finish(prompt_id)
    expect(editor.panel).to_contain_text(f"Wrote {name}.safetensors")
    expect(editor.panel.locator(".ql-warning")).to_contain_text("not by measurement")


def test_a_result_shows_while_the_rest_of_its_workflow_still_runs(editor, name, tmp_path):
    convert = add_convert(editor)
    before = editor.add("ProbeGate", path=str(tmp_path / "before"), text="")
    after = editor.add("ProbeGate", (1000, 200), path=str(tmp_path / "after"))
    editor.set(convert, "output_name", name)
    editor.connect(before, 0, convert, "keep")
    editor.connect(convert, 0, after, "text")
    editor.connect(after, 0, editor.add("PreviewAny", (1000, 500)), "source")
    prompt_id = editor.start()
    try:
        expect(editor.panel).to_contain_text("The workflow is running")
        (tmp_path / "before").touch()
        expect(editor.panel).to_contain_text(f"Wrote {name}.safetensors")
    finally:
        (tmp_path / "after").touch()
    editor.server.finish(prompt_id)


def test_mixed_with_is_ignored_by_other_formats(editor, name):
    add_convert(editor, add_model(editor, name), format="nvfp4", mixed_with="int8-convrot")
    expect(editor.panel).to_contain_text("Will write")
    assert editor.panel.locator(".ql-error").count() == 0
    editor.queue()
    expect(editor.panel).to_contain_text("nvfp4: 12 layers")


@pytest.mark.release
def test_a_calibration_is_picked_from_a_list_in_another_workflow(editor, name):
    add_calibration(editor, name)
    editor.queue()
    editor.load()
    convert = add_convert(editor, output_name=name)
    click(editor, "Pick a calibration…")
    editor.panel.get_by_role("button").filter(has_text=name).click()
    expect(editor.panel.locator(".ql-lora")).to_have_text(f"calibration/{name}_000011 run")
    assert editor.prompt()[convert]["inputs"]["calibration"] == f"calibration/{name}_00001"
    editor.queue()
    assert runs_in_model(editor, name) == 1

    editor.set(convert, "calibration", name)  # Its short form.
    editor.set(convert, "format", "mxfp8")
    editor.fail("already exists")
    click(editor, "Replace it")
    expect(editor.panel).to_contain_text("layers to 1 run.")


def test_a_convert_node_saved_by_the_release_opens_with_its_values(editor):
    convert = add_convert(editor)
    released = [FLOAT, "mixed", "out", 0.5, "", "none", 1, "none", 1, "none", 1, "attn", "", True, 64, False, "auto"]
    released += [True, "", "int8-convrot", False, 2]
    workflow = editor.saved()
    workflow["nodes"][0].update(widgets_values=released, inputs=[])
    workflow["nodes"][0].pop("widgets_values_named", None)
    editor.load(workflow)
    inputs = editor.prompt()[convert]["inputs"]
    assert list(inputs.values())[: len(released)] == released
    assert (inputs["wait_for_runs"], inputs["mixed_with"], inputs["discard_calibration"]) == (2, "int8-convrot", False)


def test_convert_shows_its_present_state_even_after_a_reload(editor, name, reload):
    convert = add_convert(editor, add_model(editor, name))
    expect(editor.panel).to_contain_text(f"Will write {name}_nvfp4.safetensors")
    editor.set(convert, "output_name", f"{name}-small")
    editor.queue()
    expect(editor.panel).to_contain_text(f"Wrote {name}-small.safetensors")
    reload()
    expect(editor.panel).to_contain_text("Wrote")
    editor.queue()
    expect(editor.panel).to_contain_text("already made from the same inputs")

    editor.set(convert, "format", "mxfp8")
    expect(editor.panel).to_contain_text("is already in the output folder")
    editor.fail("already exists")
    expect(editor.panel.locator(".ql-error")).to_have_text(
        f"{name}-small.safetensors already exists, and was made with another format. "
        "Choose another name, or turn on overwrite."
    )
    assert "Wrote" not in editor.panel.inner_text()
    click(editor, "Replace it")
    expect(editor.panel).to_contain_text("mxfp8: 12 layers")

    convert_file(
        editor.server.base / "models/diffusion_models" / FLOAT,
        written(editor, f"{name}-small"),
        "nvfp4",
        overwrite=True,
    )
    editor.refresh_lists()
    expect(editor.panel).to_contain_text("has been replaced since this run")
    assert "mxfp8: 12 layers" not in editor.panel.inner_text()
    written(editor, f"{name}-small").unlink()
    editor.refresh_lists()
    expect(editor.panel).to_contain_text("is no longer there")


@pytest.mark.release
def test_a_copy_of_a_workflow_has_no_result_of_its_own_and_leaves_the_originals(editor, name):
    add_convert(editor, add_model(editor, name))
    editor.notice_changes()
    editor.queue()
    expect(editor.panel).to_contain_text("Wrote")
    editor.command("Comfy.DuplicateWorkflow")
    expect(editor.panel).to_contain_text(f"{name}_nvfp4.safetensors is already in the output folder")
    editor.queue()
    expect(editor.panel).to_contain_text("already made from the same inputs")
    editor.command("Workspace.PreviousOpenedWorkflow")
    expect(editor.panel).to_contain_text("Wrote")


@pytest.mark.release
def test_a_cancelled_conversion_leaves_no_progress_behind(editor, name):
    # Calibrated rounding of wide layers is slow, which leaves time to cancel.
    layer = LayerStatistics(torch.ones(4096), 1.0, 0.0, torch.full((1, 4096), 0.5).half(), 1)
    save_calibration({f"blocks.{n}.q": layer for n in range(200)}, editor.server.base / f"output/{name}.safetensors")
    file = add_model(editor, name, blocks=200, width=4096)
    convert = add_convert(editor, file, calibration=name)
    widgets = editor.js("return node(id).widgets.length", id=convert)
    editor.command("Comfy.QueuePrompt")
    expect(editor.panel.locator(".ql-bar")).to_be_visible()
    with editor.in_another_tab():
        editor.server.request("/interrupt", {})
    expect(editor.panel).to_contain_text("Cancelled before it finished")
    assert editor.panel.locator(".ql-bar").count() == 0 and not written(editor, f"{name}_nvfp4").exists()
    assert editor.js("return node(id).widgets.length", id=convert) == widgets
    (editor.server.base / "models/diffusion_models" / file).unlink()


def test_convert_warns_before_it_runs(editor, name):
    convert = add_convert(editor, add_model(editor, name), keep="blocks.1", format="fp8-block", target_size_gb=0.2)
    expect(editor.panel.locator(".ql-error")).to_contain_text("A target size needs the format mixed")
    editor.set(convert, "target_size_gb", 0)
    expect(editor.panel).to_contain_text('keep "blocks.1" matches 3 layers, in blocks 1, 10-11')
    expect(editor.panel.locator(".ql-warning")).to_contain_text(
        ["own loader cannot read fp8-block", 'write "blocks.1."']
    )
    editor.set(convert, "keep", "blocks.1.")
    expect(editor.panel).to_contain_text("matches blocks.1.q")
    editor.set(convert, "calibration", MARKUP)
    expect(editor.panel.locator(".ql-error")).to_contain_text(MARKUP)
    assert editor.panel.locator("img").count() == 0
    editor.set(convert, "keep", "")
    editor.set(convert, "model_name", "web-cut.safetensors")
    expect(editor.panel.locator(".ql-error")).to_contain_text("web-cut.safetensors")


def test_convert_has_no_empty_area_under_its_panel(editor):
    convert = add_convert(editor)
    expect(editor.panel).to_contain_text("Will write")
    editor.page.wait_for_function(
        """(id) => {
            const { pos, size } = app.canvas.graph.getNodeById(id);
            const bottom = app.canvasPosToClientPos([pos[0], pos[1] + size[1]])[1];
            return bottom - document.querySelector(".ql-panel").getBoundingClientRect().bottom < 70;
        }""",
        arg=convert,
    )


@pytest.mark.parametrize("gigabytes", [0.26, 0.009])
def test_a_target_size_is_not_rounded(editor, gigabytes):
    convert = add_convert(editor, format="mixed")
    editor.set(convert, "target_size_gb", gigabytes)
    assert editor.prompt()[convert]["inputs"]["target_size_gb"] == gigabytes


def add_frames(editor, *colours):
    frames = [editor.add("EmptyImage", (1000, 200), width=16, height=16, color=colour) for colour in colours]
    batch = frames[0]
    for frame in frames[1:]:
        joined = editor.add("ImageBatch", (1000, 500))
        editor.connect(batch, 0, joined, "image1")
        editor.connect(frame, 0, joined, "image2")
        batch = joined
    return batch


def test_compare_shows_the_difference_and_a_plot_and_forgets_them_on_a_failure(editor, reload):
    compare = editor.add("QuantLoaderCompare")
    editor.connect(add_frames(editor, 0, 0, 0), 0, compare, "reference")
    editor.connect(add_frames(editor, 0, 0x101010, 0x010101), 0, compare, "images")
    expect(editor.panel).to_contain_text("after a run")
    editor.page.mouse.move(0, 0)  # An earlier test may have left the pointer where the plot will be.
    editor.queue()
    expect(editor.panel).to_contain_text("Frame 1: 24.05 dB")  # 20 log10(255 / 16)
    reload()
    expect(editor.panel.locator("img")).to_have_js_property("naturalWidth", 16)
    worst = editor.panel.locator("img").get_attribute("src")
    editor.panel.locator(".ql-column").nth(2).hover()
    expect(editor.panel).to_contain_text("Frame 2: 48.13 dB")
    assert editor.panel.locator("img").get_attribute("src") != worst

    editor.connect(add_frames(editor, 0), 0, compare, "images")
    editor.fail("same size")
    expect(editor.panel.locator(".ql-error")).to_contain_text("Render both with the same size")
    assert "dB" not in editor.panel.inner_text()


# A busy page learns of a refusal some time after its request has ended.
SLOW_TO_READ_REPLIES = """() => {
    const queue = app.api.queuePrompt.bind(app.api);
    app.api.queuePrompt = (...values) => queue(...values).finally(() => new Promise((end) => setTimeout(end, 1500)));
}"""


@pytest.mark.release
def test_a_workflow_that_comfyui_refuses_to_queue_leaves_no_old_result(editor):
    compare, frames = editor.add("QuantLoaderCompare"), add_frames(editor, 0x101010)
    editor.connect(add_frames(editor, 0), 0, compare, "reference")
    editor.connect(frames, 0, compare, "images")
    editor.queue()
    expect(editor.panel).to_contain_text("24.05 dB")

    editor.connect(editor.add("ImageInvert", (110, 600)), 0, compare, "images")
    editor.page.evaluate(SLOW_TO_READ_REPLIES)
    editor.command("Comfy.QueuePrompt")
    expect(editor.panel).to_contain_text("ImageInvert: Required input is missing: image")
    assert "dB" not in editor.panel.inner_text()

    editor.page.keyboard.press("Escape")
    editor.connect(frames, 0, compare, "images")
    editor.queue()
    expect(editor.panel).to_contain_text("24.05 dB")


def test_compare_takes_latents_and_is_marked_when_a_model_upstream_changes(editor, name):
    file = editor.server.add_model(f"{name}.safetensors", models.wan())
    editor.refresh_lists()
    compare, loader = editor.add("QuantLoaderCompare"), editor.add("UNETLoader", (600, 200), unet_name=file)
    lora = editor.add("LoraLoaderModelOnly", (600, 450), lora_name="web-lora.safetensors")
    editor.connect(loader, 0, lora, "model")
    for source, input in ((loader, "reference"), (lora, "images")):
        sampler = editor.add_sampler(source)
        editor.set(sampler, "control_after_generate", "increment")
        editor.connect(sampler, 0, compare, input)
    editor.queue()
    expect(editor.panel).to_contain_text("These are latents")
    expect(editor.panel.locator(".ql-column")).to_have_count(2)
    mark = editor.panel.get_by_text("Out of date")
    assert mark.count() == 0

    for value, marks in ((FLOAT, 1), (file, 0)):
        editor.set(loader, "unet_name", value)
        editor.notice_changes()
        expect(mark).to_have_count(marks)
    for marks in (1, 0):
        editor.toggle_bypass(lora)
        expect(mark).to_have_count(marks)
    editor.server.add_model(file, models.wan(seed=1))
    editor.refresh_lists()
    expect(mark).to_contain_text("A model's file has changed")

    editor.connect(add_frames(editor, 0), 0, compare, "images")
    editor.fail("Link two latents")
