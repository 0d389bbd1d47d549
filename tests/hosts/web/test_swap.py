"""Replacing stock loaders with ours, and migrating other packs' loaders, in the real front end."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from support.browser import expect
from support.official_templates import faults_of_swap, templates
from support.reference import relative_error

MIXED, FLOAT = "web-mixed.safetensors", "web-float.safetensors"
ENTRY = "Replace with FP8/NVFP4 loader"
SWAP_ALL = "quantloader.ReplaceAllLoaders"


def latent(outputs):
    (result,) = outputs.values()
    return load_file(result["path"][0])["samples"]


def wait_for_type(editor, id, kind):
    editor.page.wait_for_function("([id, kind]) => app.graph.getNodeById(id)?.type === kind", arg=[id, kind])
    editor.page.wait_for_function("!app.extensionManager.workflow.activeWorkflow.changeTracker._restoringState")


def test_the_menu_swaps_a_loader_that_then_runs_and_one_undo_restores_it(editor):
    loader = editor.add("UNETLoader", unet_name=FLOAT)
    sampler = editor.add_sampler(loader)
    editor.js(
        """Object.assign(node(loader), { title: "High noise", color: "#232" });
        app.graph.createReroute([700, 150], app.graph.getLink(node(sampler).inputs[0].link));""",
        loader=loader,
        sampler=sampler,
    )
    expected = latent(editor.queue())
    editor.set(loader, "unet_name", MIXED)
    before, prompt = editor.saved(), editor.prompt()

    editor.choose_in_menu(loader, ENTRY)
    wait_for_type(editor, loader, "QuantLoaderModel")
    expect(editor.panel).to_contain_text("nvfp4")
    after = editor.saved()
    old, new = (next(node for node in each["nodes"] if str(node["id"]) == loader) for each in (before, after))
    assert all(new[key] == old[key] for key in ("pos", "title", "color", "mode"))
    assert after["links"] == before["links"]
    assert after["extra"]["reroutes"] == before["extra"]["reroutes"] != []
    assert relative_error(latent(editor.queue()), expected) < 1e-5

    editor.page.mouse.click(300, 850)  # A click makes the front end look for changes to remember.
    editor.page.keyboard.press("Control+z")
    wait_for_type(editor, loader, "UNETLoader")
    assert editor.prompt() == prompt
    expect(editor.panel).to_have_count(0)


def test_a_loader_that_has_just_failed_becomes_a_clean_node(editor):
    loader = editor.add("UNETLoader", unet_name=editor.server.add_model("web-odd.safetensors", {"a": torch.ones(1)}))
    editor.refresh_lists()
    editor.add_sampler(loader)
    editor.fail("Could not detect model type")
    has_ring = "(id) => String(app.lastExecutionError?.node_id) === id"  # Both renderers draw the ring from this.
    editor.page.wait_for_function(has_ring, arg=loader)
    editor.set(loader, "unet_name", MIXED)
    editor.command(SWAP_ALL)
    expect(editor.panel).to_contain_text("nvfp4")
    assert not editor.page.evaluate(has_ring, loader) and not editor.js("return node(id).has_errors", id=loader)


def test_comfyui_ggufs_loaders_are_replaced_and_their_file_runs(editor):
    plain = editor.add("UnetLoaderGGUF")
    advanced = editor.add("UnetLoaderGGUFAdvanced", (150, 650), patch_on_device=True)
    editor.add_sampler(plain)
    editor.command(SWAP_ALL)
    expect(editor.panel).to_contain_text(["Q4_K", "Q4_K"])
    for loader in (editor.prompt()[id] for id in (plain, advanced)):
        assert (loader["class_type"], loader["inputs"]["unet_name"]) == ("QuantLoaderModel", "web-q4.gguf")
    assert latent(editor.queue()).std() > 0
    expect(editor.panel.first).to_contain_text("Last run")


def test_one_command_swaps_every_kind_of_loader_and_keeps_its_settings(editor):
    cases = [
        ("UNETLoader", {"unet_name": FLOAT, "weight_dtype": "fp8_e4m3fn_fast"}, {"quantize": "fp8-tensor"}),
        ("UNETLoader", {"unet_name": MIXED, "weight_dtype": "fp8_e4m3fn"}, {"unet_name": MIXED, "quantize": "none"}),
        ("UNETLoader", {"unet_name": FLOAT}, {"unet_name": FLOAT, "quantize": "none"}),
        ("CheckpointLoaderSimple", {"ckpt_name": MIXED}, {"ckpt_name": MIXED}),
        (
            "CLIPLoader",
            {"clip_name": MIXED, "type": "wan", "device": "cpu"},
            {"clip_name": MIXED, "clip_name2": "none", "type": "wan", "device": "cpu"},
        ),
        (
            "DualCLIPLoader",
            {"clip_name1": MIXED, "clip_name2": FLOAT, "type": "flux"},
            {"clip_name": MIXED, "clip_name2": FLOAT, "type": "flux", "matmul": "exact"},
        ),
        (
            "TripleCLIPLoader",
            {"clip_name1": MIXED, "clip_name2": FLOAT, "clip_name3": MIXED},
            {"clip_name": MIXED, "clip_name2": FLOAT, "clip_name3": MIXED, "clip_name4": "none", "type": "sd3"},
        ),
        (
            "DiffusionModelLoaderKJ",
            {"model_name": FLOAT, "weight_dtype": "fp8_e5m2"},
            {"unet_name": FLOAT, "quantize": "fp8-tensor"},
        ),
        (
            "CheckpointLoaderKJ",
            {"ckpt_name": FLOAT, "weight_dtype": "fp8_e4m3fn"},
            {"ckpt_name": FLOAT, "quantize": "fp8-tensor"},
        ),
    ]
    ids = [editor.add(kind, (100 + 100 * at, 200), **values) for at, (kind, values, _) in enumerate(cases)]
    encode, decode = editor.add("CLIPTextEncode", (100, 700)), editor.add("VAEDecode", (600, 700))
    editor.connect(ids[3], 1, encode, "clip")
    editor.connect(ids[3], 2, decode, "vae")
    before = editor.prompt()

    editor.command(SWAP_ALL)
    editor.expect_message("weight_dtype became quantize = fp8-tensor")
    prompt = editor.prompt()
    kinds = [prompt[id]["class_type"].removeprefix("QuantLoader") for id in ids]
    assert kinds == ["Model", "Model", "Model", "Checkpoint", *["TextEncoder"] * 3, "Model", "Checkpoint"]
    for id, (_, _, expected) in zip(ids, cases, strict=True):
        assert expected.items() <= prompt[id]["inputs"].items()
    assert (prompt[encode], prompt[decode]) == (before[encode], before[decode])

    expect(editor.page.locator(".ql-panel").filter(has_text="BF16")).to_have_count(len(cases))
    editor.page.mouse.click(700, 130)
    editor.command("Comfy.Undo")
    assert editor.prompt() == before


def test_a_swap_makes_room_in_the_same_undo_step(editor):
    first, second = (editor.add("UNETLoader", (150, top), unet_name=MIXED) for top in (200, 330))
    vae, beside, far = (editor.add("VAELoader", place) for place in ((150, 560), (450, 150), (1000, 330)))
    editor.js(
        """for (const [top, height] of [[120, 330], [480, 220]]) {
            const group = new LiteGraph.LGraphGroup();
            app.graph.add(group);
            Object.assign(group, { pos: [130, top], size: [300, height] });
        }"""
    )

    def places():
        return editor.js("return ids.map((id) => [...node(id).pos])", ids=[first, second, vae, beside, far])

    before = places()
    editor.command(SWAP_ALL)
    expect(editor.panel.filter(has_text="nvfp4")).to_have_count(2)
    assert editor.overlaps() == set()
    spans = "return [...ids.map(node), ...app.graph.groups].map(({ pos, size }) => [pos[1], pos[1] + size[1]])"
    one, two, three, upper, lower = editor.js(spans, ids=[first, second, vae])
    edges = [upper[0], *one, two[0] - 30, two[1], upper[1], lower[0], *three, lower[1]]
    assert edges == sorted(edges)
    assert (places()[0], places()[4][1]) == (before[0], before[4][1])

    editor.page.mouse.click(1200, 850)
    editor.command("Comfy.Undo")
    wait_for_type(editor, first, "UNETLoader")
    assert places() == before


def test_a_swap_makes_room_inside_a_closed_subgraph(editor):
    kinds = ("UNETLoader", "UNETLoader", "CLIPLoader", "VAELoader")
    gone = {"unet_name": "gone.safetensors", "clip_name": "gone.safetensors"}
    ids = [editor.add(kind, (300, 150 + 150 * at), **gone) for at, kind in enumerate(kinds)]
    host = editor.into_subgraph(ids, promote={})
    editor.command(SWAP_ALL)
    editor.js("app.canvas.openSubgraph(node(host).subgraph, node(host))", host=host)
    expect(editor.page.locator(".ql-error")).to_have_count(3)
    assert editor.overlaps() == set()


def test_the_menu_uncovers_a_node_under_a_panel(editor):
    loader = editor.add("QuantLoaderModel", unet_name=MIXED)
    editor.add("VAELoader", (150, 400))
    expect(editor.panel).to_contain_text("nvfp4")
    assert editor.overlaps()
    editor.choose_in_menu(loader, "Move covered nodes down")
    assert not editor.overlaps()


@pytest.mark.parametrize("depth", [1, 2])
def test_a_weight_dtype_that_a_subgraph_shows_becomes_its_quantize(editor, depth):
    host = loader = editor.add("UNETLoader", unet_name=FLOAT)
    sampler = editor.add_sampler(loader)
    for _ in range(depth):
        host = editor.into_subgraph([host], promote={host: "weight_dtype"})
    editor.set(host, "weight_dtype", "fp8_e4m3fn")
    before = editor.prompt()
    inner = before[sampler]["inputs"]["model"][0]

    editor.command(SWAP_ALL)
    assert editor.prompt()[inner]["inputs"]["quantize"] == "fp8-tensor"
    label, choices = editor.js("const [w] = node(id).widgets; return [w.label, w.options.values]", id=host)
    assert label == "quantize" and "nvfp4" in choices
    editor.command("Comfy.Undo")
    assert editor.prompt() == before
    editor.command("Comfy.Redo")
    editor.set(host, "weight_dtype", "nvfp4")
    assert editor.prompt()[inner]["inputs"]["quantize"] == "nvfp4"


@pytest.mark.parametrize(("second", "is_swapped"), [(FLOAT, True), (MIXED, False)])
def test_loaders_that_share_a_shown_weight_dtype_change_together_or_not_at_all(editor, second, is_swapped):
    one, other = (editor.add("UNETLoader", (150, top), unet_name=name) for top, name in ((200, FLOAT), (400, second)))
    host = editor.into_subgraph([one, other], promote={one: "weight_dtype"})
    body = """const inner = node(host).subgraph.getNodeById(id);
        node(host).subgraph.inputs[0].connect(inner.inputs.find(({ name }) => name === "weight_dtype"), inner);"""
    editor.js(body, host=host, id=other)
    editor.set(host, "weight_dtype", "fp8_e4m3fn")
    editor.command(SWAP_ALL)
    editor.expect_message("Replaced 2 loaders" if is_swapped else "also feeds a node")
    settings = [each["inputs"].get("quantize") for each in editor.prompt().values()]
    assert settings == ["fp8-tensor" if is_swapped else None] * 2


def test_a_kjnodes_setting_with_no_equal_is_refused_by_name(editor):
    settings = {"weight_dtype": "fp32", "compute_dtype": "fp16", "sage_attention": "auto"}
    settings |= {"patch_cublaslinear": True, "enable_fp16_accumulation": True}
    for name, value in settings.items():
        editor.add("CheckpointLoaderKJ", **{name: value})
    editor.connect(editor.add("PrimitiveString"), 0, editor.add("DiffusionModelLoaderKJ"), "extra_state_dict")
    before = editor.prompt()
    editor.command(SWAP_ALL)
    for name, value in settings.items():
        editor.expect_message(f"no equal of {name} = {str(value).lower()}")
    editor.expect_message("has no extra_state_dict")
    assert editor.prompt() == before


def test_widgets_fed_by_links_keep_them(editor):
    loader = editor.add("DualCLIPLoader", (600, 200), clip_name1=FLOAT, clip_name2=MIXED, type="flux")
    sources = {
        name: editor.add("PrimitiveNode", (100, 200 + 200 * at)) for at, name in enumerate(("clip_name2", "type"))
    }
    for name, source in sources.items():
        editor.connect(source, 0, loader, name)
    editor.command(SWAP_ALL)
    body = """const { inputs } = node(id);
        const links = inputs.filter((input) => input.link != null).map((input) => app.graph.getLink(input.link));
        return Object.fromEntries(links.map((link) => [inputs[link.target_slot].name, String(link.origin_id)]));"""
    assert editor.js(body, id=loader) == sources
    editor.set(sources["type"], "value", "sd3")
    inputs = editor.prompt()[loader]["inputs"]
    assert (inputs["clip_name"], inputs["clip_name2"], inputs["type"]) == (FLOAT, MIXED, "sd3")


def test_the_command_reaches_into_nested_subgraphs_and_keeps_promoted_values(editor):
    loader = editor.add("UNETLoader", unet_name=MIXED, weight_dtype="fp8_e4m3fn")
    sampler = editor.add_sampler(loader)
    inner = editor.into_subgraph([loader], promote={loader: "unet_name"})
    outer = editor.into_subgraph([inner], promote={inner: "unet_name"})
    editor.set(outer, "unet_name", FLOAT)
    before = editor.prompt()

    editor.command(SWAP_ALL)
    prompt = editor.prompt()
    assert prompt[sampler] == before[sampler]
    swapped = prompt[prompt[sampler]["inputs"]["model"][0]]
    assert swapped["class_type"] == "QuantLoaderModel"
    assert (swapped["inputs"]["unet_name"], swapped["inputs"]["quantize"]) == (FLOAT, "fp8-tensor")
    assert latent(editor.queue()).isfinite().all()


def test_swapping_inside_a_subgraph_stays_there(editor):
    loader = editor.add("UNETLoader", unet_name=MIXED)
    host = editor.into_subgraph([loader], promote={})
    editor.js("app.canvas.openSubgraph(node(host).subgraph, node(host))", host=host)
    editor.page.wait_for_function("app.canvas.graph !== app.rootGraph")
    editor.command(SWAP_ALL)
    expect(editor.panel).to_contain_text("nvfp4")


def test_what_cannot_be_swapped_stays_and_says_why(editor):
    editor.add("CheckpointLoaderSimple", ckpt_name="old.ckpt")
    linked = editor.add("UNETLoader", (600, 400), unet_name=FLOAT)
    editor.connect(editor.add("PrimitiveNode", (100, 400)), 0, linked, "weight_dtype")
    before = editor.prompt()
    editor.command(SWAP_ALL)
    editor.expect_message("old.ckpt is not a safetensors file")
    editor.expect_message("has no weight_dtype")
    assert editor.prompt() == before


def test_a_cast_of_a_missing_file_is_reported_and_not_guessed(editor):
    loader = editor.add("UNETLoader", unet_name="gone.safetensors", weight_dtype="fp8_e5m2")
    editor.command(SWAP_ALL)
    editor.expect_message("could not be read")
    assert editor.prompt()[loader]["inputs"]["quantize"] == "none"


@pytest.mark.parametrize(
    ("old", "values"),
    [
        ("QuantizedUNETLoader", [MIXED, "float8_e4m3fn_blockwise", "triton", True, True]),
        ("MusubiUNETLoader", [MIXED, "fp8_e4m3fn", 64]),
    ],
)
def test_another_packs_workflow_migrates_with_comfyuis_own_button(editor, old, values):
    loader = editor.add("UNETLoader", unet_name=FLOAT)
    editor.add_sampler(loader)
    expected = latent(editor.queue())
    workflow = editor.saved()
    saved = next(node for node in workflow["nodes"] if str(node["id"]) == loader)
    saved.update(type=old, widgets_values=values, inputs=[], properties={"aux_id": "someone/old-pack", "ver": "1"})
    saved.pop("widgets_values_named", None)

    editor.load(workflow)
    editor.page.get_by_test_id("error-overlay-see-errors").click()
    editor.page.get_by_role("button", name="Replace All").click()
    expect(editor.panel).to_contain_text("nvfp4")
    width, properties = editor.js("return [node(id).size[0], { ...node(id).properties }]", id=loader)
    assert width >= 380 and not {"aux_id", "ver"} & properties.keys()
    assert relative_error(latent(editor.queue()), expected) < 1e-5
    editor.js("await app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")


@pytest.mark.parametrize("step", [48, pytest.param(1, marks=pytest.mark.release)])
def test_every_fp8_and_fp4_loader_of_comfyuis_templates_is_replaced_and_nothing_else_changes(editor, step):
    if editor.vue and step == 1:
        step = 10  # The swap edits the saved workflow, so the renderer matters little.
    assert len(templates()) >= 134
    workflows = dict(list(templates().items())[::step])
    faults = {}
    for name, workflow in workflows.items():
        if found := list(faults_of_swap(editor, copy.deepcopy(workflow))):
            faults[name] = found
    assert faults == {}


@pytest.mark.release
def test_the_wan_image_to_video_template_has_no_new_overlap_in_its_subgraph(editor):
    editor.load(templates()["video_wan2_2_14B_i2v"])
    editor.js(
        """const host = app.rootGraph.nodes.find((each) => each.subgraph);
        app.canvas.openSubgraph(host.subgraph, host);"""
    )
    editor.page.wait_for_function("app.canvas.graph !== app.rootGraph")
    before = editor.overlaps()
    editor.command("quantloader.ReplaceAllLoaders")
    expect(editor.page.locator(".ql-error")).to_have_count(3)
    assert editor.overlaps() <= before
