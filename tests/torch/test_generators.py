"""A key is cheap, and one on the device is read only for a critic that draws."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._torch import arrays
from purepen._torch.random import generators
from tests.platforms.spy import Spy
from tests.torch.critics.harness import quietly, torchscript

pytestmark = pytest.mark.usefixtures("explicit_devices")


@pytest.fixture(autouse=True)
def _tensor_keys_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(generators, "is_on_device", torch.is_tensor)


class Noisy(torch.autograd.Function):
    """Draws where no function mode can see, as an extension's kernel does."""

    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        with torch._C.DisableTorchFunction():
            ctx.mask = torch.rand_like(x)
        return x * ctx.mask

    @staticmethod
    def backward(ctx, g):
        return g * ctx.mask


def with_noisy_gradient(x):
    x.register_hook(lambda g: g * torch.rand_like(g))
    return x * 1


def within_a_fork(x):
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        first = F.dropout(x)
    return first * torch.rand_like(x)


DRAWS = {
    "within a fork": within_a_fork,
    "dropout": F.dropout,
    "torch.dropout": lambda x: torch.dropout(x, 0.5, True),
    "channel dropout": F.dropout1d,
    "feature dropout": lambda x: F.feature_alpha_dropout(x, training=True),
    "rand": lambda x: x * torch.rand(x.shape, device=x.device),
    "randn_like": lambda x: x * torch.randn_like(x),
    "an ATen overload": lambda x: x * torch.ops.aten.rand_like.default(x),
    "randperm": lambda x: x * torch.randperm(8, device=x.device),
    "on the host": lambda x: x * torch.rand(8).to(x),
    "in place": lambda x: x * torch.empty_like(x).exponential_(),
    "init": lambda x: x * nn.init.kaiming_uniform_(torch.empty_like(x)),
    "bernoulli": lambda x: x * torch.full_like(x, 0.5).bernoulli(),
    "multinomial": lambda x: x * torch.multinomial(x.new_ones(9), 8),
    "a distribution": lambda x: x * torch.distributions.Beta(x.new_ones(8), 1).sample(),
    "gumbel": lambda x: F.gumbel_softmax(x)[..., :1],
    "rrelu": lambda x: F.rrelu(-x.abs(), training=True),
    "fractional pooling": lambda x: F.fractional_max_pool2d(x.cumsum(2), 2, (3, 5)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "a custom function": Noisy.apply,
    "a gradient hook": with_noisy_gradient,
}
LAYERS = {
    "attention layer": lambda: nn.TransformerEncoderLayer(8, 2, 4, batch_first=True),
    "recurrent layer": lambda: nn.GRU(8, 8, 2, dropout=0.5),
}


def states(device):
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])]


def assert_follows_the_key(draw, device):
    before = states(device)
    first = draw(1)
    torch.testing.assert_close(states(device), before)
    torch.manual_seed(5)
    torch.testing.assert_close(draw(torch.tensor(1, device=device)), first)
    assert not torch.allclose(draw(2), first)


@pytest.mark.parametrize("name", DRAWS)
def test_every_way_to_draw_follows_the_key(name, device):
    x = torch.randn(4, 8, 8, device=device)
    assert_follows_the_key(
        lambda key: purepen.input_gradients(lambda _, x: DRAWS[name](x), None, x, key=key), device
    )


@pytest.mark.parametrize("name", LAYERS)
def test_dropout_inside_a_layer_follows_the_key(name, device):
    layer, x = LAYERS[name]().to(device), torch.randn(4, 4, 8, device=device)
    options = {"score": lambda out: (out[0] if isinstance(out, tuple) else out)[..., 0]}
    assert_follows_the_key(lambda key: purepen.input_gradients(layer, None, x, key=key, **options), device)


def test_draws_in_score_follow_the_key(device):
    x = torch.randn(4, 8, device=device)
    assert_follows_the_key(
        lambda key: purepen.input_gradients(lambda _, x: x, None, x, key=key, score=F.dropout), device
    )


def test_draws_in_torchscript_follow_the_key(device):
    def noisy(x):
        return x * torch.rand_like(x)

    with quietly():
        compiled, x = torchscript().script(noisy), torch.randn(4, 8, device=device)
    assert_follows_the_key(
        lambda key: purepen.input_gradients(lambda _, x: compiled(x), None, x, key=key), device
    )


@pytest.mark.parametrize("convert", [int, torch.tensor])
def test_a_critic_that_seeds_itself_keeps_its_own_draws(convert, device):
    def critic(_, x):
        torch.manual_seed(4)
        return x * torch.rand_like(x)

    x = torch.ones(2, 3, device=device)
    expected = critic(None, x)
    before = states(device)
    torch.testing.assert_close(purepen.input_gradients(critic, None, x, key=convert(1)), expected)
    torch.testing.assert_close(states(device), before)


def test_a_key_on_the_device_is_read_only_for_a_critic_that_draws(device, monkeypatch):
    monkeypatch.delattr(arrays, "key_as_int")
    critic, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).to(device), torch.randn(4, 3, device=device)
    purepen.penalty(critic.eval(), None, x, kind="r1", key=torch.tensor(1, device=device))
    with pytest.raises(AttributeError, match="key_as_int"):
        purepen.penalty(critic.train(), None, x, kind="r1", key=torch.tensor(1, device=device))


