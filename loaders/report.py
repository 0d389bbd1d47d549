"""What a checkpoint holds and how it runs: one report for the log, the command line and the browser."""

from __future__ import annotations

import math
import os
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ..ops import devices
from ..ops.scheme import Scheme
from ..ops.select import Choice, selector
from ..ops.select.reasons import NO_KITCHEN_CUDA
from ..ops.tensor.kitchen import kitchen_layout
from .checkpoint import Checkpoint, Notice, TensorSpec
from .errors import printable
from .kitchen_formats import format_title, label_of
from .open import open_checkpoint
from .options import Options
from .provenance import Provenance, read_provenance
from .stored.layer import flat_fields

REPORT_VERSION = 1
UNQUANTIZED = "unquantized"
_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_ADDITIVE = ("file_bytes", "loaded_bytes", "bf16_bytes", "layers", "evidence", "warnings")


@dataclass(frozen=True)
class LayerReport:
    name: str
    format: str
    shape: tuple[int, ...]
    nbytes: int
    route: str
    kernel: str
    reason: str = ""
    fallback: bool = False
    remedy: str = ""
    lora: str = ""  # How LoRAs and other patches apply to it, if any do.
    dtype: str = ""  # Of its values: "e4m3", "bf16". Empty where the format's name says it.
    title: str = ""  # The `quantize` option's name for its format, where `format` is ComfyUI's and differs.


@dataclass(frozen=True)
class GroupReport:
    """The layers that share a format, a kernel and its reason."""

    format: str
    route: str
    kernel: str
    reason: str
    fallback: bool
    remedy: str
    layers: int
    nbytes: int
    title: str = ""


@dataclass
class Report:
    path: str
    producer: str
    device: str
    file_bytes: int
    loaded_bytes: int
    bf16_bytes: int
    layers: list[LayerReport]
    evidence: list[str] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    provenance: Provenance | None = None  # How our converter made the file, if it did.
    quantized_on_load: bool = False

    @property
    def formats(self) -> dict[str, int]:
        """The number of layers in each format."""
        return dict(Counter(layer.format for layer in self.layers))

    @property
    def loras(self) -> dict[str, int]:
        """The number of layers for each way that patches apply."""
        return dict(Counter(layer.lora for layer in self.layers if layer.lora))

    @property
    def groups(self) -> list[GroupReport]:
        sizes: dict[tuple[tuple[str, str, str, str, bool, str], str], list[int]] = {}
        for layer in self.layers:
            kind = (layer.format, layer.route, layer.kernel, layer.reason, layer.fallback, layer.remedy)
            sizes.setdefault((kind, layer.title), []).append(layer.nbytes)
        groups = [GroupReport(*kind, len(each), sum(each), title) for (kind, title), each in sizes.items()]
        return sorted(groups, key=lambda group: (group.format == UNQUANTIZED, -group.nbytes))

    def joined(self, other: Report) -> Report:
        """One report for two files that load as one model. It keeps this one's path."""
        return replace(
            self,
            producer=" and ".join(dict.fromkeys([self.producer, other.producer])),
            quantized_on_load=self.quantized_on_load or other.quantized_on_load,
            **{name: getattr(self, name) + getattr(other, name) for name in _ADDITIVE},
        )

    def to_dict(self) -> dict[str, Any]:
        summary = {"formats": self.formats, "loras": self.loras, "groups": [asdict(group) for group in self.groups]}
        made = self.provenance and {"record": self.provenance.to_dict(), "lines": self.provenance.lines()}
        return {"version": REPORT_VERSION, **asdict(self), **summary, "provenance": made}

    def text(self, layers: bool = False) -> str:
        share = f", {self.loaded_bytes / self.bf16_bytes:.0%} of BF16" if self.bf16_bytes else ""
        producer = "quantized on load" if self.quantized_on_load else self.producer
        lines = [f"{os.path.basename(self.path)}: {producer}, {size_text(self.loaded_bytes)}{share}"]
        for group in self.groups:
            name = f"{group.title} ({group.format})" if group.title else group.format
            line = f"  {name}: {_layers_text(group.layers)}, {size_text(group.nbytes)}"
            if group.format != UNQUANTIZED:
                mark = " [fallback]" if group.fallback else ""
                line += f" -> {group.kernel} on {self.device}{mark} ({group.reason})"
            lines.append(f"{line} {group.remedy}".rstrip())
        lines += [f"  LoRA: {_layers_text(count)}, {how}" for how, count in self.loras.items()]
        if self.provenance is not None:
            lines += [f"  {sentence}" for sentence in self.provenance.lines()]
        lines += [f"  Evidence: {sentence}" for sentence in self.evidence]
        lines += [f"  Warning: {notice.message} {notice.remedy}".rstrip() for notice in self.warnings]
        if layers:
            for layer in self.layers:
                shape = "x".join(map(str, layer.shape))
                kind = f"{layer.format} {layer.dtype}".rstrip()
                lines.append(f"  {layer.name}  {shape}  {kind}  {layer.kernel}  {layer.lora}".rstrip())
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return self.text()


