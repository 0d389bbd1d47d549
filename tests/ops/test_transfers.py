"""Copies on a side stream, against a stand-in that fails on races, and on a real GPU where there is one."""

import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from quantloader.cli.doctor.transfer_check import check
from quantloader.ops.scheme import Scheme
from quantloader.ops.tensor.kitchen import map_parts, parts_of
from quantloader.ops.tensor.layout import wrap
from quantloader.ops.transfers import CopyStream, Transfer
from support import strict_streams as stand_in
from support.random_weights import random_weight
from support.strict_streams import GPU, Race, strict_streams

X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


def weights():
    floats = torch.randn(32, 64, generator=torch.Generator().manual_seed(1))
    packed = [random_weight(Scheme(*kind, (32, 64)))[0] for kind in (("nvfp4", "e2m1"), ("fp8", "e4m3"))]
    integers = QuantizedTensor.from_float(floats, "TensorWiseINT8Layout")
    return [*(wrap(weight, torch.float32) for weight in packed), integers, floats]


def as_bytes(weight):
    return torch.cat([part.cpu().reshape(-1).view(torch.uint8) for part in parts_of(weight)])


def pinned(weight):
    return map_parts(weight, lambda part: part.pin_memory())


def sent(sources, stream):
    transfer = Transfer(sources, stream)
    for index, source in enumerate(sources):
        transfer.send(index, source)
    return transfer


@pytest.mark.parametrize("pin", [True, False])
def test_codes_and_scales_arrive_and_the_host_never_waits(pin):
    originals = weights()
    with strict_streams() as gpu:
        stream = CopyStream(GPU)
        copies = sent([pinned(weight) if pin else weight for weight in originals], stream).take()
        kinds = {kind for kind, stream, _ in gpu.log if stream == "copy"}
        assert kinds == {"wait", "pinned copy" if pin else "pageable copy"}
        for copy, original in zip(copies, originals, strict=True):
            assert torch.equal(as_bytes(copy), as_bytes(original)) and copy.data_ptr() != original.data_ptr()
            assert torch.equal(F.linear(X, copy), F.linear(X, original))


@pytest.mark.parametrize(
    ("stream", "left_out", "race"),
    [
        ("computing", "wait_event", "before the wait for its copy"),
        ("copying", "wait_event", "earlier kernels may still be using"),
    ],
)
def test_each_wait_is_needed(stream, left_out, race):
    with pytest.raises(Race, match=race), strict_streams() as gpu:
        setattr(getattr(gpu, stream), left_out, lambda *_: None)
        F.linear(X, sent([pinned(weights()[0])], CopyStream(GPU)).take()[0])


def test_the_stand_in_catches_a_transfer_that_is_dropped_and_spoils_one_that_is_early():
    with pytest.raises(Race, match="freed before the wait"), strict_streams(watch_ops=False):
        transfer = sent([X], CopyStream(GPU))
        assert not torch.equal(transfer._copies[0], X)
        del transfer


@pytest.mark.parametrize("pinnable_bytes", [2**30, 0])
def test_the_doctors_check_has_no_race(pinnable_bytes):
    with strict_streams(pinnable_bytes):
        result = check(GPU, megabytes=1)
    assert result.correct and bool(result.pinning_error) == (pinnable_bytes == 0)


def test_the_doctors_check_notices_a_missing_wait(monkeypatch):
    monkeypatch.setattr(stand_in.Stream, "wait_event", lambda *_: None)
    with strict_streams(watch_ops=False) as gpu:
        assert not check(GPU, megabytes=1).correct
        gpu.races.clear()


@pytest.mark.gpu
def test_on_a_gpu_weights_arrive_whole_while_it_is_busy():
    device = torch.device("cuda", torch.cuda.current_device())
    stream, originals = CopyStream(device), weights()
    sources = [pinned(weight) for weight in originals]
    assert all(source.is_pinned() for source in sources)
    copies = sent(sources, stream).take()
    for copy, original in zip(copies, originals, strict=True):
        assert copy.device == device and torch.equal(as_bytes(copy), as_bytes(original))
    result = check(device)
    assert result.correct and not result.pinning_error
