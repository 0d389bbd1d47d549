"""Runs one route of the table on an emulated or a real card, whatever the timing would choose."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import SkipTest, mock

import torch

from quantloader.ops import devices
from quantloader.ops.formats import PER_CHANNEL, PER_TENSOR
from quantloader.ops.scheme import Scheme
from quantloader.ops.select import choosing, selector, timing
from quantloader.ops.select.plans import Case
from quantloader.ops.select.table import ROUTES

from .emulator import B200, H100, RTX_30, RTX_40, RTX_50, emulate, made_up_contest

BY_ID = {route.id: route for route in ROUTES}
SHAPE = (144, 192)


def fp8(block=PER_TENSOR, shape=SHAPE, codes="e4m3", **policy):
    return Scheme("fp8", codes, shape, block, **policy)


def mxfp8(shape=SHAPE, **policy):
    return Scheme("mxfp8", "e4m3", shape, **policy)


def nvfp4(block=PER_TENSOR, shape=SHAPE, **policy):
    return Scheme("nvfp4", "e2m1", shape, block, **policy)


# For each route, a card that has it and the layers that it serves, the usual one first.
SERVED = {
    "nvfp4": (RTX_50, [nvfp4(), nvfp4(PER_CHANNEL)]),
    "mxfp8": (B200, [mxfp8()]),
    "fp8-mx": (RTX_50, [fp8(), fp8(PER_CHANNEL, codes="e5m2")]),
    "fp8-tiles": (H100, [fp8((128, 128), (256, 384)), fp8((128, 128), (128, 128), "e5m2")]),
    "fp8-rowwise": (H100, [fp8(PER_CHANNEL), fp8((48, 0)), fp8()]),
    "fp8-scaled": (RTX_40, [fp8(), fp8(codes="e5m2"), fp8(PER_CHANNEL)]),
    "fp8-triton-mx": (RTX_50, [fp8((1, 64)), fp8(PER_CHANNEL, codes="e5m2")]),
    "fp8-triton": (RTX_40, [fp8((1, 64)), fp8((128, 128), codes="e5m2"), fp8((20, 96)), fp8(PER_CHANNEL)]),
    "expanded-rowwise": (H100, [nvfp4()]),
    "expanded": (RTX_40, [nvfp4(), nvfp4(PER_CHANNEL), mxfp8(), fp8((3, 20), codes="e5m2", matmul="fast")]),
    "expanded-triton": (RTX_40, [mxfp8()]),
    "int8": (RTX_30, [fp8(), nvfp4(), fp8((1, 64))]),
}
# Each route with each backend that can serve it. INT8's GEMM is kitchen's own.
PAIRS = [
    (route.id, backend)
    for route in ROUTES
    for backend in ("triton", "kitchen", "torch")
    if (backend == "triton" or not route.triton) and (route.id, backend) != ("int8", "torch")
]


@contextmanager
def only(route_id):
    """Leaves one row in the table, and calls it faster. Its check still runs."""
    with (
        mock.patch.object(choosing, "ROUTES", (BY_ID[route_id],)),
        mock.patch.object(timing, "contest", made_up_contest({})),
    ):
        selector.forget()
        try:
            yield
        finally:
            selector.forget()


@contextmanager
def on_emulated_card(route_id, backend, **options):
    libraries = {"triton": backend == "triton", "kitchen_cuda": backend != "torch"}
    with emulate(SERVED[route_id][0], **libraries, **options), only(route_id):
        yield torch.device("cpu")


@contextmanager
def on_real_card(route_id, backend, index=0):
    """Skips the test if this card or its libraries rule the route out."""
    device, route, scheme = torch.device("cuda", index), BY_ID[route_id], SERVED[route_id][1][0]
    card = devices.identify(device)
    if backend != "triton":
        card = replace(card, triton="", kitchen_cuda=card.kitchen_cuda and backend == "kitchen")
    has_backend = {"triton": card.triton, "kitchen": card.kitchen_cuda}.get(backend, True)
    if not has_backend or not route.fits(scheme, card) or route.obstacles(Case(scheme, device, torch.bfloat16), card):
        raise SkipTest(f"{card.name} has no {route_id} route with these libraries")
    with mock.patch.object(devices, "identify", lambda _: card), only(route_id):
        yield device
