import copy
import random

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import purepen


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.unused = nn.utils.spectral_norm(nn.Linear(3, 8)), nn.Parameter(torch.ones(2))
        self.rest = nn.Sequential(nn.LeakyReLU(0.2), nn.Dropout(), nn.Linear(8, 1))

    def forward(self, x, gain=1.0, shift=0.0):
        return self.rest(self.first((x + shift).sin())) * gain


def assert_as_eager(
    critic_fn, params, trainable, real=None, fake=None, function=purepen.penalty, mode=True, **options
):
    """The result, the gradients, and what the call drew."""
    if real is None:
        real, fake = torch.randn(2, 5, 3)
    results, trainable = [], [tensor for tensor in trainable if tensor.requires_grad]
    state = copy.deepcopy(critic_fn.state_dict()) if function is purepen.critic_loss else None
    for compile in (mode, False):
        if state:  # which the first gradient advances
            critic_fn.load_state_dict(state)
        with torch.random.fork_rng([real.device] if real.is_cuda else []):
            found = function(critic_fn, params, real, fake, compile=compile, **options)
            value = found[0] if isinstance(found, tuple) else found
            weighted = (value * torch.arange(2, 2 + value.numel())).sum()
            results.append(
                (found, torch.autograd.grad(weighted, trainable, allow_unused=True), torch.rand(1))
            )
    assert_close(*results, rtol=1e-4, atol=1e-5)


def training_run(critic, *, compile, rows=(5, 5, 5, 5), between=None, **options):
    """The totals, the last state and the next draw. `between` takes the critic and the step's number."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    with torch.no_grad():
        for parameter in critic.parameters():
            parameter.normal_(0, 0.5)
    totals = []
    for step, size in enumerate(rows):
        if between:
            between(critic, step)
        critic.zero_grad()
        total, _ = purepen.critic_loss(critic, None, *torch.randn(2, size, 3), compile=compile, **options)
        total.backward()
        torch.optim.SGD(critic.parameters(), 0.01).step()
        totals.append(total.detach())
    return totals, critic.state_dict(), torch.rand(1)
