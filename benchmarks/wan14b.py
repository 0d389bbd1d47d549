"""A checkpoint of Wan 14B's real shapes, and a way to watch memory while it loads."""

import json
import math
import struct
import threading
from pathlib import Path

DIM, FFN, BLOCKS, TEXT = 5120, 13824, 40, 4096
_ITEM_SIZE = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1}


def shapes(animate=False, blocks=BLOCKS):
    """Each tensor's logical shape: T2V, or Wan2.2-Animate's blocks, image attention and face fusers."""
    table = {}

    def linear(name, outputs, inputs):
        table[f"{name}.weight"], table[f"{name}.bias"] = (outputs, inputs), (outputs,)

    table["patch_embedding.weight"], table["patch_embedding.bias"] = (DIM, 36 if animate else 16, 1, 2, 2), (DIM,)
    linear("text_embedding.0", DIM, TEXT)
    linear("text_embedding.2", DIM, DIM)
    linear("time_embedding.0", DIM, 256)
    linear("time_embedding.2", DIM, DIM)
    linear("time_projection.1", 6 * DIM, DIM)
    linear("head.head", 64, DIM)
    table["head.modulation"] = (1, 2, DIM)
    for index in range(blocks):
        block = f"blocks.{index}"
        table[f"{block}.modulation"] = (1, 6, DIM)
        table[f"{block}.norm3.weight"] = table[f"{block}.norm3.bias"] = (DIM,)
        for attention in ("self_attn", "cross_attn"):
            for part in "qkvo":
                linear(f"{block}.{attention}.{part}", DIM, DIM)
            table[f"{block}.{attention}.norm_q.weight"] = table[f"{block}.{attention}.norm_k.weight"] = (DIM,)
        linear(f"{block}.ffn.0", FFN, DIM)
        linear(f"{block}.ffn.2", DIM, FFN)
        if animate:
            linear(f"{block}.cross_attn.k_img", DIM, DIM)
            linear(f"{block}.cross_attn.v_img", DIM, DIM)
            table[f"{block}.cross_attn.norm_k_img.weight"] = (DIM,)
    if animate:
        linear("img_emb.proj.1", 1280, 1280)
        linear("img_emb.proj.3", DIM, 1280)
        for name, width in (("img_emb.proj.0", 1280), ("img_emb.proj.4", DIM)):
            table[f"{name}.weight"] = table[f"{name}.bias"] = (width,)
    return table


def _stored(name, shape, format):
    """(key, dtype, shape, bytes) for one layer. No bytes means a hole in the file, which reads as zeros."""
    outputs, inputs = shape
    one = struct.pack("<f", 1.0)
    if format == "fp8-block":
        yield f"{name}.weight", "F8_E4M3", shape, None
        yield f"{name}.scale_weight", "BF16", (outputs, inputs // 64, 1), one[2:] * (outputs * inputs // 64)
        return
    if format == "nvfp4":
        yield f"{name}.weight", "U8", (outputs, inputs // 2), None
        yield f"{name}.weight_scale", "F8_E4M3", (outputs, inputs // 16), b"\x38" * (outputs * inputs // 16)
        yield f"{name}.weight_scale_2", "F32", (), one
    else:
        yield f"{name}.weight", "F8_E4M3", shape, None
        yield f"{name}.weight_scale", "F32", (), one
    declaration = json.dumps({"format": "nvfp4" if format == "nvfp4" else "float8_e4m3fn"}).encode()
    yield f"{name}.comfy_quant", "U8", (len(declaration),), declaration


def write(path, animate=False, formats=("nvfp4", "fp8-tensor", "nvfp4", "fp8-block"), extra=None, blocks=BLOCKS):
    """Writes a sparse file whose block layers take `formats` in turn; with none, all is BF16.

    Weights are zero but for their first row. `extra` gives the shapes of further BF16 tensors.
    """
    entries, count = [], 0
    for key, shape in (shapes(animate, blocks) | (extra or {})).items():
        if formats and key.startswith("blocks.") and len(shape) == 2:
            entries += _stored(key.removesuffix(".weight"), shape, formats[count % len(formats)])
            count += 1
        else:
            entries.append((key, "BF16", shape, None))
    entries.sort(key=lambda entry: (-_ITEM_SIZE[entry[1]], entry[0].endswith("comfy_quant")))  # Keeps all aligned.

    header, offset = {}, 0
    for key, dtype, shape, _ in entries:
        end = offset + math.prod(shape) * _ITEM_SIZE[dtype]
        header[key], offset = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}, end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for key, dtype, shape, data in entries:
            if not data and len(shape) > 1:  # Zeros across many weights are taken for an unfinished download.
                data = b"\x01" * math.prod(shape[1:]) * _ITEM_SIZE[dtype]
            if data:
                file.seek(8 + len(text) + header[key]["data_offsets"][0])
                file.write(data)
        file.truncate(8 + len(text) + offset)
    return Path(path)


class PeakMemory:
    """Samples a process's private memory, on Linux. Mapped pages of a file do not count: the system can drop them."""

    def __init__(self, pid="self"):
        self._status = Path(f"/proc/{pid}/status")
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def now(self):
        lines = self._status.read_text().splitlines()
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem", "VmSwap")))

    def _watch(self):
        while not self._done.wait(0.005):
            self.peak = max(self.peak, self.now())

    def __enter__(self):
        self.start = self.peak = self.now()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        self.peak = max(self.peak, self.now())
