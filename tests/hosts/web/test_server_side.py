"""The report endpoint, the inspector's text, node replacements and help, without a browser."""

import asyncio
import json
import mmap
import threading
import urllib.error

import psutil
import pytest
import torch

from support import models, paths, reference
from support.browser import served_text
from support.reference import relative_error
from support.server import native_graph, node

MIXED, FLOAT = "web-mixed.safetensors", "web-float.safetensors"


def report(server, kind="QuantLoaderModel", **inputs):
    return server.request("/api/quantloader/report", {"node": kind, "inputs": inputs})


def test_only_listed_names_are_read(stocked):
    real = stocked.base / "models/diffusion_models" / MIXED
    (real.parent / "web-unlisted.txt").write_bytes(real.read_bytes())
    assert "report" in report(stocked, unet_name=MIXED)
    for name in (str(real), f"../checkpoints/{MIXED}", f"./{MIXED}", "web-unlisted.txt", "", None, [MIXED]):
        assert "is not in" in report(stocked, unet_name=name)["error"]["cause"]
    for file in ("loras/web-lora.safetensors", f"diffusion_models/../checkpoints/{MIXED}", MIXED):
        assert "is not in" in report(stocked, "QuantLoaderInspect", file=file)["error"]["cause"]


@pytest.mark.parametrize(
    "body",
    [
        [],
        {"node": "KSampler", "inputs": {}},
        {"node": "QuantLoaderModel"},
        {"node": "QuantLoaderModel", "inputs": {"unet_name": MIXED, "matmul": "quick"}},
        {"node": "QuantLoaderModel", "inputs": {"unet_name": MIXED}, "place": {"workflow": "w", "ids": [[]]}},
    ],
)
def test_a_malformed_request_is_a_400(stocked, body):
    with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
        stocked.request("/quantloader/report", body)
    assert json.load(refusal.value)["error"]["cause"]


def test_no_answer_names_a_folder_of_the_server(stocked):
    shard = stocked.base / "models/diffusion_models/web-00001-of-00002.safetensors"
    shard.write_bytes(shard.with_name(MIXED).read_bytes())
    answers = [report(stocked, unet_name=name) for name in (MIXED, "web-cut.safetensors", shard.name)]
    answers.append(report(stocked, "QuantLoaderInspect", file=f"checkpoints/{MIXED}"))
    assert ["error" in answer for answer in answers] == [False, True, True, False]
    assert stocked.base.name not in json.dumps(answers)


@pytest.mark.parametrize("quantize", ["none", "nvfp4", "mixed"])
def test_a_preview_leaves_the_file_unmapped_and_closed(stocked, monkeypatch, quantize):
    """Windows would not let the user replace or delete it."""
    import comfy.utils

    from quantloader.loaders.options import Options
    from quantloader.nodes.reports import file_report

    mapped = []
    monkeypatch.setattr(comfy.utils, "load_torch_file", lambda path, **_: mapped.append(path))
    monkeypatch.setattr(mmap, "mmap", lambda *values, **_: mapped.append(values))
    for name in (MIXED, FLOAT):
        path = str(stocked.base / "models/diffusion_models" / name)
        assert len(file_report(path, Options(quantize=quantize))[0].layers) == 27
        assert path not in [file.path for file in psutil.Process().open_files()]
    assert mapped == []


def test_a_slow_disk_does_not_stall_the_event_loop():
    from quantloader.nodes import server

    class Request:
        can_read_body, content_type = True, "application/json"

        async def json(self):
            return {}

    loop_ran = threading.Event()

    async def serve():
        asyncio.get_running_loop().call_later(0.05, loop_ran.set)
        return await server.handle(lambda _: loop_ran.wait(20), Request())

    assert asyncio.run(serve()).text == "true"


def test_our_nodes_list_and_read_gguf_files_and_comfyuis_own_do_not(stocked):
    def listed(kind, name):
        choices, *details = stocked.request(f"/object_info/{kind}")[kind]["input"]["required"][name]
        return details[0]["options"] if choices == "COMBO" else choices

    file = "web-q4.gguf"
    for kind, name in (("Model", "unet_name"), ("WanVideoModel", "model"), ("Convert", "model_name")):
        assert listed(f"QuantLoader{kind}", name).count(file) == 1
    assert f"diffusion_models/{file}" in listed("QuantLoaderInspect", "file")
    assert file not in listed("UNETLoader", "unet_name") and MIXED in listed("UNETLoader", "unet_name")
    assert (
        report(stocked, "QuantLoaderInspect", file=f"diffusion_models/{file}")["report"]["formats"]["gguf-Q4_K"] == 10
    )
    convert = node("QuantLoaderConvert", model_name=file, format="fp8-tensor", output_name="")
    assert "web-q4_fp8-tensor.safetensors" in stocked.run({"convert": convert})["convert"]["text"][0]


