"""The second backward pass."""

import weakref

import torch
from torch import nn

import purepen
from tests.torch.critics.harness import Net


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
