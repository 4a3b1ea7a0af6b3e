"""Parts of a forward pass that run on other threads, as on an accelerator they do unasked."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import purepen
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net, result, textbook

pytestmark = pytest.mark.usefixtures("explicit_devices")


def on_a_new_thread(fn, *args, **kwargs):
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(fn, *args, **kwargs).result()


def gradient_normalised(net, x):
    scores = net.body(x)
    (g,) = on_a_new_thread(torch.autograd.grad, scores.sum(), x, create_graph=True)
    return scores / (g.norm(dim=1, keepdim=True) + scores.abs())


def in_halves(net, x):
    return torch.cat([on_a_new_thread(net.body, half) for half in x.chunk(2)]).tanh()


@pytest.mark.parametrize("run", [gradient_normalised, in_halves])
def test_activations_from_another_thread_are_not_taken_for_constants(run, device):
    critic = Net(run, body=nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))).to(
        device, torch.float64
    )
    real, fake = torch.randn(2, 4, 3, device=device, dtype=torch.float64)
    alpha = torch.rand(4, device=device, dtype=torch.float64)
    expected = result(textbook(critic, real, fake, alpha), critic.parameters())
    value, grads = purepen.value_and_grad(critic, None, real, fake, alpha=alpha)
    assert_same([value, *grads.values()], expected)


FIRST_CALLS = """
from concurrent.futures import ThreadPoolExecutor
import purepen, torch

def call(_):
    return purepen.penalty(lambda w, x: x @ w, torch.ones(2), torch.ones(3, 2), kind="r1").item()

print(*ThreadPoolExecutor(4).map(call, range(4)))
"""


def test_threads_may_make_the_first_call_together():
    assert subprocess.check_output([sys.executable, "-c", FIRST_CALLS]).split() == [b"2.0"] * 4
