"""What Calibrate and Convert keep between prompts, workflows and restarts."""

import json
import shutil
import urllib.error

import pytest
import torch

from quantloader.convert import load_calibration
from support import models, paths
from support.conversion import float_state, metadata_of
from support.server import PromptFailed, Server, native_graph, node

KEY = "blocks.0.q.weight"


def converter(model_name, format="nvfp4", output_name="", **inputs):
    return node("QuantLoaderConvert", model_name=model_name, format=format, output_name=output_name, **inputs)


def report(server, *arguments, **inputs):
    return server.run({"convert": converter(*arguments, **inputs)})["convert"]["text"][0]


def forget_cache(server):
    """As a restart does. ComfyUI frees its cache once a prompt has ended."""
    server.request("/free", {"free_memory": True})
    server.sample({"empty": node("EmptyLatentImage", width=16, height=16, batch_size=1)}, ("empty", 0))


def calibrating_graph(model_name, name, seed=1):
    graph = native_graph(node("UNETLoader", unet_name=model_name, weight_dtype="default"), seed=seed, model="calibrate")
    calibrate = node("QuantLoaderCalibrate", model=["loader", 0], filename_prefix=name, rank_layers=False)
    return graph | {"calibrate": calibrate}


def runs(server, name):
    return {each["name"]: each["runs"] for each in server.request("/quantloader/calibrations", {"name": name})["files"]}


@pytest.fixture(scope="module")
def pair(server):
    """Two models of the same shapes."""
    high = models.wan(blocks=1)
    low = {key: tensor.flip(0) for key, tensor in high.items()}
    return server.add_model("pair-high.safetensors", high), server.add_model("pair-low.safetensors", low)


def test_a_calibration_outlasts_the_cache_and_each_model_has_its_own(server, pair):
    name = "calibration/grown"
    server.sample(calibrating_graph(pair[0], name))
    tokens = load_calibration(server.base / f"output/{name}_00001.safetensors")["blocks.0.ffn.0"].tokens
    server.sample(calibrating_graph(pair[1], name))
    forget_cache(server)
    graph = calibrating_graph(pair[0], name, seed=2)
    graph["loader"] = node("QuantLoaderModel", unet_name=pair[0], quantize="fp8-tensor")
    server.sample(graph)
    assert runs(server, name) == {f"{name}_00001": 2, f"{name}_00002": 1}
    assert load_calibration(server.base / f"output/{name}_00001.safetensors")["blocks.0.ffn.0"].tokens == 2 * tokens

    assert "another model" not in report(server, pair[0], calibration="grown_00001", dry_run=True)
    with pytest.raises(PromptFailed, match="recorded on another model"):
        report(server, pair[0], calibration="grown_00002", dry_run=True)
    with pytest.raises(PromptFailed, match="Several calibrations are named"):
        report(server, pair[0], calibration="grown")


@pytest.mark.release
def test_the_same_prompt_after_a_real_restart_is_the_same_run(tmp_path):
    for seeds, count in (([1], 1), ([1, 2], 2)):
        shutil.rmtree(tmp_path / "custom_nodes", ignore_errors=True)
        with Server(tmp_path) as server:
            name = server.add_model("wan.safetensors", models.wan(blocks=1))
            for seed in seeds:
                server.sample(calibrating_graph(name, "restarted", seed))
            assert runs(server, "restarted") == {"restarted_00001": count}


@pytest.mark.parametrize(
    ("format", "inputs", "said"),
    [
        ("w4a8", {}, "w4a8: 10 layers"),
        ("w6a8", {}, "w6a8: 10 layers"),
        ("mixed", {"mixed_with": "w4a8"}, "int8-convrot: "),
        ("fp8-tensor", {"for_diffusers": True}, "It opens in: quantloader, diffusers"),
    ],
)
def test_the_node_writes_each_format_that_travels(server, format, inputs, said):
    name = server.add_model("travelling.safetensors", models.wan(dim=256, blocks=1, text=64))
    shown = server.run({"convert": converter(name, format, **inputs)})["convert"]["panel"][0]
    assert shown["title"].startswith("Wrote") and any(said in line for line in shown["lines"])


def test_a_calibration_of_version_1_is_left_as_it_is(server, pair):
    stored, old = paths.ROOT / "tests/convert/stored/calibration_version_1.safetensors", server.base / "output/old"
    old.mkdir(parents=True)
    shutil.copy(stored, old / "model_00001.safetensors")
    server.sample(calibrating_graph(pair[0], "old/model"))
    assert runs(server, "old/model") == {"old/model_00001": 1, "old/model_00002": 1}
    assert (old / "model_00001.safetensors").read_bytes() == stored.read_bytes()


