"""Promise 2: a returned value holds one gradient, as of the call, and nothing else."""

import gc
import time
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purepen
from tests.core.promises.models import conv_critic, expected, gradients, images

BACKENDS = pytest.mark.parametrize("backend", ["torch", "jax"])


def live_elements():
    return sum(item.numel() for item in gc.get_objects() if type(item) is torch.Tensor)


def assert_live_at_most(limit):
    """XLA's own thread lets go of a program's inputs, sometimes a moment after its result is ready."""
    deadline = time.monotonic() + 5
    while live_elements() > limit and time.monotonic() < deadline:
        time.sleep(0.01)
    assert live_elements() <= limit


@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"chunk_size": 24}, {"backend": "jax"}], ids=str)
def test_a_value_holds_one_gradient_until_backward_without_the_garbage_collector(options):
    critic, (real, fake) = conv_critic(), images(64)
    size = sum(parameter.numel() for parameter in critic.parameters())
    purepen.penalty(critic, None, real, fake, **options)
    gc.collect()
    gc.disable()
    try:
        before = live_elements()
        value = purepen.penalty(critic, None, real, fake, **options)
        assert_live_at_most(before + size + 8)
        value.backward()
        critic.zero_grad()
        assert_live_at_most(before + 8)
    finally:
        gc.enable()


@BACKENDS
def test_nothing_of_the_generator_is_kept_or_reached(backend):
    critic, (real, latents) = conv_critic(), images()
    generator = nn.Conv2d(2, 2, 1).double()
    fake = generator(latents).tanh()
    value, watched = purepen.penalty(critic, None, real, fake, backend=backend), weakref.ref(fake)
    del fake
    assert watched() is None
    value.backward()
    assert generator.weight.grad is None


@BACKENDS
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_gradient_is_that_of_the_time_of_the_call(backend, reduction):
    critic, (real, fake) = conv_critic(), images()
    _, grads = expected(critic, real, fake, key=1)
    value = purepen.penalty(critic, None, real, fake, key=1, backend=backend, reduction=reduction)
    with torch.no_grad():
        for tensor in (*critic.parameters(), real, fake):
            tensor.add_(1)
    assert_close(gradients(value.mean(), critic), grads)


@BACKENDS
def test_no_frozen_or_unused_parameter_gets_a_gradient(backend):
    critic, (real, fake) = conv_critic(), images()
    critic.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
    critic[0].requires_grad_(False)
    purepen.penalty(critic, None, real, fake, backend=backend).backward()
    without = {id(p) for p in (critic.unused, critic[-1].bias, *critic[0].parameters())}
    assert [p.grad is None for p in critic.parameters()] == [id(p) in without for p in critic.parameters()]


@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"backend": "jax"}], ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_value_is_right_without_gradients(mode, options):
    critic, (real, fake) = conv_critic(), images()
    value, grads = expected(critic, real, fake, key=1)
    with mode():
        found = purepen.penalty(critic, None, real * 1, fake * 1, key=1, **options)
        asked_for = expected(critic, real * 1, fake * 1, key=1, **options)
        assert not torch.is_grad_enabled()
    assert not found.requires_grad
    assert_close(found, value)
    assert_close(asked_for, (value, grads))


def test_backward_twice_needs_retain_graph_as_usual():
    critic, (real, fake) = conv_critic(), images()
    _, grads = expected(critic, real, fake, key=1)
    value = purepen.penalty(critic, None, real, fake, key=1)
    (2 * value).backward(retain_graph=True)
    value.backward()
    assert_close([p.grad for p in critic.parameters()], [*(3 * grad for grad in grads[:-1]), None])
    with pytest.raises(RuntimeError, match="released by an earlier backward"):
        value.backward()


def test_a_value_can_be_changed_in_place():
    critic, (real, fake) = conv_critic(), images()
    _, grads = expected(critic, real, fake, key=1, weight=10)
    value = purepen.penalty(critic, None, real, fake, key=1)
    value *= 10
    assert_close(gradients(value, critic), grads)


@BACKENDS
def test_a_learned_weight_and_a_loss_with_its_own_parameter_get_their_gradients_in_chunks(backend):
    critic, (real, fake) = conv_critic(), images()
    weight, heat = (torch.tensor(2.0, dtype=torch.float64, requires_grad=True) for _ in range(2))

    def loss(on_real, on_fake):
        return (heat * (on_fake - on_real.mean())).logsumexp(0).sum()

    total, stats = purepen.critic_loss(
        critic, None, real, fake, loss=loss, weight=weight, key=1, chunk_size=2, backend=backend
    )
    by_hand = loss(critic(real), critic(fake)) + weight * purepen.penalty(critic, None, real, fake, key=1)
    inputs = [weight, heat, *critic.parameters()]
    assert_close(torch.autograd.grad(total, inputs), torch.autograd.grad(by_hand, inputs))
    assert not stats.loss.requires_grad


@pytest.mark.parametrize("penalty_first", [True, False])
def test_nothing_is_left_in_the_cache_of_parametrised_weights(penalty_first):
    critic, (real, fake) = conv_critic(), images()
    nn.utils.parametrizations.weight_norm(critic[0])
    parts = [lambda: purepen.penalty(critic, None, real, fake, key=1), lambda: critic(real).mean()]
    wanted = gradients(sum(part() for part in parts), critic)
    with nn.utils.parametrize.cached():
        total = sum(part() for part in (parts if penalty_first else parts[::-1]))
    assert_close(gradients(total, critic), wanted)


def test_an_activation_in_place_on_a_view_keeps_nothing():
    """A linear layer's output is a view when its input has tokens."""
    critic = nn.Sequential(nn.Linear(4, 256), nn.LeakyReLU(0.2, inplace=True), nn.Linear(256, 1))
    x, outputs = torch.randn(8, 32, 4), []
    critic[1].register_forward_hook(lambda *call: outputs.append(weakref.ref(call[2].untyped_storage())))
    purepen.penalty(critic, None, x, kind="r1").backward()
    assert [output() for output in outputs] == [None]


@BACKENDS
def test_a_loss_of_one_s_own_sees_the_whole_batch_once_in_chunks(backend):
    critic, (real, fake), sizes = conv_critic(), images(), []

    def loss(on_real, on_fake):
        sizes.append((len(on_real), len(on_fake)))
        return on_fake.max() - on_real.mean()

    whole, in_chunks = (
        purepen.critic_loss(
            critic, None, real, fake[:3], loss=loss, kind="r1", backend=backend, chunk_size=size
        )[0]
        for size in (None, 2)
    )
    assert sizes == [(5, 3)] * 2
    assert_close(gradients(in_chunks, critic), gradients(whole, critic))
