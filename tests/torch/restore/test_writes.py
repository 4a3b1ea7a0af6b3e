"""A critic's writes go to copies, and only what is written to is copied."""

import copy

import pytest
import torch
from torch import nn

import purepen
from purepen._torch import arrays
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
    "freezing a weight": lambda net, x: net.spare.requires_grad_(False) * 1,
    "a hook on a weight": lambda net, x: net.spare.register_hook(torch.neg) and net.table[0],
    "a backward pass": lambda net, x: net.spare.square().sum().backward() or net.table[0],
}


def writing(name):
    critic = Net(
        lambda net, x: net.body(x * WRITES[name](net, x).clone()).sin(),
        body=nn.Linear(4, 1),
        table=nn.Buffer(torch.randn(3, 4)),
        spare=nn.Parameter(torch.randn(4)),
    ).double()
    critic.row = critic.table[2]
    return critic


@pytest.mark.parametrize("passing", ["as critic_fn", "closed over"])
@pytest.mark.parametrize("name", WRITES)
def test_the_critic_sees_its_write_and_the_caller_does_not(name, passing):
    critic, real, fake = writing(name), data(), data()
    twin, version = copy.deepcopy(critic), critic.table._version
    with unchanged(critic):
        _, stats = purepen.critic_loss(*PASSINGS[passing](critic), real, fake, kind="r1")
    assert (critic.table._version, critic.spare._backward_hooks) == (version, None)
    assert_same((stats.real_scores, stats.fake_scores), (twin(real).detach(), twin(fake).detach()))
    if passing == "as critic_fn":
        assert_same(stats.buffers, {"table": twin.table})


def test_a_scripted_module_s_statistics_are_reported_and_not_changed():
    with quietly():
        critic = torchscript().script(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()).double())
    twin, real, fake = copy.deepcopy(critic), data(), data()
    with unchanged(critic):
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
        purepen.critic_loss(critic, None, data(), data(), **options)
    sizes = [arg.numel() for _, args in spy.calls for arg in args if isinstance(arg, torch.Tensor)]
    assert max(sizes) < 100


def test_writes_to_fresh_tensors_take_work_in_proportion_to_the_depth(monkeypatch):
    class Noisy(nn.Linear):
        def forward(self, x):
            return x + super().forward(x) * torch.empty(4).uniform_()

    lookups, address = [], arrays.address
    monkeypatch.setattr(arrays, "address", lambda tensor: lookups.append(1) or address(tensor))
    purepen.penalty(nn.Sequential(*(Noisy(4, 4) for _ in range(50))), None, torch.randn(2, 4), kind="r1")
    assert 50 <= len(lookups) <= 4 * 50


def test_a_weight_clipped_at_every_pass_keeps_the_first_pass_s_gradient():
    """As Keras's spectral normalisation assigns to its kernel. By hand, the second pass spoils the first."""

    def run(net, x):
        with torch.no_grad():
            net.body.weight.clamp_(-0.2, 0.2)
        return net.body(x).sin()

    critic, x = Net(run, body=nn.Linear(4, 1)).double(), data()
    twin = copy.deepcopy(critic)
    with unchanged(critic):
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
