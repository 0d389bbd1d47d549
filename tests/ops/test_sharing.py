"""q, k and v quantize their input once, and never take a stale one."""

import pytest
import torch

from quantloader.loaders.hosts.shared_inputs import mark_shared_inputs
from quantloader.ops.layer_call import layer_linear
from quantloader.ops.layouts import wrap
from quantloader.ops.routing import routes
from quantloader.ops.sharing import Sharing
from support.emulator import RTX_40, emulate
from support.forced_routes import fp8, only
from support.random_weights import random_weight
from support.reference import relative_error


class Layer(torch.nn.Module):
    input_sharing = Sharing.ALONE

    def __init__(self, seed, activations="auto"):
        super().__init__()
        packed, self.value = random_weight(fp8(activations=activations), seed)
        packed.input_scale = torch.tensor(0.02 * 8**seed)
        self.packed, self.smoothing = packed, None

    def forward(self, x):
        y = layer_linear(x, wrap(self.packed, x.dtype), None, smoothing=self.smoothing, sharing=self.input_sharing)
        smoothed = x if self.smoothing is None else x * self.smoothing
        assert relative_error(y, smoothed.double() @ self.value.t()) < 0.045


@pytest.fixture(params=[torch.inference_mode, torch.no_grad])
def card(request):
    with emulate(RTX_40, triton=False) as vendor, only("fp8-scaled"), request.param():
        for activations in ("auto", "static"):
            routes.prepare(Layer(0, activations).packed, torch.bfloat16)
        vendor.conversions.clear()
        yield vendor


def attention(activations="auto"):
    module = torch.nn.ModuleDict({name: Layer(seed, activations) for seed, name in enumerate("qkvo")})
    mark_shared_inputs(module)
    return module.values()


def tokens():
    return torch.randn(2, 9, 192).bfloat16()


def test_self_attention_quantizes_once_and_cross_attention_twice(card):
    (q, k, v, o), x, context = attention(), tokens(), tokens()
    q(x), k(x), v(x)
    assert len(card.conversions) == 1
    q(x), k(context), v(context), o(context)
    assert len(card.conversions) == 4


def test_a_buffer_that_is_filled_again_is_quantized_again(card):
    (q, k, v, o), x = attention(), tokens()
    for layers in ((q, k, v), (k, v), (q,), (q, o), (k, v)):
        x.copy_(tokens())
        for layer in layers:
            layer(x)


@pytest.mark.parametrize("card", [torch.no_grad], indirect=True)
def test_a_write_between_siblings_is_noticed_where_torch_records_it(card):
    (q, k, _, _), x = attention(), tokens()
    q(x)
    k(x.copy_(tokens()))
    assert len(card.conversions) == 2


def test_smoothing_and_static_scales_are_a_layers_own(card):
    (q, k, v, _), x = attention(), tokens()
    k.smoothing = torch.rand(192).bfloat16() + 0.5
    q(x), k(x), v(x)
    for layer in list(attention("static"))[:3]:
        layer(x)
    assert len(card.conversions) == 6
