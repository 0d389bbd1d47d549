"""Text encoder files that ComfyUI needs help with, and the check that it took a file for what it is."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import comfy.sd
import folder_paths
import safetensors
import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.checkpoint import Checkpoint
from ...loaders.errors import CheckpointError

_Value = TypeVar("_Value")

_LTX_PROJECTION = "text_embedding_projection."
_LTX_CONNECTORS = tuple(f"model.diffusion_model.{kind}_embeddings_connector." for kind in ("video", "audio"))
_NOT_LTX_ENCODER = ("model.diffusion_model.", "vae.", "audio_vae.", "vocoder.")

# Wan's own names for the modules of its umT5, and transformers' names, which ComfyUI reads.
_UMT5_NAMES = {
    r"token_embedding": "shared",
    r"norm": "encoder.final_layer_norm",
    r"blocks\.(\d+)\.attn\.([qkvo])": r"encoder.block.\1.layer.0.SelfAttention.\2",
    r"blocks\.(\d+)\.pos_embedding\.embedding": r"encoder.block.\1.layer.0.SelfAttention.relative_attention_bias",
    r"blocks\.(\d+)\.norm1": r"encoder.block.\1.layer.0.layer_norm",
    r"blocks\.(\d+)\.norm2": r"encoder.block.\1.layer.1.layer_norm",
    r"blocks\.(\d+)\.ffn\.gate\.0": r"encoder.block.\1.layer.1.DenseReluDense.wi_0",
    r"blocks\.(\d+)\.ffn\.fc1": r"encoder.block.\1.layer.1.DenseReluDense.wi_1",
    r"blocks\.(\d+)\.ffn\.fc2": r"encoder.block.\1.layer.1.DenseReluDense.wo",
}
_WAN_UMT5_KEY = "blocks.1.pos_embedding.embedding.weight"
_UMT5_KEY = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"  # T5 has it in block 0 alone.
_T5_TABLE, _T5_TIED_TABLE = "shared.weight", "encoder.embed_tokens.weight"
_TOKENIZER_KEY, _TOKENIZER_FILE = "spiece_model", "spiece.model"
_KEYS_AND_VALUES = ("k_proj", "k_norm", "v_proj")
_SAMPLE_VALUES = 16


def holds_ltx_projection(names: Iterable[str]) -> bool:
    return any(name.startswith(_LTX_PROJECTION) for name in names)


def is_wans_umt5(state: Mapping[str, Any]) -> bool:
    return _WAN_UMT5_KEY in state


def encoder_part(checkpoint: Checkpoint) -> Checkpoint:
    """An LTX checkpoint holds the end of its text encoder. The rest of it is not to be loaded, quantized or counted."""
    if not holds_ltx_projection([*checkpoint.tensors, *checkpoint.layers, *checkpoint.kitchen_layers]):
        return checkpoint

    def needed(specs: Mapping[str, _Value]) -> dict[str, _Value]:
        return {
            key: spec
            for key, spec in specs.items()
            if key.startswith(_LTX_CONNECTORS) or not key.startswith(_NOT_LTX_ENCODER)
        }

    layers, kitchen, tensors = needed(checkpoint.layers), needed(checkpoint.kitchen_layers), needed(checkpoint.tensors)
    return replace(
        checkpoint, layers=layers, kitchen_layers=kitchen, tensors=tensors, low_rank=needed(checkpoint.low_rank)
    )


def _umt5_key(key: str) -> str:
    module, _, suffix = key.rpartition(".")
    for wans, comfyuis in _UMT5_NAMES.items():
        if found := re.fullmatch(wans, module):
            return f"{found.expand(comfyuis)}.{suffix}"
    return key


def _umt5_tokenizers(path: Path) -> Iterator[torch.Tensor]:
    """Wan's files hold none. It may lie where Wan's download has it, in the wrapper, or in another umT5 file."""
    files = [path.with_name(_TOKENIZER_FILE), path.parent / "google" / "umt5-xxl" / _TOKENIZER_FILE]
    for folder in folder_paths.get_folder_paths("custom_nodes"):
        files += sorted(Path(folder).glob(f"*/configs/T5_tokenizer/{_TOKENIZER_FILE}"))
    for file in files:
        if file.is_file() and file.stat().st_size:
            yield torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)
    listed = (folder_paths.get_full_path("text_encoders", n) for n in folder_paths.get_filename_list("text_encoders"))
    for other in filter(None, listed):
        # Any file may be in that folder, and none of them is the one being loaded.
        with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(other, "pt") as opened:
            if {_TOKENIZER_KEY, _UMT5_KEY} <= set(opened.keys()):
                yield opened.get_tensor(_TOKENIZER_KEY).clone()


def _is_tokenizer(data: torch.Tensor) -> bool:
    import sentencepiece

    try:
        sentencepiece.SentencePieceProcessor(model_proto=data.numpy().tobytes())
    except RuntimeError:  # Such as the pointer that git leaves for a large file.
        return False
    return True


def as_comfyui_names(path: str, state: dict[str, Any]) -> dict[str, Any]:
    """A T5 as ComfyUI's repackaged ones are. Any other state dict is returned as it is."""
    if _T5_TABLE not in state and _T5_TIED_TABLE in state:  # A writer keeps just one of two tied tensors.
        state = {_T5_TABLE if key == _T5_TIED_TABLE else key: value for key, value in state.items()}
    if is_wans_umt5(state):
        state = {_umt5_key(key): value for key, value in state.items()}
    if _UMT5_KEY not in state or _TOKENIZER_KEY in state:
        return state
    if comfy.sd.detect_te_model(state) is comfy.sd.TEModel.T5_XL:  # AuraFlow's, whose tokenizer ComfyUI has.
        return state
    tokenizer = next(filter(_is_tokenizer, _umt5_tokenizers(Path(os.path.abspath(path)))), None)
    if tokenizer is None:
        remedy = f"Put {_TOKENIZER_FILE} from google/umt5-xxl beside it, or use ComfyUI's repackaged umt5_xxl file."
        raise CheckpointError(path, "It is a umT5 without its tokenizer, and none was found.", remedy)
    return state | {_TOKENIZER_KEY: tokenizer}


