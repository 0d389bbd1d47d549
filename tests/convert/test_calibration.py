from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import quantloader
from quantloader.convert import Calibrator, convert, load_calibration, save_calibration
from support.conversion import decibels, float_state, saved

WIDTH = 64


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.loud, self.quiet = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.gain * (self.loud(x) + 0.3 * self.quiet(input=x))


class Model(nn.Module):
    """Its middle blocks matter most, which neither names nor weights show."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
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
    assert not any(module._forward_hooks for module in model.modules())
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
        load_calibration(saved(tmp_path / "new.safetensors", load_file(files[1]), {"quantloader_calibration": "3"}))
    save_calibration({"blocks.0.loud": layer}, path)
    assert "and 6 more: did not run" in str(convert(files[0], out, "nvfp4", calibration=path))
