"""SQNR in dB of three trained transformers' whole outputs, on inputs of another kind than their calibration."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import checkout  # noqa: F401
import torch
from activation_noise import in_4_bits
from trained_encoders import calibrated, encoders, linear_layers

from quantloader.convert import convert, save_calibration
from support import reference
from support.conversion import decibels, float_state, saved


def quantized_states(weights, statistics, folder):
    source, output = saved(folder / "source.safetensors", weights), folder / "output.safetensors"
    whole, energies = folder / "whole.safetensors", folder / "energies.safetensors"
    save_calibration(statistics, whole)
    save_calibration({name: replace(layer, directions=None) for name, layer in statistics.items()}, energies)
    for format, writer in (("nvfp4", reference.comfy_nvfp4), ("fp8-tensor", reference.comfy_fp8)):
        yield format, "absmax", {key: writer(weight)[1] for key, weight in weights.items()}
        for title, calibration in (
            ("no calibration", None),
            ("channel energies only", energies),
            ("calibrated", whole),
        ):
            convert(source, output, format, calibration=calibration, overwrite=True)
            yield format, title, float_state(output)


@torch.no_grad()
def measure(model, calibration_inputs, held_out, folder):
    layers, expected = linear_layers(model), model(held_out).last_hidden_state
    weights = {f"{name}.weight": layer.weight.clone() for name, layer in layers.items()}

    def quality():
        return f"{decibels(model(held_out).last_hidden_state, expected):.2f}"

    for format, title, state in quantized_states(weights, calibrated(model, calibration_inputs), folder):
        model.load_state_dict(state, strict=False)
        line = f"  {format}, {title}: {quality()}"
        if format == "nvfp4":
            with ExitStack() as hooks:
                for layer in layers.values():
                    hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: in_4_bits(args[0])))
                line += f"; with 4-bit activations {quality()}"
        print(line, flush=True)


def main():
    for name, *parts in encoders():
        print(name)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            measure(*parts, Path(folder))


if __name__ == "__main__":
    main()
