"""The choices of the `quantize` option that are not simply a format's name. Imports nothing."""

MIXED = "mixed"
PER_PART = "fp8w8a8-pt"
_ALIASES = {"vllm-fp8w8a8-pt": PER_PART}


def full_name(format: str) -> str:
    return _ALIASES.get(format, format)
