"""A token's result depends on neither its batch nor its neighbours, and a file's input_scale cannot ruin it."""

import pytest
import torch

from quantloader.ops.linear import linear
from quantloader.ops.tensor.layout import wrap
from support.emulator import RTX_40, emulate
from support.forced_kernels import PAIRS, SERVED, fp8, on_emulated_gpu
from support.random_weights import random_weight
from support.reference import relative_error

SHARED_SCALES = [pair for pair in PAIRS if pair[0] in ("nvfp4", "fp8-scaled")]


def randn(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def layer(kernel_id, input_scale=None, activations="auto"):
    packed, value = random_weight(SERVED[kernel_id][1][0])
    packed.input_scale = None if input_scale is None else torch.tensor(input_scale)
    return wrap(packed.with_policy(packed.scheme.matmul, activations), torch.bfloat16), value


def assert_alone_as_in_a_batch(weight, tokens=20):
    batch = randn(2, tokens, weight.shape[1]) * torch.tensor([1, 37.3]).view(2, 1, 1)
    batch[1, 3, 5] = torch.inf
    together = linear(batch.bfloat16(), weight, None)
    assert relative_error(together[0], linear(batch[:1].bfloat16(), weight, None)[0]) < 1e-3
    others = torch.arange(tokens) != 3
    assert relative_error(together[1, others], linear(batch[1:, others].bfloat16(), weight, None)[0]) < 1e-3


@pytest.mark.parametrize(("kernel_id", "backend"), PAIRS)
def test_a_louder_sample_with_an_infinity_changes_no_other_token(kernel_id, backend, kernel_calls):
    with on_emulated_gpu(kernel_id, backend):
        assert_alone_as_in_a_batch(layer(kernel_id)[0])
    assert kernel_calls() == {kernel_id: 3}


@pytest.mark.parametrize(("kernel_id", "backend"), SHARED_SCALES)
def test_nor_does_it_through_a_scale_that_they_share(kernel_id, backend):
    with on_emulated_gpu(kernel_id, backend):
        assert_alone_as_in_a_batch(layer(kernel_id, activations="per-tensor")[0])
        assert_alone_as_in_a_batch(layer(kernel_id, input_scale=0.03)[0])


def test_a_batch_takes_the_kernel_of_one_sample(kernel_calls):
    weight = wrap(random_weight(fp8())[0], torch.bfloat16)
    with emulate(RTX_40, triton=False, windows=True, length_limits=(8, 32)), torch.no_grad():
        for shape, kernel in (((1, 20), "fp8-scaled"), ((4, 20), "fp8-scaled"), ((1, 32), "int8"), ((100, 2), "int8")):
            linear(randn(*shape, 192).bfloat16(), weight, None)
            assert kernel_calls() == {kernel: 1}, shape


@pytest.mark.parametrize(("kernel_id", "backend"), SHARED_SCALES)
def test_an_input_scale_from_other_data_clips_nothing(kernel_id, backend):
    weight, value = layer(kernel_id, input_scale=1e-5)
    x = randn(40 if backend == "triton" else 2100, 192).bfloat16()
    x[1] *= 300
    with on_emulated_gpu(kernel_id, backend):
        y = linear(x, weight, None)
    errors = (y - x.double() @ value.t()).norm(dim=1) / (x.double() @ value.t()).norm(dim=1)
    assert errors.max() < (0.2 if kernel_id == "nvfp4" else 0.06)


@pytest.mark.parametrize("kernel_id", ["nvfp4", "fp8-scaled"])
def test_an_input_scale_that_is_far_too_large_loses_nothing_with_triton(kernel_id):
    weight, value = layer(kernel_id, input_scale=500.0)
    x = randn(40, 192).bfloat16()
    with on_emulated_gpu(kernel_id, "triton"):
        assert relative_error(linear(x, weight, None), x.double() @ value.t()) < 0.12


@pytest.mark.parametrize("kernel_id", ["nvfp4", "fp8-scaled"])
def test_without_triton_a_lone_outlier_is_not_clamped(kernel_id):
    weight, value = layer(kernel_id, input_scale=0.02)
    batch = randn(2, 2100, 192).bfloat16()
    batch[0, 9, 0] = batch[0, 17, 0] = 1000
    with on_emulated_gpu(kernel_id, "kitchen"):
        y = linear(batch, weight, None)[0]
        assert relative_error(y, linear(batch[:1], weight, None)[0]) < 1e-3
    assert relative_error(y[[9, 17]], batch[0, [9, 17]].double() @ value.t()) < 0.1
