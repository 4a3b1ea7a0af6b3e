"""`backend="jax"` on a torch critic: independent of torch's derivatives, and never stale."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purepen
from purepen._bridge.torch_to_jax.solver import solver
from purepen._torch import definition
from purepen._torch.rules.hooks import Hooks


class Fading(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Dropout(), nn.Linear(5, 1))
        self.fade = 0.25

    def forward(self, x):
        return self.fade * self.body(x) + (1 - self.fade) * x.sin().sum(1, keepdim=True)


def both(critic, batch=4):
    real, fake = torch.randn(2, batch, 3, dtype=torch.float64)
    return [
        purepen.value_and_grad(critic, None, real, fake, key=0, backend=name) for name in ("jax", "torch")
    ]


def test_no_torch_derivative_or_rule_takes_part(monkeypatch):
    critic, x = Fading().double(), torch.randn(4, 3, dtype=torch.float64)
    options = {"kind": "r1", "key": 0, "detach": False, "chunk_size": 3}
    expected = purepen.value_and_grad(critic, None, x, **options)
    for owner, name in [
        (torch.autograd, "grad"),
        (torch.autograd, "backward"),
        (definition, "grad"),
        (definition, "vjp"),
        (Hooks, "put_on"),
    ]:
        monkeypatch.delattr(owner, name)
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", None)
    assert_close(purepen.value_and_grad(critic, None, x, backend="jax", **options), expected)


def test_changes_are_seen_and_an_unchanged_graph_is_not_compiled_again():
    critic = Fading().double()
    assert_close(*both(critic))
    compiled = solver.cache_info().misses
    critic.fade = 0.75
    nn.init.normal_(critic.body[0].weight)
    assert_close(*both(critic))
    assert solver.cache_info().misses == compiled
    assert_close(*both(critic.eval()))
    assert_close(*both(critic, batch=3))
    assert solver.cache_info().misses == compiled + 2


def test_an_op_without_a_translation_names_itself_and_the_line():
    def critic(_, x):
        return torch.linalg.qr(x)[1].sum((1, 2))

    line = critic.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"(?s)linalg_qr.*test_flag.py\D+{line}"):
        purepen.penalty(critic, None, torch.randn(2, 3, 3), kind="r1", backend="jax")
