"""PSNR of the small U-Net's images with W4A8 weights: comfy-kitchen's, ours, and ours with a calibration.

Each row has its own scale, so scaling it would change no code. Draws after the first flip the signs of random columns
before rounding and back afterwards, which gives other errors. The first draw has two images, and the others one.
"""

import argparse
import math
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import checkout  # noqa: F401
import torch
from comfy_kitchen.tensor import QuantizedTensor
from comfy_kitchen.tensor.w4a8_int8 import dequantize_w4a8_int8_weight
from small_diffusion import sample, unet

from quantloader.convert import Calibrator, convert, load_calibration, save_calibration
from quantloader.ops.quantize.rotated import quantize_rotated, rotate
from support.conversion import saved

STEPS = 10
CALIBRATION_SEEDS = range(1000, 1004)
KITCHEN, OURS, CALIBRATED = "comfy-kitchen", "ours", "ours, calibrated"


def rotation_for(width):
    return next(size for size in (256, 64, 16) if width % size == 0)


def round_weight(quantizer, weight, layer, signs):
    """The values of `weight` in W4A8. `layer` is its calibration."""
    weight, rotation = weight * signs, rotation_for(weight.shape[1])
    if quantizer == KITCHEN:
        return QuantizedTensor.from_float(weight, "AsymW4A8Int8Layout", convrot_groupsize=rotation).dequantize() * signs
    quantize = partial(quantize_rotated, weight, 4, rotation)
    if quantizer == CALIBRATED:
        packed = quantize(importance=layer.mean_square, directions=layer.directions.float() * signs)
    else:
        packed = quantize()
    parts = packed.codes, packed.group_scale.view(torch.float8_e4m3fn), packed.row_scale, packed.codebook
    return dequantize_w4a8_int8_weight(*parts, convrot_groupsize=rotation, output_dtype=torch.float32) * signs


def round_input(_, args):
    """To rotated INT8 with a scale for each token, as kitchen's kernel does."""
    rotation = rotation_for(args[0].shape[-1])
    x = rotate(args[0].contiguous(), rotation)
    step = x.abs().amax(-1, keepdim=True).clamp_(min=1e-20) / 127
    return rotate(x.div_(step).round_().mul_(step), rotation)


def images_with(model, weights, seeds):
    for name, weight in weights.items():
        model.get_submodule(name).weight.data = weight
    return [sample(model, [seed], STEPS) for seed in seeds]


def mean_psnr(images, expected):
    return statistics.fmean(-10 * math.log10((a - b).square().mean()) for a, b in zip(images, expected, strict=True))


def calibrate(path):
    if not path.exists():
        calibrator, watched = Calibrator(), unet(is_watched=True)
        with calibrator.recording(watched):
            sample(watched, CALIBRATION_SEEDS, STEPS)
        save_calibration(calibrator.statistics(), path)
    return load_calibration(path)


def print_table(results):
    print("| Quantizer | Draws | Mean dB | Over comfy-kitchen in those draws | Standard error |\n|---|---|---|---|---|")
    for quantizer, values in results.items():
        gains = [value - kitchens for value, kitchens in zip(values, results[KITCHEN], strict=False)]
        error = statistics.stdev(gains) / len(gains) ** 0.5 if len(gains) > 1 else math.nan
        mean, gain = statistics.fmean(values), statistics.fmean(gains)
        print(f"| {quantizer} | {len(values)} | {mean:.1f} | {gain:+.1f} | {error:.1f} |")


@torch.no_grad()
def measure(options, folder):
    calibration = calibrate(options.calibration or folder / "calibration.safetensors")
    exact, model = unet(is_watched=False), unet(is_watched=options.int8_activations)
    source = saved(folder / "source.safetensors", exact.state_dict())
    layers = convert(source, None, "w4a8", include="mid_block", keep="time_emb_proj", dry_run=True).layers
    weights = {name: exact.get_submodule(name).weight for name in layers}
    if options.int8_activations:
        for name in layers:
            model.get_submodule(name).register_forward_pre_hook(round_input)

    results = defaultdict(list)
    for draw in range(options.draws):
        seeds, signs = [0, 1], dict.fromkeys(layers, 1.0)
        if draw:
            seeds, generator = [10 + draw], torch.Generator().manual_seed(draw)
            signs = {name: torch.randint(2, weights[name].shape[1:], generator=generator) * 2.0 - 1 for name in layers}
        expected = images_with(exact, {}, seeds)
        for quantizer in (KITCHEN, OURS, CALIBRATED) if draw < options.calibrated_draws else (KITCHEN, OURS):
            rounded = {name: round_weight(quantizer, weights[name], calibration[name], signs[name]) for name in layers}
            results[quantizer].append(mean_psnr(images_with(model, rounded, seeds), expected))
            print(f"draw {draw}, {quantizer}: {results[quantizer][-1]:.2f} dB", flush=True)
    print_table(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=7)
    parser.add_argument("--calibrated-draws", type=int, default=4, help="how many of them also take the calibration")
    parser.add_argument("--int8-activations", action="store_true", help="round each layer's input too")
    parser.add_argument("--calibration", type=Path, help="a file to keep the calibration in, for the next run")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        measure(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
