"""An estimate of how long a pass of Wan 14B waits for its 20 swapped blocks in WanVideoWrapper. It needs no GPU.

A narrow model samples in the real wrapper, on a stand-in GPU that records the order of kernels, copies and waits.
That order is then played back with a real block's bytes and FLOPs. Run it with ComfyUI's Python.
"""

import sys
import tempfile

import checkout  # noqa: F401
import wan14b
from estimate.rates import GPUS

from support import reference, timeline, wan_variants
from support.server import Server, node
from support.wrapper import add_pair, block_swap, our_loader, sample_and_look, short_graph, stand_in_gpu

SWAPPED = 20
RECORDED_BLOCKS = 30  # The wrapper builds no more at this width. The other ten would be resident.
BLOCK_WEIGHTS = 8 * wan14b.DIM**2 + 2 * wan14b.DIM * wan14b.FFN
TEXT_WEIGHTS, TEXT_TOKENS = 2 * wan14b.DIM**2, 512
PCIE_4, PCIE_5 = 31.5e9, 63e9  # Sixteen lanes, by the specification.
# Assumed, and to be checked with `quantloader doctor --full`.
PINNED_SHARE_OF_LINK, PAGEABLE_RATE, PINNING_RATE, QUEUEING_SECONDS = 0.8, 12e9, 3e9, 3e-3
FULL_CLIP, SHORT_CLIP = 32_760, 7_800  # Tokens of 81 and of 17 frames at 832x480.
TARGET = 0.01  # Of a full clip's pass, spent waiting.

# The GPU, its link, the format's bytes a weight, and the unit that multiplies it.
CASES = [
    ("3090", PCIE_4, "FP8", 1, "int8"),
    ("4090", PCIE_4, "FP8", 1, "fp8"),
    ("5090", PCIE_5, "NVFP4", 9 / 16, "nvfp4"),
    ("h100", PCIE_5, "FP8", 1, "fp8"),
]


def record():
    """The logs of passes, by the way that blocks travel, and the bytes of one block in them."""
    with tempfile.TemporaryDirectory() as folder, Server(folder, wrapper=True) as server:
        name, _ = add_pair(server, "narrow", wan_variants.t2v(RECORDED_BLOCKS), [reference.comfy_fp8])

        def passes(**settings):
            chain = node("WanVideoSetBlockSwap", block_swap_args=["swap", 0]), stand_in_gpu(**settings)
            graph = short_graph(our_loader(name), *chain, blocks=RECORDED_BLOCKS, nodes={"swap": block_swap(SWAPPED)})
            return [each["log"] for each in sample_and_look(server, graph)[2]["passes"]]

        logs = {"wrapper's own": passes(overlap=False)[1], "unpinned": passes(driver=0)[1]}
        logs["first pass"], logs["later passes"] = passes()
    return logs, timeline.copied_bytes(logs["later passes"], "pinned") / (SWAPPED + 1)


def block_seconds(gpu, unit, tokens):
    """Arithmetic alone. A real block is slower, and so hides a copy more easily."""
    linear = 2 * tokens * (BLOCK_WEIGHTS - TEXT_WEIGHTS) + 2 * TEXT_TOKENS * TEXT_WEIGHTS
    attention = 4 * tokens * (tokens + TEXT_TOKENS) * wan14b.DIM
    return (linear / gpu.teraflops[unit] + attention / gpu.teraflops["attention"]) / 1e12


def main():
    logs, recorded_bytes = record()
    print(f"Estimated seconds that a pass computes, and waits for its {SWAPPED} swapped blocks.\n")
    print("| GPU | Format | Tokens | Computing | " + " | ".join(name.capitalize() for name in logs) + " |")
    print("|---" * (4 + len(logs)) + "|")
    missed = False
    for tokens in (FULL_CLIP, SHORT_CLIP):
        for gpu, link, format, bytes_a_weight, unit in CASES:
            block, shrink = block_seconds(GPUS[gpu], unit, tokens), recorded_bytes / (BLOCK_WEIGHTS * bytes_a_weight)
            copying = (shrink * rate for rate in (PINNED_SHARE_OF_LINK * link, PAGEABLE_RATE, PINNING_RATE))
            rates, computing = timeline.Rates(block, *copying, QUEUEING_SECONDS), wan14b.BLOCKS * block
            waits = {name: timeline.seconds(log, rates) - RECORDED_BLOCKS * block for name, log in logs.items()}
            cells = " | ".join(f"{max(wait, 0):.2f}" for wait in waits.values())
            print(f"| {GPUS[gpu].name} | {format} | {tokens:,} | {computing:.2f} | {cells} |")
            missed |= tokens == FULL_CLIP and waits["later passes"] > TARGET * computing
    return missed


if __name__ == "__main__":
    sys.exit(main())
