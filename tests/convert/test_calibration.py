import functools
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import quantloader
from quantloader.convert import Calibrator, convert, load_calibration, save_calibration
from quantloader.convert.calibration.file import recorded_runs
from quantloader.ops.decode import decode
from quantloader.ops.quantize import quantize
from support.conversion import decibels, float_state, saved

WIDTH = 64
VERSION_1 = Path(__file__).with_name("stored") / "calibration_version_1.safetensors"  # Of `Model`, by release 0.1.0.


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.loud, self.quiet = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.gain * (self.loud(x) + 0.3 * self.quiet(input=x))


class Model(nn.Module):
    """Its middle blocks matter most, which neither names nor weights show."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.Sequential(*map(Block, (0.05, 1, 1, 0.05)))

    def forward(self, x):
        return self.blocks(x)


def inputs(seed):
    spread = torch.randn(WIDTH, generator=torch.Generator().manual_seed(9)).exp()
    return torch.randn(4, 50, WIDTH, generator=torch.Generator().manual_seed(seed)) * spread


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model, calibrator = tmp_path_factory.mktemp("calibration"), Model(), Calibrator()
    with calibrator.recording(model):
        model(inputs(0)), model(inputs(1))
    calibrator.rank(model, lambda: model(inputs(0)))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    save_calibration(calibrator.statistics(), folder / "calibration.safetensors")
    return saved(folder / "model.safetensors", model.state_dict()), folder / "calibration.safetensors"


def quality(path):
    model, x = Model(), inputs(2)
    expected = model(x)
    model.load_state_dict(float_state(path))
    return decibels(model(x), expected)


def test_the_statistics_are_those_of_the_inputs(files):
    first, x = load_calibration(files[1])["blocks.0.quiet"], torch.cat([inputs(0), inputs(1)])
    assert torch.allclose(first.mean_square, x.square().mean((0, 1)), rtol=1e-4)
    assert first.peak == pytest.approx(x.abs().max().item())


@pytest.mark.parametrize(("format", "top"), [("fp8-tensor", 448), ("nvfp4", 448 * 6)])
def test_input_scale_is_written_under_any_prefix(files, tmp_path, out, format, top):
    source = saved(
        tmp_path / "m.safetensors", {f"model.diffusion_model.{k}": v for k, v in load_file(files[0]).items()}
    )
    convert(source, out, format, calibration=files[1])
    peak = torch.cat([inputs(0), inputs(1)]).abs().max().item()
    assert load_file(out)["model.diffusion_model.blocks.0.loud.input_scale"].item() == pytest.approx(2 * peak / top)


@pytest.mark.parametrize(("format", "gain"), [("nvfp4", 1), ("fp8-block", 1), ("mixed", 4)])
def test_calibration_helps_on_other_inputs(files, out, format, gain):
    convert(files[0], out, format)
    without = quality(out)
    result = convert(files[0], out, format, calibration=files[1], overwrite=True)
    assert quality(out) > without + gain and not result.warnings
    if format == "mixed":
        assert [name for name, each in result.layers.items() if each != "nvfp4"] == ["blocks.1.loud", "blocks.2.loud"]


def test_a_calibration_that_does_not_fit_is_refused_or_reported(files, wan, tmp_path, out):
    statistics, path = load_calibration(files[1]), tmp_path / "edited.safetensors"
    layer = statistics["blocks.0.loud"]
    for edited, message in (
        ({}, "Nothing has been recorded"),
        ({"other": layer}, "other layers"),
        ({"blocks.0.loud": replace(layer, mean_square=torch.ones(3), directions=None)}, "3 inputs, not 64"),
        ({"blocks.0.loud": replace(layer, peak=float("nan"))}, "NaN"),
    ):
        save_calibration(edited, path)
        with pytest.raises(quantloader.CheckpointError, match=message):
            convert(files[0], out, "nvfp4", calibration=path)
    with pytest.raises(quantloader.CheckpointError, match="not a calibration file"):
        convert(files[0], out, "nvfp4", calibration=wan)
    with pytest.raises(quantloader.CheckpointError, match="update the pack"):
        load_calibration(saved(tmp_path / "new.safetensors", load_file(files[1]), {"quantloader_calibration": "4"}))
    save_calibration({"blocks.0.loud": layer}, path)
    assert "and 6 more: did not run" in str(convert(files[0], out, "nvfp4", calibration=path))


def correlated(seed, width=WIDTH, tokens=200):
    mixing = torch.randn(6, width, generator=torch.Generator().manual_seed(9))
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tokens, 6, generator=generator) @ mixing + 0.3 * torch.randn(tokens, width, generator=generator)


def recorded(model, *batches, resume=None):
    calibrator = Calibrator(resume)
    for x in batches:
        with calibrator.recording(model):
            model(x)
        calibrator.finish_run()
    return calibrator.statistics()


def second_moments(layer):
    directions = layer.directions.float() * layer.mean_square.sqrt()
    return directions.T @ directions + (layer.mean_square - directions.square().sum(0)).diag()


@pytest.mark.parametrize("format", ["nvfp4", "fp8-tensor", "fp8w8a8-pt", "mxfp8", "int8-convrot", "w4a8"])
def test_a_calibration_brings_error_feedback_unasked(files, tmp_path, out, format):
    model, x = Model(), correlated(2)
    save_calibration(recorded(model, correlated(0), correlated(1)), tmp_path / "c.safetensors")
    expected, results = model(x), []
    for calibration in (None, tmp_path / "c.safetensors"):
        result = convert(files[0], out, format, calibration=calibration, overwrite=True)
        model.load_state_dict(float_state(out))
        results.append(decibels(model(x), expected))
    assert results[1] > results[0] + 4 and not result.warnings


def test_a_file_of_version_1_converts_and_resumes(files, out):
    old, new = load_calibration(VERSION_1), load_calibration(files[1])
    assert old.keys() == new.keys() and old.runs == recorded_runs(VERSION_1) == 1
    for name, layer in old.items():
        assert torch.allclose(layer.mean_square, new[name].mean_square, rtol=1e-4) and layer.directions is None
        assert (layer.peak, layer.sensitivity) == pytest.approx((new[name].peak, new[name].sensitivity), rel=1e-3)
    convert(files[0], out, "mixed")
    without = quality(out)
    convert(files[0], out, "mixed", calibration=VERSION_1, overwrite=True)
    assert quality(out) > without + 4

    resumed = recorded(Model(), inputs(3), resume=old)
    layer = resumed["blocks.1.loud"]
    assert resumed.runs == 2 and layer.directions is not None and layer.sensitivity == old["blocks.1.loud"].sensitivity


def test_resuming_and_merging_give_the_moments_of_all_the_inputs(tmp_path):
    model, path = nn.Sequential(nn.Linear(700, 16)), tmp_path / "c.safetensors"
    first, second = correlated(0, 700, 3000), 3 * correlated(1, 700, 500).flip(1)
    save_calibration(recorded(model, first), path)
    save_calibration(recorded(model, second, resume=load_calibration(path)), path)
    both = torch.cat([first, second]).double()
    for calibration in (load_calibration(path), recorded(model, first).merged(recorded(model, second))):
        layer = calibration["0"]
        assert (calibration.runs, layer.tokens, layer.peak) == (2, 3500, both.abs().max().item())
        assert layer.directions.shape == (320, 700)
        assert decibels(second_moments(layer), both.T @ both / len(both)) > 25
    assert recorded_runs(path) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_a_model_is_known_in_any_dtype_and_told_from_its_finetune(tmp_path, dtype):
    calibration, cast, finetune = recorded(Model(), inputs(0)), Model().to(dtype).float(), Model()
    for parameter in finetune.parameters():
        parameter.data += 0.03 * parameter.std() * torch.randn_like(parameter)
    assert recorded(cast, inputs(1), resume=calibration).runs == 2
    with pytest.raises(ValueError, match="another model"):
        recorded(finetune, inputs(1), resume=calibration)
    with pytest.raises(ValueError, match="different models"):
        calibration.merged(recorded(finetune, inputs(1)))


def test_another_models_calibration_is_refused_and_a_relatives_is_named(files, tmp_path, out):
    state = {f"model.diffusion_model.{key}": value for key, value in Model(seed=1).state_dict().items()}
    with pytest.raises(quantloader.CheckpointError, match=r"recorded on another model than other\.safetensors"):
        convert(saved(tmp_path / "other.safetensors", state), out, "nvfp4", calibration=files[1])
    finetune = {
        key: value + 0.003 * torch.randn_like(value) * (value.dim() == 2) for key, value in Model().state_dict().items()
    }
    result = convert(saved(tmp_path / "finetune.safetensors", finetune), out, "nvfp4", calibration=files[1])
    assert "a base or a finetune" in str(result)


def test_passes_that_a_step_cache_skips_rank_nothing(caplog):
    model, calibrator = Model(), Calibrator()
    with calibrator.recording(model):
        model(inputs(0))
    calibrator.rank(model, functools.cache(lambda: model(inputs(0))))
    assert not any(layer.rankings for layer in calibrator.statistics().values()) and "step cache" in caplog.text


def test_recording_nests_and_leaves_out_ranking_and_broken_calls(caplog):
    model, calibrator, x = Model(), Calibrator(), inputs(0)
    random_state = torch.get_rng_state()
    with calibrator.recording(model), calibrator.recording(model), torch.autocast("cpu"):
        model(x)
        calibrator.rank(model, lambda: model(x))
        model(x * torch.nan)
    assert torch.equal(torch.get_rng_state(), random_state) and caplog.text.count("NaN") == 1
    layer, tokens = calibrator.statistics()["blocks.0.loud"], x.flatten(0, 1)
    assert (layer.tokens, layer.rankings) == (200, 1)
    assert decibels(second_moments(layer), tokens.T @ tokens / 200) > 55


@pytest.mark.parametrize(
    "directions", [torch.full((2, WIDTH), torch.nan), torch.ones(9, WIDTH), torch.zeros(2, 5), torch.zeros(WIDTH)]
)
def test_damaged_directions_are_refused(files, tmp_path, directions):
    layer = replace(load_calibration(files[1])["blocks.0.loud"], directions=directions)
    save_calibration({"blocks.0.loud": layer}, tmp_path / "c.safetensors")
    with pytest.raises(quantloader.CheckpointError, match=r"blocks\.0\.loud.*Record it again"):
        load_calibration(tmp_path / "c.safetensors")


def test_a_layer_that_saw_only_zeros_is_rounded_without_feedback(tmp_path, out):
    model, path = nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(2048, 16))}), tmp_path / "c.safetensors"
    calibrator = Calibrator()
    with calibrator.recording(model):
        model.blocks(torch.zeros(400, 2048))
    save_calibration(calibrator.statistics(), path)
    convert(saved(tmp_path / "m.safetensors", model.state_dict()), out, "nvfp4", calibration=path)
    assert decibels(float_state(out)["blocks.0.weight"], model.blocks[0].weight) > 20


def output_quality(weight, format, x, layer=None):
    calibration = {} if layer is None else {"importance": layer.mean_square, "directions": layer.directions}
    return decibels(x @ decode(quantize(weight, format, **calibration), torch.float32).cpu().T, x @ weight.cpu().T)


@pytest.mark.parametrize("format", ["nvfp4", "fp8-tensor"])
@pytest.mark.parametrize(("tokens", "massive", "least_gain"), [(77, 3e4, -5), (500, 3e4, -5), (20000, 1e5, 3)])
def test_a_token_with_massive_activations_does_not_ruin_the_others(format, tokens, massive, least_gain):
    """The cap on a channel's energy bounds the harm. Where the sample misses the token, there is none."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(256, 32)), correlated(0, 256, tokens)
    x[0] *= 10
    x[0, :3] = massive
    weight, ordinary = model[0].weight.detach(), correlated(1, 256)
    calibrated = output_quality(weight, format, ordinary, recorded(model, x)["0"])
    assert calibrated > output_quality(weight, format, ordinary) + least_gain


def test_a_channel_whose_squares_underflow_leaves_the_file_readable(tmp_path):
    x = correlated(0, tokens=20000)
    x[:, 0], x[::500, 0], x[0, 0] = 2e-23, 5e-23, 1  # The tail of a SiLU, in bfloat16's range.
    save_calibration(recorded(nn.Sequential(nn.Linear(WIDTH, 16)), x), tmp_path / "c.safetensors")
    assert load_calibration(tmp_path / "c.safetensors")["0"].tokens == 20000


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "fp8-tensor", "fp8-block", "mxfp8"])
def test_a_gpu_records_and_feeds_back_as_well_as_the_cpu(format):
    model, results = nn.Sequential(nn.Linear(1024, 256)).half(), []
    padded_prompt = correlated(0, 1024, 1).repeat(512, 1)  # Of rank one, which is QR's hardest case.
    for device in ("cpu", "cuda"):
        batches = [x.to(device).half() for x in (padded_prompt, correlated(1, 1024, 3000))]
        layer = recorded(model.to(device), *batches)["0"]
        results.append(output_quality(model[0].weight.detach().float(), format, correlated(2, 1024), layer))
    assert results[1] == pytest.approx(results[0], abs=1)
