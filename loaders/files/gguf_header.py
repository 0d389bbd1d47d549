"""A GGUF file's header. The `gguf` package parses it, within our limits, and is imported only for such a file."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...ops.formats import GGUF_FORMATS
from ..errors import CheckpointError, shortened
from .header import ASK_AUTHOR, DOWNLOAD_AGAIN, MAX_AXES, MAX_JSON_BYTES, Entry, Header, whole_numbers
from .held import HeldFile, unreadable

GGUF_SUFFIX = ".gguf"
# The package takes some microseconds for each, so these keep a refusal quick. Wan 14B has 1,100 tensors.
MAX_GGUF_TENSORS = 20_000
MAX_GGUF_VALUES = 100_000  # In the metadata, with each item of an array.

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_PLAIN_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
}
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_PRIVATE_TYPE = "comfy.gguf.quant."  # One fork's Q8_CR and Q4_CR, which it stores as plain integers.
_OF_THE_CONTAINER = ("GGUF.", "general.", "comfy.gguf.", "quantize.", "split.", "_quantization_metadata")
_TEXT_MODEL_KEY = re.compile(
    r"(enc\.|v\.)?blk\.\d|token_embd\.|model\.embed_tokens\.|encoder\.block\.0\.layer\.|text_model\.embeddings\."
)

_TEXT_MODEL = (
    "It is a language model or a text encoder, not a diffusion model.",
    'As a text encoder, load it with "CLIPLoader (GGUF)" from ComfyUI-GGUF.',
)
_VOCABULARY = ("It is a language model's vocabulary, and holds no weights.", "Download a diffusion model's GGUF file.")
_OTHER_TYPE = "Download the model in another type, such as Q4_K_M or Q8_0."
_INSTALL = (
    "Install it with ComfyUI's own Python, then restart: python -m pip install --upgrade gguf. The portable build's "
    "Python is python_embeded\\python.exe."
)


@dataclass(frozen=True, slots=True)
class GgufEntry(Entry):
    """A quantized tensor is bytes: rows of whole blocks, or one block a row if its own rows end inside blocks."""

    true_shape: tuple[int, ...]


def is_gguf(path: Path) -> bool:
    """By its first bytes, whatever its name."""
    file = HeldFile(path)
    try:
        return file.read(0, min(file.stamp.size, len(_MAGIC))) == _MAGIC
    finally:
        file.close()


def _cut_short(file: HeldFile, needed: int) -> CheckpointError:
    cause = f"The download is incomplete: the file has {file.stamp.size:,} bytes and needs at least {needed:,}."
    return CheckpointError(file.path, cause, DOWNLOAD_AGAIN)


def _past_limit(file: HeldFile, limit: str) -> CheckpointError:
    remedy = "If it is meant to be a diffusion model, download it again, or tell its author."
    return CheckpointError(file.path, f"Its header has more than {limit}, which is the limit.", remedy)


def _check_start(file: HeldFile) -> int:
    """Judges the fixed part of the header, and returns the number of tensors."""
    if file.stamp.size < 24:
        raise _cut_short(file, 24)
    start = file.read(0, 24)
    version, tensors, fields = (int.from_bytes(start[a:b], "little") for a, b in ((4, 8), (8, 16), (16, 24)))
    if int.from_bytes(start[4:8], "big") in _VERSIONS:
        cause = "It is a big-endian GGUF file, made for another kind of processor."
        raise CheckpointError(file.path, cause, "Download the usual, little-endian version.")
    if not version:
        raise CheckpointError(file.path, "Its header holds zeros, as an unfinished download does.", DOWNLOAD_AGAIN)
    if version not in _VERSIONS:
        cause = f"It is in version {version} of GGUF, and this pack reads versions 2 and 3."
        raise CheckpointError(file.path, cause, "Update the pack, or use another version of the model.")
    if tensors > MAX_GGUF_TENSORS:
        raise _past_limit(file, f"{MAX_GGUF_TENSORS:,} tensors")
    if fields > MAX_GGUF_VALUES:
        raise _past_limit(file, f"{MAX_GGUF_VALUES:,} values")
    return tensors


@cache
def _reader_class(base: type) -> type:
    class Reader(base):  # type: ignore[valid-type,misc]
        """The package's reader, which by itself trusts each length, and takes seconds over a tokenizer."""

        def __init__(self, file: HeldFile, has_tensors: bool) -> None:
            self.file, self.has_tensors, self.values = file, has_tensors, 0
            try:
                super().__init__(file.path)
            finally:
                self.data = None  # Its own mapping, which would keep Windows from replacing the file.

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            nbytes = int(count) * np.dtype(dtype).itemsize
            if offset + nbytes > MAX_JSON_BYTES:
                raise _past_limit(self.file, f"{MAX_JSON_BYTES >> 20} MiB")
            if offset + nbytes > self.file.stamp.size:
                raise _cut_short(self.file, offset + nbytes)
            return np.frombuffer(self.file.read(offset, nbytes), dtype)

        def _get_str(self, offset: int) -> Any:
            length, text = super()._get_str(offset)
            if text.tobytes().startswith(b"tokenizer.ggml."):
                raise CheckpointError(self.file.path, *(_TEXT_MODEL if self.has_tensors else _VOCABULARY))
            return length, text

        def _get_field_parts(self, *place: Any) -> Any:
            self.values += 1
            if self.values > MAX_GGUF_VALUES:
                raise _past_limit(self.file, f"{MAX_GGUF_VALUES:,} values")
            return super()._get_field_parts(*place)

        def _build_tensors(self, _: int, fields: list[Any]) -> None:
            self.tensor_fields = fields  # It would raise for a type that it lacks, without the tensor's name.

    return Reader


