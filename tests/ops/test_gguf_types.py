"""GGUF's types against the `gguf` package's decoder: our decoders, rows, merges, and the kernels that they get."""

import pytest
import torch

from quantloader.ops import cpu
from quantloader.ops.decode import decode, decode_rows
from quantloader.ops.dispatch import packed_linear
from quantloader.ops.kernels.backend import EAGER, TRITON, load_backend
from quantloader.ops.kernels.call import Call
from quantloader.ops.kernels.int8 import hadamard
from quantloader.ops.rows import concat_rows, take_rows
from quantloader.ops.select.check import sample_branch
from quantloader.ops.tensor.layout import merge_into
from support.emulator import B200, H100, RTX_20, RTX_30, RTX_40, RTX_50, emulate
from support.gguf_files import TYPES, packed, quantized, random_blocks, true_values
from support.reference import relative_error

CPU = torch.device("cpu")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
each_type = pytest.mark.parametrize("type_name", TYPES)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_layer(type_name, rows=37):
    """Where the type allows it, a row ends inside a tile."""
    columns = 768 if type_name.endswith(("_K", "_XS")) else 320
    qdata = random_blocks(type_name, (rows, columns))
    return packed(qdata, type_name), true_values(qdata, type_name)


@each_type
def test_torch_decoders_give_ggufs_values(type_name):
    weight, values = random_layer(type_name, rows=150)
    for dtype in DTYPES:
        for decoder in (decode, cpu.dequantize, load_backend(EAGER).dequantize):
            assert torch.equal(decoder(weight, dtype), values.to(dtype))
    rows = torch.tensor([149, 0, 7, 7])
    assert torch.equal(decode_rows(weight, rows, torch.float32), values[rows])
    assert torch.equal(cpu.dequantize(take_rows(weight, [range(3)]), torch.float32), values[:3])


@each_type
def test_triton_decoder_gives_ggufs_values(type_name):
    weight, values = random_layer(type_name)
    with emulate(RTX_30):
        assert torch.equal(load_backend(TRITON).dequantize(weight, torch.float32), values)


def test_blocks_may_lie_at_an_odd_address():
    weight, values = random_layer("Q4_K")
    shifted = torch.cat([weight.qdata.new_zeros(1), weight.qdata.flatten()])[1:].view_as(weight.qdata)
    assert torch.equal(decode(packed(shifted, "Q4_K"), torch.float32), values)


@each_type
def test_rows_are_split_and_joined_without_decoding(type_name):
    weight, values = random_layer(type_name, rows=10)
    parts = take_rows(weight, [range(7, 10)]), take_rows(weight, [range(5, 10), range(5)])
    joined = concat_rows(parts)
    assert torch.equal(decode(joined, torch.float32), torch.cat([values[7:], values[5:], values[:5]]))
    assert joined.nbytes == joined.scheme.nbytes == weight.qdata.nbytes // 10 * 13 + 4


# The least SQNR on Gaussian weights, about 6 dB a bit.
LEAST_DB = {"Q8_0": 44, "Q6_K": 33, "Q5_K": 27, "Q5_1": 27, "Q5_0": 25, "Q3_K": 13, "Q2_K": 8, "MXFP4": 17, "NVFP4": 18}


@each_type
def test_a_merge_keeps_the_type_and_the_change(type_name):
    floats = noise(64, 1024) / 50
    floats[3] = 0
    weight, values = quantized(floats, type_name)
    tolerance = 10 ** (-LEAST_DB.get(type_name, 19) / 20)
    assert relative_error(values, floats) < tolerance
    for dtype in DTYPES:
        assert torch.equal(decode(merge_into(values.to(dtype), weight), torch.float32), values)

    change = noise(64, 1024, seed=1) * tolerance / 500
    result = merge_into(values + change, weight)
    assert result.scheme == weight.scheme
    kept = ((true_values(result.qdata, type_name) - values) * change).sum() / change.square().sum()
    assert 0.7 < kept < 1.15  # A value on a grid's last level cannot move outwards.

    for other in (values * 7 + 0.01, values / 9, noise(64, 1024, seed=2) / 50):
        assert relative_error(true_values(merge_into(other, weight).qdata, type_name), other) < 2 * tolerance


@pytest.mark.parametrize("backend", [TRITON, EAGER])
@pytest.mark.parametrize("type_name", ["Q4_K", "Q8_0", "IQ4_NL"])
def test_blocks_and_a_lora_become_rotated_int8(type_name, backend):
    weight, values = quantized(noise(48, 512) / 50, type_name)
    branch = sample_branch((48, 512), 0.01, CPU, torch.bfloat16)
    wanted = values + ((branch.down.float() * branch.gains) @ branch.up.float()).t()
    call = Call(torch.zeros((1, 512), dtype=torch.bfloat16), weight, None, weight.qdata, branch=branch, is_long=True)
    with emulate(RTX_30, triton=backend == TRITON) as gpu:
        load_backend(backend).to_int8(call, None)
        gpu.triton_launches.clear()
        codes, scale, size = load_backend(backend).to_int8(call, None)
        assert set(gpu.triton_launches) == ({"to_int8"} if backend == TRITON else set())
    unrotated = ((codes * scale).unflatten(1, (-1, size)) @ hadamard(size, CPU, torch.float32)).flatten(1)
    assert relative_error(unrotated, wanted) < 0.012


@pytest.mark.parametrize(
    ("gpu", "options", "kernel"),
    [
        *((gpu, {}, "int8") for gpu in (RTX_30, RTX_40, RTX_50)),
        *((gpu, {}, "exact") for gpu in (RTX_20, H100, B200, "gfx1201")),
        *((gpu, {"kitchen_cuda": False}, "exact") for gpu in (RTX_40, RTX_50)),
    ],
)
def test_auto_never_gives_an_fp8_kernel(gpu, options, kernel, kernel_calls):
    with emulate(gpu, triton=False, length_limits=(4, 16), **options):
        for type_name in ("Q4_K", "NVFP4", "MXFP4"):
            weight, values = quantized(noise(32, 256), type_name)
            for tokens in (8, 16):
                x = noise(tokens, 256, seed=1).bfloat16()
                assert relative_error(packed_linear(x, weight, None), x.double() @ values.double().t()) < 10 ** (
                    -35 / 20
                )
    assert kernel_calls() == {kernel: 6}


@pytest.mark.parametrize("triton", [True, False])
def test_fast_may_expand_to_fp8(triton, kernel_calls):
    weight, values = quantized(noise(32, 256), "Q4_K")
    x = noise(16, 256, seed=1).bfloat16()
    with emulate(H100, triton=triton, length_limits=(4, 16)):
        y = packed_linear(x, weight.with_policy("fast", "auto"), None)
    assert relative_error(y, x.double() @ values.double().t()) < 0.06
    assert kernel_calls() == {"expanded-rowwise": 1}
