"""A LoRA's file, for both mergers: its keys, and the alpha that PEFT and diffusers keep outside its tensors."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Checkpoint, Notice
from ..errors import CheckpointError
from .values import RowPatch

_ROLES = {
    "down": r"\.lora_down\.weight|\.lora_A(?:\.default)?(?:\.weight)?|(?:[._]lora|\.lora_linear_layer)\.down\.weight",
    "up": r"\.lora_up\.weight|\.lora_B(?:\.default)?(?:\.weight)?|(?:[._]lora|\.lora_linear_layer)\.up\.weight",
    "alpha": r"\.alpha",
    "diff": r"\.diff|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm|\.lora_B(?:\.default)?\.bias",
    "diff_m": r"\.diff_m",
}
KEY = re.compile(r"(?P<module>.+)(?:" + "|".join(f"(?P<{role}>{ending})" for role, ending in _ROLES.items()) + ")")

_HEADER_KEYS = ("lora_adapter_metadata", "lora_config")  # Diffusers' and finetrainers'. Each holds PEFT's settings.
_SIDECAR, _PEFT_STEM, _PEFT_PREFIX = "adapter_config.json", "adapter_model", "base_model.model."
_WEIGHT_SUFFIXES = (".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class Lora:
    path: Path
    strength: float = 1.0


@dataclass
class Merge:
    """What LoRAs do to a checkpoint that is being converted, whoever matched them to it."""

    checkpoint: Checkpoint  # With any layer widened that a LoRA needs wider.
    patches: dict[str, RowPatch] = field(default_factory=dict)  # By the key that each changes.
    # Keys that do nothing, by LoRA. One that turns out not to fit is added as its patch runs.
    unmatched: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # From a host, for each LoRA: the tensors that it has no use for, and whether it used any.
    leftovers: dict[Lora, tuple[dict[str, torch.Tensor], bool]] = field(default_factory=dict)
    declared_gains: dict[Lora, list[float]] = field(default_factory=dict)  # The values of `declared_alphas` / rank.
    added_keys: dict[Lora, set[str]] = field(default_factory=lambda: defaultdict(set))  # And its keys.
    notices: list[Notice] = field(default_factory=list)


def _has_own_sidecar(path: Path) -> bool:
    """In a folder of many LoRAs, a config belongs only to the file that PEFT named."""
    if not path.with_name(_SIDECAR).is_file():
        return False
    others = (each for each in path.parent.iterdir() if each != path and each.suffix.lower() in _WEIGHT_SUFFIXES)
    return path.stem == _PEFT_STEM or not any(others)


def _alpha(settings: dict[str, Any], module: str, rank: int) -> float | None:
    """PEFT scales by alpha / rank, or by alpha / sqrt(rank) with rsLoRA. This is the alpha of the former."""
    component = module.partition(".")[0] + "."  # A pipeline's file has settings for "transformer." and others.
    if f"{component}lora_alpha" not in settings:
        component = ""
    alpha = settings.get(f"{component}lora_alpha")
    if alpha is None:
        return None
    name = module.removeprefix(component).removeprefix(_PEFT_PREFIX)
    for pattern, own in (settings.get(f"{component}alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", name):
            alpha = own
            break
    if not math.isfinite(float(alpha)):
        raise ValueError(alpha)
    is_rank_stabilized = str(settings.get(f"{component}use_rslora")).lower() == "true"
    return float(alpha) * math.sqrt(rank) if is_rank_stabilized else float(alpha)


def declared_alphas(
    lora: Lora, metadata: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]], merge: Merge
) -> dict[str, torch.Tensor]:
    """The `.alpha` tensors that the LoRA lacks, where its settings differ from its rank. `merge` notes them."""
    path = lora.path
    found = ((KEY.fullmatch(key), shape) for key, shape in shapes.items())
    ranks = {key["module"]: shape[0] for key, shape in found if key and key.lastgroup == "down" and shape and shape[0]}
    ranks = {module: rank for module, rank in ranks.items() if f"{module}.alpha" not in shapes}
    if not ranks:
        return {}
    source = "its header"
    try:
        if header_key := next((key for key in _HEADER_KEYS if key in metadata), None):
            settings = json.loads(metadata[header_key])
        elif _has_own_sidecar(path):
            source = _SIDECAR
            settings = json.loads(path.with_name(_SIDECAR).read_bytes())
        else:
            settings = {key: metadata[key] for key in ("lora_alpha", "use_rslora") if key in metadata}
        alphas = {module: _alpha(settings, module, rank) for module, rank in ranks.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError, re.error):
        cause = f"Its alpha, which sets its strength, cannot be read from {source}."
        raise CheckpointError(path, cause, "Download the LoRA again, with any adapter_config.json beside it.") from None
    differing = {module: alpha for module, alpha in alphas.items() if alpha is not None and alpha != ranks[module]}
    if differing:
        merge.added_keys[lora] = {f"{module}.alpha" for module in differing}
        merge.declared_gains[lora] = sorted({alpha / ranks[module] for module, alpha in differing.items()})
    return {f"{module}.alpha": torch.tensor(alpha, dtype=torch.float64) for module, alpha in differing.items()}
