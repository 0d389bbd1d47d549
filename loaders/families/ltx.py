"""LTX-Video and LTX-2."""

from .family import Family

LTX = Family(
    "LTX",
    signatures=("patchify_proj", "to_gate_logits"),
    kept=("to_gate_logits",),  # One row gates a whole attention head, and the layer weighs next to nothing.
    sensitive=(r"\w*embeddings_connector",),  # Every block reads the prompt through these.
)
