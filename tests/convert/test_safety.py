import errno
import mmap
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import quantloader
from quantloader.convert import compare, convert
from quantloader.convert.recipe import refuse_windows_name
from quantloader.convert.write import atomic_file
from support.conversion import saved, small_wan


@pytest.fixture
def existing(out):
    """An older output, which must be all that its folder holds afterwards."""
    out.parent.mkdir()
    out.write_bytes(b"older")
    yield out
    assert list(out.parent.iterdir()) == [out] and out.read_bytes() == b"older"


def test_overwriting_needs_asking(wan, existing):
    with pytest.raises(FileExistsError, match="--overwrite"):
        convert(wan, existing, "nvfp4")


def test_a_file_that_appears_meanwhile_is_not_replaced(wan, out):
    with pytest.raises(FileExistsError):
        convert(wan, out, "nvfp4", progress=lambda *_: out.write_bytes(b"theirs"))
    assert list(out.parent.iterdir()) == [out] and out.read_bytes() == b"theirs"


def test_no_input_is_overwritten_even_when_asked(tmp_path):
    state = list(small_wan().items())
    first, second = (saved(tmp_path / f"wan-0000{n + 1}-of-00002.safetensors", dict(state[n::2])) for n in range(2))
    before = second.read_bytes()
    with pytest.raises(ValueError, match="one of this conversion's inputs"):
        convert(first, second, "nvfp4", overwrite=True)
    assert second.read_bytes() == before


def test_the_source_is_known_through_a_folder_that_does_not_exist_yet(wan, tmp_path):
    source = shutil.copy(wan, tmp_path / "source.safetensors")
    with pytest.raises(ValueError, match="one of this conversion's inputs"):
        convert(source, tmp_path / "new" / ".." / source.name, "nvfp4", overwrite=True)
    assert source.read_bytes() == wan.read_bytes()


def test_cancelling(wan, existing):
    def cancel(done, total):
        if done > 0.8 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(wan, existing, "nvfp4", overwrite=True, progress=cancel)


def test_free_space_is_checked_first(wan, existing, monkeypatch):
    usage = shutil.disk_usage(existing.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"only 1\.0 kB is free"):
        convert(wan, existing, "nvfp4", overwrite=True, progress=lambda *_: pytest.fail("it started"))


def test_a_disk_that_fills_up(wan, existing, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="was not written: No space left"):
        convert(wan, existing, "nvfp4", overwrite=True)