def size_text(nbytes: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"


def _layers_text(count: int) -> str:
    return "1 layer" if count == 1 else f"{count} layers"


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _kernel_fields(choice: Choice) -> tuple[str, str, str, bool, str]:
    return choice.id, choice.title, choice.reason, choice.fallback, choice.remedy


def packed_layer(name: str, scheme: Scheme, nbytes: int, choice: Choice) -> LayerReport:
    return LayerReport(name, scheme.variant, scheme.shape, nbytes, *_kernel_fields(choice), dtype=scheme.codes)


def kitchen_choice(device: torch.device, is_exact: bool, exact_because: str = "") -> Choice:
    """How a layer in one of comfy-kitchen's layouts runs."""
    if is_exact:
        reason = exact_because or "its activations are to stay unquantized"
        return Choice("exact", "comfy-kitchen's decoder, then matmul", reason)
    gpu = devices.identify(device)
    if gpu.kind == "nvidia" and not gpu.kitchen_cuda:
        return Choice("host", "comfy-kitchen's own", NO_KITCHEN_CUDA.text, True, NO_KITCHEN_CUDA.remedy)
    return Choice("host", "comfy-kitchen's own", "it is ComfyUI's format")


def kitchen_layer(
    name: str, format: str, shape: tuple[int, ...], nbytes: int, choice: Choice, is_rotated: bool
) -> LayerReport:
    title = format_title(format, is_rotated)
    return LayerReport(name, format, shape, nbytes, *_kernel_fields(choice), title="" if title == format else title)


def held_bytes(weight: QuantizedTensor) -> int:
    """With its scales, which kitchen's `nbytes` leaves out."""
    scales = (getattr(weight._params, name) for name in weight._params._tensor_fields())
    return int(weight._qdata.nbytes + sum(scale.nbytes for scale in scales if scale is not None))


def kitchen_label(weight: QuantizedTensor) -> str:
    """ComfyUI's name for the format of a weight in one of kitchen's layouts."""
    return label_of(kitchen_layout(weight), 8 * weight._qdata.nbytes // max(weight.numel(), 1))


def float_layer(name: str, shape: tuple[int, ...], nbytes: int, dtype: torch.dtype) -> LayerReport:
    short = _TYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))
    return LayerReport(name, UNQUANTIZED, shape, nbytes, "torch", "PyTorch", dtype=short)


def _loaded_bytes(spec: TensorSpec) -> int:
    return 2 * math.prod(spec.shape) if spec.decoded else spec.nbytes


def describe(checkpoint: Checkpoint, options: Options, device: torch.device) -> Report:
    """The report of a checkpoint that is not loaded yet."""
    layers = []
    choices: dict[Scheme, Choice] = {}
    for name, spec in checkpoint.layers.items():
        if spec.scheme not in choices:
            choices[spec.scheme] = selector.describe(
                spec.scheme.with_policy(options.matmul, options.activations), device
            )
        layers.append(packed_layer(name, spec.scheme, spec.nbytes, choices[spec.scheme]))
    for name, other in checkpoint.kitchen_layers.items():
        choice = kitchen_choice(device, other.is_exact(options.matmul))
        is_rotated = bool(flat_fields(other.declaration).get("convrot"))
        layers.append(kitchen_layer(name, other.format, other.shape, other.nbytes, choice, is_rotated))
    loaded_bytes = sum(layer.nbytes for layer in layers) + sum(map(_loaded_bytes, checkpoint.tensors.values()))
    loaded_bytes += sum(term.nbytes for term in checkpoint.low_rank.values())
    shapes = [layer.shape for layer in layers] + [spec.shape for spec in checkpoint.tensors.values()]
    layers += [
        float_layer(key.removesuffix(".weight"), spec.shape, _loaded_bytes(spec), spec.dtype)
        for key, spec in checkpoint.tensors.items()
        if key.endswith(".weight") and len(spec.shape) >= 2
    ]
    bf16_bytes = 2 * sum(map(math.prod, shapes))
    sizes = (checkpoint.file_bytes, loaded_bytes, bf16_bytes)
    notes = (list(checkpoint.evidence), [*checkpoint.warnings, *checkpoint.load_warnings])
    return Report(
        str(checkpoint.path),
        checkpoint.producer,
        str(device),
        *sizes,
        layers,
        *notes,
        read_provenance(checkpoint.metadata),
        checkpoint.quantized_on_load,
    )


def inspect(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    matmul: str = "auto",
    activations: str = "auto",
    dialect: str = "auto",
    quantize: str | None = None,
) -> Report:
    """Reports on a checkpoint without loading its weights. `device` defaults to the best one here."""
    options = Options(matmul, activations, dialect=dialect, quantize=quantize or "none")
    checkpoint = open_checkpoint(path, options, allow_partial=True)
    return describe(checkpoint, options, default_device() if device is None else torch.device(device))
