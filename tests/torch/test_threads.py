"""Other threads: those that run part of a forward pass, and those that go about their own business."""

import copy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import purepen
from tests.torch.critics.checks import PASSINGS, assert_same, unchanged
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


class Pause(nn.Module):
    """Runs `during` on another thread, in the middle of a forward pass."""

    def __init__(self, during):
        super().__init__()
        self.during = during

    def forward(self, x):
        if threading.current_thread() is threading.main_thread():
            on_a_new_thread(self.during)
        return x


def stateless(between):
    return nn.Sequential(nn.Linear(3, 8), between, nn.Tanh(), nn.Linear(8, 1)).double()


@pytest.mark.parametrize("passing", [name for name in PASSINGS if "dict" not in name])
@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"backend": "jax"}], ids=str)
def test_another_thread_may_train_the_same_parameters_meanwhile(options, passing):
    def bystander():
        assert list(map(id, critic.parameters())) == list(map(id, owned))
        if owned[0].grad is None:
            critic(x).mean().backward()

    critic, x = stateless(Pause(bystander)), torch.randn(4, 3, dtype=torch.float64)
    twin, owned = copy.deepcopy(critic), list(critic.parameters())
    purepen.penalty(*PASSINGS[passing](critic), x, kind="r1", **options)
    twin[1].during = lambda: None
    twin(x).mean().backward()
    assert_same(*([parameter.grad for parameter in model.parameters()] for model in (critic, twin)))


def test_two_calls_inside_one_module_at_once():
    meeting = threading.Barrier(2, timeout=60)
    critic, x = stateless(nn.Identity()), torch.randn(4, 3, dtype=torch.float64)
    expected = purepen.value_and_grad(critic, None, x, kind="r1")
    critic[1].register_forward_hook(lambda module, args, out: (meeting.wait(), out)[1])
    with unchanged(critic), ThreadPoolExecutor(2) as workers:
        for found in workers.map(lambda _: purepen.value_and_grad(critic, None, x, kind="r1"), range(20)):
            assert_same(found, expected)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}], ids=str)
def test_without_a_key_other_threads_draws_are_not_rewound(options):
    draws, x = [], torch.randn(4, 3, dtype=torch.float64)
    critic = stateless(Pause(lambda: draws.append(torch.rand((), dtype=torch.float64).item())))
    for _ in range(3):
        purepen.penalty(critic, None, x, -x, **options)
    assert len(set(draws)) == len(draws) >= 3


def test_other_threads_still_checkpoint_and_compile_once_the_call_is_over():
    graphs, runs = [], []

    def block(x):
        runs.append(None)
        return x.sin()

    def bystander():
        x = torch.ones(2, requires_grad=True)
        torch.compile(nn.Tanh(), backend=lambda graph, inputs: graphs.append(graph) or graph)(x)
        for reentrant in (True, False):
            checkpoint(block, x, use_reentrant=reentrant).sum().backward()

    torch.compiler.reset()
    critic = stateless(Pause(bystander))
    purepen.penalty(lambda _, x: critic(x), None, torch.randn(4, 3, dtype=torch.float64), kind="r1")
    assert len(runs) == 4
    bystander()
    assert len(graphs) == 1


def test_a_call_on_a_new_thread_spares_the_graph_of_a_tensor_that_the_critic_closes_over():
    critic, x = stateless(nn.Identity()), torch.randn(4, 3, dtype=torch.float64)
    gain = critic[0].weight.sum(0).sigmoid()

    def call():
        return purepen.value_and_grad(lambda critic, x: critic(x * gain), critic, x, kind="r1")

    assert_same(on_a_new_thread(call), call())
