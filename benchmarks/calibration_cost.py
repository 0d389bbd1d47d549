"""What calibrating and converting one block of Wan 14B costs, at its real shapes with random values. For Linux."""

import argparse
import tempfile
import time
from pathlib import Path

import checkout  # noqa: F401
import torch
import wan14b

from quantloader.convert import Calibrator, convert, save_calibration
from support.conversion import saved

TEXT_TOKENS = 512


class Listener(torch.nn.Linear):
    """A layer that computes nothing, so that only the recording is measured."""

    def forward(self, x):
        return None


def record(shapes, tokens, path):
    model, calibrator = torch.nn.Module(), Calibrator()
    layers = {name: Listener(inputs, outputs, device="meta") for name, (outputs, inputs) in shapes.items()}
    for name, layer in layers.items():
        model.add_module(name.replace(".", "_"), layer)
    pool = torch.randn(1024, wan14b.FFN).bfloat16().repeat(tokens // 1024 + 1, 1).view(-1)
    start = time.process_time()
    with calibrator.recording(model), wan14b.PeakMemory() as memory:
        for name, layer in layers.items():
            count = TEXT_TOKENS if ".cross_attn.k" in name or ".cross_attn.v" in name else tokens
            layer(pool[: count * layer.in_features].view(count, -1))
    seconds, statistics = time.process_time() - start, calibrator.statistics()
    save_calibration({name: statistics[name.replace(".", "_")] for name in layers}, path)
    print(
        f"Recording {tokens} tokens: {(memory.peak - memory.start) / 1e9:.2f} GB at most, {seconds:.0f} s of CPU time"
    )
    print(f"The file of all {wan14b.BLOCKS} blocks: {path.stat().st_size * wan14b.BLOCKS / 1e9:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--device", default="cpu", help="for the conversion")
    parser.add_argument("--tokens", type=int, default=32760, help="the default is 81 frames at 832x480")
    parser.add_argument("--image-to-video", action="store_true", help="with the two further layers of Wan 2.1 I2V")
    options = parser.parse_args()
    every = wan14b.shapes(animate=options.image_to_video, blocks=1).items()
    shapes = {
        key.removesuffix(".weight"): shape for key, shape in every if key.startswith("blocks.") and len(shape) == 2
    }
    with tempfile.TemporaryDirectory() as folder:
        source, calibration, output = (Path(folder, f"{name}.safetensors") for name in "abc")
        record(shapes, options.tokens, calibration)
        saved(source, {f"{name}.weight": torch.randn(shape).mul_(0.02).bfloat16() for name, shape in shapes.items()})
        cpu, wall = time.process_time(), time.perf_counter()
        with wan14b.PeakMemory() as memory:
            convert(source, output, options.format, calibration=calibration, device=options.device)
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(f"Converting: {wall:.0f} s, {cpu:.0f} s of CPU time on {torch.get_num_threads()} threads")
    print(f"Peak {memory.peak / 1e9:.2f} GB, {memory.start / 1e9:.2f} GB of it before converting")


if __name__ == "__main__":
    main()
