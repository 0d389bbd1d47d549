"""What a converted file says of itself."""

import hashlib
import json

import pytest
import torch

import quantloader
from quantloader.convert import convert, save_calibration
from quantloader.loaders.provenance import read_provenance
from quantloader.loaders.quantize.layer import LayerStatistics
from support import models
from support.conversion import metadata_of, saved, small_wan


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_result_and_inspect_tell_how_the_file_was_made(wan, tmp_path, out):
    calibration = tmp_path / "calibration.safetensors"
    save_calibration({"blocks.0.ffn.0": LayerStatistics(torch.ones(128), 1.0, 0.0)}, calibration)
    result = convert(wan, out, "nvfp4", calibration=calibration, layer_formats={"attn": "fp8-tensor"})
    for text in (str(result), str(quantloader.inspect(out))):
        for fact in ("nvfp4; formats by pattern: attn=fp8-tensor", sha256(wan), sha256(calibration), "loader reads"):
            assert fact in text
    assert result.to_dict()["stock_reads_it"] is True
    assert json.loads(json.dumps(result.to_dict()))["provenance"] == json.loads(metadata_of(out)["quantloader"])


def test_converting_again_and_again_does_not_swell_the_header(tmp_path):
    note = "模型" * 2000
    paths = [tmp_path / f"{n}.safetensors" for n in range(13)]
    saved(paths[0], {"blocks.0.q.weight": torch.randn(32, 32)}, {"description": note})
    for n in range(12):
        convert(paths[n], paths[n + 1], "fp8-tensor")
    sizes = [path.stat().st_size for path in paths]
    assert sizes[1] < sizes[0] and sizes[12] == sizes[10] < sizes[1] + 5000
    history = read_provenance(metadata_of(paths[12])).history
    assert metadata_of(paths[12])["description"] == note and history[0]["source_sha256"] == [sha256(paths[10])]


def test_only_what_loading_and_credit_need_is_passed_on(tmp_path, out):
    kept = {
        "format": "pt",
        "modelspec.author": "A. Painter",
        "license": "See https://example.org/terms/v2/ and/or LICENSE",
        "modelspec.predict_key": "v",
        "is_512": "true",  # ComfyUI takes TRELLIS.2's resolution from it.
        "vae_config": '{"scale": "1/8", "ckpt_path": null}',
    }
    private = {
        "prompt": '{"6": {"inputs": {"text": "secret"}}}',
        "workflow": "secret",
        "a_nodes_own_key": "secret",
        "ss_dataset_dirs": '{"secret": 1}',
        "training_config": '{"caption": "secret"}',
        "run_config": '{"steps": 3}',
        "modelspec.thumbnail": "data:image/png;base64,secret",
        "modelspec.merged_from": r"D:\secret\a.safetensors",
        "modelspec.description": "From /home/secret/run 3",
        "title": r"\\secret\share",
    }
    config = {"transformer": {"num_heads": 12, "_name_or_path": "clients/secret", "shards": [r"C:\secret\a"]}}
    config["transformer"] |= {"validation_prompt": "secret", "base": r"models\secret", "out": "Users/secret/x"}
    source = saved(tmp_path / "m.safetensors", small_wan(), kept | private | {"config": json.dumps(config)})
    result = convert(source, out, "fp8-tensor")
    written = metadata_of(out)
    assert b"secret" not in out.read_bytes() and str(tmp_path) not in written.pop("quantloader")
    assert written == kept | {"config": '{"transformer": {"num_heads": 12}}'}
    assert set(result.dropped_metadata) == {*private, "the prompts and folders in config"}
    assert any(line.startswith("Left out of the metadata") and "workflow" in line for line in result.contents())
    convert(source, out, "fp8-tensor", keep_metadata="workflow", overwrite=True, reuse=True)
    assert metadata_of(out)["workflow"] == "secret"


