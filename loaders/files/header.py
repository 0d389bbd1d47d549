"""One safetensors header, checked before any library maps the file, and the limits on what a file may hold."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import torch

from ..errors import CheckpointError, shortened
from .held import HeldFile

MAX_JSON_BYTES = 32 << 20  # A header, an index or a sidecar. Wan 14B's header takes 0.3 MB.
MAX_TENSORS = 200_000
MAX_NESTING = 64
MAX_AXES = 16

# A download can cut a file short, lengthen it or leave zeros in it. Any other fault was there when it was written.
DOWNLOAD_AGAIN = "Download the file again."
ASK_AUTHOR = "Use another version of the model, or tell its author."

E8M0 = "F8_E8M0"
F4 = "F4"
# e8m0 and packed 4-bit tensors are handled as bytes, since older torch versions have no such dtypes.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    E8M0: torch.uint8,
    F4: torch.uint8,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}

_PICKLE = (
    "It is a PyTorch pickle or a zip archive, and only safetensors files are read, since a pickle can run code.",
    "Download the .safetensors version, or use ComfyUI's own loader.",
)
_WEB_PAGE = (
    "It is a web page or a server's error message, not a model.",
    "Use the site's download button, signed in if the model asks for that.",
)
_SIGNATURES = {
    b"version https://git-lfs": (
        "It is a Git LFS pointer, not the model that it points to.",
        "Run `git lfs pull`, or use the site's download button.",
    ),
    **dict.fromkeys((b"pk\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), _PICKLE),
    **dict.fromkeys((b"<", b'{"', b"entry not found", b"access to model", b"invalid username"), _WEB_PAGE),
}


@dataclass(frozen=True, slots=True)
class Entry:
    """Where one tensor lies. `dtype` and `shape` are those of the tensor that `ModelFiles` gives."""

    key: str
    file: Path
    type_name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_fp8(self) -> bool:
        return self.dtype.is_floating_point and self.dtype.itemsize == 1

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point and self.dtype.itemsize > 1


@dataclass(frozen=True)
class Header:
    entries: dict[str, Entry]
    metadata: dict[str, str]
    file: HeldFile


def parse_json(
    text: str | bytes | bytearray, path: Path, what: str, layer: str | None = None, remedy: str = ASK_AUTHOR
) -> Any:
    """Bytes may be UTF-8, with or without a byte order mark, or UTF-16, as Windows tools save them.

    `remedy` is for text that is not JSON at all.
    """
    too_deep = f"{what} is nested more than {MAX_NESTING} levels deep."
    try:
        value = json.loads(text)
    except RecursionError:
        raise CheckpointError(path, too_deep, ASK_AUTHOR, layer) from None
    except ValueError:
        raise CheckpointError(path, f"{what} is not valid JSON.", remedy, layer) from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, (dict, list))]
        if not level:
            return value
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise CheckpointError(path, too_deep, ASK_AUTHOR, layer)


def whole_numbers(value: Any, least: int = 0) -> TypeGuard[list[int]]:
    """Whether a JSON value is a list of integers that torch can take as sizes."""
    return isinstance(value, list) and all(type(item) is int and least <= item < 1 << 62 for item in value)


def too_many_tensors(path: Path) -> CheckpointError:
    return CheckpointError(path, f"It lists more than {MAX_TENSORS:,} tensors, which is the limit.", ASK_AUTHOR)


def _cut_short(path: Path, size: int, needed: int) -> CheckpointError:
    cause = f"The download is incomplete: the file has {size:,} bytes and needs at least {needed:,}."
    return CheckpointError(path, cause, DOWNLOAD_AGAIN)


def _header_length(path: Path, start: bytes, size: int) -> int:
    if not size:
        raise CheckpointError(path, "The file is empty.", DOWNLOAD_AGAIN)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_JSON_BYTES or size < 8:
        text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        for signature, (cause, remedy) in _SIGNATURES.items():
            if text.startswith(signature) and not start[8:10] == b'{"':
                raise CheckpointError(path, cause, remedy)
    if size <= 8:
        raise _cut_short(path, size, 10)
    if not start[8:].lstrip().startswith(b"{"):
        if not any(start):
            cause = "It is not a safetensors file: it starts with zeros, as an unfinished download does."
            raise CheckpointError(path, cause, DOWNLOAD_AGAIN)
        raise CheckpointError(path, "It is not a safetensors file.", "Check that it is the model's own file.")
    if length > MAX_JSON_BYTES:
        cause = f"Its header claims {length:,} bytes, and the limit is {MAX_JSON_BYTES >> 20} MiB."
        raise CheckpointError(path, cause, ASK_AUTHOR)
    if 8 + length > size:
        raise _cut_short(path, size, 8 + length)
    return length


def _entry(path: Path, key: str, fields: Any, data_start: int) -> Entry:
    fields = fields if isinstance(fields, dict) else {}
    type_name, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not (
        isinstance(type_name, str)
        and (whole_numbers(shape) and len(shape) <= MAX_AXES)
        and (whole_numbers(offsets) and len(offsets) == 2)
    ):
        raise CheckpointError(path, "The header's entry for this tensor is damaged.", ASK_AUTHOR, key)
    if type_name not in _DTYPES:
        cause = f"Its data type, {shortened(type_name)}, is unknown."
        raise CheckpointError(path, cause, "Update the pack, or use an FP8 or NVFP4 version of the model.", key)
    if type_name == F4 and shape:
        shape = [*shape[:-1], shape[-1] // 2]
    dtype, nbytes = _DTYPES[type_name], offsets[1] - offsets[0]
    if math.prod(shape) * dtype.itemsize != nbytes:
        raise CheckpointError(path, f"Its shape {shape} does not match its {nbytes:,} bytes.", ASK_AUTHOR, key)
    return Entry(key, path, type_name, dtype, tuple(shape), data_start + offsets[0], nbytes)


def read_header(path: Path) -> Header:
    """The file stays open for as long as the header is kept."""
    file = HeldFile(path)
    try:
        return _read_header(file)
    except CheckpointError:
        file.close()  # The error's traceback would hold it, and Windows could not then replace it.
        raise


def _read_header(file: HeldFile) -> Header:
    path, size = file.path, file.stamp.size
    length = _header_length(path, bytes(file.read(0, min(size, 256))), size)
    text = file.read(8, length)
    if text.count(b'"data_offsets"') > MAX_TENSORS:
        raise too_many_tensors(path)
    fields = parse_json(text, path, "Its header", remedy=DOWNLOAD_AGAIN)
    metadata = fields.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise CheckpointError(path, "Its header's metadata is not a table of text.", ASK_AUTHOR)
    entries = {key: _entry(path, key, value, 8 + length) for key, value in fields.items()}

    end = 8 + length
    for entry in sorted(entries.values(), key=lambda entry: (entry.offset, entry.nbytes)):
        if entry.offset != end:
            raise CheckpointError(path, "Its data overlaps another tensor's, or leaves a gap.", ASK_AUTHOR, entry.key)
        end += entry.nbytes
    if end > size:
        raise _cut_short(path, size, end)
    if end < size:
        raise CheckpointError(path, f"It has {size - end:,} stray bytes after its last tensor.", DOWNLOAD_AGAIN)
    return Header(entries, metadata, file)
