"""PSNR of a trained diffusion model's images against its float model's, for each way of quantizing it.

The model is a small U-Net, not a video transformer. Needs diffusers, which downloads it. NVIDIA's ModelOpt joins in if
it is installed. The `int8` kernel runs on an emulated GPU, and other roundings of inputs are done in software.
"""

import argparse
import json
import math
import statistics
import tempfile
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import checkout  # noqa: F401
import torch
from activation_noise import FOUR_BITS, INT8, STOCK_FP8, UNQUANTIZED, Inputs, on_int8
from picture_sheet import save_sheet
from safetensors.torch import load_file
from small_diffusion import sample, unet

from quantloader import load_model
from quantloader.convert import Calibrator, convert, save_calibration
from support import reference
from support.conversion import saved
from support.gguf_files import write_gguf

CALIBRATION_SEEDS = range(1000, 1006)
BLOCK_LAYERS = {"include": "mid_block", "keep": "time_emb_proj"}  # The rules know only numbered blocks.


class Row(NamedTuple):
    file: str
    setting: str = "matmul=exact"
    inputs: Inputs = UNQUANTIZED
    precise_steps: int = 0  # This many first steps run on int8.

    def __str__(self):
        return f"{self.file}; {self.setting}"


KITCHEN, MODELOPT, OURS, CALIBRATED = "NVFP4, comfy-kitchen", "NVFP4, ModelOpt", "NVFP4", "NVFP4, calibrated"
PLAIN_FP8, CALIBRATED_FP8 = "FP8, absmax", "FP8, calibrated"
Q8_0 = "GGUF Q8_0"
ROWS = [
    *map(Row, (KITCHEN, MODELOPT, OURS, CALIBRATED, PLAIN_FP8, CALIBRATED_FP8)),
    Row(CALIBRATED, "defaults, RTX 30 and 40", INT8),
    Row(CALIBRATED, "defaults, RTX 50", FOUR_BITS, precise_steps=2),
    Row(CALIBRATED, "stock, RTX 50", FOUR_BITS),
    Row(PLAIN_FP8, "defaults, RTX 30 and 40", INT8),
    Row(PLAIN_FP8, "stock, RTX 40", STOCK_FP8),
    Row(Q8_0),
    Row(Q8_0, "defaults, RTX 30, 40 and 50", INT8),
]


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, scale = NVFP4QTensor.quantize(weight, 16)
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": scale}, None


def write_with(writer, layers, source, path):
    tensors = load_file(source)
    for name in layers:
        stored, _ = writer(tensors.pop(f"{name}.weight"))
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}
    saved(path, tensors)


def write_q8_0(layers, source, path):
    write_gguf(path, load_file(source), ["Q8_0"], keys=[f"{name}.weight" for name in layers])


def write_ours(format, calibration, source, path):
    convert(source, path, format, calibration=calibration, **BLOCK_LAYERS)


def redrawn(state, layers, draw):
    """The same model with other rounding errors: each row is scaled a little, to be scaled back once it is loaded."""
    generator = torch.Generator().manual_seed(draw)
    gains = {name: 1 + 0.2 * torch.rand(len(state[f"{name}.bias"]), generator=generator) for name in layers}
    scaled = dict(state)
    for name, gain in gains.items():
        scaled[f"{name}.weight"] = state[f"{name}.weight"] * gain[:, None]
        scaled[f"{name}.bias"] = state[f"{name}.bias"] * gain
    return scaled, gains


