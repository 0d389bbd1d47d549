"""What the pack adds to ComfyUI's start. Run it with ComfyUI's Python: startup.py PATH_TO_COMFYUI"""

import argparse
import asyncio
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def load_once(comfyui, pack):
    """Loads the pack at the point where ComfyUI does, after its server and its own nodes."""
    sys.path.insert(0, comfyui)
    from comfy.cli_args import args

    args.cpu = True
    import nodes
    import server

    async def load():
        server.PromptServer(asyncio.get_running_loop())
        await nodes.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False)
        before, wall, cpu = set(sys.modules), time.perf_counter(), time.process_time()
        if not await nodes.load_custom_node(pack):
            raise SystemExit("ComfyUI could not load the pack.")
        cost = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
        return cost | {"modules": len(set(sys.modules) - before)}

    print(json.dumps(asyncio.run(load())))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=os.path.abspath)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return load_once(args.comfyui, args.child)

    with tempfile.TemporaryDirectory() as folder:
        pack = Path(folder, "quantloader")
        shutil.copytree(ROOT, pack, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "build"))
        command = [sys.executable, __file__, args.comfyui, "--child", pack]
        outputs = [subprocess.check_output(command, cwd=folder, text=True) for _ in range(1 + args.runs)]
    first, *later = (json.loads(output.splitlines()[-1]) for output in outputs)
    median = {name: statistics.median(run[name] for run in later) for name in first}
    for title, cost in (("first start, which compiles", first), (f"later starts, median of {args.runs}", median)):
        print(f"{title}: {cost['wall']:.3f} s, {cost['cpu']:.3f} s of CPU, {cost['modules']:.0f} modules")


if __name__ == "__main__":
    main()
