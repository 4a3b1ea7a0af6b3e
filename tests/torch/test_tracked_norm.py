"""An instance norm that tracks its statistics, inside `torch.func`."""

import copy

import torch
from torch import nn

import purepen
from tests.core.routes import draw
from tests.torch.critics.checks import assert_same, unchanged


def test_its_gradient_is_that_of_one_that_tracks_nothing_and_its_buffers_stay():
    norm = nn.InstanceNorm1d(3, track_running_stats=True)
    critic, x = nn.Sequential(nn.Conv1d(2, 3, 1, bias=False), norm, nn.Tanh()).double(), draw(4, 2, 5)
    plain = copy.deepcopy(critic)
    plain[1].forward = lambda h: (h - h.mean(2, True)) / (h.var(2, False, True) + norm.eps).sqrt()
    params = {name: p.detach() for name, p in critic.named_parameters()}
    with unchanged(critic, x):
        found = torch.func.grad(lambda p: purepen.penalty(critic, p, x, kind="r1"))(params)
    assert_same(found, purepen.value_and_grad(plain, None, x, kind="r1")[1])