def test_two_text_encoders_make_one_report(stocked):
    def layers(**inputs):
        return sum(report(stocked, "QuantLoaderTextEncoder", **inputs)["report"]["formats"].values())

    assert (layers(clip_name=MIXED, clip_name2="none"), layers(clip_name=MIXED, clip_name2=FLOAT)) == (75, 150)


@pytest.mark.parametrize(
    ("kind", "inputs", "cause"),
    [
        ("QuantLoaderModel", {"unet_name": "web-encoder.safetensors"}, "It is a text encoder"),
        ("QuantLoaderWanVideoModel", {"model": "web-encoder.safetensors"}, "It is a text encoder"),
        ("QuantLoaderTextEncoder", {"clip_name": "web-model.safetensors"}, "It is a diffusion model"),
        ("QuantLoaderTextEncoder", {"clip_name": MIXED, "clip_name2": "web-model.safetensors"}, "web-model"),
        ("QuantLoaderCheckpoint", {"ckpt_name": "web-model.safetensors"}, "It is a diffusion model alone"),
    ],
)
def test_a_file_of_the_wrong_kind_is_named_before_a_run(stocked, kind, inputs, cause):
    error = report(stocked, kind, **inputs)["error"]
    assert cause in error["cause"] and "Load FP8/NVFP4" in error["remedy"]


def test_a_checkpoints_text_encoder_is_previewed_on_the_exact_kernel(server):
    layer, _ = reference.comfy_fp8(torch.ones(256, 128))
    names = ("model.diffusion_model.blocks.0.ffn.0", "text_encoders.t5xxl.transformer.block.0.q")
    tensors = {f"model.diffusion_model.{key}": tensor for key, tensor in models.wan(blocks=1).items()}
    tensors |= {f"{name}.{suffix}": tensor.clone() for name in names for suffix, tensor in layer.items()}
    file = server.add_model("web-bundle.safetensors", tensors, "checkpoints")
    groups = report(server, "QuantLoaderCheckpoint", ckpt_name=file)["report"]["groups"]
    quantized = [group for group in groups if group["format"] != "unquantized"]
    assert sorted((group["route"], group["layers"]) for group in quantized) == [("cpu", 1), ("exact", 1)]


def test_the_inspector_outputs_text_and_notices_a_new_file(stocked):
    folder = stocked.base / "models/diffusion_models"
    inspect = node("QuantLoaderInspect", file="diffusion_models/web-changing.safetensors", list_layers=True)
    graph = {"inspect": inspect, "show": node("PreviewAny", source=["inspect", 0])}
    texts = []
    for name in (MIXED, FLOAT):
        (folder / "web-changing.safetensors").write_bytes((folder / name).read_bytes())
        texts += stocked.run(graph)["show"]["text"]
    assert "nvfp4: 6 layers" in texts[0] and "blocks.0.ffn.0  256x128  nvfp4" in texts[0]
    assert "unquantized: 27 layers" in texts[1]


def test_each_replacement_fits_the_node_that_it_names(server):
    replacements = server.request("/node_replacements")
    known = server.request("/object_info")
    theirs = [f"Quantized{kind}Loader{end}" for kind in ("UNET", "Model", "CLIP", "DualCLIP") for end in ("", "Simple")]
    for old in (*theirs, "EfficientVAELoader", "MusubiUNETLoader", "MusubiUNETJitLoader", "UnetLoaderGGUF"):
        (replacement,) = replacements[old]
        new = known[replacement["new_node_id"]]
        mapped = {entry["new_id"] for entry in replacement["input_mapping"]}
        assert set(new["input"]["required"]) <= mapped <= {name for part in new["input"].values() for name in part}
        assert len(replacement["output_mapping"]) == len(new["output"])


def test_a_musubi_prompt_keeps_its_lora_and_its_quantizing(stocked):
    old = node("MusubiUNETJitLoader", unet_name=FLOAT, weight_dtype="fp8_e4m3fn", lora_name="web-lora.safetensors")
    migrated, _ = stocked.sample(native_graph(old | {"_meta": {"title": "Musubi"}}))
    plain = node("QuantLoaderModel", unet_name=FLOAT, quantize="fp8-block")
    lora = node("LoraLoaderModelOnly", model=["loader", 0], lora_name="web-lora.safetensors", strength_model=1.0)
    with_lora, _ = stocked.sample(native_graph(plain, model="lora") | {"lora": lora})
    without, _ = stocked.sample(native_graph(plain))
    assert relative_error(migrated, with_lora) < 1e-6 < 1e-4 < relative_error(migrated, without)


def test_every_input_has_a_tooltip_and_a_line_on_its_nodes_help_page(server):
    ours = {name: info for name, info in server.request("/object_info").items() if name.startswith("QuantLoader")}
    assert set(ours) == {page.stem for page in (paths.ROOT / "web/docs").glob("*.md")}
    for name, info in ours.items():
        page = served_text(server, f"/extensions/quantloader/docs/{name}.md")
        for input_name, (_, details) in (info["input"]["required"] | info["input"].get("optional", {})).items():
            assert details.get("tooltip"), (name, input_name)
            assert f"`{input_name}`" in page, (name, input_name)