def test_a_prompt_waits_for_three_runs_and_later_runs_do_not_fail(server, pair):
    convert = converter(pair[0], output_name="third", calibration=["calibrate", 1], after=["sampler", 0])
    for seed, start in enumerate(("Waiting", "Waiting", "Wrote", "Kept")):
        outputs = server.run(calibrating_graph(pair[0], "third", seed) | {"convert": convert})
        assert outputs["convert"]["text"][0].startswith(start)


def test_a_file_made_without_a_calibration_is_kept_and_called_so(server, pair):
    report(server, pair[0], output_name="untuned")
    convert = converter(pair[0], output_name="untuned", calibration=["calibrate", 1], after=["sampler", 0])
    convert["inputs"]["wait_for_runs"] = 1
    outputs = server.run(calibrating_graph(pair[0], "untuned") | {"convert": convert})
    assert "which was made without a calibration" in outputs["convert"]["text"][0]


@pytest.mark.parametrize("wrong", [{"target_size_gb": "1"}, {"target_size_gb": 1e308}, {"lora_1": []}, {"keep": 1}])
def test_a_malformed_preview_is_a_400(server, pair, wrong):
    with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
        server.request("/quantloader/convert_preview", {"inputs": {"model_name": pair[0], "format": "mixed"} | wrong})
    assert "must be" in json.load(refusal.value)["error"]["cause"]


def test_reset_deletes_only_calibrations(server, pair):
    report(server, pair[0], output_name="not-a-calibration")
    for name in ("diffusion_models/not-a-calibration", f"../models/diffusion_models/{pair[0]}", None):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            server.request("/quantloader/reset_calibration", {"name": name})
    assert (server.base / "output/diffusion_models/not-a-calibration.safetensors").exists()


def test_convert_follows_a_replaced_source_and_lora(server):
    def add_lora(value):
        tensors = {"diffusion_model.blocks.0.q.diff": torch.full((32, 32), value)}
        return server.add_model("followed.safetensors", tensors, "loras")

    def add_source(value):
        return server.add_model("followed.safetensors", {KEY: torch.full((32, 32), value)})

    source, lora = add_source(1.0), add_lora(2.0)
    path = server.base / "output/diffusion_models/followed_bf16.safetensors"
    for replace, what, expected in ((add_lora, "set of LoRAs", 5), (add_source, "source model", 8)):
        for _ in range(2):  # Until ComfyUI's cache holds it.
            report(server, source, "bf16", lora_1=lora)
        replace(4.0)
        with pytest.raises(PromptFailed, match=rf"another {what}\. Choose another name, or turn on overwrite\.\n"):
            report(server, source, "bf16", lora_1=lora)
        assert report(server, source, "bf16", lora_1=lora, overwrite=True).startswith("Wrote")
        assert float_state(path)[KEY].unique().tolist() == [expected]

    written = path.stat().st_mtime_ns
    for overwrite in (False, True):
        forget_cache(server)
        assert "already made from the same inputs" in report(server, source, "bf16", lora_1=lora, overwrite=overwrite)
    assert path.stat().st_mtime_ns == written


def test_sources_with_one_name_get_default_names_of_their_own(server):
    hashes = set()
    for listed in ("wan/model", "flux/model", "high/expert", "low/expert"):
        server.add_model(f"{listed}.safetensors", {KEY: torch.randn(32, 32)})
    for listed in ("wan/model", "flux/model", "high/expert", "low/expert"):
        options = server.request("/object_info/QuantLoaderConvert")["QuantLoaderConvert"]["input"]["required"]
        (name,) = [each for each in options["model_name"][1]["options"] if each.replace("\\", "/").startswith(listed)]
        report(server, name)
        path = server.base / f"output/diffusion_models/{listed.replace('/', '_')}_nvfp4.safetensors"
        hashes.add(json.loads(metadata_of(path)["quantloader"])["source_sha256"][0])
    assert len(hashes) == 4


def test_no_message_names_a_flag_and_a_target_needs_mixed(server):
    name = server.add_model("worded.safetensors", {KEY: torch.randn(32, 32), "head.weight": torch.randn(8, 8)})
    for inputs in ({"keep": "nothing"}, {"for_stock": True}, {"keep": "q", "layer_formats": "q=mxfp8"}):
        with pytest.raises(PromptFailed, match="CheckpointError") as failure:
            report(server, name, **inputs)
        assert "--" not in str(failure.value)
    with pytest.raises(PromptFailed, match="A target size needs the format mixed"):
        report(server, name, target_size_gb=1.0)
