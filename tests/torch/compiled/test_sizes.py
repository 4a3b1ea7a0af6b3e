"""After a second size, one compilation serves them all."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import purepen
from purepen._torch.compat import dynamo
from tests.torch.compiled.compare import assert_as_eager
from tests.torch.critics.harness import Net

SIZES = [(4, 6), (5, 7), (9, 12), (3, 10), (7, 7)]


def encoded(net, x):
    padding = torch.arange(x.shape[1]) >= x.shape[1] - 1
    return net.layer(x, src_key_padding_mask=padding.expand(len(x), -1)).sin().mean((1, 2))


SEQUENCES = {
    "convolution": lambda: Net(
        lambda net, x: net.body(x.mT).mean((1, 2)),
        body=nn.Sequential(nn.Conv1d(8, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv1d(4, 1, 1)),
    ),
    "transformer": lambda: Net(
        encoded, layer=nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    ),
    "causal attention": lambda: Net(
        lambda net, x: F.scaled_dot_product_attention(net.query(x), x, x, is_causal=True).sum((1, 2)),
        query=nn.Linear(8, 8),
    ),
}


@pytest.mark.parametrize("function", [purepen.penalty, purepen.critic_loss])
@pytest.mark.parametrize("name", SEQUENCES)
def test_batch_sizes_and_lengths(name, function, graphs):
    critic = SEQUENCES[name]()
    for rows, length in SIZES:
        assert_as_eager(critic, None, critic.parameters(), *torch.randn(2, rows, length, 8), function)
    assert len(graphs) == 2


def test_a_size_that_the_critic_branches_on_is_guarded(graphs):
    layer = nn.Linear(3, 1)
    for rows in (4, 5, 6, 9, 5):
        data = torch.randn(2, rows, 3)
        assert_as_eager(
            lambda layer, x: layer(x) ** (2 if len(x) < 8 else 3), layer, layer.parameters(), *data
        )
    assert len(graphs) == 3


def test_inductor_adds_no_guard_on_a_size_and_can_cache_its_code(monkeypatch):
    """It would ask whether an outer product or a sum is small, and fix a convolution's strides."""
    critic, counters = (
        nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.SiLU(), nn.Conv2d(3, 2, 1)),
        torch._dynamo.utils.counters,
    )
    critic = Net(lambda net, x: net.head(net.body(x).sum((2, 3))), body=critic, head=nn.Linear(2, 1))
    monkeypatch.setattr(dynamo, "inductor", spy := mock.Mock(wraps=dynamo.inductor))
    bypassed = counters["aot_autograd"]["autograd_cache_bypass"]
    for rows, size in (17, 8), (18, 10), (20, 13), (40, 64):
        assert_as_eager(critic, None, critic.parameters(), *torch.randn(2, rows, 2, size, size), kind="r1")
    assert (spy.call_count, counters["aot_autograd"]["autograd_cache_bypass"]) == (2, bypassed)


def energies(net, positions, edges, molecule, molecules):
    distances = (positions[edges[0]] - positions[edges[1]]).norm(dim=1, keepdim=True)
    return positions.new_zeros(molecules).index_add(0, molecule[edges[0]], net(distances)[:, 0])


def test_inductor_on_changing_numbers_of_nodes_edges_and_graphs():
    net = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 1))
    for molecules, atoms, bonds in (2, 6, 9), (4, 7, 12), (3, 10, 8), (5, 5, 5), (2, 9, 20):
        positions, forces = torch.randn(2, atoms, 3)
        first = torch.randint(atoms, (bonds,))
        molecule = torch.arange(atoms) * molecules // atoms
        args, sizes = (torch.stack([first, (first + 1) % atoms]), molecule, molecules), molecule.bincount()

        def loss(energy, gradient, forces=forces):
            return energy.square().mean() + (gradient + forces).square().mean()

        totals = [
            purepen.gradient_loss(energies, net, positions, loss=loss, args=args, segments=sizes, compile=on)[
                0
            ]
            for on in (True, False)
        ]
        assert_close(*[(total, torch.autograd.grad(total, list(net.parameters()))) for total in totals])


@pytest.mark.parametrize("name", ["causal", "dropout", "a learnt mask"])
def test_inductor_on_long_attention_of_changing_length(name):
    def attended(net, x):
        options = {"dropout": {"dropout_p": 0.2}, "causal": {"is_causal": True}}.get(name)
        options = options or {"attn_mask": net.query(x)[..., 0][:, None]}
        return (
            F.scaled_dot_product_attention(F.dropout(net.query(x), 0.1), x, x, **options).tanh().mean((1, 2))
        )

    critic = Net(attended, query=nn.Linear(8, 8))
    for length in (300, 310, 333):
        assert_as_eager(
            critic, None, critic.parameters(), *torch.randn(2, 2, length, 8), kind="r1", weight=1e4
        )


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_a_frozen_norm_under_vmap(norm, graphs):
    critic = nn.Sequential(norm(3, affine=True, track_running_stats=True), nn.Tanh(), nn.Linear(4, 1))
    critic(torch.randn(5, 3, 4) * 3 + 1)
    critic.eval()
    for rows in (4, 5, 6):
        assert_as_eager(critic, None, critic.parameters(), *torch.randn(2, rows, 3, 4), method="vmap")
    assert len(graphs) == 2


@pytest.mark.parametrize("size", [None, 2])
def test_a_lone_pack_after_a_larger_batch(size, graphs):
    critic, kind = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), purepen.Kind(pack=2)
    for rows in (6, 2, 14):
        data = torch.randn(2, rows, 3)
        assert_as_eager(
            critic, None, critic.parameters(), *data, purepen.critic_loss, kind=kind, chunk_size=size
        )
