"""SQNR in dB of three trained transformers' whole outputs, on inputs of another kind than their calibration."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import checkout  # noqa: F401
import torch
from activation_noise import FOUR_BITS, INT8, STOCK_FP8, UNQUANTIZED, on_int8
from trained_encoders import calibrated, encoders, linear_layers

from quantloader import load_state_dict
from quantloader.convert import convert, save_calibration
from support.conversion import decibels, float_state, saved

SETTINGS = {
    "fp8-tensor": {"matmul=exact": UNQUANTIZED, "defaults, RTX 30 and 40": INT8, "stock, RTX 40": STOCK_FP8},
    "nvfp4": {"matmul=exact": UNQUANTIZED, "defaults, RTX 30 and 40": INT8, "RTX 50": FOUR_BITS},
}


def run(model, held_out, state, inputs):
    with ExitStack() as stack:
        if inputs.on_int8:
            stack.enter_context(on_int8())
        for name, layer in linear_layers(model).items():
            weight = state[f"{name}.weight"]
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
            if inputs.rounding:
                stack.enter_context(layer.register_forward_pre_hook(lambda _, args: inputs.rounding(args[0])))
        return model(held_out).last_hidden_state


@torch.no_grad()
def measure(model, calibration_inputs, held_out, folder, all_quantizers):
    expected = model(held_out).last_hidden_state
    weights = {f"{name}.weight": layer.weight.clone() for name, layer in linear_layers(model).items()}
    source, calibration = saved(folder / "source.safetensors", weights), folder / "calibration.safetensors"
    save_calibration(calibrated(model, calibration_inputs), calibration)
    methods = {"absmax": {"search": False}, "no calibration": {}, "calibrated": {"calibration": calibration}}
    for format, usual in (("fp8-tensor", "absmax"), ("nvfp4", "calibrated")):
        for method in methods if all_quantizers else [usual]:
            output = folder / f"{format}, {method}.safetensors"
            convert(source, output, format, **methods[method])
            packed, floats = load_state_dict(output), float_state(output)
            for setting, inputs in SETTINGS[format].items():
                if method == usual or inputs is UNQUANTIZED:
                    y = run(model, held_out, packed if inputs.on_int8 else floats, inputs)
                    print(f"  {format}, {method}; {setting}: {decibels(y, expected):.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all-quantizers", action="store_true", help="each way of rounding the weights, too")
    all_quantizers = parser.parse_args().all_quantizers
    for name, *parts in encoders():
        print(name)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            measure(*parts, Path(folder), all_quantizers)


if __name__ == "__main__":
    main()
