"""Mean SQNR of trained weights, and of their outputs on held-out inputs, beside kitchen and convert_to_quant.

Needs convert_to_quant and prodigy-plus-schedule-free, besides what trained_encoders.py needs.
"""

import argparse
import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import checkout  # noqa: F401
import convert_to_quant
import torch
from safetensors.torch import load_file
from trained_encoders import calibrated, encoders, linear_layers

from quantloader.convert import convert, save_calibration
from support import reference
from support.conversion import decibels, float_state, saved

ROWS = 256


def ours(format, source, output, **options):
    convert(source, output, format, overwrite=True, **options)
    return float_state(output)


def by_writer(writer, source, _):
    return {key: writer(weight.float())[1] for key, weight in load_file(source).items()}


def ctq(source, output, **options):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        convert_to_quant.quantize(str(source), str(output), comfy_quant=True, device="cpu", manual_seed=1, **options)
    return float_state(output)


def methods(calibration, learned):
    for format, writer, producer, options in (
        ("nvfp4", reference.comfy_nvfp4, "kitchen", {"nvfp4": True}),
        ("fp8-block", reference.musubi_block, "Musubi's rule", None),
        ("fp8-tensor", reference.comfy_fp8, "absmax", {}),
        ("fp8-channel", reference.musubi_channel, "Musubi's rule", {"scaling_mode": "row"}),
        ("mxfp8", reference.comfy_mxfp8, "kitchen", {"mxfp8": True}),
    ):
        if learned and format not in ("nvfp4", "fp8-tensor"):
            continue
        yield f"{format}, {producer}", partial(by_writer, writer)
        if options is not None:
            yield f"{format}, convert_to_quant", partial(ctq, simple=not learned, **options)
        yield f"{format}, ours", partial(ours, format)
        yield f"{format}, ours calibrated", partial(ours, format, calibration=calibration)


def layer_inputs(model, layers, inputs):
    seen = {}
    for name, layer in layers.items():
        layer.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[0].flatten(0, -2)}))
    model(inputs)
    return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--learned",
        action="store_true",
        help=f"instead of the first {ROWS} rows of every layer, take the middle block's whole query and attention "
        "output layers, and let convert_to_quant use its slow default, learned rounding",
    )
    learned = parser.parse_args().learned
    for title, model, calibration_inputs, held_out in encoders():
        layers = linear_layers(model)
        if learned:
            middle = list(layers)[len(layers) // 2 :]
            layers = {name: layers[name] for name in (middle[0], middle[3])}
        with torch.no_grad():
            statistics, inputs = calibrated(model, calibration_inputs), layer_inputs(model, layers, held_out)
        # Plain names, which no converter's rules leave out.
        names = {name: f"blocks.{index}.linear" for index, name in enumerate(layers)}
        weights = {
            name: layer.weight.detach()[: None if learned else ROWS].bfloat16() for name, layer in layers.items()
        }
        print(f"{title}, {len(layers)} layers: weight dB, output dB")
        with tempfile.TemporaryDirectory() as folder:
            source, output, calibration = (Path(folder, f"{name}.safetensors") for name in "abc")
            saved(source, {f"{names[name]}.weight": weight for name, weight in weights.items()})
            save_calibration({names[name]: statistics[name] for name in layers}, calibration)
            for label, method in methods(calibration, learned):
                output.unlink(missing_ok=True)
                state = method(source, output)
                pairs = [(state[f"{names[name]}.weight"], weights[name].float(), inputs[name]) for name in layers]
                of_weights = fmean(decibels(got, true) for got, true, _ in pairs)
                of_outputs = fmean(decibels(x @ got.T, x @ true.T) for got, true, x in pairs)
                print(f"  {label:32} {of_weights:6.2f} {of_outputs:6.2f}", flush=True)


if __name__ == "__main__":
    main()
