"""One noise and weight for the reals, and another for the fakes."""

import pytest
import torch

import purepen
from tests.core.routes import draw
from tests.torch.critics.checks import assert_same


def critic(w, x):
    return (x @ w).tanh()


@pytest.mark.parametrize("name", ["noise", "weight"])
def test_a_pair_is_refused_and_two_calls_give_it(name):
    w, (real, fake), pairs = draw(3), draw(2, 4, 3), {"noise": tuple(draw(2, 4, 3)), "weight": (1.0, 0.5)}
    both = purepen.Kind(points="both", term="difference", target=0)
    with pytest.raises(TypeError, match=f"add up two calls, each with its own {name}"):
        purepen.critic_loss(critic, w, real, fake, kind=both, **{name: pairs[name]})
    sides = list(zip((real, fake), *pairs.values(), strict=True))
    assert_same(
        sum(purepen.penalty(critic, w, x, kind="approx-r1", noise=n, weight=k) for x, n, k in sides),
        sum(k * torch.mean(((critic(w, x + 0.01 * n) - critic(w, x)) / 0.01) ** 2) for x, n, k in sides),
    )
