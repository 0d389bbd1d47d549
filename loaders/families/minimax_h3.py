"""MiniMax H3."""

from .family import Family


def _gate_and_up(rows: int, _: int) -> tuple[int, ...]:
    return rows // 2, rows - rows // 2


MINIMAX_H3 = Family(
    "MiniMax H3",
    signatures=("video_patch_proj",),
    kept=("final_layer",),  # The model runs its output layers in float32.
    fused={"mlp.fc1": _gate_and_up},
)
