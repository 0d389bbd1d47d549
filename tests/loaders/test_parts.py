"""A part of a model is never taken for the whole, and a reader stays with the file that it opened."""

import filecmp
import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantloader
from quantloader import CheckpointError
from quantloader.convert import convert
from quantloader.loaders.files.shards import fingerprint
from quantloader.loaders.files.stamps import check_unchanged
from quantloader.loaders.reading.reader import read_checkpoint
from support import models, reference
from support.reading import assert_reads, assert_values, randn, saved

WAN = models.wan(dim=16, ffn=32, blocks=4, text=8)
LATER = ("blocks.2.", "blocks.3.")
NAMES = [
    "w-{:05}-of-00002.safetensors",
    "w-{:05}-of-00002 (1).safetensors",
    "w-{:05}-of-00002 - Copy.safetensors",
    "w-{}-of-2.safetensors",
    "w_{}_of_2.sft",
    "w.part{}of2.safetensors",
    "w {} OF 2.safetensors",
    "w-{:03}-of-2.fp8.safetensors",
    "best-1-of-3-{:05}-of-00002.safetensors",
    "last-epoch-{:05}-of-00002.safetensors",
]
on_posix = pytest.mark.skipif(os.name == "nt", reason="Windows does not let an open file be replaced")


def without(state, *prefixes):
    return {key: value for key, value in state.items() if not key.startswith(prefixes)}


def halves(folder, name):
    """The first would pass for a whole Wan of two blocks."""
    first, second = (folder / name.format(number) for number in (1, 2))
    save_file(without(WAN, *LATER), first)
    save_file({key: value for key, value in WAN.items() if key.startswith(LATER)}, second)
    return first, second


@pytest.mark.parametrize("name", NAMES)
def test_numbered_shards_load_together_or_not_at_all(tmp_path, name):
    first, second = halves(tmp_path, name)
    for picked in (first, second, tmp_path):
        assert_reads(picked, WAN)
    second.unlink()
    with pytest.raises(CheckpointError, match="split into several files") as caught:
        read_checkpoint(first)
    assert second.name in caught.value.cause


def test_a_browsers_copy_is_not_joined_to_what_may_be_another_models_shard(tmp_path):
    first, _ = halves(tmp_path, NAMES[0])
    with pytest.raises(CheckpointError, match=r"00002-of-00002 \(1\)\.safetensors is missing"):
        read_checkpoint(first.rename(tmp_path / NAMES[1].format(1)))


@pytest.mark.parametrize(
    "names",
    [
        ["try-1-of-2", "try-2-of-2"],
        ["w-00001-of-00001"],
        ["top-9-of-5"],
        ["epoch-3-of-10"],
        ["wan_step1000of3000"],
        ["w_part1", "w_part2"],
        ["w-000010", "w-000011"],
    ],
)
def test_whole_models_may_have_such_names(tmp_path, names):
    for name in names:
        save_file(WAN, tmp_path / f"{name}.safetensors")
    assert_reads(tmp_path / f"{names[0]}.safetensors", WAN)


@pytest.mark.parametrize("name", ["w_part{}.safetensors", "w-{:05}.safetensors", "w.shard-{}.fp8.sft"])
def test_parts_that_give_no_total_are_known_by_their_neighbours(tmp_path, name):
    first, second = halves(tmp_path, name)
    with pytest.raises(CheckpointError, match=f"{second.name} holds more of it"):
        read_checkpoint(first)
    save_file({"decoder.conv_in.weight": randn(8, 8)}, second)  # Another model of the same bundle.
    assert_reads(first, without(WAN, *LATER))


