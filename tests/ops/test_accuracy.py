"""The accuracy by which `auto` admits a route is the accuracy that the route has."""

import math

import pytest
import torch

from quantloader.ops.decode import decode
from quantloader.ops.quantize import quantize
from quantloader.ops.select import selector
from support.forced_routes import BY_ID, PAIRS, SERVED, on_emulated_card
from support.reference import relative_error

CASES = sorted({(route.id, scheme.variant) for route in BY_ID.values() for scheme in SERVED[route.id][1]})


@pytest.mark.parametrize(("route_id", "format"), CASES)
def test_the_table_holds_the_measured_figure(route_id, format, kernel_calls):
    generator = torch.Generator().manual_seed(0)
    original, x = torch.randn((2, 128, 512), generator=generator)
    weight, x = quantize(original, format, search=False).with_policy("fast", "auto"), x.bfloat16()
    with on_emulated_card(route_id, "kitchen" if (route_id, "kitchen") in PAIRS else "triton"):
        y = selector.linear(x, weight, None)
    assert kernel_calls() == {route_id: 1}
    measured = -20 * math.log10(relative_error(y, x.double() @ decode(weight, torch.float32).double().t()))
    assert measured == pytest.approx(BY_ID[route_id].sqnr(weight.scheme), abs=0.5)
