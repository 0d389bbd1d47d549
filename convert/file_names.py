"""Names that a model's file cannot have. Imports nothing heavy, since the nodes use it as ComfyUI starts."""

import re

from ..loaders.files.shard_names import ShardName

_DEVICE = re.compile(r"(?:con|prn|aux|nul|conin\$|conout\$|(?:com|lpt)[\d¹²³]) *(?:\..*)?", re.IGNORECASE)


def refuse_windows_name(name: str) -> None:
    """For one file or folder. Windows takes some names for devices, whatever follows their first dot."""
    if _DEVICE.fullmatch(name) or name.endswith((".", " ")):
        raise ValueError(f"Windows allows no file or folder named {name!r}. Choose another name.")


def is_shard_name(name: str) -> bool:
    shard = ShardName.parse(name)
    return shard is not None and int(shard.total) > 1
