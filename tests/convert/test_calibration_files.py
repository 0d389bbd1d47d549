"""A calibration's file: old versions, damage, growth over many runs and processes, and which model it is of."""

import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import quantloader
from quantloader.convert import Calibrator, convert, load_calibration, save_calibration
from quantloader.convert.calibration.recorder import GrowingCalibrator, is_of_model, start_calibration
from quantloader.convert.record import calibrated_runs
from support.conversion import decibels, metadata_of, saved, small_wan

# Release 0.2.0 recorded both on `one_layer()`, a call for each of `STEPS`. It refused the second as damaged.
STORED = Path(__file__).with_name("stored")
VERSION_2, DRIFTED = (STORED / f"calibration_version_2{ending}.safetensors" for ending in ("", "_drifted"))
STEPS = torch.linspace(0, 1, 50)[:, None].mul(torch.linspace(1, 9, 32)).cos()


def one_layer():
    torch.manual_seed(0)
    return nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(32, 16))})


def record(calibrator, model, *calls):
    with calibrator.recording(model):
        for x in calls:
            model.blocks(x)
    calibrator.finish_run()
    return calibrator.statistics()


def correlation_quality(calibration):
    directions, columns = calibration["blocks.0"].directions.double(), STEPS.double() / STEPS.double().norm(dim=0)
    return decibels(directions.T @ directions, columns.T @ columns)


def test_thousands_of_small_calls_do_not_drift():
    calibration = record(Calibrator(), one_layer(), *STEPS.repeat(80, 1).split(1))
    assert correlation_quality(calibration) > 55


@pytest.mark.parametrize(("path", "least"), [(VERSION_2, 50), (DRIFTED, 25)])
def test_a_file_of_version_2_opens_grows_and_converts_even_if_it_has_drifted(tmp_path, out, path, least):
    old, model, grown = load_calibration(path), one_layer(), tmp_path / "c.safetensors"
    assert old.runs == int(metadata_of(path)["runs"]) and correlation_quality(old) > least
    assert old["blocks.0"].directions.float().norm(dim=0).max() < 1.005 and is_of_model(path, model.state_dict())
    save_calibration(record(Calibrator(old), model, STEPS), grown)
    assert load_calibration(grown).runs == old.runs + 1 and metadata_of(grown)["quantloader_calibration"] == "3"
    result = convert(saved(tmp_path / "m.safetensors", model.state_dict()), out, "nvfp4", calibration=path)
    assert result.tuned_runs == old.runs and not result.warnings


def test_zeros_anywhere_in_a_new_file_and_in_what_counts_of_an_old_one_are_refused(tmp_path):
    save_calibration(record(Calibrator(), one_layer(), STEPS), path := tmp_path / "c.safetensors")
    new, old = path.read_bytes(), VERSION_2.read_bytes()
    energy = load_file(VERSION_2)["blocks.0.mean_square"].numpy().tobytes()
    ends = (each[:-300] + bytes(300) for each in (new, old))
    for damaged in (*ends, new[:-2000] + bytes(4) + new[-1996:], old.replace(energy, bytes(len(energy)))):
        (path := tmp_path / f"{hash(damaged)}.safetensors").write_bytes(damaged)
        with pytest.raises(quantloader.CheckpointError, match="stopped half way"):
            load_calibration(path)


def test_saving_replaces_only_a_calibration(tmp_path):
    calibration = record(Calibrator(), one_layer(), STEPS)
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in (saved(tmp_path / "model.safetensors", one_layer().state_dict()), notes):
        before = path.read_bytes()
        with pytest.raises(FileExistsError, match="is no calibration"):
            save_calibration(calibration, path)
        assert path.read_bytes() == before


@pytest.fixture
def growing(tmp_path):
    start_calibration(path := tmp_path / "c.safetensors", one_layer().state_dict())
    return path


def sampled(path, prompt, x, text=0, noise=None):
    calibrator = GrowingCalibrator(path, lambda: prompt)
    calibrator.start_run()
    calibrator.note_inputs([torch.tensor(float(text))], [x if noise is None else noise])
    record(calibrator, one_layer(), x)
    return calibrator


