"""Rearranges the rows of packed weights without touching a code, so that each row keeps its own scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F

from .formats import PER_CHANNEL, PER_TENSOR, WHOLE
from .packed import PackedWeight
from .scheme import Scheme
from .swizzle import swizzle, unswizzle


def fused_scheme(parts: Sequence[Scheme]) -> Scheme | None:
    """The scheme of `concat_rows`, or None if no one layout holds these parts without loss."""
    if len({(part.format_name, part.codes, part.shape[1]) for part in parts}) != 1:
        return None
    if len(parts) == 1:
        return parts[0]
    *edges, rows = accumulate(part.shape[0] for part in parts)
    columns = math.gcd(*(part.block[1] for part in parts))  # WHOLE is 0, which leaves a gcd alone.
    if not parts[0].format.stores_float_scale and all(part.block == PER_TENSOR for part in parts):
        block = PER_TENSOR  # Its tensor-level scale is always 1.
    elif columns == WHOLE:
        block = PER_CHANNEL
    else:
        block = math.gcd(*edges, *(part.block[0] for part in parts)), columns
    full_precision = any(part.full_precision for part in parts)
    return replace(parts[0], shape=(rows, parts[0].shape[1]), block=block, full_precision=full_precision)


def _assemble(scheme: Scheme, pieces: list[tuple[PackedWeight, int, int]]) -> PackedWeight:
    """Each piece is a weight and a range of its rows."""
    codes, scales, groups = [], [], []
    device = pieces[0][0].qdata.device
    first_columns = torch.arange(0, scheme.shape[1], scheme.block_shape[1], device=device)
    for weight, start, stop in pieces:
        block_rows, block_columns = weight.scheme.block_shape
        codes.append(weight.qdata[start:stop])
        by_row = weight.scale[torch.arange(start, stop, device=device) // block_rows]
        scales.append(by_row[:, first_columns // block_columns])
        if weight.block_scale is not None:
            groups.append(unswizzle(weight.block_scale)[start:stop])
    qdata = torch.cat(codes)
    if padding := -scheme.shape[0] % scheme.format.group:
        qdata = F.pad(qdata, (0, 0, 0, padding))
    scale = torch.cat(scales)[:: scheme.block_shape[0]].clone(memory_format=torch.contiguous_format)
    block_scale = swizzle(torch.cat(groups)).contiguous() if groups else None
    # The parts share one input, and the largest static scale clips none of it.
    inputs = [weight.input_scale for weight, _, _ in pieces if weight.input_scale is not None]
    return PackedWeight(scheme, qdata, scale, block_scale, torch.stack(inputs).max() if inputs else None)


def concat_rows(parts: Sequence[PackedWeight]) -> PackedWeight:
    """One weight that gives the parts' outputs side by side, as a fused q, k and v does."""
    scheme = fused_scheme([part.scheme for part in parts])
    if scheme is None:
        kinds = ", ".join(f"{p.scheme.variant} {p.scheme.codes} {list(p.scheme.shape)}" for p in parts)
        raise ValueError(f"These weights cannot share a layout: {kinds}.")
    return _assemble(scheme, [(part, 0, part.scheme.shape[0]) for part in parts])


def rows_scheme(scheme: Scheme, runs: Sequence[range]) -> Scheme:
    """The scheme of `take_rows`."""
    rows, columns = scheme.block
    edges = [run.start for run in runs] + [run.stop for run in runs[:-1]]
    if rows != WHOLE and any(edge % rows for edge in edges):
        rows = 1
    return replace(scheme, shape=(sum(map(len, runs)), scheme.shape[1]), block=(rows, columns))


def take_rows(weight: PackedWeight, runs: Sequence[range]) -> PackedWeight:
    """These runs of rows, one after the other, such as the q of a fused q, k and v."""
    return _assemble(rows_scheme(weight.scheme, runs), [(weight, run.start, run.stop) for run in runs])
