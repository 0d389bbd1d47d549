"""The order in which Blackwell's tensor cores read block scales.

The grid is zero-padded to 128 rows by 4 columns and cut into 512-byte tiles. Within a tile, entry (r, c) sits at
16 * (r % 32) + 4 * (r // 32) + c. The tensor keeps the padded 2-D shape, so each 128 rows are a contiguous slice.
"""

import torch
import torch.nn.functional as F

TILE_ROWS = 128
TILE_COLUMNS = 4


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, TILE_ROWS), round_up(columns, TILE_COLUMNS)


def swizzle(grid: torch.Tensor) -> torch.Tensor:
    rows, columns = swizzled_shape(*grid.shape)
    padded = F.pad(grid, (0, columns - grid.shape[1], 0, rows - grid.shape[0]))
    tiles = padded.reshape(rows // TILE_ROWS, 4, 32, columns // TILE_COLUMNS, TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(rows, columns)


def unswizzle(swizzled: torch.Tensor) -> torch.Tensor:
    """The grid in row order, padding included."""
    rows, columns = swizzled.shape
    tiles = swizzled.reshape(rows // TILE_ROWS, columns // TILE_COLUMNS, 32, 4, TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(rows, columns)


def joined_columns(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Two swizzled grids side by side, padding included. A band of 128 rows holds its tiles in column order."""
    bands = len(left) // TILE_ROWS
    return torch.cat([left.view(bands, -1), right.view(bands, -1)], dim=1).view(len(left), -1)
