"""The `quantization_config` of Hugging Face exports, from the header or from a `config.json` beside the file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import CheckpointError
from .header import ASK_AUTHOR, parse_json
from .model_files import ModelFiles
from .shards import owns_folder, read_text_file

CONFIG_KEY = "quantization_config"
LAYER_TABLE_KEY = "_quantization_metadata"
MODELOPT = "NVIDIA ModelOpt"
COMPRESSED_TENSORS = "compressed-tensors"
DEEPSEEK = "DeepSeek or transformers"

_SIZE = re.compile(r"([1-9][0-9]{0,8})(\.0)?")
_SIDECARS = ("config.json", "hf_quant_config.json", "quantization_config.json")
_ORDER_SETTINGS = ("scale_layout", "checkpoint_weight_scale_layout")  # FastVideo's and SGLang's.
_ORDERS = {"128x4": True, "swizzled": True, "linear": False}
_METHODS = {"compressed-tensors": COMPRESSED_TENSORS, "compressed_tensors": COMPRESSED_TENSORS, "fp8": DEEPSEEK}


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _tile(value: Any) -> tuple[int, int] | None:
    """From [128, 128], with the numbers in any spelling, or from the "128x128" of older compressed-tensors."""
    sizes = value.split("x") if isinstance(value, str) else value
    matches = [_SIZE.fullmatch(str(size)) for size in sizes] if isinstance(sizes, list) else []
    numbers = [int(match[1]) for match in matches if match]
    return (numbers[0], numbers[1]) if len(numbers) == len(matches) == 2 else None


@dataclass(frozen=True)
class QuantizationConfig:
    fields: dict[str, Any]
    place: str  # For people: "the header" or the sidecar's name.

    @property
    def in_header(self) -> bool:
        return self.place not in _SIDECARS

    @property
    def method(self) -> str:
        return str(self.fields.get("quant_method") or "").lower()

    @property
    def settings(self) -> Iterator[tuple[str, Any]]:
        """Its own, and those that its groups have for the weights."""
        yield from self.fields.items()
        for group in self._groups:
            yield from group.items()
            yield from _table(group.get("weights")).items()

    @cached_property
    def producer(self) -> str:
        if self.method.startswith("modelopt") or _table(self.fields.get("producer")).get("name") == "modelopt":
            return MODELOPT
        return _METHODS.get(self.method, "")

    @cached_property
    def _groups(self) -> list[dict[str, Any]]:
        return [_table(group) for group in _table(self.fields.get("config_groups")).values()]

    @cached_property
    def _sizes(self) -> list[tuple[Any, Any]]:
        declared = [(self.fields.get("weight_block_size"), None)]
        for group in self._groups:
            weights = _table(group.get("weights"))
            if weights.get("num_bits") != 4:
                width = weights.get("group_size")
                by_row = [1, width] if width not in (None, -1) else None  # -1 stands for the whole row.
                declared.append((weights.get("block_structure") or by_row, group.get("targets")))
        return [(size, targets) for size, targets in declared if size]

    @cached_property
    def tiles(self) -> list[tuple[tuple[int, int], list[str]]]:
        """Each declared tile size, with the layer names or patterns that it is for."""
        return [
            (tile, [str(target) for target in targets] if isinstance(targets, list) else [])
            for size, targets in self._sizes
            if (tile := _tile(size))
        ]

    @property
    def has_damaged_tiles(self) -> bool:
        return len(self.tiles) < len(self._sizes)

    def covers(self, bits: set[int]) -> bool:
        """Whether it provides for weights of all these widths. One that names no width provides for any."""
        declared = [width for group in self._groups if (width := _table(group.get("weights")).get("num_bits"))]
        algorithm = str(self.fields.get("quant_algo"))
        if not declared and "FP" in algorithm:
            declared = [4 if "FP4" in algorithm else 8]
        return not declared or all(width in declared for width in bits)


class Sidecar:
    """Finds the config that belongs to a checkpoint. `bits` are the widths of the file's scaled weights."""

    def __init__(self, files: ModelFiles) -> None:
        self.bits: set[int] = set()
        self.remark = ""  # Why a sidecar that is there was not used.
        self.heeded: set[str] = set()  # The settings that a dialect has acted on.
        self._checkpoint = files
        self._fault: CheckpointError | None = None

    def _from_layer_table(self) -> QuantizationConfig | None:
        """SGLang puts a config where ComfyUI has its table of layers."""
        text = self._checkpoint.metadata.get(LAYER_TABLE_KEY, "")
        if '"quant_method"' not in text:
            return None
        fields = _table(parse_json(text, self._checkpoint.path, f"The header's {LAYER_TABLE_KEY}"))
        return QuantizationConfig(fields, "the header") if "quant_method" in fields and "layers" not in fields else None

    def _from_header(self) -> QuantizationConfig | None:
        path, text = self._checkpoint.path, self._checkpoint.metadata.get(CONFIG_KEY)
        if text is None:
            return self._from_layer_table()
        fields = parse_json(text, path, f"The header's {CONFIG_KEY}")
        if not isinstance(fields, dict):
            raise CheckpointError(path, f"The header's {CONFIG_KEY} is not a JSON object.", ASK_AUTHOR)
        return QuantizationConfig(fields, "the header")

    @cached_property
    def _contents(self) -> dict[str, dict[str, Any]]:
        """Of the sidecars in the folder, by name, up to the first that cannot be read."""
        contents = {}
        for name in _SIDECARS:
            path = self._checkpoint.files[0].with_name(name)
            if not os.path.isfile(path):
                continue
            try:
                contents[name] = _table(parse_json(read_text_file(path), path, "It"))
            except CheckpointError as error:
                self._fault = CheckpointError(path, error.cause, "The model needs it: download it again.")
                break
        return contents

    @property
    def model_config(self) -> dict[str, Any]:
        """All of the file's own config.json."""
        content = self._contents.get("config.json")
        return content if content and owns_folder(self._checkpoint.files) else {}

    @cached_property
    def nearby(self) -> QuantizationConfig | None:
        """The config in the folder, whosever it is."""
        for name, content in self._contents.items():
            if "quantization" in content and "producer" in content:
                return QuantizationConfig(_table(content["quantization"]) | {"producer": content["producer"]}, name)
            if fields := _table(content.get(CONFIG_KEY) or content.get("compression_config")):
                return QuantizationConfig(fields, name)
            if name.startswith(CONFIG_KEY) and content:
                return QuantizationConfig(content, name)
        if self._fault is not None:
            self.remark = f"{os.path.basename(self._fault.path)} is not used, since it cannot be read."
        return None

    @cached_property
    def config(self) -> QuantizationConfig | None:
        if config := self._from_header():
            return config
        if self.nearby is None:
            return None
        if not owns_folder(self._checkpoint.files):
            self.remark = (
                f"{self.nearby.place} is not taken for this file's, since the folder is shared with other models."
            )
        elif not self.nearby.covers(self.bits):
            self.remark = f"{self.nearby.place} is not used, since it describes other formats than this file holds."
        return None if self.remark else self.nearby

    def needed(self) -> QuantizationConfig | None:
        """`config`, for a decision that the tensors leave open. Only then is a damaged sidecar an error."""
        if self.config is None and self._fault is not None and owns_folder(self._checkpoint.files):
            raise self._fault
        return self.config

    def names(self, producer: str) -> bool:
        return self.config is not None and self.config.producer == producer

    @property
    def method(self) -> str:
        return "" if self.config is None else self.config.method

    def heed(self, setting: str) -> Any:
        """A setting's value, for a dialect that will act on it."""
        self.heeded.add(setting)
        return None if self.config is None else self.config.fields.get(setting)

    def declared_order(self) -> bool | None:
        """Whether the config says that block scales are swizzled. An order of another name stays unheeded."""
        for setting in _ORDER_SETTINGS:
            if self.config is not None and str(self.config.fields.get(setting)) in _ORDERS:
                return _ORDERS[self.heed(setting)]
        return None
