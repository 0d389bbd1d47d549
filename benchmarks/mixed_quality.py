"""SQNR of a whole model's output on held-out inputs: `mixed` against choices by layer type of the same size.

Both sides use the same calibrated quantizers, so only the choice of layers differs. Activations stay unquantized.
"""

import tempfile
from pathlib import Path

import checkout  # noqa: F401
import torch
from trained_encoders import calibrated, encoders, linear_layers

from quantloader import inspect
from quantloader.convert import convert, save_calibration
from quantloader.loaders.quantize.rules import block_place
from support.conversion import decibels, float_state, saved

# By place in a block, whose layers are q, k, v, attention output, then the feed-forward ones.
CHOICES = {
    "attention": (0, 1, 2, 3),
    "v, attention output and last feed-forward": (2, 3, -1),
    "feed-forward": (4, 5, -1),
}


@torch.no_grad()
def measure(model, calibration_inputs, held_out, folder):
    layers, expected = linear_layers(model), model(held_out).last_hidden_state
    kinds = list(dict.fromkeys(block_place(name).kind for name in layers))
    source = saved(folder / "source.safetensors", {f"{name}.weight": layer.weight for name, layer in layers.items()})
    output, calibration = folder / "output.safetensors", folder / "calibration.safetensors"
    save_calibration(calibrated(model, calibration_inputs, rank=True), calibration)

    def converted(format, calibration=calibration, **options):
        size = convert(source, output, format, calibration=calibration, overwrite=True, **options).file_bytes
        return size, float_state(output), {layer.name: layer.nbytes for layer in inspect(output).layers}

    def quality(state):
        model.load_state_dict(state, strict=False)
        return f"{decibels(model(held_out).last_hidden_state, expected):.2f} dB"

    (least, nvfp4, nvfp4_bytes), (most, fp8, fp8_bytes) = converted("nvfp4"), converted("fp8-tensor")
    print(f"  all NVFP4: {least / 1e6:.1f} MB, {quality(nvfp4)}; all FP8: {most / 1e6:.1f} MB, {quality(fp8)}")
    for title, places in CHOICES.items():
        chosen = [name for name in layers if block_place(name).kind in {kinds[place] for place in places}]
        target = least + sum(fp8_bytes[name] - nvfp4_bytes[name] for name in chosen)
        by_type = quality(nvfp4 | {f"{name}.weight": fp8[f"{name}.weight"] for name in chosen})
        size, state, _ = converted("mixed", target_size=target)
        print(f"  FP8 for {title}: {target / 1e6:.1f} MB, {by_type}; mixed: {size / 1e6:.1f} MB, {quality(state)}")


def main():
    for name, *parts in encoders():
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            measure(*parts, Path(folder))


if __name__ == "__main__":
    main()