def test_an_index_knows_a_renamed_shard_by_its_keys(tmp_path):
    shards = halves(tmp_path, NAMES[0])
    weight_map = {key: shard.name for shard in shards for key in load_file(shard)}
    (tmp_path / "w.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CheckpointError, match="lists this one as w-00001"):
        read_checkpoint(shards[0].rename(tmp_path / "my wan.safetensors"))


def _encoder(layer, weights):
    return {f"{layer}.{index}.{weight}.weight": randn(8, 8) for index in range(3) for weight in weights}


T5 = _encoder("encoder.block", ["layer.0.SelfAttention.q", "layer.0.SelfAttention.o", "layer.1.DenseReluDense.wo"])
T5["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = randn(8, 8)
LLAMA = _encoder("model.layers", ["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"])


@pytest.mark.parametrize(
    ("state", "lacks"),
    [
        (without(WAN, "blocks.0.", "blocks.1."), "lacks blocks.0 and 1 more"),
        ({key.replace("blocks.3.", "blocks.9."): each for key, each in WAN.items()}, "lacks blocks.3 and 5 more"),
        (without(WAN, "blocks.3.ffn"), "blocks.3 lacks ffn.0"),
        (without(T5, "encoder.block.2.layer.1"), "encoder.block.2 lacks layer.1.DenseReluDense.wo"),
        (without(LLAMA, "model.layers.2.self_attn"), "model.layers.2 lacks self_attn"),
    ],
)
def test_missing_blocks_stop_a_model_and_are_a_warning_where_none_is_built(tmp_path, caplog, state, lacks):
    save_file(state, path := tmp_path / "any name.safetensors")
    with pytest.raises(CheckpointError, match=f"only a part of a model.*{lacks}"):
        read_checkpoint(path)
    assert lacks in quantloader.inspect(path, device="cpu").warnings[0].message
    assert quantloader.load_state_dict(path).keys() == state.keys() and lacks in caplog.text


@pytest.mark.parametrize(
    ("state", "lacks"),
    [
        (without(WAN, "blocks.1."), "lacks blocks.1, and is taken for a model that was pruned"),
        (without(WAN, "blocks.1.", "blocks.3."), "lacks blocks.1, and is taken for a model that was pruned"),
        (without(WAN, "blocks.2.ffn"), "blocks.2 lacks ffn.0"),
        (without(LLAMA, "model.layers.1."), "lacks model.layers.1"),
    ],
)
def test_a_model_that_was_pruned_between_its_ends_opens_and_converts_with_a_warning(tmp_path, state, lacks):
    save_file(state, path := tmp_path / "pruned.safetensors")
    (warning,) = assert_reads(path, state).warnings
    result = convert(path, tmp_path / "converted.safetensors", "bf16")
    assert lacks in warning.message and warning in result.warnings
    assert load_file(result.path).keys() == state.keys()


def test_weaker_signs_of_a_part_are_warnings(tmp_path):
    save_file(without(LLAMA, "model.layers.2.mlp.down_proj"), path := tmp_path / "model.safetensors")
    assert "lacks mlp.down_proj" in read_checkpoint(path).warnings[0].message
    save_file(LLAMA, path)
    (tmp_path / "config.json").write_text('{"num_hidden_layers": 6}')
    assert "has 3 blocks, and its config.json counts 6" in read_checkpoint(path).warnings[0].message


def _add_on(*numbers):
    return {f"adapter.blocks.{index}.{name}.weight": randn(8, 8) for index in numbers for name in ("attn.q", "ffn.0")}


def test_an_add_on_with_odd_numbers_does_not_stop_its_model(tmp_path):
    save_file(WAN | _add_on(1, 2, 5), path := tmp_path / "model.safetensors")
    assert "lacks adapter.blocks.0" in assert_reads(path, WAN).warnings[0].message


SD3 = _encoder(
    "joint_blocks", [f"{s}_block.{w}" for s in ("x", "context") for w in ("attn.qkv", "attn.proj", "mlp.fc1")]
)


@pytest.mark.parametrize(
    "state",
    [
        T5,
        models.flux(),
        without(SD3, "joint_blocks.2.context_block.mlp", "joint_blocks.2.context_block.attn.proj"),
        {f"blocks.{index}.cross_attn.{name}.weight": randn(8, 8) for index in (0, 2, 4) for name in ("k_ip", "v_ip")},
        _add_on(3, 7, 11),
    ],
    ids=["T5", "Flux", "a last block with no text output", "attention for every other block", "every fourth block"],
)
def test_blocks_may_differ_by_design(tmp_path, state):
    save_file(state, tmp_path / "model.safetensors")
    assert not read_checkpoint(tmp_path).warnings


def two_layers(folder, seed):
    folder.mkdir()
    layers = {name: reference.comfy_nvfp4(randn(128, 64, seed=seed + index)) for index, name in enumerate("ab")}
    path = saved(folder, **{name: stored for name, (stored, _) in layers.items()})
    return path, {f"{name}.weight": value for name, (_, value) in layers.items()}


@on_posix
@pytest.mark.parametrize("way", [{}, {"streams": True}, {"open_file": load_file}], ids=["read", "streamed", "host"])
@pytest.mark.parametrize("started", [False, True])
def test_a_file_renamed_over_the_source_changes_nothing(tmp_path, way, started):
    (path, twin), (other, _) = two_layers(tmp_path / "one", 0), two_layers(tmp_path / "two", 5)
    checkpoint = read_checkpoint(path, **way)
    if started:
        checkpoint.layers["a"].load()
    os.replace(other, path)
    assert_values(checkpoint, twin)
    check_unchanged(checkpoint.stamps)
    path.unlink()
    assert_values(checkpoint, twin)


@on_posix
def test_a_file_that_is_replaced_while_the_host_opens_it_changes_nothing(tmp_path):
    (path, twin), (other, _) = two_layers(tmp_path / "one", 0), two_layers(tmp_path / "two", 5)
    assert_reads(path, twin, open_file=lambda file: os.replace(other, file) or load_file(file))


@on_posix
def test_a_conversion_has_all_its_layers_from_the_file_that_it_opened(tmp_path):
    source, other = tmp_path / "source.safetensors", tmp_path / "other.safetensors"
    for seed, path in enumerate((source, other)):
        save_file(models.wan(blocks=1, text=8, seed=seed), path)
    expected = convert(source, tmp_path / "undisturbed.safetensors", "fp8-tensor")

    def replace_once(*_):
        if other.exists():
            os.replace(other, source)

    result = convert(source, tmp_path / "disturbed.safetensors", "fp8-tensor", progress=replace_once)
    assert not other.exists() and filecmp.cmp(result.path, expected.path, shallow=False)


def test_a_drive_that_numbers_open_files_differently_still_has_them_mapped(tmp_path, monkeypatch):
    (path, twin), opened, fstat = two_layers(tmp_path / "one", 0), [], os.fstat

    def renumbered(descriptor):
        real = fstat(descriptor)
        return SimpleNamespace(st_dev=0, st_ino=0, st_size=real.st_size, st_mtime_ns=real.st_mtime_ns)

    monkeypatch.setattr("quantloader.loaders.files.held.os", SimpleNamespace(fstat=renumbered))
    assert_reads(path, twin, open_file=lambda file: opened.append(file) or load_file(file))
    assert opened == [path]


def test_a_file_copied_over_in_place_is_noticed(tmp_path):
    (path, _), (other, _) = two_layers(tmp_path / "one", 0), two_layers(tmp_path / "two", 5)
    os.utime(path, (0, 0))  # Both were written within one tick of the clock.
    checkpoint, before = read_checkpoint(path, streams=True), fingerprint(path)
    check_unchanged(checkpoint.stamps)
    assert fingerprint(path) == before
    shutil.copyfile(other, path)
    assert fingerprint(path) != before
    with pytest.raises(CheckpointError, match="written over after it was loaded"):
        check_unchanged(checkpoint.stamps)
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        checkpoint.layers["b"].load()


@pytest.mark.parametrize("options", [{}, {"quantize": "fp8-tensor"}])
def test_a_file_copied_over_in_place_changes_nothing_that_a_script_has_loaded(tmp_path, monkeypatch, options):
    monkeypatch.setattr("quantloader.loaders.files.model_files._LEAST_MAPPED_BYTES", 1)
    for seed, name in enumerate(("other", "loaded")):
        state = reference.quantize_state(models.wan(blocks=1, text=8, seed=seed), [reference.comfy_fp8])[0]
        save_file(state, path := tmp_path / f"{name}.safetensors")
    loaded = quantloader.load_state_dict(path, torch.float32, **options)
    before = {key: tensor.dequantize().clone() for key, tensor in loaded.items()}
    shutil.copyfile(tmp_path / "other.safetensors", path)
    assert all(torch.equal(loaded[key].dequantize(), before[key]) for key in loaded)


def test_the_fingerprint_covers_every_shard_and_needs_no_file(tmp_path):
    first, second = halves(tmp_path, NAMES[0])
    before = fingerprint(first)
    os.utime(second, (0, 0))
    assert before != fingerprint(first) != fingerprint(tmp_path / "gone" / "x.safetensors")


def test_no_file_stays_open_after_a_report_or_a_refusal(tmp_path):
    process = pytest.importorskip("psutil").Process()
    path, _ = two_layers(tmp_path / "one", 0)
    quantloader.inspect(path, device="cpu")
    broken = saved(tmp_path, a={"weight_scale": torch.ones(())})
    with pytest.raises(CheckpointError) as caught:
        read_checkpoint(broken)
    assert caught.traceback and not {str(path), str(broken)} & {file.path for file in process.open_files()}


@pytest.mark.parametrize("name", [NAMES[0], "w_part{}.safetensors"])
def test_a_part_that_was_refused_can_be_renamed_on_windows(tmp_path, name):
    process = pytest.importorskip("psutil").Process()
    first, second = halves(tmp_path, name)
    if "of" in name:
        second.write_bytes(second.read_bytes()[:-1])
    with pytest.raises(CheckpointError) as caught:
        read_checkpoint(first)
    assert caught.traceback and not {str(first), str(second)} & {file.path for file in process.open_files()}
