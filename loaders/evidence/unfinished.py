"""Tells a download that was given its full size and never filled in from a model whose layers are really zero.

A model's zeros fill whole rows or columns, or recur all over a pruned weight, and its codes are zero wherever its
scales are. A download's zeros begin and end anywhere.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby

import torch

from ..checkpoint import Notice
from ..errors import CheckpointError, list_briefly
from ..files.header import Entry
from ..files.held import HeldFile
from ..files.model_files import ModelFiles
from ..stored.layer import StoredFile, StoredLayer

_UNFINISHED = "The download is unfinished: the file has its full size, but {} holds zeros where data should be."
_FINISH = "Let the download finish, or delete the file and download it again."
_SHORTEST_ROW = 16  # A convolution's last axes are shorter, and count as part of one row.
_LONGEST_ROW_BYTES = 1 << 20
_SAMPLE = 256
_CHANCE = 1e-9  # How unlikely zeros must be, given their share in the values nearby, to count as no chance.
_LEAST_ZERO_SHARE, _MOST_ZERO_SHARE = 1 / 64, 3 / 4
_FEWEST_VALUES = 4  # Different ones, in a stretch of a trained row.
_BOUNDARY_SLACK = 16  # The values beside a zero tensor may begin or end with some zero bytes.
# Layers that start at zero, so that adding them leaves a model as it was.
_STARTS_AT_ZERO = re.compile(r"zero|controlnet|(before|after)_proj")
_MOST_SCALE_PADDING = 2048  # In bytes that lie together.
_PRUNING_ROWS, _PRUNING_COLUMNS = 64, 4096  # A sample of a weight, to see whether it was pruned in blocks.
_MOST_ZERO_WEIGHTS = 3  # An untrained model's last layers may be zero. More in a row are a missing piece.
_ONE_VALUE = re.compile(rb"(.)\1{15}", re.DOTALL)
_WINDOW = 128  # No trained weight has this many zero bytes in a row by chance.
_USUAL_PROBES = 2048
_WIDEST_STRIDE = 8 << 20  # Downloaders fetch a large file in pieces of about this size, or larger.
_MOST_HOLES = 256
_READ_WHOLE = 8 << 20  # Up to this size, one read is quicker than the probes.


def _probe_stride(model_bytes: int) -> int:
    return min(max(model_bytes // _USUAL_PROBES, _WINDOW), _WIDEST_STRIDE)


def _zero_test(file: HeldFile) -> Callable[[int], bool]:
    """Whether the window at a position is all zeros."""
    if file.stamp.size <= _READ_WHOLE:
        content = file.read(0, file.stamp.size)
        return lambda position: content.count(0, position, position + _WINDOW) == _WINDOW
    return lambda position: file.read(position, _WINDOW).count(0) == _WINDOW


def _outermost(is_zero: Callable[[int], bool], zero: int, data: int) -> int:
    """The window of zeros that is nearest to `data`, by bisection."""
    while abs(zero - data) > 1:
        middle = (zero + data) // 2
        if is_zero(middle):
            zero = middle
        else:
            data = middle
    return zero


def _find_zero_runs(file: HeldFile, data_start: int, stride: int) -> list[range]:
    """The long runs of zero bytes, from a few thousand short reads. Each run's ends are exact.

    Between them, only the probes are known to be zero.
    """
    last = file.stamp.size - _WINDOW
    if last < data_start:
        return []
    holes = [hole for hole in file.holes(_MOST_HOLES) if data_start <= hole <= last]
    probes = sorted({*range(data_start, last, stride), *holes, last})
    is_zero, runs = _zero_test(file), []
    for all_zero, group in groupby(range(len(probes)), key=lambda index: is_zero(probes[index])):
        indexes = list(group)
        if not all_zero:
            continue
        start, end = probes[indexes[0]], probes[indexes[-1]]
        if start > data_start:
            start = _outermost(is_zero, start, probes[indexes[0] - 1])
        if end < last:
            end = _outermost(is_zero, end, probes[indexes[-1] + 1])
        runs.append(range(start, end + _WINDOW))
    return runs


def _row_bytes(entry: Entry) -> int:
    length = 1
    for size in reversed(entry.shape[1:]):
        length *= size
        if length >= _SHORTEST_ROW:
            break
    return length * entry.dtype.itemsize


def _values(data: bytearray, itemsize: int) -> list[bytes]:
    return [bytes(data[start : start + itemsize]) for start in range(0, len(data), itemsize)]


def _zero_share(values: list[bytes]) -> float:
    return sum(not any(value) for value in values) / len(values)


def _is_torn(file: HeldFile, entry: Entry, edge: int, zeros_follow: bool, spans_tensors: bool) -> bool:
    """Whether zeros cut into a row that is full up to here, at columns that the row beside it fills.

    A few values may be the last survivors of a pruned row. They count only if the run `spans_tensors`.
    """
    row, itemsize = _row_bytes(entry), entry.dtype.itemsize
    inside = edge - entry.offset
    if len(entry.shape) < 2 or row > _LONGEST_ROW_BYTES or inside > entry.nbytes:  # GGUF pads between tensors.
        return False
    inside += -inside % itemsize if zeros_follow else -(inside % itemsize)
    edge = entry.offset + inside
    # Both sides are read away from the edge, so that one case serves for either direction.
    if zeros_follow:
        data = file.read(edge - min(row, inside), min(row, inside))[::-1]
        zeros = file.read(edge, min(2 * row, file.stamp.size - edge))
        cut = -inside % row
    else:
        data = file.read(edge, min(row, entry.nbytes - inside))
        zeros = file.read(max(0, edge - 2 * row), min(2 * row, edge))
        cut = inside % row
    if not cut or any(zeros) or len(data) < _SHORTEST_ROW * itemsize:
        return False
    own = _values(data[: _SAMPLE * itemsize], itemsize)
    if not spans_tensors or row - cut > _SHORTEST_ROW * itemsize:
        own = own[: (row - cut) // itemsize]
    if len(set(own)) < _FEWEST_VALUES:  # Such as the cosines of position 0.
        return False
    # The same columns of the next row with data. In the first or last row there is none, and its own values serve.
    neighbours = _values(data[row - cut :][-_SAMPLE * itemsize :], itemsize) if len(data) == row else own
    # A short stretch of the row may be full by chance, so it counts as holding one zero more.
    share = max(_zero_share(neighbours), _zero_share([*own, b""]), _LEAST_ZERO_SHARE)
    return share < _MOST_ZERO_SHARE and share ** min(cut // itemsize, _SAMPLE) < _CHANCE


def _is_pruned(file: HeldFile, entry: Entry, run: range) -> bool:
    """Whether rows away from this run have gaps of their own, in columns that other rows fill."""
    row, itemsize = _row_bytes(entry), entry.dtype.itemsize
    starts = range(entry.offset, entry.offset + entry.nbytes, row)
    starts_outside = [start for start in starts if start + row <= run.start or start >= run.stop]
    sampled = starts_outside[:: -(-len(starts_outside) // _PRUNING_ROWS) or 1]
    if not sampled:
        return False
    data = bytearray().join(file.read(start, min(row, _PRUNING_COLUMNS * itemsize)) for start in sampled)
    filled = torch.frombuffer(data, dtype=torch.uint8).view(len(sampled), -1, itemsize).bool().any(2)
    filled = filled[filled.any(1)][:, filled.any(0)]
    if filled.shape[1] < _SHORTEST_ROW:
        return False
    has_gap = (~filled).unfold(1, _SHORTEST_ROW, 1).all(2).any(1)
    return int(has_gap.sum()) >= 2  # One such row may be the edge of another piece that is missing.


def _overlap(entry: Entry, run: range) -> range:
    """In bytes from the tensor's start."""
    return range(max(run.start - entry.offset, 0), min(run.stop - entry.offset, entry.nbytes))


