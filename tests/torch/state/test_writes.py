"""A pure call's critic writes to copies, and a step's to its own tensors."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import purepen
from tests.platforms.spy import Spy
from tests.torch.critics.checks import PASSINGS, assert_same, unchanged
from tests.torch.critics.harness import Net, quietly, torchscript
from tests.torch.routes import by_hand, data


def through_an_earlier_view(net, x):
    row, other = net.table[1], net.table.view(-1)[4:8]
    row.mul_(3)
    return other + net.table[1]


def by_a_custom_function(net, x):
    class Count(torch.autograd.Function):
        @staticmethod
        def forward(ctx, table):
            with torch._C.DisableTorchFunction():  # as an extension's kernel would
                return table.add_(1)[0].clone()

    return Count.apply(net.table)


WRITES = {
    "a slice": lambda net, x: net.table[1:].add_(1)[0] + net.table[1],
    "an item": lambda net, x: net.table.__setitem__(0, 2.0) or net.table[0],
    "through .data": lambda net, x: net.table.data.neg_()[0] * net.table[1],
    "out=": lambda net, x: torch.cos(net.table, out=net.table)[0] + net.table[1],
    "a list of tensors": lambda net, x: torch._foreach_add_([net.table], 1.0)[0][0],
    "through an earlier view": through_an_earlier_view,
    "a view that is an attribute": lambda net, x: net.row.add_(1) * net.table[2],
    "by a custom function": by_a_custom_function,
    "after a conversion": lambda net, x: net.table.add_(1)[0] * net.to(x.dtype).table[1],
}


def writing(name, rows):
    critic = Net(
        lambda net, x: net.body(x * WRITES[name](net, x).clone()).sin(),
        body=nn.Linear(4, 1),
        table=nn.Buffer(torch.randn(rows, 4)),
    ).double()
    critic.row = critic.table[2]
    return critic


@pytest.mark.parametrize("passing", ["as critic_fn", "closed over"])
@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("rows", [3, 2**14], ids=["small", "large"])
def test_the_critic_sees_its_write_and_only_a_step_keeps_it(name, passing, rows):
    critic, real, fake = writing(name, rows), data(), data()
    twin, table, version = copy.deepcopy(critic), critic.table.clone(), critic.table._version
    expected = by_hand(copy.deepcopy(critic), real)
    value = purepen.penalty(*PASSINGS[passing](critic), real, kind="r1")
    assert_same(torch.autograd.grad(value, list(critic.parameters())), expected)
    assert_same((critic.table, critic.table._version), (table, version))
    _, stats = purepen.critic_loss(*PASSINGS[passing](critic), real, fake, kind="r1")
    assert_same((stats.real_scores, stats.fake_scores), (twin(real).detach(), twin(fake).detach()))
    assert_same(critic.table, twin.table)
    if passing == "as critic_fn":
        assert_same(stats.buffers, {"table": twin.table})


def test_a_scripted_module_s_statistics_advance_only_in_a_step():
    with quietly():
        critic = torchscript().script(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()).double())
    twin, real, fake = copy.deepcopy(critic), data(), data()
    with unchanged(critic), pytest.warns(UserWarning, match="batch norm"):
        purepen.penalty(critic, None, real, kind="r1")
    with quietly():
        _, stats = purepen.critic_loss(critic, None, real, fake, kind="r1")
    twin(real), twin(fake)
    assert_same(stats.buffers, dict(twin.named_buffers()))


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"method": "vmap"}], ids=str)
def test_a_large_buffer_that_is_only_read_is_not_copied(options):
    critic = Net(
        lambda net, x: net.body(x + net.table[:1]),
        body=nn.Linear(4, 1),
        table=nn.Buffer(torch.ones(2**16, 4)),
    )
    critic.double()
    with Spy() as spy:
        purepen.penalty(critic, None, data(), data(), **options)
        purepen.critic_loss(critic, None, data(), data(), **options)
    copying = [args for name, args in spy.calls if "lazy_clone" not in str(name)]
    assert max(arg.numel() for args in copying for arg in args if isinstance(arg, torch.Tensor)) < 100


def test_checkpoints_do_not_copy_a_table_that_they_only_read():
    def run(net, x):
        for _ in range(30):
            x = checkpoint(
                lambda x: net.body(x).tanh() * net.table.split(4, 1)[0][:6], x, use_reentrant=False
            )
        return x.sum(1)

    critic = Net(run, body=nn.Linear(4, 4), table=nn.Buffer(torch.rand(1024, 8))).double()
    with Spy() as spy:
        value = purepen.penalty(critic, None, x := data(), kind="r1")
    assert sum("clone" in str(name) and args[0].numel() > 1000 for name, args in spy.calls) <= 1
    assert_same(torch.autograd.grad(value, list(critic.parameters())), by_hand(critic, x))


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"method": "vmap"}], ids=str)
@pytest.mark.parametrize("call", [purepen.penalty, purepen.critic_loss])
def test_state_in_a_frozen_parameter_advances_once_a_batch(call, options):
    steps = nn.Parameter(torch.zeros(()), requires_grad=False)
    critic = Net(
        lambda net, x: net.body(x * net.steps.add_(1).clone()), body=nn.Linear(4, 1), steps=steps
    ).double()
    call(critic, None, data(), data(), kind="r1+r2", **options)
    assert critic.steps == 2


def test_two_threads_leave_the_critic_its_own_buffer():
    """The first to begin is the first to end, so the second has taken a copy for the original."""
    began, ended = [threading.Event() for _ in range(2)], threading.Event()

    def run(net, x, number):
        began[number].set()
        assert (ended if number else began[1]).wait(30)
        return x.sin() @ net.table

    def call(number):
        assert number == 0 or began[0].wait(30)
        purepen.penalty(critic, None, data(), kind="r1", args=(number,))
        ended.set()

    critic = Net(run, table=nn.Buffer(torch.ones(4, dtype=torch.float64)))
    with unchanged(critic), ThreadPoolExecutor(2) as pool:
        list(pool.map(call, range(2)))


def test_a_weight_clipped_at_every_pass_keeps_the_first_pass_s_gradient():
    """As Keras's spectral normalisation assigns to its kernel. By hand, the second pass spoils the first."""

    def run(net, x):
        with torch.no_grad():
            net.body.weight.clamp_(-0.2, 0.2)
        return net.body(x).sin()

    critic, x = Net(run, body=nn.Linear(4, 1)).double(), data()
    twin = copy.deepcopy(critic)
    total, _ = purepen.critic_loss(critic, None, x, x, loss="wasserstein", kind="r1")
    assert_same(torch.autograd.grad(total, list(critic.parameters())), by_hand(twin, x))


def test_a_leftover_activation_is_not_taken_for_a_parameter_to_copy():
    def run(net, x):
        net.body.weight.data.clamp_(-0.2, 0.2)
        net.features = net.body(x).sin()
        return net.features

    critic, x = Net(run, body=nn.Linear(4, 1)).double(), data()
    expected = by_hand(critic, x)
    critic(x).sum().backward()
    value = purepen.penalty(critic, None, x, kind="r1")
    assert_same(torch.autograd.grad(value, list(critic.parameters())), expected)
