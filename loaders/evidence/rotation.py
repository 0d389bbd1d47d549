"""Whether weights were rotated before they were quantized, where no marker or config says.

A rotation mixes each run of columns, which brings a row's values close to a normal distribution. Trained weights are
not normal. So of all the bases that a producer may have used, the weights' own has the kurtosis farthest from 3.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

import torch

from ..errors import CheckpointError
from ..files.header import Entry
from ..stored.layer import StoredFile

SAMPLE_ROWS = 128

_SAMPLE_COLUMNS = 1024
_MOST_LAYERS = 8
_SYLVESTER = ((1, 1), (1, -1))
_REGULAR = ((1, 1, 1, -1), (1, 1, -1, 1), (1, -1, 1, 1), (-1, 1, 1, 1))  # ConvRot's.
# Each is a Kronecker power of one of those two.
_ROTATIONS = [*((_SYLVESTER, power) for power in range(2, 9)), *((_REGULAR, power) for power in range(1, 5))]
# In standard errors. The best of many rotations leads by chance more often than the stored basis does.
_PLAIN_LEAD, _ROTATED_LEAD = 4.0, 8.0
_MOST_AFTER_ROTATION = 0.75  # A kurtosis that is farther from 3 is not the work of a rotation.

_Layer = TypeVar("_Layer")


@cache
def _hadamard(base: tuple[tuple[int, ...], ...], power: int) -> torch.Tensor:
    """Symmetric and orthogonal, and so its own inverse."""
    matrix = torch.ones((1, 1), dtype=torch.float32, device="cpu")
    for _ in range(power):
        matrix = torch.kron(matrix, matrix.new_tensor(base) / math.sqrt(len(base)))
    return matrix


def _excess_kurtosis(rows: torch.Tensor) -> float:
    """|mean(x^4) - 3K / (K + 2)| for rows [N, K] with a mean square of 1. Normal values give 0."""
    columns = rows.shape[1]
    return abs(float(rows.square().square().mean()) - 3 * columns / (columns + 2))


def _layer_is_rotated(values: torch.Tensor) -> bool | None:
    rows = values[:SAMPLE_ROWS, :_SAMPLE_COLUMNS].float()
    rows = rows / rows.square().mean(1, keepdim=True).sqrt()
    rows = rows[rows.isfinite().all(1)]
    sizes = [_hadamard(base, power) for base, power in _ROTATIONS if rows.shape[1] % len(base) ** power == 0]
    if not len(rows) or not sizes:
        return None
    stored = _excess_kurtosis(rows)
    rotated = max(_excess_kurtosis((rows.unflatten(1, (-1, len(each))) @ each).flatten(1)) for each in sizes)
    copies = float((rows @ rows.T / rows.shape[1]).pow(4).sum(1).mean())  # Rows that are alike count once.
    error = math.sqrt(24 * copies / rows.numel())
    if stored - rotated > _PLAIN_LEAD * error:
        return False
    if rotated - stored > _ROTATED_LEAD * error and stored < _MOST_AFTER_ROTATION:
        return True
    return None


def is_rotated(layers: Sequence[_Layer], first_rows: Callable[[_Layer], torch.Tensor]) -> bool | None:
    """What most of a few layers show. None if they show nothing, as random weights do."""
    spread = layers[:: -(-len(layers) // _MOST_LAYERS) or 1]
    votes = [_layer_is_rotated(first_rows(layer)) for layer in spread]
    if votes.count(True) == votes.count(False):
        return None
    return votes.count(True) > votes.count(False)


def refuse_lost_rotation(weights: list[Entry], source: StoredFile) -> None:
    """For INT8 codes [N, K] whose declaration, if they have one, is silent on a rotation. Tools drop such fields."""

    def first_rows(codes: Entry) -> torch.Tensor:
        return source.files.sample(codes, SAMPLE_ROWS * codes.shape[1]).view(torch.int8).view(-1, codes.shape[1])

    if is_rotated([codes for codes in weights if codes.numel], first_rows):
        cause = "A sample shows that its INT8 weights were rotated, and the marker that says how is missing."
        raise CheckpointError(source.files.path, cause, "Get the original file, or use another version of the model.")
    if weights:
        source.evidence.append(f"Nothing declares a rotation for {len(weights)} INT8 layers, and no sample shows one.")