@pytest.mark.parametrize("format", ["nvfp4", "fp8-tensor", "bf16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("layer", ["blocks.1.ffn.2", "head.head", "blocks.0.norm3"])
def test_nan_is_refused_wherever_it_is(tmp_path, existing, format, dtype, layer):
    state = small_wan()
    state[f"{layer}.weight"].view(-1)[5] = float("nan")
    source = saved(tmp_path / "bad.safetensors", {key: tensor.to(dtype) for key, tensor in state.items()})
    with pytest.raises(quantloader.CheckpointError, match=f"layer {layer}.*NaN"):
        convert(source, existing, format, overwrite=True)


_KILLED_HALFWAY = """
import os, sys
from quantloader import cli
from tqdm import tqdm
def update(bar, amount):
    bar.n += amount
    if bar.n > 0.8 * bar.total:
        os.kill(os.getpid(), int(sys.argv[1]))
tqdm.update = update
sys.exit(cli.main(sys.argv[2:]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_kill_leaves_no_model_and_the_next_run_tidies_up(wan, out, run_python, name):
    result = run_python("-c", _KILLED_HALFWAY, int(getattr(signal, name)), "convert", wan, out, "--format", "nvfp4")
    left = list(out.parent.iterdir())
    if name == "SIGTERM":
        assert result.returncode == 130 and not left
        return
    assert [path.suffix for path in left] == [".quantloader-partial"]
    with pytest.raises(quantloader.CheckpointError):
        quantloader.inspect(left[0])
    convert(wan, out, "nvfp4")
    assert list(out.parent.iterdir()) == [out]


def test_a_running_conversions_file_is_left_alone(wan, out):
    with atomic_file(out.with_name("other.bin"), 5, overwrite=False) as file:
        file.write(b"other")
        convert(wan, out, "nvfp4")
    assert out.with_name("other.bin").read_bytes() == b"other"
    assert len(list(out.parent.iterdir())) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows renames only closed files")
def test_a_finished_file_is_not_taken_for_abandoned_before_its_rename(wan, out, monkeypatch):
    rename = os.replace

    def after_another_conversion(*paths):
        monkeypatch.setattr(os, "replace", rename)
        convert(wan, out.with_stem("other"), "nvfp4")
        rename(*paths)

    monkeypatch.setattr(os, "replace", after_another_conversion)
    convert(wan, out, "nvfp4")
    assert out.read_bytes() == out.with_stem("other").read_bytes()


def test_the_source_is_never_mapped_whole_since_it_may_exceed_memory(wan, out, monkeypatch):
    convert(wan, out, "mixed")
    expected = out.read_bytes()
    lengths, map_file = [], mmap.mmap
    monkeypatch.setattr(
        mmap, "mmap", lambda file, length, **options: lengths.append(length) or map_file(file, length, **options)
    )
    monkeypatch.setattr("quantloader.loaders.files.model_files._LEAST_MAPPED_BYTES", 1000)
    convert(wan, out, "mixed", overwrite=True)
    assert out.read_bytes() == expected and 0 < min(lengths) <= max(lengths) < wan.stat().st_size / 2
    assert compare(wan, out).relative_error == pytest.approx(0.07, abs=0.02)


def test_a_source_that_shrinks_meanwhile_is_an_error(wan, tmp_path, existing):
    source = shutil.copy(wan, tmp_path / "source.safetensors")
    with pytest.raises(quantloader.CheckpointError, match="has become shorter"):
        convert(source, existing, "nvfp4", overwrite=True, progress=lambda *_: os.truncate(source, 20_000))


@pytest.fixture
def like_windows(out, monkeypatch):
    """The output is a loaded model: mapped, so that it can be neither replaced nor deleted, under any name."""
    out.parent.mkdir()
    out.write_bytes(b"older")
    mapped = {out.stat().st_ino}

    def guarded(function, place):
        def call(*paths, **options):
            if os.path.exists(paths[place]) and os.stat(paths[place]).st_ino in mapped:
                raise PermissionError(errno.EACCES, "Access is denied")
            return function(*paths, **options)

        return call

    monkeypatch.setattr(os, "replace", guarded(os.replace, 1))
    monkeypatch.setattr(Path, "unlink", guarded(Path.unlink, 0))
    return mapped, guarded


def test_a_loaded_model_is_moved_aside_and_deleted_later(wan, out, like_windows):
    convert(wan, out, "nvfp4", overwrite=True)
    (aside,) = set(out.parent.iterdir()) - {out}
    assert "nvfp4" in quantloader.inspect(out).formats and aside.read_bytes() == b"older"
    like_windows[0].clear()
    convert(wan, out, "fp8-tensor", overwrite=True)
    assert list(out.parent.iterdir()) == [out]


def test_the_work_is_kept_if_the_loaded_model_cannot_even_be_renamed(wan, out, like_windows, monkeypatch):
    monkeypatch.setattr(os, "rename", like_windows[1](os.rename, 0))
    with pytest.raises(OSError, match=r"is in use.*the new file is converted_2\.safetensors"):
        convert(wan, out, "nvfp4", overwrite=True)
    assert out.read_bytes() == b"older" and len(list(out.parent.iterdir())) == 2
    assert "nvfp4" in quantloader.inspect(out.with_stem("converted_2")).formats


def test_names_that_would_not_load_or_that_windows_takes_for_devices(wan, out):
    with pytest.raises(ValueError, match="one part of several"):
        convert(wan, out.with_stem("wan-00001-of-00002"), "nvfp4")
    for name in ("CON.safetensors", "nul.txt.safetensors", "Com1", "lpt².x", "aux .safetensors", "folder."):
        with pytest.raises(ValueError, match="Windows allows no"):
            refuse_windows_name(name)
    for name in ("console.safetensors", "my.con.safetensors", "com10"):
        refuse_windows_name(name)


def test_a_source_that_is_written_over_meanwhile_is_an_error(wan, tmp_path, existing):
    source = shutil.copy(wan, tmp_path / "source.safetensors")
    os.utime(source, (0, 0))

    def write_over(*_):
        with open(source, "r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(b"\x01\x01")

    with pytest.raises(quantloader.CheckpointError, match=r"written over|changed"):
        convert(source, existing, "nvfp4", overwrite=True, progress=write_over)