def _fills_whole_tensors(entries: list[Entry], run: range) -> bool:
    boundaries = [position for entry in entries for position in (entry.offset, entry.offset + entry.nbytes)]
    return all(any(abs(edge - each) <= _BOUNDARY_SLACK for each in boundaries) for edge in (run.start, run.stop))


def _reads_zero(files: ModelFiles, entry: Entry, part: range) -> bool:
    size = min(len(part), _SAMPLE)
    starts = (part.start, (part.start + part.stop - size) // 2, part.stop - size)
    return not any(any(files.read_bytes(entry, size, start)) for start in starts)


def _is_lost_scale(files: ModelFiles, scale: Entry, codes: Entry, part: range) -> bool:
    """Whether zero scales stand over real codes. Those of a zero weight are all zero, or all the code for 0 / 0."""
    if len(codes.shape) < 2 or not codes.numel or not _reads_zero(files, scale, part):
        return False
    rows, row_bytes = codes.shape[0], codes.nbytes // codes.shape[0]
    first, last = 0, rows - 1
    if len(part) < scale.nbytes:
        if len(part) <= _MOST_SCALE_PADDING or scale.shape[0] < rows:
            return False
        scale_row = scale.nbytes // scale.shape[0]
        first, last = -(-part.start // scale_row), min(part.stop // scale_row, rows) - 1
    if first > last:
        return False
    for row in (first, (first + last) // 2, last):
        # Its end may be padding.
        sample = files.read_bytes(codes, min(max(row_bytes * 3 // 4, 16), _LONGEST_ROW_BYTES), row * row_bytes)
        if len(set(sample)) < 8 or _ONE_VALUE.search(sample):
            return False
    return True


class _ZeroCheck:
    def __init__(self, source: StoredFile, layers: Iterable[StoredLayer]) -> None:
        self.files = source.files
        self.codes_under: dict[str, Entry] = {}  # By the key of each scale.
        self.weights: set[str] = set()
        for layer in layers:
            if (codes := layer.codes) is not None:
                self.weights.add(codes.key)
                scales = (layer.parts.get(key) for key in source.vocabulary.scale_keys)
                self.codes_under.update({scale.key: codes for scale in scales if scale is not None})

    def find_damage(self, file: HeldFile, entries: list[Entry], run: range) -> Entry | None:
        """A tensor that cannot have been written with these zeros."""
        for entry, edge, zeros_follow in ((entries[0], run.start, True), (entries[-1], run.stop, False)):
            # Swizzled scales have no rows, and padding among them.
            has_rows = "scale" not in entry.key.rpartition(".")[2]
            is_torn = has_rows and _is_torn(file, entry, edge, zeros_follow, spans_tensors=len(entries) > 1)
            if is_torn and not _is_pruned(file, entry, run):
                return entry
        for entry in entries:
            codes = self.codes_under.get(entry.key)
            if codes is not None and _is_lost_scale(self.files, entry, codes, _overlap(entry, run)):
                return entry
        return None

    def find_suspects(self, file: HeldFile, entries: list[Entry], run: range) -> list[str]:
        """The weights in a run that proves nothing, if a model is unlikely to have so many zeros together."""
        ends_file = run.stop == file.stamp.size
        if _fills_whole_tensors(entries, run) and not ends_file:
            return []
        weights = [entry for entry in entries if entry.key in self.weights and len(entry.shape) > 1]
        parts = {entry: _overlap(entry, run) for entry in weights if not _STARTS_AT_ZERO.search(entry.key)}
        zeroed = [entry for entry, part in parts.items() if 4 * len(part) >= entry.nbytes]
        zeroed = [entry for entry in zeroed if _reads_zero(self.files, entry, parts[entry])]
        is_partial = any(len(parts[entry]) < entry.nbytes for entry in zeroed)
        signs = len(zeroed) + int(is_partial) + int(ends_file)
        return [entry.key for entry in zeroed] if signs >= 3 else []


def _zeroed_tensors(files: ModelFiles) -> Iterator[tuple[HeldFile, list[Entry], range]]:
    """Each long run of zeros, with its file and the tensors that it touches."""
    by_file: dict[HeldFile, list[Entry]] = {}
    for entry in sorted(files.entries.values(), key=lambda entry: entry.offset):
        if entry.nbytes:
            by_file.setdefault(files.held[entry.file], []).append(entry)
    for file, entries in by_file.items():
        offsets = [entry.offset for entry in entries]
        for run in _find_zero_runs(file, offsets[0], _probe_stride(files.file_bytes)):
            yield file, entries[bisect_right(offsets, run.start) - 1 : bisect_right(offsets, run.stop - 1)], run


def refuse_unfinished_lora(files: ModelFiles, down_keys: Collection[str]) -> None:
    """An untrained or fused `up` has zeros of its own, and a layer that was switched off has them in whole tensors.

    But a `down` starts out random, so zeros that cover one and also begin or end inside a tensor are damage.
    """
    for file, covered, run in _zeroed_tensors(files):
        downs = [entry for entry in covered if entry.key in down_keys and len(_overlap(entry, run)) == entry.nbytes]
        edges = ((covered[0], run.start, True), (covered[-1], run.stop, False))
        is_torn = any(_is_torn(file, *edge, len(covered) > 1) and not _is_pruned(file, edge[0], run) for edge in edges)
        if is_torn or (downs and not _fills_whole_tensors(covered, run)):
            raise CheckpointError(file.path, _UNFINISHED.format(list_briefly([each.key for each in covered])), _FINISH)


def refuse_unfinished(source: StoredFile, layers: Iterable[StoredLayer], is_strict: bool = False) -> None:
    """`is_strict` also refuses several suspect weights. It is for GGUF, in which nobody saves an untrained model."""
    files, check = source.files, _ZeroCheck(source, layers)
    suspects = []
    for file, covered, run in _zeroed_tensors(files):
        if damaged := check.find_damage(file, covered, run):
            name, suffix = source.vocabulary.split(damaged.key)
            raise CheckpointError(file.path, _UNFINISHED.format(f"this layer's {suffix}"), _FINISH, name or suffix)
        zeroed = check.find_suspects(file, covered, run)
        if len(zeroed) > _MOST_ZERO_WEIGHTS:
            raise CheckpointError(file.path, _UNFINISHED.format(list_briefly(zeroed)), _FINISH)
        suspects += zeroed
    if len(suspects) > 1 and is_strict:
        raise CheckpointError(files.path, _UNFINISHED.format(list_briefly(suspects)), _FINISH)
    if suspects:
        message = f"{list_briefly(suspects)}: long runs of zeros, as in an unfinished download."
        source.warnings.append(Notice(message, "If the result is wrong, delete the file and download it again."))
