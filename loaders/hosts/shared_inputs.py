"""Finds the layers of a model that take one input in turn, so that it is quantized once."""

import torch

from ...ops.sharing import Sharing

_PLACES = Sharing.FIRST, Sharing.MIDDLE, Sharing.LAST
# In the order of their calls. Where k and v get another tensor than q, as in cross-attention, they share that.
_SIBLINGS = (
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("q_proj", "k_proj", "v_proj"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
)


def mark_shared_inputs(model: torch.nn.Module) -> None:
    """Sets `input_sharing` on each such layer, for it to pass to `layer_linear`."""
    for module in model.modules():
        children = dict(module.named_children())
        for names in _SIBLINGS:
            if all(name in children for name in names):
                for name, place in zip(names, _PLACES, strict=True):
                    object.__setattr__(children[name], "input_sharing", place)
