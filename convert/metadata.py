"""What a converted file keeps of its source's metadata: what loading it and crediting its makers need.

Converted files are shared. ComfyUI saves the prompt and the workflow into a model, and trainers their folders and
captions, under keys that nobody could list in full. So it is the kept ones that are listed.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from ..loaders.provenance import PROVENANCE_KEY

_FOR_LOADING = re.compile(
    r"format|(?:(?:model|transformer|unet|vae|gemma|text_encoder)_)?config|(?:model_)?(?:type|version)|(?:\w+_)?downscale_factor|tae_latent_channels|lllite\.\w+"
    r"|sai_model_spec|architecture|implementation|resolution|predict_key|prediction_type|timestep_range|encoder_layer"
    r"|preprocessor|is_negative_embedding|is_512|\w+_dtype"
)
_FOR_CREDIT = re.compile(
    r"(?:authors?|creators?|organi[sz]ation|copyright|licen[cs]e|credits?|attribution)(?:[_.]\w+)?"
    r"|title|description|date|url|homepage|source|base_model|merged_from|usage_hint|trigger_phrase|tags"
)
_TRAINING = re.compile(r"ss_|ot_|.*(?:train|data|sampl|prompt|workflow)")  # Their configs hold captions.
# Where a path starts: a drive, a share, a home, or a root with folders. A URL's slashes follow a colon or a word.
_FOLDER = re.compile(r"""(?<![\w/\\:.])(?:[A-Za-z]:[\\/]|\\{2,}\w|~/|/[^\s/"']+/|file://)""")
# Within a config, where sizes are numbers and classes have dots.
_PRIVATE_KEY = re.compile(r"(?:path|dir|folder|prompts?|captions?|workflow|dataset|key|secret)$", re.IGNORECASE)
_RELATIVE_PATH = re.compile(r"^(?!\w+://).*(?:[A-Za-z]/.*/|\\|[A-Za-z]/.*\.\w+$)")


def _is_private(key: str, value: Any) -> bool:
    texts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str) and each]
    is_named_so = any(_PRIVATE_KEY.search(key) or _RELATIVE_PATH.search(text) for text in texts)
    return is_named_so or bool(_FOLDER.search(json.dumps(value)))


def _without_private(value: Any) -> Any:
    """A config without the entries that hold a prompt or a path, such as `_name_or_path`."""
    if not isinstance(value, dict):
        return value
    inner = {key: _without_private(each) for key, each in value.items()}
    return {key: each for key, each in inner.items() if not _is_private(key, each)}


def _shareable(key: str, text: str) -> str | None:
    name = key.lower().removeprefix("modelspec.").removeprefix("general.")
    if _TRAINING.match(name) or not (_FOR_LOADING.fullmatch(name) or _FOR_CREDIT.fullmatch(name)):
        return None
    try:
        settings = json.loads(text)
        cleaned = _without_private(settings)
    except (ValueError, RecursionError):
        settings = cleaned = None
    if isinstance(settings, dict):
        return text if cleaned == settings else json.dumps(cleaned)
    return None if _FOLDER.search(text) else text


def shareable_metadata(metadata: Mapping[str, str], also: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """The entries to write, and in words those that were left out. The keys in `also` stay as they are."""
    kept, dropped = {}, []
    for key, text in sorted(metadata.items()):
        if key == PROVENANCE_KEY:  # It goes into the new record's history.
            continue
        shareable = text if key in also else _shareable(key, text)
        if shareable is None:
            dropped.append(key)
            continue
        kept[key] = shareable
        if shareable != text:
            dropped.append(f"the prompts and folders in {key}")
    return kept, dropped
