"""A LoRA's file, for both mergers: its keys, and the alpha that PEFT and diffusers keep outside its tensors."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Checkpoint, Notice
from ..errors import CheckpointError, shortened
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

# Diffusers', finetrainers' and those of other scripts. Each holds PEFT's settings.
_HEADER_KEYS = ("lora_adapter_metadata", "lora_config", "peft_config", "adapter_config")
_ALPHA_KEYS = ("lora_alpha", "network_alpha", "alpha")
_KOHYA_ALPHA = "ss_network_alpha"
_SIDECAR, _PEFT_STEM, _PEFT_PREFIX = "adapter_config.json", "adapter_model", "base_model.model."
_WEIGHT_SUFFIXES = (".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt")
_TRAINER_STATE = re.compile(r"optimizer|scheduler|scaler|sampler|training_args|rng_state|random_states")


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


def _is_sidecars_own(path: Path) -> bool:
    """In a folder of many LoRAs, a config belongs only to the file that PEFT named."""
    others = (each for each in path.parent.iterdir() if each != path and each.suffix.lower() in _WEIGHT_SUFFIXES)
    return path.stem == _PEFT_STEM or all(_TRAINER_STATE.match(each.stem) for each in others)


def _component(settings: dict[str, Any], module: str) -> str:
    """A pipeline's file has settings for "transformer." and others. They stay when its keys get ComfyUI's names."""
    components = [key.removesuffix("lora_alpha") for key in settings if key.endswith(".lora_alpha")]
    if own := [each for each in components if module.startswith(each)]:
        return own[0]
    models = [each for each in components if not each.startswith("text_encoder")]
    return models[0] if len(models) == 1 and not module.startswith("text_encoder") else ""


def _alpha(settings: dict[str, Any], module: str, rank: int) -> float | None:
    """PEFT scales by alpha / rank, or by alpha / sqrt(rank) with rsLoRA. This is the alpha of the former."""
    settings = settings.get("default") or settings  # A model's `peft_config` goes by its adapters' names.
    component = _component(settings, module)
    alpha = next((settings[component + key] for key in _ALPHA_KEYS if component + key in settings), None)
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


def _doubt(path: Path, metadata: Mapping[str, str], ranks: Collection[int]) -> list[Notice]:
    """For a LoRA that is merged at an alpha equal to its rank, although something near it may say otherwise."""
    if path.with_name(_SIDECAR).is_file():
        message = f"{path.name} shares its folder with other models, so the alpha in {_SIDECAR} was not applied."
        return [Notice(message, "If that config is this LoRA's, put the two in a folder of their own.")]
    stated = metadata.get(_KOHYA_ALPHA, "").removesuffix(".0")
    if stated in ("", "None", *map(str, ranks)):
        return []
    message = (
        f"{path.name} was trained with an alpha of {shortened(stated)}, which is taken to be in its factors by now."
    )
    return [Notice(message, "Load LoRA takes it so too. If the effect is wrong there, change the strength.")]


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
        elif path.with_name(_SIDECAR).is_file() and _is_sidecars_own(path):
            source = _SIDECAR
            settings = json.loads(path.with_name(_SIDECAR).read_bytes())
        else:
            settings = {key: metadata[key] for key in (*_ALPHA_KEYS, "use_rslora") if key in metadata}
            if not settings:
                merge.notices += _doubt(path, metadata, ranks.values())
        alphas = {module: _alpha(settings, module, rank) for module, rank in ranks.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError, re.error):
        cause = f"Its alpha, which sets its strength, cannot be read from {source}."
        raise CheckpointError(path, cause, "Download the LoRA again, with any adapter_config.json beside it.") from None
    differing = {module: alpha for module, alpha in alphas.items() if alpha is not None and alpha != ranks[module]}
    if differing:
        merge.added_keys[lora] = {f"{module}.alpha" for module in differing}
        merge.declared_gains[lora] = sorted({alpha / ranks[module] for module, alpha in differing.items()})
    return {f"{module}.alpha": torch.tensor(alpha, dtype=torch.float64) for module, alpha in differing.items()}
