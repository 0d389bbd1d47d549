"""Models that were pruned in depth and keep their blocks' numbers.

ComfyUI counts blocks up to the first gap. So it is shown a key for each pruned block, and the block that it builds
there hands its input on. The others keep their numbers, which LoRAs, ControlNets and VACE go by.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from ...loaders.errors import CheckpointError

# For each kind of block in `comfy.ldm`: the positions of the arguments whose new values it returns.
_RETURNED_ARGUMENTS: dict[str, tuple[int, ...]] = {
    "boogu.model.BooguDoubleStreamBlock": (0, 1),
    "cosmos.predict2.Block": (0,),
    "ernie.model.ErnieImageSharedAdaLNBlock": (0,),
    "flux.layers.DoubleStreamBlock": (0, 1),
    "flux.layers.SingleStreamBlock": (0,),
    "ideogram4.model.Ideogram4TransformerBlock": (0,),
    "kandinsky5.model.TransformerDecoderBlock": (0,),
    "krea2.model.SingleStreamBlock": (0,),
    "lightricks.av_model.BasicAVTransformerBlock": (0,),
    "lightricks.model.BasicTransformerBlock": (0,),
    "lumina.model.JointTransformerBlock": (0,),
    "minimax.model.DiTBlock": (0,),
    "modules.diffusionmodules.mmdit.JointBlock": (0, 1),
    "omnigen.omnigen2.OmniGen2TransformerBlock": (0,),
    "qwen_image.model.QwenImageTransformerBlock": (1, 0),
    "wan.model.WanAttentionBlock": (0,),
    "wan.model.WanAttentionBlockAudio": (0,),
}


def placeholders(blocks: Collection[str]) -> dict[str, torch.Tensor]:
    return {f"{name}.pruned": torch.empty(0, dtype=torch.uint8) for name in blocks}


def _hand_on(results: list[tuple[int, str]], *args: Any, **kwargs: Any) -> Any:
    values = tuple(args[position] if position < len(args) else kwargs[name] for position, name in results)
    return values if len(values) > 1 else values[0]


def _drop_weights(module: torch.nn.Module) -> None:
    """Its attention and its other parts stay, for packs that patch those of every block."""
    module._parameters.clear()
    for name, child in module.named_children():
        if hasattr(child, "weight") or hasattr(child, "in_features"):
            setattr(module, name, torch.nn.Identity())
        else:
            _drop_weights(child)


def skip_blocks(path: str, model: torch.nn.Module, blocks: Collection[str]) -> None:
    """Empties those of these blocks that the model has."""
    for name, block in list(model.named_modules()):
        if name not in blocks:
            continue
        kind = f"{type(block).__module__}.{type(block).__name__}".removeprefix("comfy.ldm.")
        if kind not in _RETURNED_ARGUMENTS:
            cause = "The file lacks this block, and ComfyUI cannot run this kind of model without one."
            raise CheckpointError(path, cause, "Use a version of the model that has all its blocks.", name)
        arguments = list(inspect.signature(block.forward).parameters)
        block.forward = partial(_hand_on, [(position, arguments[position]) for position in _RETURNED_ARGUMENTS[kind]])
        _drop_weights(block)
