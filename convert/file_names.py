"""Names that a model's file cannot have. Imports nothing heavy, since the nodes use it as ComfyUI starts."""

import re

_DEVICE = re.compile(r"(?:con|prn|aux|nul|conin\$|conout\$|(?:com|lpt)[\d¹²³]) *(?:\..*)?", re.IGNORECASE)
_SHARD = re.compile(r"[-_. ]?(?<!\d)\d+[-_]of[-_](\d+)", re.IGNORECASE)


def refuse_windows_name(name: str) -> None:
    """For one file or folder. Windows takes some names for devices, whatever follows their first dot."""
    if _DEVICE.fullmatch(name) or name.endswith((".", " ")):
        raise ValueError(f"Windows allows no file or folder named {name!r}. Choose another name.")


def is_shard_name(name: str) -> bool:
    return any(count.lstrip("0") not in ("", "1") for count in _SHARD.findall(name))


def without_shard_number(stem: str) -> str:
    return _SHARD.sub("", stem)
