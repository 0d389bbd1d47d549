import math

import numpy
import pytest
import torch

import quantloader
from quantloader.convert import compare, compare_frames, compare_latents
from support import models, reference
from support.conversion import saved


def test_layers_come_worst_first_with_their_true_errors(tmp_path):
    state = models.wan(text=64, ffn=200)
    stored, twin = reference.quantize_state(state, (*reference.MIXED, reference.comfy_mxfp8))
    stored["head.head.bias"] = twin["head.head.bias"] = state["head.head.bias"] * 2
    stored = {f"model.diffusion_model.{key}": tensor for key, tensor in (stored | {"extra": torch.ones(2)}).items()}
    result = compare(saved(tmp_path / "a.safetensors", state), saved(tmp_path / "b.safetensors", stored))
    errors = [layer.relative_error for layer in result.layers]
    assert errors == sorted(errors, reverse=True) and sum(map(bool, errors)) == 21
    for layer in result.layers:
        key = layer.name if layer.name in state else f"{layer.name}.weight"
        assert layer.relative_error == pytest.approx(reference.relative_error(twin[key], state[key]), rel=1e-4)
    assert (result.layers[0].name, result.layers[1].formats) == ("head.head.bias", ("float32", "nvfp4"))
    assert (result.only_in_reference, result.only_in_other) == ([], ["model.diffusion_model.extra"])


def test_other_models_are_refused(wan, tmp_path):
    with pytest.raises(quantloader.CheckpointError, match="no layer in common"):
        compare(wan, saved(tmp_path / "flux.safetensors", models.flux()))
    with pytest.raises(quantloader.CheckpointError, match="Its shape is"):
        compare(wan, saved(tmp_path / "wider.safetensors", models.wan(text=64, ffn=260)))


def test_frames():
    a = torch.rand(3, 8, 6, 3, generator=torch.Generator().manual_seed(0))
    b = torch.stack([a[0], a[1] + 0.01, a[2].flip(0)])
    result = compare_frames(a, b, amplify=10)
    assert result.psnr[:2] == [math.inf, pytest.approx(40, abs=0.01)]
    assert result.correlation == pytest.approx([1, 1, numpy.corrcoef(a[2].flatten(), b[2].flatten())[0, 1]])
    assert result.mean_psnr == pytest.approx(-10 * math.log10((a - b).square().mean()))
    assert torch.allclose(result.difference, ((a - b).abs() * 10).clamp(max=1), atol=1e-6)
    assert "Worst is frame 2" in str(result) and "frame 0: identical" in str(result)
    assert compare_frames(a, torch.zeros_like(a)).correlation == [0, 0, 0]
    with pytest.raises(ValueError, match=r"3 frames of 6x8.*2 frames"):
        compare_frames(a, b[:2])
    with pytest.raises(ValueError, match="Frame 0 holds NaN"):
        compare_frames(a, b * torch.nan)


def test_an_alpha_channel_counts_only_if_it_hides_something():
    a, b = torch.rand(2, 1, 8, 8, 3, generator=torch.Generator().manual_seed(0))
    opaque_a, opaque_b, clear_a = (torch.nn.functional.pad(x, (0, 1), value=v) for x, v in ((a, 1), (b, 1), (a, 0)))
    assert str(compare_frames(opaque_a, opaque_b)) == str(compare_frames(a, opaque_b)) == str(compare_frames(a, b))
    assert compare_frames(opaque_a, clear_a).mean_psnr == pytest.approx(6.02, abs=0.01)


def test_identical_frames_count_in_the_mean():
    black = torch.zeros(10, 4, 4, 3)
    result = compare_frames(black, torch.cat([black[:9], black[:1] + 1]))
    assert result.mean_psnr == pytest.approx(10)
    assert "9 of 10 frames are identical" in str(result) and "frame 9: PSNR 0.00 dB" in str(result)


@pytest.mark.parametrize(("shape", "frames"), [((2, 4, 6, 8), 2), ((1, 16, 3, 6, 8), 3), ((2, 8, 30), 2)])
def test_latents_are_measured_against_the_range_of_the_reference(shape, frames):
    a = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 5
    b = a.clone()
    b[:, -1] += 0.5
    result = compare_latents(a, b)
    expected = 10 * math.log10((a.max() - a.min()) ** 2 / (0.25 / shape[1]))
    assert result.psnr == pytest.approx([expected] * frames, abs=1e-3)
    assert len(result.difference) == frames and result.difference.shape[3] == 3 and result.difference.min() > 0
    with pytest.raises(ValueError, match="same size"):
        compare_latents(a, b[..., :-1])
