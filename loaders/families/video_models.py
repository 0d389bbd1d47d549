"""Transformers for video, other than Wan and HunyuanVideo."""

from .family import Family

LTX = Family(
    "LTX",
    signatures=("patchify_proj", "to_gate_logits"),
    kept=("to_gate_logits",),  # One row gates a whole attention head, and the layer weighs next to nothing.
    sensitive=(r"\w*embeddings_connector",),  # Every block reads the prompt through these.
)


def _gate_and_up(rows: int, _: int) -> tuple[int, ...]:
    return rows // 2, rows - rows // 2


MINIMAX_H3 = Family(
    "MiniMax H3",
    signatures=("video_patch_proj",),
    kept=("final_layer",),  # The model runs its output layers in float32.
    fused={"mlp.fc1": _gate_and_up},
)


COSMOS = Family("Cosmos", signatures=("blocks.#.mlp.layer1",), prefixes=("net.",))