@pytest.mark.parametrize("lacks", ["choice of metadata", "calibration"])
def test_an_older_file_is_not_passed_off_as_private_or_tuned(tmp_path, out, lacks):
    """Those of release 0.2.0 kept all metadata, and their INT8 took no calibration."""
    metadata = {"prompt": "secret"} if lacks == "choice of metadata" else {}
    source = saved(tmp_path / "m.safetensors", {"blocks.0.q.weight": torch.randn(32, 32)}, metadata)
    save_calibration({"blocks.0.q": LayerStatistics(torch.ones(32), 1.0)}, calibration := tmp_path / "c.safetensors")
    record = convert(source, out, "int8-convrot", calibration=calibration).provenance.record
    assert convert(source, out, "int8-convrot", calibration=calibration, reuse=True).reused
    older = {key: record[key] for key in record.keys() - {"tuned_layers", "keep_metadata", "dropped_metadata"}}
    saved(out, {"blocks.0.q.weight": torch.randn(32, 32)}, metadata | {"quantloader": json.dumps(older)})
    with pytest.raises(FileExistsError, match=f"another {lacks}"):
        convert(source, out, "int8-convrot", calibration=calibration, reuse=True)


def test_a_record_of_version_1_is_unnested(tmp_path, out):
    record = None
    for format in ("fp8-tensor", "mxfp8", "bf16"):
        record = json.dumps({"version": 1, "format": format, "loras": [], "source_recipe": record})
    convert(saved(tmp_path / "old.safetensors", small_wan(), {"quantloader": record}), out, "nvfp4")
    text = metadata_of(out)["quantloader"]
    assert [step["format"] for step in json.loads(text)["history"]] == ["bf16", "mxfp8", "fp8-tensor"]
    assert "\\" not in text


@pytest.mark.parametrize(
    "text", ["", "[]", "[" * 100_000, '{"format": NaN, "loras": [1, {}], "history": [[], {}], "keep": {"a": 1}}']
)
def test_a_damaged_record_harms_nothing(tmp_path, out, text):
    source = saved(tmp_path / "m.safetensors", {"blocks.0.q.weight": torch.randn(32, 32)}, {"quantloader": text})
    assert "m.safetensors" in str(quantloader.inspect(source))
    assert "Recipe: nvfp4" in str(convert(source, out, "nvfp4"))


def test_a_header_that_we_could_not_read_is_not_written(wan, out, monkeypatch):
    monkeypatch.setattr("quantloader.convert.export.MAX_JSON_BYTES", 10_000)
    with pytest.raises(quantloader.CheckpointError, match="more than this pack reads"):
        convert(wan, out, "nvfp4")
    assert not out.parent.exists()


def without(state, *words):
    return {key: tensor for key, tensor in state.items() if not any(word in key for word in words)}


ADD_ONS = {
    "a Flux ControlNet": without(models.flux(), "final_layer") | {"controlnet_blocks.0.weight": torch.ones(32, 32)},
    "a Flux without its output": without(models.flux(), "final_layer"),
    "a VACE module": {f"vace_{key}": tensor for key, tensor in small_wan().items() if key.startswith("blocks")},
    "a Z-Image patch": {"control_layers.0.attention.to_q.weight": torch.ones(32, 32)},
    "a prefix that stock does not know": {f"transformer.{key}": tensor for key, tensor in small_wan().items()},
    "a small T5": {"encoder.block.0.layer.0.SelfAttention.k.weight": torch.ones(32, 32)},
}


@pytest.mark.parametrize("kind", ADD_ONS)
def test_stock_is_promised_only_what_it_is_known_to_read(tmp_path, out, kind):
    source = saved(tmp_path / "part.safetensors", ADD_ONS[kind])
    with pytest.raises(quantloader.CheckpointError, match=r"drops? (the scales )?without an error"):
        convert(source, out, "fp8-tensor", for_stock=True)
    result = convert(source, out, "fp8-tensor")
    assert result.stock_reads != "yes" and "render noise" in str(result)
    assert convert(out, None, "bf16", for_stock=True, dry_run=True).stock_reads == "yes"
