"""The size of each converted model at its published shapes. It needs ComfyUI, and no weights."""

import checkout  # noqa: F401

import support.comfy_host  # noqa: F401
from support import real_shapes

FORMATS = ("fp8-tensor", "nvfp4")


def main():
    print("| Model | BF16 |", " | ".join(f"`{format}`" for format in FORMATS), "|")
    print("|---" * (2 + len(FORMATS)) + "|")
    for name in real_shapes.CONFIGS:
        source = real_shapes.checkpoint(name)
        sizes = [real_shapes.file_bytes(source, format) for format in FORMATS]
        cells = [f"{size / 1e9:.1f} GB, {size / source.file_bytes:.1%}" for size in sizes]
        print(f"| {name} | {source.file_bytes / 1e9:.1f} GB |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
