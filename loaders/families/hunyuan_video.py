"""HunyuanVideo, 1.5 included, and HunyuanImage: Flux's blocks behind a refiner for the text."""

from collections.abc import Collection, Iterator

from .family import Family, Naming
from .flux import FLUX

# ComfyUI's spelling of a part of a name, and Tencent's.
_SPELLINGS = {
    "_mod.lin.": "_mod.linear.",
    ".modulation.lin.": ".modulation.linear.",
    "mlp.0.": "mlp.fc1.",
    "mlp.2.": "mlp.fc2.",
    "_in.in_layer.": "_in.mlp.0.",
    "_in.out_layer.": "_in.mlp.2.",
}


def _respelled(module: str, spellings: dict[str, str]) -> str:
    name = f"{module}."
    for old, new in spellings.items():
        name = name.replace(old, new)
    return name[:-1]


def _other_spelling(modules: Collection[str]) -> Iterator[Naming]:
    """Models and LoRAs are both published in either one."""
    for spellings in (_SPELLINGS, {new: old for old, new in _SPELLINGS.items()}):
        yield Naming({_respelled(module, spellings): module for module in modules})


HUNYUAN_VIDEO = Family(
    "HunyuanVideo",
    signatures=("txt_in.input_embedder",),
    kept=("final_layer",),
    sensitive=("individual_token_refiner",),
    fused=FLUX.fused,
    other_names=_other_spelling,
)
