"""Forward mode inside a critic."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._torch import arrays
from tests.torch.by_hand import assert_r1_is_right, attend, data, layers, slope

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # by torch's forward mode


def by_duals(fn, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def by_jvp(fn, x):
    return torch.func.jvp(fn, (x,), (torch.ones_like(x),))[1]


def by_reverse_mode(fn, x):
    return slope(fn(x), x).flatten(1).sum(1)


def assert_right(way, body, net, x, twin=None):
    assert_r1_is_right(
        lambda n, x: way(lambda x: body(n, x), x),
        lambda n, x: by_reverse_mode(lambda x: (twin or body)(n, x), x),
        net,
        x,
    )


@pytest.mark.parametrize("way", [by_duals, by_jvp])
@pytest.mark.parametrize("layer", [nn.Tanh(), nn.SiLU(), nn.GELU(), nn.ReLU(), nn.Softplus()], ids=str)
def test_through_a_layer_that_has_a_fast_rule(layer, way, monkeypatch):
    monkeypatch.setattr(arrays, "SMALL", 0)
    assert_right(way, lambda n, x: n[1](layer(n[0](x)).sin()), layers((3, 4), (4, 1)), data(4, 3))


@pytest.mark.parametrize("tokens", [5, 260])
def test_through_attention(tokens):
    def body(n, x, attention=F.scaled_dot_product_attention):
        return n[1](attention(*[n[0](x)[:, None]] * 3).tanh()).mean((1, 2, 3))

    assert_right(by_jvp, body, layers((3, 4), (4, 1)), data(2, tokens, 3), lambda n, x: body(n, x, attend))


def test_through_a_checkpoint():
    net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    assert_right(
        by_jvp, lambda n, x: checkpoint(n, x, use_reentrant=False), net, data(4, 3), lambda n, x: n(x)
    )


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        (lambda a: torch.linalg.slogdet(a)[1], lambda a: torch.linalg.det(a).abs().log()),
        (
            lambda a: torch.linalg.solve(a, a.sin()).sum((1, 2)),
            lambda a: (torch.linalg.inv(a) @ a.sin()).sum((1, 2)),
        ),
    ],
    ids=["slogdet", "solve"],
)
@pytest.mark.parametrize("size", [2, 5])
def test_what_torch_gets_wrong_is_refused_and_the_remedy_is_right(wrong, remedy, size):
    def through(op):
        return lambda n, x: op(n[0](x).view(-1, size, size) + 3 * torch.eye(size))

    net, x = layers((3, size * size)), data(4, 3)
    with pytest.raises(purepen.UnsupportedCritic, match="forward mode"):
        assert_right(by_jvp, through(wrong), net, x)
    assert_right(by_jvp, through(remedy), net, x, through(wrong))
