"""Tensors of a file that have no place in the model that ComfyUI or the wrapper built. Both hosts sample without."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from ..loaders.checkpoint import Notice
from ..loaders.errors import CheckpointError, list_briefly, shortened
from ..loaders.options import Options

# The other models of an all-in-one file, and notes on the whole.
_OTHER_MODEL = re.compile(
    r"(\w*vae|vocoder|first_stage_model|pretransform|text_encoder\w*|cond_stage_model|conditioner|clip_vision"
    r"|text_embedding_projection|model_ema|net_ema|model_sampling|model_type)\."
)
# Published files hold these, and they take no part in sampling: they served training, the model works them out,
# or, as with a Krea 2 file's `last.up`, they hold a picture.
_NEVER_RUN = re.compile(
    r"(^|\.)(fps_embedding|fps_projection|norm_final|(video|audio)_embeddings_connector|deepstack_merger_list|lm_head"
    r"|logvar|_repa_projector|accum_\w+|adaln_(basis|mean)|pos_embedder\.(seq|dim_\w+_range)|inv_freq|position_ids"
    r"|_extra_state|comfy_\w+|__\w+__|last\.(up|down))(\.|$)"
)
_IN_LAYER_OR_BLOCK = re.compile(r"\.(weight|bias)$|\.\d+\.")


class Leftover(NamedTuple):
    path: str | os.PathLike[str]
    key: str  # The file's own.


def is_never_run(key: str) -> bool:
    return bool(_OTHER_MODEL.match(key) or _NEVER_RUN.search(key))


def refuse_or_report(lost: list[Leftover], host: str, options: Options) -> list[Notice]:
    if not lost or options.spare_layers == "leave-out":
        return left_out_notices((each.key for each in lost), host)
    path, key = lost[0]
    others = f" The same holds for {len(lost) - 1} more." if len(lost) > 1 else ""
    cause = f"The model that {host} built has no place for {shortened(key)}, and would run without it.{others}"
    remedy = f"Update {host}. To run without it, as its own loader does, set spare_layers to leave-out."
    raise CheckpointError(path, cause, remedy, key.rpartition(".")[0])


def left_out_notices(keys: Iterable[str], host: str) -> list[Notice]:
    unexplained = [key for key in keys if not is_never_run(key)]
    if not unexplained:
        return []
    message = f"The model that {host} built has no place for {list_briefly(unexplained)}, which is left out."
    return [Notice(message, f"Its own loader does the same. If the result is poor, update {host}.")]


def check_leftovers(
    leftovers: Mapping[str, Leftover], model: torch.nn.Module, host: str, options: Options
) -> list[Notice]:
    """Raises for a layer, and for any part of a layer or a block. `leftovers` go by their keys in the model.

    A lone tensor outside those is mostly a table that its exporter kept, so it gets a notice.
    """
    buffers = dict(model.named_buffers())  # The model builds those that it does not load.
    layers = {name for name, module in model.named_modules() if hasattr(module, "in_features")}
    keys = [key for key in leftovers if key not in buffers and not is_never_run(key)]
    lost = {key: leftovers[key] for key in keys if _IN_LAYER_OR_BLOCK.search(key) or key.rpartition(".")[0] in layers}
    lone = [key for key in keys if key not in lost]
    return refuse_or_report(list(lost.values()), host, options) + left_out_notices(lone, host)
