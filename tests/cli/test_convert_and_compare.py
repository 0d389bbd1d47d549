import json

import pytest

from quantloader.cli import main
from support import models
from support.conversion import metadata_of, saved, small_wan


@pytest.fixture
def files(tmp_path):
    return str(saved(tmp_path / "wan.safetensors", small_wan())), str(tmp_path / "out.safetensors")


def test_convert_then_compare(files, tmp_path, capsys):
    lora = saved(tmp_path / "lora.safetensors", models.lora(models.wan(text=64), 0.5, layers=["blocks.1.ffn.0"]))
    options = ["--format", "mixed", "--target-size", "750kB", "--lora", f"{lora}:0.6", "--keep", "blocks.0.ffn"]
    assert main(["convert", *files, *options, "--no-search", "--json"]) == 0
    printed = capsys.readouterr()
    result, recipe = json.loads(printed.out), json.loads(metadata_of(files[1])["quantloader"])
    assert result["file_bytes"] <= 750_000 and len(result["layers"]) == 18
    assert "100%" in printed.err and " left" in printed.err
    assert (recipe["loras"], recipe["search"]) == ([{"name": "lora.safetensors", "strength": 0.6}], False)

    assert main(["compare", *files, "--json"]) == 0
    layers = json.loads(capsys.readouterr().out)["layers"]
    assert (layers[0]["name"], layers[-1]["sqnr_db"]) == ("blocks.1.ffn.0", None)
    assert layers[0]["relative_error"] == pytest.approx(0.3, abs=0.02)
    assert main(["compare", *files, "--top", "1"]) == 0
    _, worst, summary = capsys.readouterr().out.splitlines()
    assert worst.endswith("blocks.1.ffn.0") and summary.startswith("18 of 26 layers differ")


@pytest.mark.parametrize("other", [0, 1], ids=["itself", "converted"])
def test_plot(files, tmp_path, other):
    pytest.importorskip("matplotlib")
    main(["convert", *files, "--format", "mixed"])
    assert main(["compare", files[0], files[other], "--plot", str(tmp_path / "errors.png")]) == 0
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("convert missing.safetensors {1} --format nvfp4", "missing.safetensors"),
        ("convert {0} {1}.ckpt --format nvfp4", "must end in .safetensors"),
        ("convert {0} {0} --format nvfp4 --overwrite", "inputs"),
        ("convert {0} {1} --format mixed --target-size big", "not a size"),
        ("convert {0} {1} --format fp8-block --block-size 0", "block size"),
        ("convert {0} {1} --format nvfp4 --lora {0}:0,8", "not a number"),
        ("convert {0} {1} --format nvfp4 --lora {0}:nan", "finite"),
        ("convert {0} {1} --format nvfp4 --lora {0}", "cannot be merged"),
        ("convert {0} --format nvfp4", "Name the file to write"),
        ("convert {0} {1} --format nvfp4 --layer-format attn", "like attn=fp8-tensor"),
        ("convert {0} {1} --format nvfp4 --layer-format attn=fp9", "must be one of"),
        ("convert {0} {1} --format mixed --target-size " + "9" * 400, "not a size"),
        ("compare {0} {0} --plot errors.txt", "must end in .png"),
    ],
)
def test_a_users_error_is_one_message(files, capsys, words, message):
    assert main([word.format(*files) for word in words.split()]) == 1
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("\n") == 1 and message in printed.err


def test_a_dry_run_needs_no_destination_and_options_may_come_first(files, tmp_path, capsys):
    options = ["--format", "nvfp4", "--layer-format", "attn=fp8-tensor"]
    assert main(["convert", files[0], *options, "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "nothing was written" in printed and "fp8-tensor: 16 layers" in printed and "nvfp4: 4 layers" in printed
    assert [path.name for path in tmp_path.iterdir()] == ["wan.safetensors"]
    assert main(["convert", files[0], *options, files[1]]) == 0