def test_runs_that_overlap_and_end_at_once_all_count(growing):
    calibrators = [sampled(growing, f"prompt {n}", STEPS * n, text=n) for n in range(1, 7)]
    threads = [threading.Thread(target=calibrator.save_run) for calibrator in calibrators]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    start_calibration(growing, one_layer().state_dict())  # As a process that found no file a moment ago.
    calibration = load_calibration(growing)
    assert (calibration.runs, calibration["blocks.0"].tokens) == (6, 300)
    assert torch.allclose(calibration["blocks.0"].mean_square, STEPS.square().mean(0) * 91 / 6, rtol=1e-4)


def test_a_prompt_counts_once_and_a_repeated_sampling_not_at_all(growing, caplog):
    def noise(seed):
        return torch.randn(16, 8, 8, generator=torch.Generator().manual_seed(seed))

    seen = []
    for prompt, text, latent in (
        ("first", 1, noise(1)),
        ("first", 1, noise(1)),  # A second sampler, with other settings.
        ("after a restart", 1, noise(1)),
        ("with less free memory", 1, noise(1) + noise(9) / 50),
        ("new seed", 1, noise(2)),
        ("new text", 2, noise(1)),
    ):
        sampled(growing, prompt, STEPS * (len(seen) + 1), text, latent).save_run()
        calibration = load_calibration(growing)
        seen.append((calibration.runs, calibration["blocks.0"].tokens))
    assert seen == [(1, 50), (1, 100), (1, 100), (1, 100), (2, 150), (3, 200)]
    assert caplog.text.count("has this prompt and seed already") == 2


COPIES = ("none", "fp8-tensor", "int8-convrot", "nvfp4", "w4a8")


@pytest.fixture(scope="module")
def base_and_finetune(tmp_path_factory):
    """Each in every format. The finetune moved its block weights by 2%, and no bias or norm."""
    folder, base, generator = tmp_path_factory.mktemp("finetune"), small_wan(), torch.Generator().manual_seed(1)
    finetune = dict(base)
    for key, weight in base.items():
        if key.startswith("blocks.") and weight.dim() == 2:
            finetune[key] = (weight + 0.02 * weight.std() * torch.randn(weight.shape, generator=generator)).bfloat16()
    paths = [saved(folder / f"{name}.safetensors", state) for name, state in (("base", base), ("tuned", finetune))]
    return [{format: quantloader.load_state_dict(path, quantize=format) for format in COPIES} for path in paths]


@pytest.mark.parametrize("format", COPIES)
def test_a_quantized_copy_joins_its_models_calibration_and_a_finetune_does_not(tmp_path, base_and_finetune, format):
    base, finetune = base_and_finetune
    start_calibration(path := tmp_path / "c.safetensors", base[format])
    assert is_of_model(path, base[format]) and is_of_model(path, base["none"])
    assert not is_of_model(path, finetune[format])
    if format == "none":
        assert all(is_of_model(path, copy) for copy in base.values())
        assert not is_of_model(path, finetune["fp8-tensor"]) and not is_of_model(path, finetune["int8-convrot"])


def test_the_result_and_the_record_say_whether_any_weight_was_tuned(tmp_path):
    model, calibration = one_layer(), tmp_path / "c.safetensors"
    save_calibration(record(Calibrator(record(Calibrator(), model, STEPS)), model, -STEPS), calibration)
    source = saved(tmp_path / "m.safetensors", model.state_dict())
    for format in ("nvfp4", "fp8-tensor", "int8-convrot", "w4a8"):
        plain = Path(convert(source, tmp_path / f"plain {format}.safetensors", format).path)
        tuned = convert(source, tmp_path / f"tuned {format}.safetensors", format, calibration=calibration)
        assert "Tuned 1 layer to 2 runs." in tuned.contents() and not tuned.warnings
        assert (calibrated_runs(Path(tuned.path)), calibrated_runs(plain)) == (2, 0)
        for again in (format, "same", "bf16"):
            result = convert(plain, tmp_path / "again.safetensors", again, calibration=calibration, overwrite=True)
            assert result.tuned_runs == calibrated_runs(Path(result.path)) == 0 and "No weight was tuned" in str(result)
            assert "no weight was tuned" in str(quantloader.inspect(result.path))
    assert calibrated_runs(source) == calibrated_runs(tmp_path / "missing.safetensors") == 0
