"""The order in which Blackwell's tensor cores read block scales.

The grid is zero-padded to 128 rows by 4 columns and cut into 512-byte tiles. Within a tile, entry (r, c) sits at
16 * (r % 32) + 4 * (r // 32) + c. The tensor keeps the padded 2-D shape, so each 128 rows are a contiguous slice.
"""

import torch
from comfy_kitchen.float_utils import from_blocked, roundup, to_blocked

TILE_ROWS = 128
TILE_COLUMNS = 4


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return roundup(rows, TILE_ROWS), roundup(columns, TILE_COLUMNS)


def swizzle(grid: torch.Tensor) -> torch.Tensor:
    return to_blocked(grid.contiguous(), flatten=False)


def unswizzle(swizzled: torch.Tensor) -> torch.Tensor:
    """The grid in row order, padding included."""
    return from_blocked(swizzled, *swizzled.shape)


def joined_columns(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Two swizzled grids side by side, padding included. A band of 128 rows holds its tiles in column order."""
    bands = len(left) // TILE_ROWS
    return torch.cat([left.view(bands, -1), right.view(bands, -1)], dim=1).view(len(left), -1)
