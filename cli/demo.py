"""Builds a small transformer, stores it in three formats at once, loads it back and runs it."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from ..hosts.model_reports import model_report
from ..hosts.module.loading import load_model
from ..loaders.report import Report, default_device, size_text
from ..loaders.save import layer_tensors
from ..ops.quantize import quantize
from ..ops.select import selector

_WIDTH, _HEADS, _BLOCKS, _TOKENS = 512, 8, 4, 256
_FORMATS = {"qkv": "fp8-tensor", "out": "fp8-block", "up": "nvfp4", "down": "nvfp4"}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def _transformer() -> nn.Module:
    return nn.Sequential(*(Block() for _ in range(_BLOCKS)))


def _write(model: nn.Module, path: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for key, tensor in model.state_dict().items():
        format = _FORMATS.get(key.split(".")[1]) if key.endswith(".weight") else None
        tensors |= layer_tensors(key.removesuffix("weight"), quantize(tensor, format)) if format else {key: tensor}
    save_file(tensors, path)


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual.float().cpu() - expected).norm() / expected.norm()).item()


def _measure(path: Path) -> tuple[Report, dict[str, Any]]:
    torch.manual_seed(0)
    original, x = _transformer(), torch.randn(1, _TOKENS, _WIDTH)
    _write(original, path)

    device = default_device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with torch.device("meta"):
        model = _transformer()
    report = load_model(model, path, dtype=dtype, device=device)
    before = selector.call_totals()
    with torch.inference_mode():
        output = model(x.to(device, dtype))
        calls = selector.call_totals() - before
        from_original = _error(output, original(x))
        original.load_state_dict({key: value.float().cpu().dequantize() for key, value in model.named_parameters()})
        from_twin = _error(output, original(x))
    return model_report(model, report), {"calls": dict(calls), "error": from_original, "kernel_error": from_twin}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> None:
    # Windows cannot delete a file that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        report, results = _measure(Path(folder) / "demo.safetensors")
    if args.json:
        print(json.dumps({"report": report.to_dict(), **results}, indent=2))
        return
    print(report)
    print(f"File: {size_text(report.file_bytes)}, against {size_text(report.bf16_bytes)} in BF16")
    print("Kernel calls:", ", ".join(f"{count} on {kernel}" for kernel, count in results["calls"].items()))
    print(f"Relative error against the unquantized model: {results['error']:.2e}")
    print(f"Relative error against its own dequantized weights: {results['kernel_error']:.2e}")