def idle_keys(model: torch.nn.Module) -> set[str]:
    """Weights that a file may lack. Gemma 4's last blocks use earlier blocks' keys and values, but are built whole."""
    keys = set()
    for name, module in model.named_modules():
        if shared := getattr(getattr(module, "config", None), "num_kv_shared_layers", 0):
            blocks = range(len(getattr(module, "layers", ())))[-shared:]
            keys |= {f"{name}.layers.{index}.self_attn.{part}.weight" for index in blocks for part in _KEYS_AND_VALUES}
    return keys


def _stored_matrix(tensor: Any) -> torch.Tensor | None:
    if isinstance(tensor, QuantizedTensor):
        tensor = tensor._qdata
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor if is_plain and tensor.dim() == 2 and tensor.numel() and not tensor.is_meta else None


def _first_values(matrix: torch.Tensor) -> torch.Tensor:
    return matrix[0, :_SAMPLE_VALUES].cpu().float()


def reached(state: Mapping[str, Any], model: torch.nn.Module) -> bool:
    """Whether the model holds any matrix of the file. ComfyUI takes an unknown file for an empty CLIP-L."""
    # Values alone do not tell: a weight that was never loaded may lie in memory that held this file before.
    # ComfyUI renames keys, but some layer of a file always keeps the last part of its name.
    words = {word for key in state for word in key.split(".")}
    held: dict[torch.Size, list[torch.Tensor]] = {}
    for name, parameter in model.named_parameters():
        is_named = name.removesuffix(".weight").rpartition(".")[2] in words
        if is_named and (matrix := _stored_matrix(parameter)) is not None:
            held.setdefault(matrix.shape, []).append(_first_values(matrix))
    for tensor in state.values():
        if (matrix := _stored_matrix(tensor)) is not None and matrix.shape in held:
            values = _first_values(matrix)
            errors = (torch.stack(held[matrix.shape]) - values).norm(dim=1)
            if (errors < 0.2 * values.norm()).any():  # ComfyUI may have cast it to FP8.
                return True
    return False
