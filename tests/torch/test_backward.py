"""The second backward pass."""

import weakref

import pytest
import torch
from torch import nn

import purepen
from tests.torch.critics.harness import Net
from tests.torch.rules.compare import as_if_large


def test_a_forward_graph_that_it_does_not_enter_is_freed_before_it():
    alive = []

    def run(net, x):
        hidden, weight = net.first(x).relu(), net.last.weight * 1
        held = weakref.ref(hidden.untyped_storage())
        weight.register_hook(lambda g: alive.append(held() is not None))
        return hidden @ weight.T

    critic = Net(run, first=nn.Linear(3, 4), last=nn.Linear(4, 1))
    purepen.penalty(critic, None, torch.randn(5, 3), kind="r1")
    assert alive == [False]


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"method": "vmap"}], ids=str)
def test_zeros_arrive_where_the_user_s_loss_ignores_the_scores(options):
    critic, (real, fake) = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1)), torch.randn(2, 5, 3)
    with as_if_large():
        total, _ = purepen.critic_loss(
            critic, None, real, fake, kind="r1", loss=lambda *_: torch.zeros(()), **options
        )
    total.backward()
    assert critic[0].bias.grad.tolist() == [0] * 4
    assert critic[2].bias.grad is None


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"backend": "jax"}], ids=str)
def test_the_user_s_loss_trains_what_the_penalty_does_not_reach(options):
    critic, (real, fake) = nn.Linear(3, 1), torch.randn(2, 5, 3)
    total, _ = purepen.critic_loss(
        critic, None, real, fake, kind="r1+r2", loss=lambda r, _: r.sum(), **options
    )
    total.backward()
    assert critic.bias.grad.tolist() == [5]