def _type_name(gguf: Any, path: Path, key: str, number: int) -> str:
    try:
        name: str = gguf.GGMLQuantizationType(number).name
    except ValueError:
        cause = f"Its GGUF type, number {number}, is private to one tool, or newer than the installed gguf package."
        raise CheckpointError(path, cause, f"{_OTHER_TYPE} Or update the pack and that package.", key) from None
    if name not in GGUF_FORMATS and name not in _PLAIN_TYPES:
        raise CheckpointError(path, f"Its GGUF type, {name}, is not one that this pack reads.", _OTHER_TYPE, key)
    return name


def _entry(gguf: Any, reader: Any, field: Any) -> GgufEntry:
    path, key = reader.file.path, field.name
    *_, reversed_shape, number, offset = field.parts
    type_name = _type_name(gguf, path, key, int(number[0]))
    stored = shape = reversed_shape[: MAX_AXES + 1].tolist()[::-1]
    if declared := reader.get_field(_TRUE_SHAPE + key):
        shape = declared.contents()
    if not all(whole_numbers(each, 1) and len(each) <= MAX_AXES for each in (stored, shape)):
        raise CheckpointError(path, "The header's entry for this tensor is damaged.", DOWNLOAD_AGAIN, key)
    if math.prod(shape) != math.prod(stored):
        raise CheckpointError(path, f"Its declared shape {shape} does not fit the stored {stored}.", ASK_AUTHOR, key)

    dtype, entry_shape = _PLAIN_TYPES.get(type_name, torch.uint8), tuple(shape)
    if type_name in GGUF_FORMATS and (kind := GGUF_FORMATS[type_name].gguf):
        if not stored or stored[-1] % kind.values:
            cause = f"Its shape {stored} does not divide into {type_name}'s blocks of {kind.values}."
            raise CheckpointError(path, cause, ASK_AUTHOR, key)
        if shape[-1] % kind.values:
            entry_shape = math.prod(shape) // kind.values, kind.nbytes
        else:
            entry_shape = *shape[:-1], shape[-1] // kind.values * kind.nbytes
    start, nbytes = int(reader.data_offset) + int(offset[0]), math.prod(entry_shape) * dtype.itemsize
    return GgufEntry(key, path, type_name, dtype, entry_shape, start, nbytes, tuple(shape))


def _refuse_other_kinds(reader: Any) -> None:
    path = reader.file.path
    if any(_TEXT_MODEL_KEY.match(field.name) for field in reader.tensor_fields):
        raise CheckpointError(path, *_TEXT_MODEL)
    if private := next((name for name in reader.fields if name.startswith(_PRIVATE_TYPE)), None):
        cause = "It is in a type such as Q8_CR or Q4_CR, which is private to one fork of ComfyUI-GGUF."
        raise CheckpointError(path, cause, _OTHER_TYPE, private.removeprefix(_PRIVATE_TYPE))
    if (parts := reader.get_field("split.count")) and parts.contents() not in (0, 1):
        cause = "It is one part of a GGUF file that was split."
        raise CheckpointError(path, cause, "Download the model as one file, or join the parts with llama-gguf-split.")


def _model_metadata(gguf: Any, reader: Any) -> dict[str, str]:
    """The simple values, as text. ComfyUI builds some models from them."""
    metadata = {}
    for name, field in reader.fields.items():
        if field.types[0] != gguf.GGUFValueType.ARRAY and not name.startswith(_OF_THE_CONTAINER):
            value = field.contents()
            metadata[name] = value if isinstance(value, str) else json.dumps(value)
    return metadata


def _check_places(file: HeldFile, entries: list[GgufEntry]) -> None:
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if entry.offset < end:
            raise CheckpointError(file.path, "Its data overlaps another tensor's.", DOWNLOAD_AGAIN, entry.key)
        end = entry.offset + entry.nbytes
    if end > file.stamp.size:
        raise _cut_short(file, end)


def _read(file: HeldFile) -> Header:
    count = _check_start(file)
    try:
        import gguf
    except ImportError:
        raise CheckpointError(file.path, "It is a GGUF file, and the gguf package is missing.", _INSTALL) from None
    if not hasattr(gguf.ReaderField, "contents"):  # Another pack may have installed it long ago.
        raise CheckpointError(file.path, "It is a GGUF file, and the gguf package is too old.", _INSTALL)
    try:
        reader = _reader_class(gguf.GGUFReader)(file, count > 0)
        _refuse_other_kinds(reader)
        entries = [_entry(gguf, reader, field) for field in reader.tensor_fields]
        metadata = _model_metadata(gguf, reader)
    except CheckpointError:
        raise
    except OSError as error:
        raise unreadable(file.path, error) from None
    except (ValueError, KeyError, IndexError, RecursionError) as error:
        cause = f"Its GGUF header is damaged ({shortened(str(error), 100)})."
        raise CheckpointError(file.path, cause, DOWNLOAD_AGAIN) from None
    by_key: dict[str, Entry] = {entry.key: entry for entry in entries}
    if len(by_key) < len(entries) or "" in by_key:
        raise CheckpointError(file.path, "Its GGUF header is damaged: tensors lack names of their own.", DOWNLOAD_AGAIN)
    _check_places(file, entries)
    return Header(by_key, metadata, file)


def read_gguf_header(path: Path) -> Header:
    """The file stays open for as long as the header is kept."""
    file = HeldFile(path)
    try:
        return _read(file)
    except CheckpointError:
        file.close()  # The error's traceback would hold it, and Windows could not then replace it.
        raise
