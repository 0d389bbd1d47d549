"""Which tensor of a model each key of a LoRA changes, without ComfyUI."""

from __future__ import annotations

import re

from ..loaders.families import PREFIXES
from ..loaders.families.aliases import Place, aliases
from ..loaders.quantize.rules import main_family, main_model, parts_pattern
from ..loaders.quantize.values import layer_values, shapes_of
from ..loaders.spec import Reading

_ROLES = {
    "down": r"\.lora_down\.weight|\.lora_A(?:\.default)?(?:\.weight)?|(?:[._]lora|\.lora_linear_layer)\.down\.weight",
    "up": r"\.lora_up\.weight|\.lora_B(?:\.default)?(?:\.weight)?|(?:[._]lora|\.lora_linear_layer)\.up\.weight",
    "alpha": r"\.alpha",
    "diff": r"\.diff|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm|\.lora_B(?:\.default)?\.bias",
    "diff_m": r"\.diff_m",
}
KEY = re.compile(r"(?P<module>.+)(?:" + "|".join(f"(?P<{role}>{ending})" for role, ending in _ROLES.items()) + ")")
# Kinds that are no sum of a weight and a change. Leaving such a key out would change what the others mean.
OTHER_KIND = re.compile(
    r"\.(?:dora_scale|lora_magnitude_vector|lora_mid|lokr_\w+|hada_\w+|oft_blocks|[ab][12]\.weight|set_weight"
    r"|reshape_weight)(?:\.|$)"
)
_LORA_PREFIXES = (
    *PREFIXES,
    *("base_model.model.", "unet.base_model.model.", "unet."),
    *("lora_unet_", "lora_unet__", "lora_prior_unet_", "lora_transformer_", "lycoris_"),
)
_TARGET_SUFFIXES = {"diff_b": (".bias",), "diff_m": (".modulation",)}
_WEIGHT_SUFFIXES = (".weight", ".scale", "")


class LoraTargets:
    def __init__(self, reading: Reading) -> None:
        matrices = shapes_of(layer_values(reading, {}))
        self.shapes = {key: spec.shape for key, spec in reading.tensors.items() if spec.dtype.is_floating_point}
        self.shapes |= {f"{name}.weight": shape for name, shape in matrices.items()}
        self._family = main_family(matrices)
        modules = sorted({name for key in self.shapes for name in (key, key.rpartition(".")[0])})
        self._places: dict[str, Place] = {}
        for among in (main_model(modules), modules):
            for alias, place in aliases(self._family, among, matrices):
                # Dots count as underscores, since Kohya's keys have only those.
                self._places.setdefault(alias.replace(".", "_"), place)

    def find(self, module: str, role: str) -> tuple[str, Place] | None:
        """The key that this tensor of a LoRA changes."""
        for prefix in (prefix for prefix in _LORA_PREFIXES if module.startswith(prefix)):
            if place := self._places.get(module.removeprefix(prefix).replace(".", "_")):
                for suffix in _TARGET_SUFFIXES.get(role, _WEIGHT_SUFFIXES):
                    if self.shapes.get(place.module + suffix):
                        return place.module + suffix, place
        return None

    def is_for_a_variant(self, key: str) -> bool:
        """Whether the key is for a part that only some models of this family have, as Wan I2V's image attention."""
        underscored = [word.replace("_", "[._]") for word in self._family.optional]
        return bool(parts_pattern(*underscored).search(key.replace("_", ".")))
