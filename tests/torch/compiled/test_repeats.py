"""A repeated call with `compile=True` takes a short way, and still notices all that matters."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purepen
from purepen._torch.compiled.callers import RepeatCaller
from tests.torch.compiled.compare import Critic, assert_as_eager

pytestmark = pytest.mark.usefixtures("graphs")


@pytest.fixture
def repeated(monkeypatch):
    """Gains an item for each call that takes the short way."""
    calls, original = [], RepeatCaller.outcome

    def outcome(*args):
        found = original(*args)
        calls.extend([None] if found else [])
        return found

    monkeypatch.setattr(RepeatCaller, "outcome", outcome)
    return calls


def without_side_effects():
    """The older spectral norm assigns its weight."""
    critic = Critic()
    critic.first = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 8))
    return critic


OPTIONS = {
    "no key": lambda step: {},
    "keys and weights": lambda step: {"key": step, "weight": step + 1},
    "noise": lambda step: {"kind": "dragan", "key": step},
    "alpha and a mask": lambda step: {"alpha": torch.rand(5), "mask": torch.rand(3)},
    "arguments": lambda step: {"args": (torch.rand(5, 1),), "kwargs": {"shift": torch.rand(5, 3)}},
    "segments": lambda step: {"segments": torch.tensor([step + 1, 4 - step])},
    "a loss": lambda step: {"function": purepen.critic_loss, "kind": "r1+r2", "loss": "hinge"},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_new_values_take_the_short_way_and_count(name, repeated):
    critic = without_side_effects()
    for step, data in enumerate(torch.randn(3, 2, 5, 3)):
        nn.init.normal_(critic.rest[2].weight)
        assert_as_eager(critic, None, list(critic.parameters()), *data, **OPTIONS[name](step))
    assert len(repeated) == 2


def test_each_change_in_the_call_is_noticed():
    critic, (real, fake, gain) = without_side_effects().eval(), torch.randn(3, 5, 3)
    named = dict(critic.named_parameters())
    calls = [
        (critic, None, real, real, {}),
        (critic, None, real, fake, {}),
        (critic, None, real[:4], fake[:4], {}),
        (critic, None, real.T.contiguous().T, fake, {}),
        (critic, None, real, fake, {"args": (2.0,)}),
        (critic, None, real, fake, {"args": (3.0,)}),
        (critic, None, real, fake, {"kwargs": {"gain": gain}}),
        (critic, None, real, fake, {"kwargs": {"shift": gain}}),
        (critic, None, real, fake, {"mask": gain}),
        (critic, None, real, fake, {"kind": "r2", "args": (gain,)}),
        (critic, None, real, fake, {"kind": "r2", "args": (gain,), "fake_args": ()}),
        (critic, None, real, fake, {"score": torch.sin}),
        (critic, None, real, fake, {"score": torch.cos}),
        (critic, {name: tensor.mul(2) for name, tensor in named.items()}, real, fake, {}),
        (lambda D, x: D(x), critic, real, fake, {}),
    ]
    for critic_fn, params, *data, options in calls * 2:
        trainable = list((params if isinstance(params, dict) else named).values())
        assert_as_eager(critic_fn, params, trainable, *data, **options)


def test_a_difference_and_the_exact_derivative_keep_their_own_code(repeated):
    """They agree too closely for the numbers to tell."""
    critic, (real, fake) = without_side_effects().eval(), torch.randn(2, 5, 3)
    for count, way in [(0, "exact"), (1, "exact"), (1, "difference"), (2, "difference")]:
        assert_as_eager(critic, None, list(critic.parameters()), real, fake, second_derivative=way)
        assert len(repeated) == count


def test_autocast_is_noticed(device):
    critic, x = without_side_effects().eval(), torch.randn(5, 3)
    for is_on in (False, True, False, True):
        with torch.autocast(device.type, torch.bfloat16, is_on):
            _, stats = purepen.critic_loss(critic, None, x, x, kind="r1", compile=True)
        assert stats.real_scores.dtype == (torch.bfloat16 if is_on else torch.float32)


def test_state_advances_as_without_compiling(repeated):
    critic = without_side_effects()
    twin = copy.deepcopy(critic)
    for step, data in enumerate(torch.randn(4, 2, 5, 3)):
        for model, compile in ((critic, True), (twin, False)):
            purepen.critic_loss(model, None, *data, key=step, compile=compile)
        assert_close(critic.state_dict(), twin.state_dict())
    assert repeated


def test_a_hook_that_is_added_later_fires_once(repeated):
    critic, x, fired = without_side_effects(), torch.randn(5, 3), []
    purepen.penalty(critic, None, x, x, compile=True)
    critic.rest[2].weight.register_hook(fired.append)
    purepen.penalty(critic, None, x, x, compile=True).backward()
    assert len(fired) == len(repeated) == 1


def test_warnings_and_refusals_are_repeated(repeated):
    critic, x = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), torch.randn(5, 3)
    for _ in range(2):
        with pytest.warns(UserWarning, match="batch norm"):
            purepen.penalty(critic, None, x, x, compile=True)
    assert len(repeated) == 1
    with pytest.raises(TypeError, match="real"):
        purepen.penalty(critic, None, iter(x), x, compile=True)