def test_an_int_key_adds_no_more_kernels_than_a_fresh_draw(device):
    critic, x, counts = nn.Linear(3, 1).to(device), torch.randn(4, 3, device=device), []
    for key in (None, 7):
        with Spy() as spy:
            purepen.penalty(critic, None, x, x, key=key)
        counts.append(len(spy.calls))
    assert counts[1] <= counts[0]


RELEASED = {
    0: [16693423, 4827166, 14786708],
    7: [6064549, 10521937, 355122],
    1099511627779: [3268239, 10686054, 9284731],
    -1: [6172218, 4696629, 9117708],
}
"""The first three alphas of each key, times 2**24."""


@pytest.mark.parametrize("key", RELEASED)
def test_the_host_and_the_device_draw_the_released_numbers(key, device):
    def alphas(key):
        ends = torch.ones(3, 1, device=device), torch.zeros(3, 1, device=device)
        options = {"kind": purepen.Kind(target=0, power=1), "reduction": "none", "key": key}
        return (purepen.penalty(lambda _, x: x**2 / 2, None, *ends, **options) * 2**24).round().tolist()

    assert alphas(key) == alphas(torch.tensor(key, device=device)) == RELEASED[key]


def linear_with(noise):
    """Its gradient does not depend on the noise, so only the difference's own direction is left."""
    return lambda _, x: (x + noise(x)).sum(1)


@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"backend": "jax"}], ids=str)
def test_approx_r1_repeats_the_draws_of_a_critic_s_own_generator(options, device):
    own, x = torch.Generator(device).manual_seed(0), torch.randn(8, 4, dtype=torch.float64, device=device)
    noisy, plain = (
        purepen.penalty(linear_with(noise), None, x, kind="approx-r1", key=0, **options)
        for noise in (lambda x: torch.randn(x.shape, generator=own, device=device), torch.zeros_like)
    )
    torch.testing.assert_close(noisy, plain)
    assert not torch.equal(own.get_state(), torch.Generator(device).manual_seed(0).get_state())


@pytest.mark.parametrize("draw", [np.random.rand, random.random], ids=["NumPy", "Python"])
def test_approx_r1_repeats_the_draws_of_the_other_global_generators(draw):
    x = torch.randn(8, 4, dtype=torch.float64)
    noisy, plain = (
        purepen.penalty(linear_with(noise), None, x, kind="approx-r1", key=0)
        for noise in (lambda x: draw(), torch.zeros_like)
    )
    torch.testing.assert_close(noisy, plain)


def test_approx_r1_refuses_draws_that_it_cannot_repeat():
    own = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"approx-r1.*same random draws"):
        purepen.penalty(
            linear_with(lambda x: torch.tensor(own.normal(size=x.shape))),
            None,
            torch.randn(8, 4),
            kind="approx-r1",
        )


def in_a_checkpoint(block):
    return lambda _, x: checkpoint(block, x, use_reentrant=False).sum(1)


def test_approx_r1_repeats_the_draws_in_a_checkpoint_at_every_call(device):
    own, x = torch.Generator(device), torch.randn(8, 4, dtype=torch.float64, device=device)
    expected = purepen.penalty(linear_with(torch.zeros_like), None, x, kind="approx-r1", key=0)
    critic = in_a_checkpoint(lambda x: x + torch.randn(x.shape, generator=own, device=device))
    for _ in range(3):
        torch.testing.assert_close(purepen.penalty(critic, None, x, kind="approx-r1", key=0), expected)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (lambda x: x + np.random.default_rng().normal(), "same random draws"),
        (lambda x: x.bfloat16().float(), "rounding"),
    ],
    ids=["a draw", "half precision"],
)
def test_approx_r1_refuses_what_begins_in_a_checkpoint_at_a_later_call(later, message):
    blocks, x = [torch.sin], torch.randn(8, 4)
    critic = in_a_checkpoint(lambda x: blocks[-1](x))
    purepen.penalty(critic, None, x, kind="approx-r1")
    blocks.append(later)
    with pytest.raises(ValueError, match=message):
        purepen.penalty(critic, None, x, kind="approx-r1")


def test_approx_r1_takes_a_python_number_that_comes_from_the_data():
    x = torch.randn(8, 4, dtype=torch.float64)
    on_the_host, in_torch = (
        purepen.penalty(linear_with(noise), None, x, kind="approx-r1", key=0)
        for noise in (lambda x: x.max().item(), lambda x: x.max().detach())
    )
    torch.testing.assert_close(on_the_host, in_torch)


def test_both_sweeps_over_the_chunks_draw_the_same_from_the_critics_own_generator():
    def critic(w, x):
        return (x * (1 + torch.rand(x.shape, generator=own, dtype=x.dtype))) @ w

    own = torch.Generator(torch.get_default_device()).manual_seed(0)
    w, x = torch.ones(1, dtype=torch.float64), torch.zeros(6, 1, dtype=torch.float64)
    value, gradient = purepen.value_and_grad(critic, w, x, x, kind="max-gp", chunk_size=2)
    torch.testing.assert_close(gradient, 2 * value / w)  # the penalty is (w * its largest draw) squared
