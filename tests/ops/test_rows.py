from dataclasses import replace
from functools import partial

import pytest
import torch

from quantloader.loaders.reading.reader import read_checkpoint
from quantloader.ops.decode import decode
from quantloader.ops.rows import concat_rows, take_rows
from support import dialect_writers, reference
from support.reading import randn, saved

WRITERS = reference.WRITERS | {"e5m2": partial(dialect_writers.fp8, codes=torch.float8_e5m2)}


def parts_of(folder, formats, heights):
    """Parts of very different sizes, so that one part's scale on another's rows shows."""
    parts, values = [], []
    for index, (format, rows) in enumerate(zip(formats, heights, strict=True)):
        stored, value = WRITERS[format](randn(rows, 192, seed=index) * 10**index)
        (folder / str(index)).mkdir()
        weight = read_checkpoint(saved(folder / str(index), a=stored)).layers["a"].load()
        scheme = replace(weight.scheme, shape=(rows, 192))
        parts.append(replace(weight, scheme=scheme, input_scale=torch.tensor(1.0 + index % 2)))
        values.append(value)
    return parts, torch.cat(values)


@pytest.mark.parametrize("heights", [(256, 128, 384), (200, 72, 131)])
@pytest.mark.parametrize(
    "formats", [*([format] * 3 for format in reference.WRITERS), ["fp8-tile", "fp8-tensor", "fp8-block"]], ids="+".join
)
def test_each_part_keeps_its_values(tmp_path, formats, heights):
    parts, expected = parts_of(tmp_path, formats, heights)
    fused = concat_rows(parts)
    torch.testing.assert_close(decode(fused, torch.float32), expected, rtol=1e-6, atol=0)
    assert fused.input_scale == 2 and fused.scale.shape == fused.scheme.grid


def test_aligned_tiles_stay_tiles(tmp_path):
    assert concat_rows(parts_of(tmp_path, ["fp8-tile"] * 2, (256, 384))[0]).scheme.block == (128, 128)


@pytest.mark.parametrize("other", ["nvfp4", "mxfp8", "e5m2"])
def test_parts_that_cannot_share_a_layout_are_refused(tmp_path, other):
    with pytest.raises(ValueError, match="cannot share"):
        concat_rows(parts_of(tmp_path, ["fp8-tensor", other], (32, 32))[0])


@pytest.mark.parametrize("rows", [512, 200])
@pytest.mark.parametrize("format", reference.WRITERS)
def test_swapping_halves(tmp_path, format, rows):
    (weight,), value = parts_of(tmp_path, [format], [rows])
    swapped = take_rows(weight, [range(rows // 2, rows), range(rows // 2)])
    torch.testing.assert_close(decode(swapped, torch.float32), torch.cat(value.chunk(2)[::-1]), rtol=1e-6, atol=0)
    assert swapped.scheme == weight.scheme or (format, rows) == ("fp8-tile", 200)
