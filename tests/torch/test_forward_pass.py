"""What works by hand works in a call's forward pass."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._torch.compat import private
from tests.float64 import hardsigmoid
from tests.torch.by_hand import assert_r1_is_right, attend, data, layers, slope
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import result


class Image(torch.Tensor):
    pass


def attending(attention):
    return lambda n, x: n[1](attention(*[n[0](x)[:, None]] * 3).tanh()).mean((1, 2))


def test_data_of_a_subclass():
    net, x = layers((3, 4), (4, 1)), data(4, 5, 3).as_subclass(Image)
    assert_r1_is_right(attending(F.scaled_dot_product_attention), attending(attend), net, x)
    with pytest.raises(purepen.UnsupportedCritic, match="Image"):
        purepen.penalty(attending(attend), net, x, kind="r1", backend="jax")


def test_a_causal_bias():
    bias = causal_lower_right(3, 5)
    critic = attending(lambda q, k, v: F.scaled_dot_product_attention(q[:, :, :3], k, v, bias))
    twin = attending(lambda q, k, v: attend(q[:, :, :3], k, v, torch.ones(3, 5).tril(2)))
    assert_r1_is_right(critic, twin, layers((3, 4), (4, 1)), data(4, 5, 3))


def test_attention_in_an_exported_graph():
    class Critic(nn.ModuleList):
        forward = attending(F.scaled_dot_product_attention)

    net, x = Critic(layers((3, 4), (4, 1))), data(4, 5, 3)
    expected = purepen.value_and_grad(attending(attend), net, x, kind="r1")
    assert_same(purepen.value_and_grad(torch.export.export(net, (x,)).module(), None, x, kind="r1"), expected)


@pytest.mark.parametrize("dropout", [0.0, 1e-12])
def test_a_query_that_sees_no_key(dropout):
    net = nn.ModuleList([nn.MultiheadAttention(4, 1, dropout, batch_first=True), nn.Linear(4, 1)]).double()
    window, padding = torch.ones(6, 6).tril().triu(-1).bool(), torch.arange(6) >= torch.tensor([[6], [3]])

    def scored(n, out):
        return n[1](out.masked_fill(padding[..., None], 0).tanh()).sum(1)

    def twin(n, x):
        q, k, v = F.linear(x, n[0].in_proj_weight, n[0].in_proj_bias).chunk(3, -1)
        return scored(n, n[0].out_proj(attend(q, k, v, (window & ~padding[:, None]) | padding[..., None])))

    def critic(n, x):
        return scored(n, n[0](x, x, x, key_padding_mask=padding, attn_mask=~window)[0])

    assert_r1_is_right(critic, twin, net, data(2, 6, 4))


def test_a_table_from_inference_mode_in_a_checkpoint():
    def critic(n, x):
        return n[1](checkpoint(lambda x: (n[0](x) + n.table).tanh(), x, use_reentrant=False))

    net = layers((3, 4), (4, 1))
    with torch.inference_mode():
        net.table = data(4)
    assert_r1_is_right(critic, critic, net, data(4, 3))


@pytest.mark.parametrize("method", ["batch", "vmap"])
def test_an_activations_data_is_a_constant(method):
    def through(constant):
        return lambda n, x: n[1]((n[0](x) / constant(n[0](x)).abs().amax(1, keepdim=True)).tanh())

    net, x = layers((3, 4), (4, 1)), data(4, 3)
    assert_r1_is_right(through(lambda h: h.data), through(torch.detach), net, x, method=method)


@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 2}, {"method": "vmap"}, {"second_derivative": "difference"}], ids=str
)
def test_a_gradient_in_the_forward_pass(options):
    def critic(n, x):
        return slope(n[1](F.silu(n[0](x))), x)[:, 0]

    assert_r1_is_right(critic, critic, layers((3, 4), (4, 1)), data(4, 3), **options)


def test_a_loss_that_differentiates_the_input_gradient():
    def heat(gradient, points):
        return (gradient[:, 1] - slope(gradient[:, 0], points)[:, 0]).square().mean()

    net, x = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double(), data(6, 2)
    points = x.clone().requires_grad_()
    expected = result(heat(slope(net(points), points), points), net.parameters())
    total, _ = purepen.gradient_loss(
        lambda n, x: (n(x), x), net, x, score=lambda out: out[0], loss=lambda out, g: heat(g, out[1])
    )
    assert_same(result(total, net.parameters()), expected)


@pytest.mark.parametrize("kind", ["r1", "wgan-gp"])
@pytest.mark.parametrize("closes_over", [False, True])
def test_an_ordinary_critic_runs_once_a_point_and_meets_no_mode(kind, closes_over):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)
    net = nn.Sequential(nn.Conv1d(5, 5, 1), nn.GroupNorm(1, 5), nn.LeakyReLU(0.2, True), layer).double()
    modes, outside = [], private.function_modes()
    layer.register_forward_hook(lambda *_: modes.append(private.function_modes()))
    critic = (lambda x: net(x)) if closes_over else net
    purepen.critic_loss(critic, None, data(4, 5, 4), data(4, 5, 4), kind=kind)[0].backward()
    assert modes == [outside] * (2 if kind == "r1" else 3)


def test_a_call_inside_the_callers_checkpoint():
    net = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 1)).double()

    def loss(x):
        return net(x).square().mean() + purepen.penalty(net, None, x, kind="r1") + net(x).sin().mean()

    x = data(4, 3)
    found = result(checkpoint(loss, x, use_reentrant=False), net.parameters())
    assert_same(found, result(loss(x), net.parameters()))


def test_a_cached_spectral_norm_advances_once_for_the_call_and_a_later_pass():
    def by_hand(net, real, fake):
        scores = net(real := real.clone().requires_grad_())
        return net(fake).mean() - scores.mean() + slope(scores, real).square().sum(1).mean()

    def ours(net, real, fake):
        return purepen.critic_loss(net, None, real, fake, kind="r1")[0]

    first = nn.Sequential(
        parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Tanh(), nn.Linear(8, 1)
    ).double()
    nn.init.normal_(first[0].parametrizations.weight.original)
    found, real, fake = [], data(4, 8), data(4, 8).cos()
    for loss in (ours, by_hand):
        net = copy.deepcopy(first)
        with parametrize.cached():
            total = loss(net, real, fake) + net(fake).square().mean()
        found.append([result(total, net.parameters()), list(net.buffers())])
    assert_same(*found)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [(nn.Hardsigmoid(True), hardsigmoid), (nn.Mish(True), lambda h: h * F.softplus(h).tanh())],
    ids=["hardsigmoid", "mish"],
)
def test_an_activation_in_place_on_a_view(activation, formula):
    def through(activate):
        return lambda n, x: n[1](activate(n[0](x)).sin()).sum(1)

    net, x = layers((3, 4), (4, 1)).append(activation), data(4, 5, 3)
    x[0, 0] = 2000  # where the second derivative of torch's Mish overflows
    assert_r1_is_right(through(activation), through(formula), net, x)
