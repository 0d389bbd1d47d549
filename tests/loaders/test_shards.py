import json

import pytest
from safetensors.torch import save_file

from quantloader import CheckpointError
from quantloader.loaders.reading.reader import read_checkpoint
from support import dialect_writers as writers
from support.reading import assert_reads, randn, saved

INDEX = "model.safetensors.index.json"
STATE = {f"blocks.{index}.weight": randn(100, 100, seed=index) for index in range(4)}


@pytest.fixture
def sharded(tmp_path):
    """Two shards, with every scale apart from its weight: the second one, and the twin."""
    folder = tmp_path / "мои модели 模型 [v2]"
    folder.mkdir()
    return writers.PRODUCERS["deepseek"](STATE, folder)


def rename_in_index(folder, old, new):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] = {key: new if name == old else name for key, name in index["weight_map"].items()}
    (folder / INDEX).write_text(json.dumps(index))


def test_any_shard_the_index_or_the_folder_gives_the_whole_model(sharded):
    shard, twin = sharded
    for picked in (*shard.parent.glob("*.safetensors"), shard.with_name(INDEX), str(shard.parent)):
        checkpoint = assert_reads(picked, twin)
        assert checkpoint.file_bytes == sum(file.stat().st_size for file in shard.parent.glob("*.safetensors"))


def test_numbered_shards_need_no_index(sharded):
    shard, twin = sharded
    shard.with_name(INDEX).unlink()
    assert_reads(shard, twin)
    assert_reads(shard.parent, twin)


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_named(sharded, with_index):
    shard, _ = sharded
    shard.with_name("model-00001-of-00002.safetensors").unlink()
    if not with_index:
        shard.with_name(INDEX).unlink()
    with pytest.raises(CheckpointError, match=r"00001-of-00002\.safetensors is missing"):
        read_checkpoint(shard)


def test_shards_that_do_not_match_the_index_or_each_other(sharded):
    shard, _ = sharded
    save_file({"blocks.0.weight_scale_inv": randn(1, 1)}, shard)
    with pytest.raises(CheckpointError, match="no shard holds it"):
        read_checkpoint(shard)
    shard.with_name(INDEX).unlink()
    save_file({"blocks.0.weight": randn(1, 1)}, shard)
    with pytest.raises(CheckpointError, match=r"Both .* hold"):
        read_checkpoint(shard)


@pytest.mark.parametrize("name", ["../{}", "..\\{}", "sub/../../{}", "C:\\{}", "C:{}", "absolute"])
def test_shard_paths_stay_inside_the_folder(sharded, name):
    shard, _ = sharded
    outside = shard.rename(shard.parents[1] / shard.name)
    rename_in_index(shard.parent, shard.name, str(outside) if name == "absolute" else name.format(shard.name))
    with pytest.raises(CheckpointError, match="outside its own folder"):
        read_checkpoint(shard.with_name(INDEX))


def test_links_may_lead_only_to_where_the_index_lies(sharded, tmp_path):
    shard, twin = sharded
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    try:
        for file in shard.parent.iterdir():
            (snapshot / file.name).symlink_to(file)
    except OSError:
        pytest.skip("this account may not make links")
    assert_reads(snapshot, twin)
    (snapshot / INDEX).unlink()
    (snapshot / INDEX).write_bytes(shard.with_name(INDEX).read_bytes())
    with pytest.raises(CheckpointError, match="outside its own folder"):
        read_checkpoint(snapshot)


def test_a_shard_may_be_in_a_subfolder_named_the_windows_way(sharded):
    shard, twin = sharded
    shard.with_name("sub").mkdir()
    shard.rename(shard.with_name("sub") / shard.name)
    rename_in_index(shard.parent, shard.name, f"sub\\{shard.name}")
    assert_reads(shard.with_name(INDEX), twin)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_sidecars_and_indexes_saved_on_windows(tmp_path, encoding):
    writer = [lambda weight: writers.fp8(weight, "weight_scale_inv", (60, 60))]
    config = {"quant_method": "fp8", "weight_block_size": [60, 60]}

    def save(tensors, folder, header):
        return writers.save_shards(tensors, folder, 2, header, "часть {0}.safetensors")

    path, twin = writers.write(STATE, tmp_path, writers=writer, config=config, save=save)
    for file in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=2, ensure_ascii=False)
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_reads(path, twin)


@pytest.mark.parametrize("index", ["{", '{"weight_map": {"other.weight": "model.safetensors"}}'])
def test_another_models_index_changes_nothing(tmp_path, index):
    (tmp_path / INDEX).write_text(index)
    assert_reads(saved(tmp_path, a={"weight": randn(2, 2)}), {"a.weight": randn(2, 2)})


@pytest.mark.parametrize("shard", ["old/model.safetensors", "model-00001-of-00002.safetensors"])
def test_an_index_of_the_same_keys_in_other_files_changes_nothing(tmp_path, shard):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a.weight": shard}}))
    path = saved(tmp_path, a={"weight": randn(2, 2)})
    assert_reads(tmp_path, {"a.weight": randn(2, 2)})
    (tmp_path / "old").mkdir()
    saved(tmp_path / "old", a={"weight": randn(2, 2, seed=1)})
    assert_reads(path, {"a.weight": randn(2, 2)})


def test_a_cut_index_does_not_leave_a_shard_to_load_alone(tmp_path):
    path, _ = writers.PRODUCERS["lightx2v-fp8"](STATE, tmp_path)
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text()[:-9])
    with pytest.raises(CheckpointError, match="index is not valid JSON"):
        read_checkpoint(path)


def test_a_folder_must_hold_one_model(tmp_path):
    with pytest.raises(CheckpointError, match="no safetensors or GGUF file"):
        read_checkpoint(tmp_path)
    saved(tmp_path, a={"weight": randn(2, 2)}).rename(tmp_path / "one.safetensors")
    assert_reads(tmp_path, {"a.weight": randn(2, 2)})
    (tmp_path / "two.safetensors").touch()
    with pytest.raises(CheckpointError, match=r"several models: one\.safetensors, two"):
        read_checkpoint(tmp_path)
