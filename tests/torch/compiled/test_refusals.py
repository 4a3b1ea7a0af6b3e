"""What no graph can stand for."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn

import purepen
from tests.torch.compiled.compare import Critic, assert_as_eager

pytestmark = pytest.mark.usefixtures("graphs")


@pytest.mark.parametrize(
    ("critic", "reason"),
    [
        (lambda w, x: x @ w * np.random.rand(), "rand"),
        (lambda w, x: x @ w * random.gauss(), "gauss"),
        (lambda w, x: x @ w * time.time(), "time"),
        (lambda w, x: x @ w if x.sum() > 0 else -x @ w, "branches.*augment.real."),
        (lambda w, x: x @ w * x.tolist()[0][0], "tolist"),
    ],
)
def test_a_refusal_names_the_line_and_the_way_out(critic, reason):
    with pytest.raises(
        purepen.UnsupportedCritic, match=f"(?s)compile=True.*{reason}.*leave compile off"
    ) as caught:
        purepen.penalty(critic, torch.ones(3, requires_grad=True), torch.randn(4, 3), kind="r1", compile=True)
    assert f"{__file__}:{critic.__code__.co_firstlineno}" in str(caught.value)


def test_a_write_to_the_parameters_is_refused_and_changes_nothing():
    w = torch.full((3,), 2.0, requires_grad=True)
    with pytest.raises(purepen.UnsupportedCritic, match=r"compile=True.*overwrites"):
        purepen.penalty(
            lambda w, x: x @ w.data.clamp_(-1, 1) + x @ w, w, torch.randn(4, 3), kind="r1", compile=True
        )
    assert w.tolist() == [2, 2, 2]


def test_the_critics_own_error_is_raised_as_it_is():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        purepen.penalty(nn.Linear(2, 1), None, torch.randn(4, 3), kind="r1", compile=True)


def test_pythons_draws_are_made_anew_at_each_call():
    def values(compile):
        random.seed(0)
        return [purepen.penalty(critic, w, x, kind="r1", compile=compile) for _ in range(3)]

    def critic(w, x):
        return x @ w * random.uniform(1, 2)

    w, x = torch.ones(3, requires_grad=True), torch.randn(4, 3)
    torch.testing.assert_close(values(True), values(False))


def test_approx_r1_is_compiled_only_if_both_points_get_the_same_critic():
    critic = Critic()
    with pytest.raises(purepen.UnsupportedCritic, match=r"compile=True.*same draws"):
        assert_as_eager(critic, None, critic.parameters(), kind="approx-r1")
    assert_as_eager(critic.eval(), None, critic.parameters(), kind="approx-r1")


def test_a_backward_hook_runs_uncompiled_and_says_so(graphs):
    critic = Critic()
    critic.first.register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],))
    with pytest.warns(UserWarning, match="backward hook.*uncompiled"):
        assert_as_eager(critic, None, critic.parameters())
    assert not graphs