def images_of(path, row, gains, seeds, steps):
    model, inputs = unet(is_watched=row.inputs != UNQUANTIZED), row.inputs
    load_model(model, path, dialect="modelopt" if row.file == MODELOPT else "auto")
    layers = {model.get_submodule(name): gain for name, gain in gains.items()}
    packed = {layer: layer.weight for layer in layers}
    for layer, gain in layers.items():
        layer.bias /= gain
        layer.register_forward_pre_hook(lambda _, args: inputs.rounding and inputs.rounding(args[0]))
        layer.register_forward_hook(
            lambda layer, _, y, gain=gain: (y - layer.bias) / gain + layer.bias if inputs.on_int8 else y
        )

    def before_step(step):
        nonlocal inputs
        inputs = INT8 if step < row.precise_steps else row.inputs
        if step == row.precise_steps and not inputs.on_int8:
            for layer, gain in layers.items():
                layer.weight = torch.nn.Parameter(packed[layer].dequantize() / gain[:, None], requires_grad=False)

    with on_int8() if row.inputs.on_int8 or row.precise_steps else nullcontext():
        return sample(model, seeds, steps, before_step)


def psnr(images, expected):
    return -10 * math.log10((images - expected).square().mean().item())


def print_table(results):
    print("| Weights; setting | Mean dB | Standard error | Range | Draws |\n|---|---|---|---|---|")
    for row, values in results.items():
        error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else math.nan
        spread = f"{min(values):.1f} to {max(values):.1f}"
        print(f"| {row} | {statistics.fmean(values):.1f} | {error:.1f} | {spread} | {len(values)} |")


@torch.inference_mode()
def measure(options, folder):
    rows = [row for row in ROWS if row.file != MODELOPT or find_spec("modelopt")]
    rows = [row for row in rows if not options.only or str(row) in options.only]
    model, calibration = unet(is_watched=False), options.calibration or folder / "calibration.safetensors"
    if not calibration.exists():
        calibrator, watched = Calibrator(), unet(is_watched=True)
        with calibrator.recording(watched):
            sample(watched, CALIBRATION_SEEDS, options.steps)
        save_calibration(calibrator.statistics(), calibration)
    source = saved(folder / "source.safetensors", model.state_dict())
    layers = list(convert(source, folder / "layers.safetensors", "nvfp4", **BLOCK_LAYERS).layers)
    writers = {
        KITCHEN: partial(write_with, reference.comfy_nvfp4, layers),
        MODELOPT: partial(write_with, modelopt_nvfp4, layers),
        PLAIN_FP8: partial(write_with, reference.comfy_fp8, layers),
        Q8_0: partial(write_q8_0, layers),
        OURS: partial(write_ours, "nvfp4", None),
        CALIBRATED: partial(write_ours, "nvfp4", calibration),
        CALIBRATED_FP8: partial(write_ours, "fp8-tensor", calibration),
    }
    results, sheet = {row: [] for row in rows}, {"Float": [], **{str(row): [] for row in rows}}
    for draw in range(options.first_draw, options.first_draw + options.draws):
        seeds = range(draw * options.images, (draw + 1) * options.images)
        expected = sample(model, seeds, options.steps)
        sheet["Float"] += expected
        state, gains = redrawn(model.state_dict(), layers, draw)
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as files:
            source = saved(Path(files, "source.safetensors"), state)
            for row in rows:
                if not (path := Path(files, f"{row.file}.safetensors")).exists():
                    writers[row.file](source, path)
                images = images_of(path, row, gains, seeds, options.steps)
                results[row].append(psnr(images, expected))
                sheet[str(row)] += images
                print(json.dumps({"draw": draw, "quantizer": str(row), "dB": round(results[row][-1], 2)}), flush=True)
        if options.sheet:
            save_sheet(sheet, options.sheet)
    print(f"{len(layers)} layers, {options.steps} DDIM steps, {options.images} images in each draw")
    print_table(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=8, help="of rounding errors, each with images of its own")
    parser.add_argument("--first-draw", type=int, default=0)
    parser.add_argument("--images", type=int, default=2, help="in each draw")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--only", action="append", choices=list(map(str, ROWS)), metavar="ROW", help="may be repeated")
    parser.add_argument("--calibration", type=Path, help="a file to keep the calibration in, for the next run")
    parser.add_argument("--sheet", type=Path, help="write the first images side by side to this PNG")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        measure(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
