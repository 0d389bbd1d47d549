"""The choices of the `quantize` option that are not simply the name of one of our formats. Imports nothing."""

MIXED = "mixed"
PER_PART = "fp8w8a8-pt"
INT8 = "int8-convrot"
_ALIASES = {"vllm-fp8w8a8-pt": PER_PART}


def full_name(format: str) -> str:
    return _ALIASES.get(format, format)
