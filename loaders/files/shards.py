"""From the path that a user picked (a file, one shard, an index or a folder) to the headers of the whole model."""

from __future__ import annotations

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ..errors import CheckpointError, shortened
from .gguf_header import GGUF_SUFFIX, is_gguf, read_gguf_header
from .header import (
    ASK_AUTHOR,
    DOWNLOAD_AGAIN,
    MAX_JSON_BYTES,
    MAX_TENSORS,
    Header,
    parse_json,
    read_header,
    too_many_tensors,
)
from .held import unreadable
from .shard_names import ShardName, model_name, neighbouring_parts
from .stamps import FileStamp

MODEL_SUFFIXES = (".safetensors", ".sft")

_EXPORT_NAME = re.compile(r"(model|diffusion_pytorch_model)(\.\w+)?\.safetensors")
_GET_SHARDS = "Put every shard of the model in a folder of their own, under the names that they were published with."


def read_text_file(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            text = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(text) > MAX_JSON_BYTES:
        raise CheckpointError(path, f"It is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.", ASK_AUTHOR)
    return text


def _files_in(folder: Path) -> list[Path]:
    try:
        # macOS leaves a hidden "._name" beside each file that it copies to another file system.
        return sorted(Path(item) for item in os.scandir(folder) if item.is_file() and not item.name.startswith("."))
    except OSError:
        return []


def _models_in(folder: Path) -> list[Path]:
    return [file for file in _files_in(folder) if file.suffix.lower() in MODEL_SUFFIXES]


def _indexes_in(folder: Path) -> list[Path]:
    files = _files_in(folder)
    return [
        file for file in files if file.suffix.lower() == ".json" and ".index." in file.name and ".bin." not in file.name
    ]


def has_export_name(file: Path) -> bool:
    return bool(_EXPORT_NAME.fullmatch(model_name(file.name)))


def owns_folder(files: list[Path]) -> bool:
    """Whether a `config.json` beside these files can be taken for theirs: an exporter named them, or they are alone."""
    return has_export_name(files[0]) or set(_models_in(files[0].parent)) <= set(files)


def _weight_map(index: Path, text: bytes) -> dict[str, str]:
    content = parse_json(text, index, "The shard index", remedy=DOWNLOAD_AGAIN)
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        cause = "It is not a shard index: it has no weight_map from tensor names to file names."
        raise CheckpointError(index, cause, "Pick the .safetensors file.")
    if len(weight_map) > MAX_TENSORS:
        raise too_many_tensors(index)
    return weight_map


def _shard_path(index: Path, name: str) -> Path:
    relative = PureWindowsPath(name)  # It splits at both kinds of slash, and knows drives.
    shard = index.parent.joinpath(*relative.parts)
    if not (relative.anchor or ".." in relative.parts or "\0" in name or not name.isprintable()):
        # In Hugging Face's cache, the index and the shards are all links into one other folder.
        homes = (os.path.realpath(index.parent), os.path.dirname(os.path.realpath(index)))
        if any(Path(os.path.realpath(shard)).is_relative_to(home) for home in homes):
            return shard
    cause = f"It names a shard outside its own folder: {shortened(name)}."
    raise CheckpointError(index, cause, "Put the shards beside the index, and list them there by name alone.")


def _read_shards(picked: Path, shards: list[Path], remedy: str = _GET_SHARDS) -> dict[Path, Header]:
    for shard in shards:
        if not os.path.isfile(shard):
            cause = f"The model is split into several files, and {shortened(shard.name)} is missing."
            raise CheckpointError(picked, cause, remedy)
    headers, count = {}, 0
    for shard in shards:
        headers[shard] = read_header(shard)
        count += len(headers[shard].entries)
        if count > MAX_TENSORS:
            raise too_many_tensors(picked)
    return headers


def _read_indexed(index: Path, weight_map: dict[str, str]) -> dict[Path, Header]:
    headers = _read_shards(index, sorted({_shard_path(index, name) for name in set(weight_map.values())}))
    present = {key for header in headers.values() for key in header.entries}
    for key, name in weight_map.items():
        if key not in present:
            cause = f"The index puts this tensor in {shortened(name)}, but no shard holds it."
            raise CheckpointError(index, cause, _GET_SHARDS, key)
    return headers


def _read_file(path: Path) -> dict[Path, Header]:
    header = read_header(path)
    indexes = {}
    for index in _indexes_in(path.parent):
        text = b""
        try:
            text = read_text_file(index)
            weight_map = _weight_map(index, text)
        except CheckpointError:
            if b'"' + os.fsencode(path.name) + b'"' in text:
                raise
            continue  # Another model's.
        if any(PureWindowsPath(weight_map[key]).parts == (path.name,) for key in header.entries if key in weight_map):
            return _read_indexed(index, weight_map)
        indexes[index] = weight_map
    name = ShardName.parse(path.name)
    shards = name.all_shards(path.parent) if name else []
    if len(shards) > 1 and not _has_twin(header, shards):
        return _read_shards(
            path, shards, f"{_GET_SHARDS} If this file is a whole model, take the count out of its name."
        )
    for index, weight_map in indexes.items():
        _refuse_renamed_shard(header, index, weight_map)
    _refuse_uncounted_part(header)
    return {path: header}


def _has_twin(header: Header, shards: list[Path]) -> bool:
    """Names such as "epoch-1-of-3" number whole models, which all hold the same tensors."""
    other = next((shard for shard in shards if shard != header.file.path and os.path.isfile(shard)), None)
    return other is not None and read_header(other).entries.keys() == header.entries.keys()


def _refuse_renamed_shard(header: Header, index: Path, weight_map: dict[str, str]) -> None:
    name = weight_map.get(next(iter(header.entries), ""))
    keys = {key for key, shard in weight_map.items() if shard == name}
    if keys and keys == header.entries.keys() and len(keys) < len(weight_map):
        cause = f"The model is split into several files, and {index.name} lists this one as {shortened(str(name))}."
        raise CheckpointError(header.file.path, cause, _GET_SHARDS)


def _refuse_uncounted_part(header: Header) -> None:
    """Such parts are not joined, since nothing tells whether the last one is there."""
    modules = {key.partition(".")[0] for key in header.entries}
    for other in neighbouring_parts(header.file.path):
        try:
            keys = read_header(other).entries.keys()
        except CheckpointError:
            continue
        if keys.isdisjoint(header.entries) and any(key.partition(".")[0] in modules for key in keys):
            cause = f"The model is split into several files, and {shortened(other.name)} holds more of it."
            remedy = 'Name the files like "model-1-of-2" and "model-2-of-2", so that they load together.'
            raise CheckpointError(header.file.path, cause, remedy)


def _lists_a_file(index: Path) -> bool:
    """An index whose shards are all gone was left by another model. A damaged one gets the benefit of the doubt."""
    try:
        names = set(_weight_map(index, read_text_file(index)).values())
        return any(os.path.isfile(_shard_path(index, name)) for name in names)
    except CheckpointError:
        return True


def _has_model(folder: Path) -> bool:
    return any(file.suffix.lower() in (*MODEL_SUFFIXES, GGUF_SUFFIX) for file in folder.glob("*"))


def _pick_in(folder: Path) -> Path:
    models = _models_in(folder)
    first_shards = {model_name(model.name): model for model in reversed(models)}
    exported = [model for model in models if _EXPORT_NAME.fullmatch(model.name)]
    indexes = _indexes_in(folder)
    choices = list(filter(_lists_a_file, indexes)) or exported or sorted(first_shards.values()) or indexes
    choices = choices or [file for file in _files_in(folder) if file.suffix.lower() == GGUF_SUFFIX]
    if len(choices) == 1:
        return choices[0]
    if not choices and (parts := [part.name for part in sorted(folder.glob("*/")) if _has_model(part)]):
        kind = "is a whole pipeline" if any(folder.glob("*model_index.json")) else "holds no model itself"
        cause = f"This folder {kind}, with models in its subfolders {shortened(', '.join(parts))}."
        example = next((part for part in ("transformer", "unet") if part in parts), parts[0])
        raise CheckpointError(folder, cause, f"Name one of them, such as {folder / example}.")
    if not choices:
        raise CheckpointError(
            folder, "This folder holds no safetensors or GGUF file.", "Name the model's own file or folder."
        )
    cause = f"This folder holds several models: {shortened(', '.join(choice.name for choice in choices))}."
    raise CheckpointError(folder, cause, "Name one of them.")


def read_headers(path: Path) -> dict[Path, Header]:
    if os.path.isdir(path):
        path = _pick_in(path)
    if path.suffix.lower() == ".json":
        return _read_indexed(path, _weight_map(path, read_text_file(path)))
    return {path: read_gguf_header(path)} if is_gguf(path) else _read_file(path)


def fingerprint(path: str | os.PathLike[str]) -> str:
    """Changes whenever one of the model's files is written to or replaced."""
    picked = Path(path)
    name = ShardName.parse(picked.name)
    files = [picked, *(name.all_shards(picked.parent) if name else [])]
    for index in _indexes_in(picked.parent):
        with suppress(CheckpointError):  # Loading reports it, if it is this model's.
            names = set(_weight_map(index, read_text_file(index)).values())
            if picked.name in names or index == picked:
                files += [_shard_path(index, shard) for shard in sorted(names)]
    return hashlib.sha256(repr([FileStamp.at(file) for file in files]).encode()).hexdigest()
