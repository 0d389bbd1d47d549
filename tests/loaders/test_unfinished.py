"""Downloads that have their full size and are partly zeros, against models that hold zeros of their own."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

import quantloader
from quantloader import CheckpointError
from quantloader.loaders.files.held import HeldFile
from quantloader.loaders.reading.reader import read_checkpoint
from support import dialect_writers as writers
from support import models, paths, reference
from support.reading import assert_reads, randn, saved

CASES = json.loads((paths.CORPUS / "manifest.json").read_text())["cases"] if paths.CORPUS else ["none"]


def zero_out(path, start, stop=None):
    content = bytearray(path.read_bytes())
    content[start:stop] = bytes(len(content[start:stop]))
    path.write_bytes(content)


def data_start(path):
    return 8 + int.from_bytes(path.read_bytes()[:8], "little")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("start", "stop"), [(0.5, 1), (0.3, 0.7)])
def test_every_corpus_file_is_refused_when_half_zeros(case, start, stop, corpus, tmp_path):
    path = shutil.copyfile(corpus / case / "model.safetensors", tmp_path / "model.safetensors")
    zero_out(path, *(int(share * path.stat().st_size) for share in (start, stop)))
    with pytest.raises(CheckpointError, match=r"unfinished.*[Dd]ownload (it|the file) again"):
        quantloader.inspect(path, device="cpu")


@pytest.mark.parametrize("producer", ["bf16", "plain", "musubi", "comfyui", "modelopt-nvfp4", "lightx2v-nvfp4"])
def test_a_missing_piece_is_found_wherever_it_lies(tmp_path, producer):
    state = {key: value.bfloat16().float() for key, value in models.wan(dim=256, ffn=512, text=64).items()}
    if producer == "bf16":
        save_file({key: value.bfloat16() for key, value in state.items()}, path := tmp_path / "model.safetensors")
    else:
        path, _ = writers.PRODUCERS[producer](state, tmp_path)
    whole, piece = path.read_bytes(), 1 << 16
    assert not read_checkpoint(path).warnings
    starts = range(-(-data_start(path) // piece) * piece, len(whole) - piece, piece)
    for start in random.Random(0).sample(starts, min(8, len(starts))):
        zero_out(path, start, start + piece)
        with pytest.raises(CheckpointError, match="unfinished"):
            read_checkpoint(path)
        path.write_bytes(whole)


def test_zeros_from_a_tensors_first_byte_on_are_reported(tmp_path):
    path = saved(tmp_path, **{name: {"weight": randn(64, 64)} for name in "abcd"})
    zero_out(path, data_start(path) + 2 * 64 * 64 * 4)
    assert "unfinished download" in read_checkpoint(path).warnings[0].message


def _with_zeros(rows=slice(0), columns=slice(0)):
    weight = randn(300, 256)
    weight[rows] = 0
    weight[:, columns] = 0
    return weight


REAL_ZEROS = {
    "all": torch.zeros(300, 256),
    "first rows": _with_zeros(slice(130)),
    "middle rows": _with_zeros(slice(77, 201)),
    "last rows": _with_zeros(slice(128, None)),
    "new inputs": _with_zeros(columns=slice(100, None)),
    "rows and inputs": _with_zeros(slice(50, 150), slice(70, None)),
    "rows and first inputs": _with_zeros(slice(50, 150), slice(70)),
    "identity": torch.eye(300, 256),
    "lower triangle": randn(300, 256).tril(),
    "upper triangle": randn(300, 256).triu(),
    "sparse": _with_zeros(slice(100, 200)) * (randn(300, 256, seed=1) > 1.5),
}


def _floats(weight):
    return {"weight": weight}, weight


@pytest.mark.parametrize("kind", REAL_ZEROS)
@pytest.mark.parametrize(
    "writer", [_floats, reference.comfy_fp8, reference.musubi_block, reference.comfy_nvfp4, writers.modelopt_mxfp8]
)
def test_a_models_own_zeros_load_without_a_word(tmp_path, writer, kind):
    stored, value = writer(REAL_ZEROS[kind])
    other = writer(randn(300, 256, seed=2))[0]
    path = saved(tmp_path, a=other, b=stored | {"bias": torch.zeros(300)}, c=other)
    assert not assert_reads(path, {"b.weight": value.nan_to_num(0)}).warnings


@pytest.mark.parametrize("seed", range(8))
def test_a_pruned_weight_with_dead_and_nearly_dead_rows_loads(tmp_path, seed):
    weight = randn(512, 512, seed=seed) * (2.5 * randn(512, 1, seed=100 + seed)).exp()
    weight = weight.masked_fill(weight.abs() < 3 * weight.abs().median(), 0)
    assert not read_checkpoint(saved(tmp_path, a={"weight": weight.bfloat16()})).warnings


@pytest.mark.parametrize(
    ("block", "share", "dead"), [((1, 32), 0.7, 0), ((1, 16), 0.9, 0), ((1, 4), 0.8, 0.3), ((32, 32), 0.5, 0.3)]
)
@pytest.mark.parametrize("writer", [_floats, reference.comfy_fp8, reference.comfy_nvfp4])
def test_a_model_that_was_pruned_in_blocks_loads_unless_its_end_is_missing(tmp_path, writer, block, share, dead):
    generator, layers = torch.Generator().manual_seed(0), {}
    for index in range(12):
        kept = (torch.rand(128 // block[0], 256 // block[1], generator=generator) >= share).kron(torch.ones(block))
        kept *= torch.rand(128, 1, generator=generator) >= dead
        layers[f"l{index}"] = writer(torch.where(kept > 0, randn(128, 256, seed=index), 0))[0]
    path = saved(tmp_path, **layers)
    assert not read_checkpoint(path).warnings
    zero_out(path, path.stat().st_size // 2)
    with pytest.raises(CheckpointError, match="unfinished"):
        read_checkpoint(path)


def test_a_table_of_sines_after_zero_tokens_loads(tmp_path):
    angles = torch.arange(64.0)[:, None] * torch.logspace(0, -4, 64)
    table = torch.cat([torch.zeros(1, 128), torch.cat([angles.sin(), angles.cos()], 1)])
    path = saved(tmp_path, a={"weight": randn(64, 64)}, b={"cls_token": torch.zeros(1, 128), "pos_embed": table})
    assert not read_checkpoint(path).warnings


@pytest.mark.parametrize(
    "names",
    [
        [f"controlnet_blocks.{index}" for index in range(6)],
        [f"zero_convs.{index}.0" for index in range(6)],
        ["vace_blocks.0.after_proj", "vace_blocks.0.before_proj"],
        [f"blocks.0.attn.{name}" for name in "qkvo"],
    ],
    ids=["ControlNet", "last in the file", "VACE", "a block that was switched off"],
)
def test_many_zero_layers_in_a_row_load_without_a_word(tmp_path, names):
    zeros = {name: {"weight": torch.zeros(64, 64), "bias": torch.zeros(64)} for name in names}
    path = saved(tmp_path, a={"weight": randn(64, 64)}, head={"weight": randn(64, 64)}, **zeros)
    assert not read_checkpoint(path).warnings


def test_a_small_hole_in_a_sparse_file_is_found_between_the_probes(tmp_path):
    whole = saved(tmp_path, a={"weight": randn(8192, 1000)}).read_bytes()
    path, hole = tmp_path / "sparse.safetensors", 1 << 20
    with open(path, "wb") as file:
        file.write(whole[:hole])
        file.seek(hole + 8192)
        file.write(whole[hole + 8192 :])
    if not HeldFile(path).holes(1):
        pytest.skip("this file system does not tell where its holes are")
    with pytest.raises(CheckpointError, match="unfinished"):
        read_checkpoint(path)


def test_the_check_reads_little_of_a_large_file(tmp_path, monkeypatch):
    path, counts, read = saved(tmp_path, a={"weight": randn(4096, 2048)}), [], HeldFile.read
    monkeypatch.setattr(HeldFile, "read", lambda file, start, count: counts.append(count) or read(file, start, count))
    read_checkpoint(path)
    assert len(counts) < 2100 and sum(counts) < path.stat().st_size / 100
