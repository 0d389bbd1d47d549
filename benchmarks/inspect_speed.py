"""Times `inspect` on sparse files of Wan 14B's size and of ten times its tensors, and times refusals at the limits.

Run `python benchmarks/inspect_speed.py` on Linux, with the pack installed.
Each figure is the median of fresh processes, after import.
"""

import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 3


def resident(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def measure(path):
    from quantloader import CheckpointError, inspect

    before = resident("VmRSS")
    start, cpu_start = time.perf_counter(), time.process_time()
    try:
        outcome = f"{len(inspect(path, device='cpu').layers):,} layers"
    except CheckpointError as error:
        outcome = error.cause
    print(
        json.dumps([time.perf_counter() - start, time.process_time() - cpu_start, resident("VmHWM") - before, outcome])
    )


def header_only(path, text):
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return path


def cases(folder):
    from quantloader.loaders.files.header import MAX_JSON_BYTES, MAX_TENSORS

    wan14b = runpy.run_path(str(Path(__file__).with_name("wan14b.py")))
    yield "Wan 14B, mixed", wan14b["write"](folder / "wan.safetensors")
    # Sparse files still store their scales, so the larger one has the smallest.
    for times in (1, 10):
        path = wan14b["write"](
            folder / f"{times}.safetensors", formats=("fp8-tensor",), blocks=times * wan14b["BLOCKS"]
        )
        yield f"Wan 14B, FP8, blocks x {times}", path
    entries = (f'"{n}":{{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}' for n in range(MAX_TENSORS + 1))
    yield "too many tensors", header_only(folder / "many.safetensors", f"{{{','.join(entries)}}}".encode())
    yield "header too long", header_only(folder / "long.safetensors", b"{" + b" " * MAX_JSON_BYTES)
    yield "nested too deep", header_only(folder / "deep.safetensors", b'{"a":' * 1_000_000)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, path in cases(Path(folder)):
            runs = [json.loads(subprocess.check_output([sys.executable, __file__, path])) for _ in range(RUNS)]
            wall, cpu, grown = (statistics.median(run[column] for run in runs) for column in range(3))
            figures = f"{path.stat().st_size / 1e9:7.2f} GB{wall:7.3f} s{cpu:7.3f} s CPU{grown / 1e6:5.0f} MB"
            print(f"{name:28}{figures}  {runs[0][3]}", flush=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if len(sys.argv) > 1 else main()
