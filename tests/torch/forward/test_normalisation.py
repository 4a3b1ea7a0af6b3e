"""Norms and dense layers where the forward pass must change: under `vmap`, and in forward mode."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import purepen
from tests.platforms.spy import Spy
from tests.torch.critics.harness import Net, quietly
from tests.torch.rules.compare import assert_same_to_second_order, randn
from tests.torch.rules.rewrites.harness import Replacing, assert_same
from tests.torch.rules.test_normalisation import ARGUMENTS

SPELLED_OUT = [op for op in ARGUMENTS if op.__name__ in ("layer_norm", "batch_norm", "instance_norm")]


@pytest.mark.parametrize("op", SPELLED_OUT, ids=lambda op: f"{op.__module__}.{op.__name__}")
def test_in_forward_mode_results_and_running_statistics_are_torchs(op):
    x, (w, b), running = randn(3, 4, 4), randn(2, 4), randn(2, 4).exp()
    ours, theirs = ([row.clone() for row in running] for _ in range(2))
    with torch.autograd.forward_ad.dual_level(), Replacing() as mode:
        found = op(x, *ARGUMENTS[op](w, b, *ours))
    assert [used.__name__ for used in mode.used] == [op.__name__]
    assert_same((found, ours), (op(x, *ARGUMENTS[op](w, b, *theirs)), theirs))


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_each_member_of_an_ensemble_keeps_its_own_statistics(norm):
    layer, x, gains = norm(4, track_running_stats=True).double(), randn(5, 4, 3), randn(3, 4, 1)

    def penalty(gain, running):
        def critic(gain, x):
            options = {"training": True} if norm is nn.BatchNorm1d else {}
            op = F.batch_norm if norm is nn.BatchNorm1d else F.instance_norm
            return op(x * gain, *running, **options).sin().sum((1, 2))

        return purepen.gradient_loss(critic, gain, x, loss=lambda _, g: g.square().sum())[0]

    ours = [t.repeat(3, 1) for t in (layer.running_mean, layer.running_var)]
    theirs = copy.deepcopy(ours)
    with quietly():
        found = torch.vmap(penalty)(gains, ours)
        expected = [penalty(gain, [t[n] for t in theirs]) for n, gain in enumerate(gains)]
    assert_same((found, ours), (torch.stack(expected), theirs))


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
def test_batch_norm_under_vmap():
    def fn(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    assert_same_to_second_order(fn, randn(3, 6, 5), randn(6), randn(6), rule=None, ways=["vmap"])


@pytest.mark.parametrize("training", [False, True])
def test_no_batch_norm_kernel_gets_packs_under_vmap(training):
    """`vmap` would hand cuDNN a view of the one channel that it refuses."""
    critic = nn.Sequential(nn.BatchNorm2d(1), nn.Tanh(), nn.Flatten(), nn.Linear(10, 1)).double()
    x, kind = randn(6, 1, 5, 2), purepen.Kind(points="real", pack=2)
    critic = Net(lambda net, x: net.layers(x).view(-1, 2).sum(1), layers=critic).train(training)
    critic.layers[0].track_running_stats = not training
    nodes = set()
    critic.layers[0].register_forward_hook(lambda *args: nodes.add(type(args[2].grad_fn).__name__))
    with quietly():
        found = purepen.value_and_grad(critic, None, x, kind=kind, method="vmap")
        assert not [name for name in nodes if "BatchNorm" in name]
        packs = [purepen.value_and_grad(critic, None, pack, kind=kind) for pack in x.split(2)]
    assert "NativeBatchNormBackward0" in nodes or x.is_cuda
    assert_same(found, torch.utils._pytree.tree_map(lambda *parts: sum(parts) / 3, *packs))


@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 4), (3, 2, 5, 4)])
def test_linear(shape):
    def fn(x, weight, bias):
        return F.linear(x, weight, bias).mul_(2)

    assert_same_to_second_order(fn, randn(*shape), randn(6, 4), randn(6), rule=None)


def test_under_vmap_no_token_gets_its_own_copy_of_a_weight():
    critic = Net(lambda net, x: net.layer(x.transpose(1, 2)).sin().sum((1, 2, 3)), layer=nn.Linear(16, 16))
    x = torch.randn(2, 3, 8, 16)
    with Spy() as spy:
        purepen.penalty(critic, None, x, kind="r1", method="vmap")
    assert max(t.numel() for name, args in spy.calls if name.endswith("mm") for t in args) == x.numel()


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"second_derivative": "difference"}], ids=str)
@pytest.mark.parametrize("is_used", [False, True])
def test_a_batch_norm_that_only_tracks_statistics_earns_no_warning(is_used, options, graphs):
    def run(net, x):
        net.norm(torch.arange(8.0)[:, None])
        return (net.norm(net.layer(x)) if is_used else net.layer(x)).tanh()

    critic = Net(run, layer=nn.Linear(3, 1), norm=nn.BatchNorm1d(1, affine=False))
    with warnings.catch_warnings(record=True, action="always") as caught:
        purepen.gradient_loss(critic, None, torch.randn(4, 3), loss=lambda _, g: g.square().mean(), **options)
    assert any("batch norm" in str(warning.message) for warning in caught) == is_used
    assert is_used or critic.norm.running_mean.item() == pytest.approx(0.35)
